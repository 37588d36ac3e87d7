//! Qwen3 with a mixture of experts in place of most or all feed-forward layers.

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::nn::Linear;
use mlx_rs::prelude::*;
use serde_json::json;

use super::{Built, Family, Gguf, qwen2};
use crate::cache::Memory;
use crate::config::{Config, MAX_LAYERS, MAX_WIDTH};
use crate::decoder::Pass;
use crate::files::Object;
use crate::layers::recipe::{
    BlockRecipe, FeedForwardRecipe, Fusable, Matrix, MixerRecipe, MixtureRecipe,
};
use crate::layers::{
    Attention, Block, Experts, Mlp, Norm, Settings, Transformer, linear, stack_experts, top_k,
};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 4,
    "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts_per_tok": 8
}"#;

pub(super) const FAMILY: Family =
    Family { gguf: Some(GGUF), ..Family::new(&["qwen3_moe"], DEFAULTS, build) };

const GGUF: Gguf = Gguf {
    settings: &[
        ("expert_count", "num_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
    ],
    adjust: infer_as_llama_cpp,
    ..Gguf::new("qwen3moe")
};

fn infer_as_llama_cpp(settings: &mut Object) {
    let number = |key| settings.get(key)?.as_i64();
    let share = || number("intermediate_size")?.checked_div(number("num_experts_per_tok")?);
    let width = json!(share());
    settings.entry("moe_intermediate_size").or_insert(width);
    settings.insert("norm_topk_prob".into(), json!(true));
}

fn build(config: &Config) -> Result<Built> {
    let fields = config.fields();
    let mut settings = Settings::read(config, &["num_experts", "num_local_experts"])?;
    settings.has_head_norms = true;
    settings.slide(fields, qwen2::window(fields)?, |_| true)?;

    let key = fields.first_present(&["num_experts", "num_local_experts"]);
    let (count, top_k) = Experts::counts(fields, key, "num_experts_per_tok")?;
    let width = fields.size("moe_intermediate_size", MAX_WIDTH)?;
    let normalizes = fields.flag("norm_topk_prob")?.unwrap_or(false);
    let step = fields.integer("decoder_sparse_step", 1, MAX_LAYERS)?.unwrap_or(1);
    let dense_layers = fields.integers("mlp_only_layers", 0, MAX_LAYERS)?.unwrap_or_default();

    let hidden_size = config.hidden_size;
    let mut built = Built::transformer(config, &settings, |settings, layer| {
        let number = layer as i32;
        let mlp = if dense_layers.contains(&number) || (number + 1) % step != 0 {
            FeedForward::Dense(Box::new(Mlp::new(settings, settings.intermediate_size)?))
        } else {
            FeedForward::Sparse(Box::new(Mixture {
                gate: linear(hidden_size, count, false)?,
                switch_mlp: Experts::new(count, hidden_size, width, settings.activation)?,
                top_k,
                normalizes,
            }))
        };
        Ok(MoeBlock {
            input_layernorm: settings.norm(hidden_size)?,
            self_attn: Attention::new(settings, layer)?,
            post_attention_layernorm: settings.norm(hidden_size)?,
            mlp,
        })
    })?;
    built.for_mlx_lm.extend([
        ("num_experts".into(), json!(count)),
        ("norm_topk_prob".into(), json!(normalizes)),
        ("decoder_sparse_step".into(), json!(step)),
        ("mlp_only_layers".into(), json!(dense_layers)),
    ]);
    Ok(built)
}

#[derive(Clone, Debug, Tree)]
pub(super) struct MoeBlock {
    input_layernorm: Norm,
    self_attn: Attention,
    post_attention_layernorm: Norm,
    mlp: FeedForward,
}

#[derive(Clone, Debug, Tree)]
enum FeedForward {
    Dense(Box<Mlp>),
    Sparse(Box<Mixture>),
}

/// Experts that are chosen, and weighted, by the softmax of a router.
#[derive(Clone, Debug, Tree)]
pub(super) struct Mixture {
    pub gate: Linear,
    pub switch_mlp: Experts,
    pub top_k: i32,
    /// Whether the chosen experts' weights are scaled to add up to one.
    pub normalizes: bool,
}

impl Mixture {
    pub fn forward(&self, x: &Array) -> Result<Array> {
        let chances = self.gate.forward(x)?.astype(Dtype::Float32)?.softmax(-1)?;
        let chosen = top_k(&chances, self.top_k)?;
        let mut weights = chances.take_along_axis(&chosen, -1)?;
        if self.normalizes {
            weights = (&weights / weights.sum(keepdims(-1)))?;
        }
        self.switch_mlp.forward(x, &chosen, &weights)
    }

    pub fn recipe(&self) -> Option<MixtureRecipe<'_>> {
        let Self { gate, switch_mlp, top_k, normalizes } = self;
        let (router, experts) = (Matrix::of(gate)?, switch_mlp.recipe()?);
        Some(MixtureRecipe {
            router,
            experts,
            top_k: *top_k,
            normalizes: *normalizes,
            shared: None,
        })
    }

    pub fn stack(tensors: &mut Weights) -> Result<()> {
        let names = ["gate_proj", "up_proj", "down_proj"].map(|name| (name, name));
        stack_experts(tensors, ["mlp.experts", "mlp.switch_mlp"], &names)
    }
}

impl Block for MoeBlock {
    fn memory(&self) -> Memory {
        self.self_attn.memory()
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let x = (x + self.self_attn.forward(&self.input_layernorm.forward(x)?, pass))?;
        let normed = self.post_attention_layernorm.forward(&x)?;
        x + match &self.mlp {
            FeedForward::Dense(mlp) => mlp.forward(&normed),
            FeedForward::Sparse(mixture) => mixture.forward(&normed),
        }
    }

    fn convert(_: &Transformer<Self>, tensors: &mut Weights, _: &Checkpoint) -> Result<()> {
        Mixture::stack(tensors)
    }

    fn is_tunable(path: &str) -> bool {
        !path.ends_with(".mlp.gate")
    }
}

impl Fusable for MoeBlock {
    fn recipe(&self) -> Option<BlockRecipe<'_>> {
        let Self { input_layernorm, self_attn, post_attention_layernorm, mlp } = self;
        Some(BlockRecipe {
            input_norms: [input_layernorm, post_attention_layernorm],
            mixer: MixerRecipe::Attention(self_attn.recipe()?),
            feed_forward: match mlp {
                FeedForward::Dense(mlp) => FeedForwardRecipe::Dense(mlp.recipe()?),
                FeedForward::Sparse(mixture) => FeedForwardRecipe::Sparse(mixture.recipe()?),
            },
            output_norms: None,
        })
    }
}
