//! Mixtral: Mistral with a mixture of experts in place of every feed-forward layer.

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::prelude::*;
use serde_json::json;

use super::qwen3_moe::Mixture;
use super::{Built, Family, mistral};
use crate::cache::Memory;
use crate::config::Config;
use crate::decoder::Pass;
use crate::layers::recipe::{BlockRecipe, FeedForwardRecipe, Fusable, MixerRecipe};
use crate::layers::{
    Attention, Block, Experts, Norm, Settings, Transformer, linear, stack_experts,
};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
    "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2
}"#;

/// In this order because the second has a default.
const COUNT_KEYS: &[&str] = &["num_experts", "num_local_experts"];

pub(super) const FAMILY: Family = Family::new(&["mixtral"], DEFAULTS, build);

fn build(config: &Config) -> Result<Built> {
    let (mut settings, fields) = (Settings::read(config, COUNT_KEYS)?, config.fields());
    mistral::slide_every_layer(&mut settings, fields)?;
    let key = fields.first_present(COUNT_KEYS);
    let (count, top_k) = Experts::counts(fields, key, "num_experts_per_tok")?;

    let Settings { hidden_size, intermediate_size, activation, .. } = settings;
    let mut built = Built::transformer(config, &settings, |settings, layer| {
        Ok(MixtralBlock {
            input_layernorm: settings.norm(hidden_size)?,
            self_attn: Attention::new(settings, layer)?,
            post_attention_layernorm: settings.norm(hidden_size)?,
            block_sparse_moe: Mixture {
                gate: linear(hidden_size, count, false)?,
                switch_mlp: Experts::new(count, hidden_size, intermediate_size, activation)?,
                top_k,
                normalizes: true,
            },
        })
    })?;
    built.for_mlx_lm.insert("num_local_experts".into(), json!(count));
    Ok(built)
}

#[derive(Clone, Debug, Tree)]
pub(super) struct MixtralBlock {
    input_layernorm: Norm,
    self_attn: Attention,
    post_attention_layernorm: Norm,
    block_sparse_moe: Mixture,
}

impl Block for MixtralBlock {
    fn memory(&self) -> Memory {
        self.self_attn.memory()
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let x = (x + self.self_attn.forward(&self.input_layernorm.forward(x)?, pass))?;
        &x + self.block_sparse_moe.forward(&self.post_attention_layernorm.forward(&x)?)
    }

    /// transformers 5 has its own name for the mixture.
    fn rename(_: &Transformer<Self>, name: &str) -> Option<String> {
        Some(name.replace(".mlp.", ".block_sparse_moe."))
    }

    fn convert(_: &Transformer<Self>, tensors: &mut Weights, _: &Checkpoint) -> Result<()> {
        let names = [("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")];
        stack_experts(tensors, ["block_sparse_moe.experts", "block_sparse_moe.switch_mlp"], &names)
    }

    fn is_tunable(path: &str) -> bool {
        !path.ends_with(".block_sparse_moe.gate")
    }
}

impl Fusable for MixtralBlock {
    fn recipe(&self) -> Option<BlockRecipe<'_>> {
        let Self { input_layernorm, self_attn, post_attention_layernorm, block_sparse_moe } = self;
        Some(BlockRecipe {
            input_norms: [input_layernorm, post_attention_layernorm],
            mixer: MixerRecipe::Attention(self_attn.recipe()?),
            feed_forward: FeedForwardRecipe::Sparse(block_sparse_moe.recipe()?),
            output_norms: None,
        })
    }
}
