//! Qwen3.5: Gated DeltaNet in most blocks, and gated attention in the others.
//!
//! The paths and the weights are those of mlx-lm, which nests the model in `language_model`, and
//! stores each norm's whole gain where transformers stores it less one.

use std::panic::{RefUnwindSafe, UnwindSafe};

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::nn::AttentionOptions;
use mlx_rs::prelude::*;
use serde_json::{Value, json};

use super::{Built, Family};
use crate::cache::Memory;
use crate::config::{Config, MAX_LAYERS};
use crate::decoder::Pass;
use crate::error::ensure;
use crate::fields::Fields;
use crate::layers::recipe::{
    AttentionRecipe, BlockRecipe, FeedForwardRecipe, Fusable, MixerRecipe,
};
use crate::layers::{
    Attention, Block, DeltaNet, Mlp, Norm, Settings, ShortConv, Transformer, linear, split_heads,
};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 32768, "vocab_size": 248320, "hidden_size": 4096,
    "intermediate_size": 12288, "num_hidden_layers": 32, "num_attention_heads": 16,
    "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32
}"#;

pub(super) const FAMILY: Family = Family::new(&["qwen3_5", "qwen3_5_text"], DEFAULTS, build);

const FULL: &str = "full_attention";
const LINEAR: &str = "linear_attention";
const PART: &str = "partial_rotary_factor";
const CONV: &str = ".conv1d.weight";
/// All the norms but DeltaNet's own.
const ZERO_CENTERED: [&str; 4] =
    ["_layernorm.weight", ".q_norm.weight", ".k_norm.weight", ".model.norm.weight"];

fn build(config: &Config) -> Result<Built> {
    hybrid(config, &[], |settings| Mlp::new(settings, settings.intermediate_size))
}

/// What the dense models share with those that have experts.
pub(super) fn hybrid<F: FeedForward>(
    config: &Config,
    implements: &[&str],
    mlp: impl Fn(&Settings) -> Result<F>,
) -> Result<Built> {
    let fields = config.fields();
    // A token of text has the same position on all three of M-RoPE's axes.
    let implements = [implements, &[PART, "mrope_section", "mrope_interleaved"]].concat();
    let settings = Settings { has_head_norms: true, ..Settings::read(config, &implements)? };
    if fields.flag("attn_output_gate")? == Some(false) {
        return Err(fields.unsupported("attn_output_gate"));
    }
    if !matches!(fields.text("output_gate_type")?, None | Some("silu" | "swish")) {
        return Err(fields.unsupported("output_gate_type"));
    }
    let attends = attending_layers(fields, config.layer_count())?;

    let mut built = Built::transformer(config, &settings, |settings, layer| {
        let mixer = match attends[layer] {
            true => Mixer::Full { self_attn: Box::new(GatedAttention::new(settings, layer)?) },
            false => Mixer::Linear { linear_attn: Box::new(DeltaNet::new(settings, fields)?) },
        };
        Ok(HybridBlock {
            input_layernorm: settings.norm(config.hidden_size)?,
            mixer,
            post_attention_layernorm: settings.norm(config.hidden_size)?,
            mlp: mlp(settings)?,
        })
    })?;
    let mut rope = settings.rope.settings.clone();
    rope.entry(PART).or_insert(json!(fields.positive(PART)?.unwrap_or(1.0)));
    let first_full = attends.iter().position(|&attends| attends).unwrap_or(attends.len());
    let types: Value = attends.iter().map(|&attends| if attends { FULL } else { LINEAR }).collect();
    built.for_mlx_lm.extend([
        ("rope_parameters".into(), rope.into()),
        ("full_attention_interval".into(), json!(first_full + 1)),
        ("layer_types".into(), types),
    ]);
    Ok(built)
}

/// For each layer, whether it has attention and not DeltaNet.
fn attending_layers(fields: Fields, count: usize) -> Result<Vec<bool>> {
    let attends: Vec<_> = match Settings::layer_types(fields, count, &[FULL, LINEAR])? {
        Some(types) => types.into_iter().map(|name| name == FULL).collect(),
        None => {
            let interval = fields.integer("full_attention_interval", 2, MAX_LAYERS)?.unwrap_or(4);
            (1..=count as i32).map(|number| number % interval == 0).collect()
        }
    };
    // Only a convolution's layout tells which way the norms are stored.
    ensure!(attends.contains(&false), Unsupported, "\"layer_types\" has no {LINEAR:?}");
    Ok(attends)
}

pub(super) trait FeedForward:
    Tree + Clone + Send + Sync + UnwindSafe + RefUnwindSafe + 'static
{
    fn forward(&self, x: &Array) -> Result<Array>;

    fn recipe(&self) -> Option<FeedForwardRecipe<'_>>;

    fn convert(_: &mut Weights) -> Result<()> {
        Ok(())
    }

    fn is_tunable(_path: &str) -> bool {
        true
    }
}

impl FeedForward for Mlp {
    fn forward(&self, x: &Array) -> Result<Array> {
        Mlp::forward(self, x)
    }

