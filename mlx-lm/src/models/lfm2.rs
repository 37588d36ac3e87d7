//! LFM2: a short, gated convolution in most blocks, and attention in the others.

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::nn::{self, Linear};
use mlx_rs::prelude::*;
use mlx_rs::tree::{Visitor, VisitorMut};
use serde_json::{Value, json};

use super::{Built, Family};
use crate::cache::Memory;
use crate::config::{Config, MAX_LAYERS, MAX_WIDTH};
use crate::decoder::Pass;
use crate::error::ensure;
use crate::fields::Fields;
use crate::files::Object;
use crate::layers::{Attention, Block, Norm, Settings, ShortConv, Transformer, linear};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 128000, "vocab_size": 65536, "hidden_size": 2560,
    "intermediate_size": 12288, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": true,
    "conv_bias": false, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true,
    "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256
}"#;

pub(super) const FAMILY: Family =
    Family { respell, ..Family::new(&["lfm2", "lfm2_vl"], DEFAULTS, build) };

const FULL: &str = "full_attention";
const CONV: &str = "conv";

/// The published keys overrule those of transformers.
fn respell(file: &mut Object) -> Result<()> {
    if let Some(is_tied) = Fields(file).flag("tie_embedding")? {
        file.insert("tie_word_embeddings".into(), is_tied.into());
    }
    if let Some(width) = Fields(file).integer("block_ff_dim", 1, MAX_WIDTH)? {
        file.insert("intermediate_size".into(), width.into());
    }
    Ok(())
}

fn build(config: &Config) -> Result<Built> {
    let (fields, hidden_size) = (config.fields(), config.hidden_size);
    let mut settings = Settings { has_head_norms: true, ..Settings::read(config, &[])? };
    settings.norm_eps = fields.positive("norm_eps")?.unwrap_or(1e-5);
    settings.intermediate_size = adjusted_width(fields, settings.intermediate_size)?;
    for key in ["block_use_swiglu", "use_pos_enc"] {
        if fields.flag(key)? == Some(false) {
            return Err(fields.unsupported(key));
        }
    }
    let layers = 0..config.layer_count;
    let attending = match Settings::layer_types(fields, layers.len(), &[FULL, CONV])? {
        Some(types) => layers.clone().filter(|&layer| types[layer as usize] == FULL).collect(),
        None => {
            fields.integers("full_attn_idxs", 0, MAX_LAYERS)?.unwrap_or(layers.clone().collect())
        }
    };

    let width = settings.intermediate_size;
    let mut built = Built::transformer(config, &settings, |settings, layer| {
        let operator = if attending.contains(&(layer as i32)) {
            Operator::Attention { self_attn: Box::new(Renamed(Attention::new(settings, layer)?)) }
        } else {
            Operator::Conv { conv: Box::new(GatedConv::new(fields, hidden_size)?) }
        };
        Ok(LfmBlock {
            operator_norm: settings.norm(hidden_size)?,
            operator,
            ffn_norm: settings.norm(hidden_size)?,
            gate_proj: linear(hidden_size, width, false)?,
            up_proj: linear(hidden_size, width, false)?,
            down_proj: linear(width, hidden_size, false)?,
        })
    })?;
    let types = layers.map(|layer| if attending.contains(&layer) { FULL } else { CONV });
    built.for_mlx_lm.extend([
        ("layer_types".into(), types.collect::<Value>()),
        ("full_attn_idxs".into(), json!(attending)),
        ("block_dim".into(), json!(hidden_size)),
        ("block_ff_dim".into(), json!(width)),
        ("block_auto_adjust_ff_dim".into(), json!(false)),
    ]);
    Ok(built)
}

