use mlx_rs::prelude::*;
use serde_json::json;

use super::checks::matches_pytorch;
use super::edits::{assert_each_is_refused, dtypes};
use crate::fixtures::{Copy, assert_verifies, load};

super::family_tests!("mixtral", "stacked", "mlx");

#[test]
fn quantized_experts_and_routers_load_stacked_or_singly() -> Result<()> {
    matches_pytorch("mixtral-4bit", "mixtral-4bit")?;

    // mlx-lm's first conversions kept the published names.
    let singly = Copy::of("families/mixtral-4bit").edit_weights(|weights| {
        assert!(weights.contains_key("model.layers.0.block_sparse_moe.gate.scales"));
        for (name, stack) in weights.clone() {
            for (ours, theirs) in [("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")] {
                let Some((block, part)) = name.split_once(&format!(".switch_mlp.{ours}.")) else {
                    continue;
                };
                weights.remove(&name);
                weights.extend((0..5).map(|n| {
                    (format!("{block}.experts.{n}.{theirs}.{part}"), stack.get(n).unwrap())
                }));
            }
        }
        assert!(weights.contains_key("model.layers.1.block_sparse_moe.experts.4.w3.biases"));
    });
    assert_verifies(&load(singly)?, "families/mixtral-4bit");
    Ok(())
}

#[test]
fn experts_are_quantized_and_their_router_is_not() -> Result<()> {
    let paths = ["gate", "switch_mlp.up_proj"]
        .map(|layer| format!("model.layers.0.block_sparse_moe.{layer}.weight"));
    assert_eq!(dtypes("mixtral", paths)?, [Dtype::Bfloat16, Dtype::Uint32]);
    Ok(())
}

#[test]
fn an_impossible_or_unsupported_setting_is_named() {
    let changes = json!({
        "num_local_experts": 0, "num_experts_per_tok": 6, "partial_rotary_factor": 0.5,
        "layer_types": ["full_attention", "sliding_attention"],
    });
    assert_each_is_refused("mixtral", changes);
}
