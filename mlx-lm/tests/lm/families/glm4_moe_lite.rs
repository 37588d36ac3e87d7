use mlx_lm::Config;
use mlx_rs::Result;
use serde_json::json;

use super::checks::matches_pytorch;
use super::edits::assert_each_is_refused;

super::family_tests!("glm4_moe_lite", "stacked", "mlx");

#[test]
fn an_older_quantized_folder_matches_pytorch_with_the_same_weights() -> Result<()> {
    matches_pytorch("glm4_moe_lite-mlx-older", "glm4_moe_lite-mlx-older")
}

#[test]
fn settings_that_the_published_model_leaves_unused_match_pytorch() -> Result<()> {
    matches_pytorch("glm4_moe_lite-other-settings", "glm4_moe_lite-other-settings")
}

#[test]
fn bad_settings_are_named() {
    let cases = [
        ("mlp_layer_types", json!(["dense", "sparse"])),
        ("mlp_layer_types", json!(["dense", "sparse", "hash"])),
        ("partial_rotary_factor", json!(0.5)),
        ("num_experts_per_tok", json!(6)),
    ];
    for (key, value) in cases {
        assert_each_is_refused("glm4_moe_lite-stacked", json!({ key: value }));
    }
}

#[test]
fn the_full_size_settings_are_accepted() -> Result<()> {
    let config = Config::from_json(
        r#"{"model_type": "glm4_moe_lite", "vocab_size": 154880, "hidden_size": 2048,
            "num_hidden_layers": 47, "num_key_value_heads": 20, "rope_theta": 1000000}"#,
    )?;
    assert_eq!((config.layer_count(), config.context_length()), (47, 202_752));
    Ok(())
}
