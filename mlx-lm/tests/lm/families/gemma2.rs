use mlx_rs::Result;
use serde_json::json;

use super::checks::matches_pytorch;
use super::edits::assert_each_is_refused;

super::family_tests!("gemma2", "published", "mlx");

#[test]
fn a_folder_that_mlx_lm_quantized_matches_pytorch() -> Result<()> {
    matches_pytorch("gemma2-4bit", "gemma2-4bit")
}

#[test]
fn a_setting_that_is_wrong_or_not_implemented_is_named() {
    let changes = json!({
        "use_bidirectional_attention": true, "hidden_activation": "relu",
        "attn_logit_softcapping": 0, "final_logit_softcapping": -30,
    });
    assert_each_is_refused("gemma2", changes);
}
