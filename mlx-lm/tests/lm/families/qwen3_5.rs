use mlx_lm::Config;
use mlx_rs::prelude::*;
use serde_json::json;

use super::edits::{assert_each_is_refused, dtypes};
use crate::fixtures::{Copy, assert_verifies, load};
use crate::support::assert_error;

super::family_tests!("qwen3_5", "published", "mlx", "4bit");

#[test]
fn rates_of_decay_stay_in_f32() -> Result<()> {
    let paths = ["A_log", "dt_bias", "conv1d.weight", "in_proj_qkv.weight"]
        .map(|name| format!("language_model.model.layers.0.linear_attn.{name}"));
    let expected = [Dtype::Float32, Dtype::Float32, Dtype::Bfloat16, Dtype::Uint32];
    assert_eq!(dtypes("qwen3_5", paths)?, expected);
    Ok(())
}

#[test]
fn a_tied_head_may_be_stored_too() -> Result<()> {
    let folder = Copy::of("families/qwen3_5-published").edit_weights(|weights| {
        let table = weights["model.language_model.embed_tokens.weight"].clone();
        weights.insert("lm_head.weight".into(), table);
    });
    assert_verifies(&load(folder)?, "families/qwen3_5");
    Ok(())
}

#[test]
fn settings_that_cannot_be_followed_are_named() {
    let changes = json!({
        "attn_output_gate": false, "output_gate_type": "sigmoid", "num_experts": 4,
        "linear_num_key_heads": 3, "linear_value_head_dim": 0, "linear_conv_kernel_dim": 1,
        "layer_types": ["full_attention", "full_attention", "full_attention"],
    });
    assert_each_is_refused("qwen3_5", changes);
    let sliding = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "sliding_attention"],
    });
    assert_error(Config::from_json(&sliding.to_string()), &["sliding_attention"]);
}
