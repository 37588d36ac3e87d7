//! Phi-3 and Phi-4: Llama with joined projections, and with a RoPE that may turn only part of a
//! head, and may depend on the length of the text.

use mlx_rs::nn::{Activation, Linear};
use mlx_rs::prelude::*;
use serde_json::{Value, json};

use super::{Built, Family, mistral};
use crate::cache::Memory;
use crate::config::{Config, MAX_POSITIONS};
use crate::decoder::Pass;
use crate::fields::Fields;
use crate::layers::{Block, LongRope, Norm, Settings, linear, merge_heads, split_heads};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5
}"#;

const PART: &str = "partial_rotary_factor";

pub(super) const FAMILY: Family = Family::new(&["phi3"], DEFAULTS, build);

fn build(config: &Config) -> Result<Built> {
    let config = with_longrope_named(config);
    let fields = config.fields();
    for key in ["attention_bias", "mlp_bias", "lm_head_bias"] {
        if fields.flag(key)? == Some(true) {
            return Err(fields.unsupported(key));
        }
    }
    fields.integer("original_max_position_embeddings", 2, MAX_POSITIONS)?;
    let mut settings = Settings::read(&config, &[PART, "longrope", "short_factor", "long_factor"])?;
    mistral::slide_every_layer(&mut settings, fields)?;
    let stated = Fields(&settings.rope.settings);
    if !matches!(stated.text("rope_type")?, None | Some("default" | "longrope")) {
        return Err(stated.unsupported("rope_type"));
    }

    let rope = LongRope::new(&settings.rope, settings.interleaved_rope)?;
    let mut built = Built::transformer(&config, &settings, |settings, layer| {
        let Settings { hidden_size, intermediate_size, activation, .. } = *settings;
        Ok(PhiBlock {
            input_layernorm: settings.norm(hidden_size)?,
            self_attn: JoinedAttention::new(settings, layer, rope.clone())?,
            post_attention_layernorm: settings.norm(hidden_size)?,
            mlp: JoinedMlp {
                gate_up_proj: linear(hidden_size, 2 * intermediate_size, false)?,
                down_proj: linear(intermediate_size, hidden_size, false)?,
                activation,
            },
        })
    })?;
    built.length_threshold = rope.threshold();
    if let Some(Value::Object(scaling)) = built.for_mlx_lm.get_mut("rope_scaling") {
        scaling.insert("type".into(), json!("longrope"));
    }
    built.for_mlx_lm.extend(stated.get(PART).map(|part| (PART.into(), part.clone())));
    Ok(built)
}

/// The first files called LongRoPE `su` or `yarn`.
fn with_longrope_named(config: &Config) -> Config {
    let mut config = config.clone();
    for key in ["rope_parameters", "rope_scaling"] {
        let Some(Value::Object(rope)) = config.settings.get_mut(key) else { continue };
        let name = Fields(rope).get("rope_type").or(rope.get("type"));
        if name.is_some_and(|name| name == "su" || name == "yarn") {
            rope.insert("rope_type".into(), json!("longrope"));
        }
    }
    config
}

#[derive(Clone, Debug, Tree)]
struct PhiBlock {
    input_layernorm: Norm,
    self_attn: JoinedAttention,
    post_attention_layernorm: Norm,
    mlp: JoinedMlp,
}

impl Block for PhiBlock {
    fn memory(&self) -> Memory {
        self.self_attn.window.map_or(Memory::Attention, Memory::Window)
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let x = (x + self.self_attn.forward(&self.input_layernorm.forward(x)?, pass))?;
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)
    }
}

#[derive(Clone, Debug, Tree)]
struct JoinedAttention {
    /// The heads of the queries, then those of the keys, then those of the values.
    qkv_proj: Linear,
    o_proj: Linear,
    rope: LongRope,
    heads: i32,
    kv_heads: i32,
    head_dim: i32,
    scale: f32,
    window: Option<i32>,
}

impl JoinedAttention {
    fn new(settings: &Settings, layer: usize, rope: LongRope) -> Result<Self> {
        let Settings { hidden_size, heads, kv_heads, head_dim, .. } = *settings;
        Ok(Self {
            qkv_proj: linear(hidden_size, (heads + 2 * kv_heads) * head_dim, false)?,
            o_proj: linear(heads * head_dim, hidden_size, false)?,
            scale: (rope.score_gain() / settings.query_pre_attn_scalar.sqrt()) as f32,
            rope,
            heads,
            kv_heads,
            head_dim,
            window: settings.window_of(layer),
        })
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let all = split_heads(&self.qkv_proj.forward(x)?, self.head_dim)?.swapaxes(1, 2)?;
        let (first_key, first_value) = (self.heads, self.heads + self.kv_heads);
        let queries = self.rope.queries(&all.get((.., ..first_key))?, pass)?;
        let keys = self.rope.keys(&all.get((.., first_key..first_value))?, pass)?;
        let attended =
            pass.attend(&queries, keys, all.get((.., first_value..))?, self.scale, ())?;
        self.o_proj.forward(&merge_heads(&attended)?)
    }
}

#[derive(Clone, Debug, Tree)]
struct JoinedMlp {
    gate_up_proj: Linear,
    down_proj: Linear,
    activation: Activation,
}

impl JoinedMlp {
    fn forward(&self, x: &Array) -> Result<Array> {
        let halves = self.gate_up_proj.forward(x)?.split(2, -1)?;
        self.down_proj.forward(&(self.activation.forward(&halves[0])? * &halves[1])?)
    }
}