    fn recipe(&self) -> Option<FeedForwardRecipe<'_>> {
        Mlp::recipe(self).map(FeedForwardRecipe::Dense)
    }
}

#[derive(Clone, Debug, Tree)]
pub(super) struct HybridBlock<F> {
    input_layernorm: Norm,
    #[tree(flatten)]
    mixer: Mixer,
    post_attention_layernorm: Norm,
    mlp: F,
}

#[derive(Clone, Debug, Tree)]
enum Mixer {
    Full { self_attn: Box<GatedAttention> },
    Linear { linear_attn: Box<DeltaNet> },
}

/// Attention whose `q_proj` gives each head a query, and then a gate for its output.
#[derive(Clone, Debug, Tree)]
struct GatedAttention {
    #[tree(flatten)]
    attention: Attention,
    /// How many of a head's features turn.
    turning: i32,
    /// What YaRN multiplies those features' part of a score by.
    gain: f64,
}

impl GatedAttention {
    fn new(settings: &Settings, layer: usize) -> Result<Self> {
        let Settings { hidden_size, heads, head_dim, qkv_bias, .. } = *settings;
        let mut unscaled = settings.clone();
        unscaled.rope.magnitude = 1.0;
        let q_proj = linear(hidden_size, 2 * heads * head_dim, qkv_bias)?;
        Ok(Self {
            attention: Attention { q_proj, ..Attention::new(&unscaled, layer)? },
            turning: settings.rope.dims(),
            gain: settings.rope.magnitude.powi(2),
        })
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let Attention { q_proj, q_norm, o_proj, head_dim, .. } = &self.attention;
        let halves = split_heads(&q_proj.forward(x)?, 2 * head_dim)?.split(2, -1)?;
        let mut queries =
            self.attention.rotated(&halves[0].flatten(2, 3)?, q_norm.as_ref(), pass)?;
        if self.gain != 1.0 {
            let turns = ops::arange(0, *head_dim, 1, Dtype::Int32)?.less(self.turning)?;
            queries = ops::select(&turns, &(&queries * self.gain)?, &queries)?;
        }
        let attended = self.attention.attend(&queries, x, AttentionOptions::new(), pass)?;
        o_proj.forward(&(attended * halves[1].flatten(2, 3)?.sigmoid())?)
    }
}

impl<F: FeedForward> Block for HybridBlock<F> {
    const PATHS: [&str; 3] = [
        "language_model.model.embed_tokens",
        "language_model.model.layers",
        "language_model.model.norm",
    ];
    const HEAD: &str = "language_model.lm_head";

    fn memory(&self) -> Memory {
        match self.mixer {
            Mixer::Full { .. } => Memory::Attention,
            Mixer::Linear { .. } => Memory::Recurrent,
        }
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let normed = self.input_layernorm.forward(x)?;
        let mixed = match &self.mixer {
            Mixer::Full { self_attn } => self_attn.forward(&normed, pass)?,
            Mixer::Linear { linear_attn } => linear_attn.forward(&normed, pass)?,
        };
        let x = (x + mixed)?;
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)
    }

    fn rename(model: &Transformer<Self>, name: &str) -> Option<String> {
        match name.strip_prefix("model.").unwrap_or(name).split('.').next() {
            // `mtp` drafts further tokens, for speculative decoding.
            Some("mtp" | "visual") => None,
            // The loader compares a tied head with the embedding under this name.
            Some("lm_head") if model.lm_head.is_none() => Some(name.to_owned()),
            _ => Some(format!("language_model.{name}")),
        }
    }

    fn convert(_: &Transformer<Self>, tensors: &mut Weights, file: &Checkpoint) -> Result<()> {
        if ShortConv::is_from_pytorch(file, CONV) {
            ShortConv::convert(tensors, CONV)?;
            for (name, gain) in &mut *tensors {
                if ZERO_CENTERED.iter().any(|end| name.ends_with(end)) {
                    *gain = (&*gain + 1.0)?;
                }
            }
        }
        F::convert(tensors)
    }

    fn stays_f32(path: &str) -> bool {
        DeltaNet::stays_f32(path)
    }

    fn is_tunable(path: &str) -> bool {
        F::is_tunable(path)
    }
}

impl<F: FeedForward> Fusable for HybridBlock<F> {
    fn recipe(&self) -> Option<BlockRecipe<'_>> {
        let Self { input_layernorm, mixer, post_attention_layernorm, mlp } = self;
        let mixer = match mixer {
            Mixer::Linear { linear_attn } => MixerRecipe::DeltaNet(linear_attn.recipe()?),
            Mixer::Full { self_attn } => {
                // The attention's own RoPE says how many features turn.
                let GatedAttention { attention, turning: _, gain } = &**self_attn;
                let (plain, turning_gain) = (attention.recipe()?, *gain as f32);
                MixerRecipe::Attention(AttentionRecipe { is_gated: true, turning_gain, ..plain })
            }
        };
        let input_norms = [input_layernorm, post_attention_layernorm];
        Some(BlockRecipe { input_norms, mixer, feed_forward: mlp.recipe()?, output_norms: None })
    }
}
