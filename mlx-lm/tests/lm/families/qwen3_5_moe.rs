use mlx_rs::prelude::*;
use serde_json::json;

use super::edits::{assert_each_is_refused, dtypes};

super::family_tests!("qwen3_5_moe", "published", "mlx", "4bit");

#[test]
fn experts_are_quantized_and_their_gates_are_not() -> Result<()> {
    let paths = ["gate", "shared_expert_gate", "switch_mlp.up_proj", "shared_expert.up_proj"]
        .map(|layer| format!("language_model.model.layers.0.mlp.{layer}.weight"));
    let expected = [Dtype::Bfloat16, Dtype::Bfloat16, Dtype::Uint32, Dtype::Uint32];
    assert_eq!(dtypes("qwen3_5_moe", paths)?, expected);
    Ok(())
}

#[test]
fn settings_that_cannot_be_followed_are_named() {
    let changes = json!({
        "norm_topk_prob": false, "mlp_only_layers": [0], "decoder_sparse_step": 2,
        "num_experts_per_tok": 6, "shared_expert_intermediate_size": 0,
    });
    assert_each_is_refused("qwen3_5_moe", changes);
}
