use mlx_lm::{Architecture, Config};
use mlx_rs::prelude::*;
use serde_json::{Value, json};

use super::checks::{full, matches_pytorch};
use super::edits::dtypes;
use crate::fixtures::{self, Copy, assert_verifies, load};
use crate::support::assert_error;

mod with_shared_keys {
    crate::families::family_tests!("gemma4", "published");
}

mod with_experts {
    crate::families::family_tests!("gemma4_moe", "published");
}

fn published_with(name: &str, changes: &Value) -> Result<Config> {
    let mut file = fixtures::json(&format!("families/{name}-published/config.json"));
    file["text_config"].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::from_json(&file.to_string())
}

#[test]
fn folders_that_mlx_lm_quantized_match_pytorch() -> Result<()> {
    ["gemma4-4bit", "gemma4_moe-4bit"].into_iter().try_for_each(|name| matches_pytorch(name, name))
}

#[test]
fn settings_that_are_left_out_are_those_of_transformers() -> Result<()> {
    for (name, key) in [("gemma4", "rope_parameters"), ("gemma4_moe", "layer_types")] {
        let folder = Copy::of(&full(name)).edit_json("config.json", |file| {
            file.as_object_mut().unwrap().remove(key).unwrap();
        });
        assert_verifies(&load(folder)?, &full(name));
    }
    Ok(())
}

#[test]
fn experts_may_be_stored_singly() -> Result<()> {
    let folder = Copy::of("families/gemma4_moe").edit_weights(|weights| {
        for experts in (0..3).map(|layer| format!("model.layers.{layer}.experts")) {
            let mut take = |name| weights.remove(&format!("{experts}.{name}")).unwrap();
            let mut stacks = take("gate_up_proj").split(2, 1).unwrap();
            stacks.push(take("down_proj"));
            for (name, stack) in ["gate", "up", "down"].into_iter().zip(stacks) {
                let one = |n| (format!("{experts}.{n}.{name}_proj.weight"), stack.get(n).unwrap());
                weights.extend((0..5).map(one));
            }
        }
    });
    assert_verifies(&load(folder)?, "families/gemma4_moe");
    Ok(())
}

#[test]
fn experts_are_quantized_and_their_router_is_not() -> Result<()> {
    let paths = ["router.proj", "experts.switch_glu.up_proj"]
        .map(|layer| format!("model.layers.0.{layer}.weight"));
    assert_eq!(dtypes("gemma4_moe", paths)?, [Dtype::Bfloat16, Dtype::Uint32]);
    Ok(())
}

/// Its table of per-layer embeddings has more elements than an `i32` can count.
#[test]
fn the_sizes_of_e2b_are_accepted() -> Result<()> {
    let kind = |layer| if layer % 5 == 4 { "full_attention" } else { "sliding_attention" };
    let sizes = json!({
        "vocab_size": 262144, "vocab_size_per_layer_input": 262144, "hidden_size": 1536,
        "hidden_size_per_layer_input": 256, "intermediate_size": 6144, "num_attention_heads": 8,
        "head_dim": 256, "global_head_dim": 512, "num_hidden_layers": 35,
        "num_kv_shared_layers": 20, "layer_types": Vec::from_iter((0..35).map(kind)),
    });
    let config = published_with("gemma4", &sizes)?;
    assert_eq!((config.architecture(), config.layer_count()), (Architecture::Gemma4, 35));
    Ok(())
}

#[test]
fn a_setting_that_is_wrong_or_not_implemented_is_named() {
    let partial = json!({ "rope_theta": 100, "partial_rotary_factor": 0.5 });
    for (key, value, detail) in [
        ("use_bidirectional_attention", json!("all"), "not supported"),
        ("attn_logit_softcapping", json!(50), "not supported"),
        ("rope_scaling", json!({ "rope_type": "linear", "factor": 8 }), "not supported"),
        ("rope_parameters", json!({ "sliding_attention": {} }), "full_attention"),
        ("num_kv_shared_layers", json!(6), "from 0 to 5"),
        ("num_kv_shared_layers", json!(5), "layer 1"),
        ("vocab_size_per_layer_input", json!(383), "from 384"),
        ("hidden_size_per_layer_input", json!(-1), "from 0"),
        ("global_head_dim", json!(0), "from 1"),
        ("per_layer_config", json!({ "6": {} }), "no layer \"6\""),
        ("per_layer_config", json!({ "1": { "head_dim": 16 } }), "differ"),
        ("per_layer_config", json!({ "01": { "sliding_window": 3 } }), "sliding_window"),
    ] {
        assert_error(published_with("gemma4", &json!({ key: value })), &[key, detail]);
    }
    for (changes, named) in [
        (json!({ "top_k_experts": 6 }), "top_k_experts"),
        (json!({ "num_experts": null }), "num_experts"),
        (json!({ "num_global_key_value_heads": 4 }), "4 key heads"),
        (json!({ "rope_parameters": { "sliding_attention": partial } }), "partial_rotary_factor"),
    ] {
        assert_error(published_with("gemma4_moe", &changes), &[named]);
    }
}
