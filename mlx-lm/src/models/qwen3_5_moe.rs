//! Qwen3.5 with a mixture of experts, and one more that every token uses.

use mlx_rs::io::Weights;
use mlx_rs::nn::Linear;
use mlx_rs::prelude::*;

use super::qwen3_5::{FeedForward, hybrid};
use super::qwen3_moe::Mixture;
use super::{Built, Family};
use crate::config::{Config, MAX_LAYERS, MAX_WIDTH};
use crate::layers::recipe::{FeedForwardRecipe, Matrix, MixtureRecipe};
use crate::layers::{Experts, Mlp, linear};

/// No layer uses `intermediate_size`, which the files leave out and `Settings` needs.
const DEFAULTS: &str = r#"{
    "max_position_embeddings": 32768, "vocab_size": 248320, "hidden_size": 2048,
    "intermediate_size": 512, "num_hidden_layers": 40, "num_attention_heads": 16,
    "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512
}"#;

pub(super) const FAMILY: Family =
    Family::new(&["qwen3_5_moe", "qwen3_5_moe_text"], DEFAULTS, build);

fn build(config: &Config) -> Result<Built> {
    let (fields, hidden_size) = (config.fields(), config.hidden_size);
    let (count, top_k) = Experts::counts(fields, "num_experts", "num_experts_per_tok")?;
    let width = fields.size("moe_intermediate_size", MAX_WIDTH)?;
    let shared_width = fields.size("shared_expert_intermediate_size", MAX_WIDTH)?;
    // Qwen3 has these choices, and Qwen3.5 does not.
    let dense_layers = fields.integers("mlp_only_layers", 0, MAX_LAYERS)?.unwrap_or_default();
    for (key, is_asked) in [
        ("norm_topk_prob", fields.flag("norm_topk_prob")? == Some(false)),
        ("decoder_sparse_step", fields.integer("decoder_sparse_step", 1, MAX_LAYERS)? > Some(1)),
        ("mlp_only_layers", !dense_layers.is_empty()),
    ] {
        if is_asked {
            return Err(fields.unsupported(key));
        }
    }
    hybrid(config, &["num_experts"], |settings| {
        Ok(SharedMixture {
            routed: Mixture {
                gate: linear(hidden_size, count, false)?,
                switch_mlp: Experts::new(count, hidden_size, width, settings.activation)?,
                top_k,
                normalizes: true,
            },
            shared_expert: Mlp::new(settings, shared_width)?,
            shared_expert_gate: linear(hidden_size, 1, false)?,
        })
    })
}

#[derive(Clone, Debug, Tree)]
pub(super) struct SharedMixture {
    #[tree(flatten)]
    routed: Mixture,
    shared_expert: Mlp,
    shared_expert_gate: Linear,
}

impl FeedForward for SharedMixture {
    fn forward(&self, x: &Array) -> Result<Array> {
        let weight = self.shared_expert_gate.forward(x)?.sigmoid()?;
        self.routed.forward(x)? + weight * self.shared_expert.forward(x)?
    }

    fn recipe(&self) -> Option<FeedForwardRecipe<'_>> {
        let Self { routed, shared_expert, shared_expert_gate } = self;
        let shared = Some((shared_expert.recipe()?, Matrix::of(shared_expert_gate)?));
        Some(FeedForwardRecipe::Sparse(MixtureRecipe { shared, ..routed.recipe()? }))
    }

    fn convert(tensors: &mut Weights) -> Result<()> {
        Mixture::stack(tensors)
    }

    fn is_tunable(path: &str) -> bool {
        !path.ends_with(".mlp.gate") && !path.ends_with(".shared_expert_gate")
    }
}
