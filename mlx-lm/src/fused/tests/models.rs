//! Small models with random weights, which between them have every part that a recipe can have.

use anyhow::Result;
use mlx_rs::Dtype;
use serde_json::{Value, json};

use super::Samples;
use crate::{Config, Model};

pub(super) const VOCABULARY: u32 = 301;

pub(super) fn model(settings: Value) -> Result<Model> {
    model_in(Dtype::Float32, settings)
}

/// `settings`, with those of `defaults` that it lacks.
fn or(mut settings: Value, defaults: &Value) -> Value {
    for (key, value) in defaults.as_object().into_iter().flatten() {
        if settings.get(key).is_none() {
            settings[key] = value.clone();
        }
    }
    settings
}

pub(super) fn model_in(dtype: Dtype, settings: Value) -> Result<Model> {
    let sizes = json!({
        "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 192, "head_dim": 64,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
    });
    let mut samples = Samples::new(dtype);
    let weight = |name: &str, shape: &[i32]| match shape {
        [_, _, ..] if !name.contains("conv1d") => samples.normal(shape, 0.08),
        _ => samples.normal(shape, 1.0),
    };
    Ok(Model::from_fn(&Config::from_json(&or(settings, &sizes).to_string())?, weight)?)
}

/// The settings of a model, by a name for its tests.
pub(super) fn settings(name: &str) -> Value {
    let four_bits = json!({"group_size": 64, "bits": 4});
    let hybrid = json!({
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
        "linear_num_value_heads": 6, "linear_key_head_dim": 72, "linear_value_head_dim": 32,
        "rope_scaling": {"type": "yarn", "factor": 4},
    });
    match name {
        "llama" => json!({
            "model_type": "llama", "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true,
            "rope_scaling": {
                "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
                "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
            },
        }),
        "mistral" => json!({
            "model_type": "mistral", "sliding_window": 40, "rope_traditional": true,
            "hidden_size": 88, "intermediate_size": 136, "head_dim": 24, "num_attention_heads": 6,
        }),
        "qwen2" => {
            json!({"model_type": "qwen2", "quantization": four_bits, "tie_word_embeddings": true})
        }
        "qwen3" => json!({"model_type": "qwen3", "quantization": {
            "group_size": 64, "bits": 4, "lm_head": false,
            "model.layers.0.self_attn.k_proj": {"group_size": 128, "bits": 8},
            "model.layers.1.mlp.up_proj": {"group_size": 32, "bits": 8},
        }}),
        "smollm3" => json!({"model_type": "smollm3", "no_rope_layers": [1, 0]}),
        "gemma2" => {
            json!({"model_type": "gemma2", "sliding_window": 5, "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 32})
        }
        "gemma3" => {
            json!({"model_type": "gemma3_text", "sliding_window": 5, "sliding_window_pattern": 2,
            "head_dim": 256})
        }
        "mixtral" => {
            json!({"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 3})
        }
        "qwen3_moe" => {
            json!({"model_type": "qwen3_moe", "num_experts": 37, "num_experts_per_tok": 5,
            "moe_intermediate_size": 64, "mlp_only_layers": [1], "quantization": four_bits})
        }
        "qwen3_5" => or(json!({"model_type": "qwen3_5_text"}), &hybrid),
        "qwen3_5_moe" => or(
            json!({"model_type": "qwen3_5_moe_text", "num_experts": 6, "num_experts_per_tok": 2,
                "moe_intermediate_size": 40, "shared_expert_intermediate_size": 56}),
            &hybrid,
        ),
        _ => panic!("there is no model {name}"),
    }
}

/// Stamps a test for each model.
macro_rules! for_each_model {
    ($test:ident: $($name:ident)+) => {$(
        #[test]
        fn $name() -> anyhow::Result<()> {
            $test($crate::fused::tests::models::settings(stringify!($name)))
        }
    )+};
    ($test:ident) => {
        for_each_model!($test: llama mistral qwen2 qwen3 smollm3 gemma2 gemma3);
        for_each_model!($test: mixtral qwen3_moe qwen3_5 qwen3_5_moe);
    };
}
pub(super) use for_each_model;