/// The feed-forward layer's width. Most files state that of a layer without a gate.
fn adjusted_width(fields: Fields, stated: i32) -> Result<i32> {
    if fields.flag("block_auto_adjust_ff_dim")? != Some(true) {
        return Ok(stated);
    }
    let mut width = f64::from(2 * stated / 3);
    if let Some(factor) = fields.positive("block_ffn_dim_multiplier")? {
        let unit = f64::from(fields.size("block_multiple_of", MAX_WIDTH)?);
        width = ((factor * width).floor() / unit).ceil() * unit;
    }
    ensure!(
        (1.0..=MAX_WIDTH.into()).contains(&width),
        InvalidFile,
        "\"block_auto_adjust_ff_dim\" gives a width of {width}, not from 1 to {MAX_WIDTH}"
    );
    Ok(width as i32)
}

#[derive(Clone, Debug, Tree)]
struct LfmBlock {
    operator_norm: Norm,
    #[tree(flatten)]
    operator: Operator,
    ffn_norm: Norm,
    #[tree(rename = "feed_forward.w1")]
    gate_proj: Linear,
    #[tree(rename = "feed_forward.w3")]
    up_proj: Linear,
    #[tree(rename = "feed_forward.w2")]
    down_proj: Linear,
}

#[derive(Clone, Debug, Tree)]
enum Operator {
    Attention { self_attn: Box<Renamed> },
    Conv { conv: Box<GatedConv> },
}

/// [`Attention`] under this family's paths.
#[derive(Clone, Debug)]
struct Renamed(Attention);

macro_rules! visit_renamed {
    ($visitor:ident, $attention:expr) => {
        let Attention { q_proj, k_proj, v_proj, o_proj, q_norm, k_norm, rope, .. } = $attention;
        $visitor.child("q_proj", q_proj);
        $visitor.child("k_proj", k_proj);
        $visitor.child("v_proj", v_proj);
        $visitor.child("out_proj", o_proj);
        $visitor.child("q_layernorm", q_norm);
        $visitor.child("k_layernorm", k_norm);
        $visitor.child("rope", rope);
    };
}

impl Tree for Renamed {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visit_renamed!(visitor, &self.0);
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) {
        visit_renamed!(visitor, &mut self.0);
    }
}

#[derive(Clone, Debug, Tree)]
struct GatedConv {
    /// It gives the gate of the input, that of the output, and the input.
    in_proj: Linear,
    conv: ShortConv,
    out_proj: Linear,
}

impl GatedConv {
    fn new(fields: Fields, size: i32) -> Result<Self> {
        let has_bias = fields.flag("conv_bias")?.unwrap_or(false);
        Ok(Self {
            in_proj: linear(size, 3 * size, has_bias)?,
            conv: ShortConv::new(fields, "conv_L_cache", size, has_bias)?,
            out_proj: linear(size, size, has_bias)?,
        })
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let parts = self.in_proj.forward(x)?.split(3, -1)?;
        let mixed = pass.recur(|before, pass| {
            let inputs = before.as_ref().map(|[inputs]| inputs);
            let (mixed, inputs) = self.conv.forward(&(&parts[0] * &parts[2])?, inputs, pass)?;
            Ok((mixed, [inputs]))
        })?;
        self.out_proj.forward(&(mixed * &parts[1])?)
    }
}

impl Block for LfmBlock {
    const PATHS: [&str; 3] = ["model.embed_tokens", "model.layers", "model.embedding_norm"];

    fn memory(&self) -> Memory {
        match self.operator {
            Operator::Attention { .. } => Memory::Attention,
            Operator::Conv { .. } => Memory::Recurrent,
        }
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let normed = self.operator_norm.forward(x)?;
        let mixed = match &self.operator {
            Operator::Attention { self_attn } => self_attn.0.forward(&normed, pass)?,
            Operator::Conv { conv } => conv.forward(&normed, pass)?,
        };
        let x = (x + mixed)?;
        let normed = self.ffn_norm.forward(&x)?;
        let inner = nn::swiglu(&self.gate_proj.forward(&normed)?, &self.up_proj.forward(&normed)?)?;
        x + self.down_proj.forward(&inner)
    }

    fn convert(_: &Transformer<Self>, tensors: &mut Weights, _: &Checkpoint) -> Result<()> {
        ShortConv::convert(tensors, ".conv.conv.weight")
    }
}
