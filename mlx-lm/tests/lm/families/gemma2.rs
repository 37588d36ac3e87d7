use mlx_rs::Result;
use serde_json::json;

use super::checks::matches_pytorch;
use crate::fixtures::{Copy, load};
use crate::support::assert_error;

super::family_tests!("gemma2", "published", "mlx");

#[test]
fn a_folder_that_mlx_lm_quantized_matches_pytorch() -> Result<()> {
    matches_pytorch("gemma2-4bit", "gemma2-4bit")
}

#[test]
fn a_setting_that_is_wrong_or_not_implemented_is_named() {
    for (key, value) in [
        ("use_bidirectional_attention", json!(true)),
        ("hidden_activation", json!("relu")),
        ("attn_logit_softcapping", json!(0)),
        ("final_logit_softcapping", json!(-30)),
    ] {
        let folder = Copy::of("families/gemma2").edit_json("config.json", |file| file[key] = value);
        assert_error(load(folder), &[key]);
    }
}
