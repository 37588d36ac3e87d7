//! Ministral 3: Mistral with queries that grow with the logarithm of their position.

use mlx_rs::nn::AttentionOptions;
use mlx_rs::prelude::*;
use serde_json::json;

use super::{Built, Family, mistral};
use crate::cache::Memory;
use crate::config::{Config, MAX_POSITIONS};
use crate::decoder::Pass;
use crate::fields::Fields;
use crate::files;
use crate::layers::{Attention, Block, Mlp, Norm, Settings};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128,
    "rms_norm_eps": 1e-5
}"#;

/// It is not among `DEFAULTS`, because a file that has `rope_scaling` takes none of it.
const DEFAULT_ROPE: &str = r#"{
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
    "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1
}"#;

const BETA: &str = "llama_4_scaling_beta";
const PERIOD: &str = "original_max_position_embeddings";

pub(super) const FAMILY: Family =
    Family { prefers_stored_head: true, ..Family::new(&["ministral3"], DEFAULTS, build) };

fn build(config: &Config) -> Result<Built> {
    let mut config = config.clone();
    if ["rope_parameters", "rope_scaling"].iter().all(|key| config.fields().get(key).is_none()) {
        config.settings.insert("rope_parameters".into(), files::parse_object(DEFAULT_ROPE)?.into());
    }
    // transformers copies `max_position_embeddings` into RoPE's settings, and never reads it there.
    let implements = [BETA, "mscale", "mscale_all_dim", "max_position_embeddings"];
    let mut settings = Settings::read(&config, &implements)?;
    mistral::slide_every_layer(&mut settings, config.fields())?;

    let mut rope = settings.rope.settings.clone();
    let beta = Fields(&rope).zero_or_positive(BETA)?;
    Fields(&rope).zero_or_positive("mscale")?;
    Fields(&rope).zero_or_positive("mscale_all_dim")?;
    let period = Fields(&rope).integer(PERIOD, 1, MAX_POSITIONS)?;
    let period = period.unwrap_or(config.max_position_embeddings);

    let mut built = Built::transformer(&config, &settings, |settings, layer| {
        Ok(MinistralBlock {
            input_layernorm: settings.norm(settings.hidden_size)?,
            self_attn: Attention::new(settings, layer)?,
            post_attention_layernorm: settings.norm(settings.hidden_size)?,
            mlp: Mlp::new(settings, settings.intermediate_size)?,
            beta,
            period,
        })
    })?;
    rope.extend([(BETA.into(), json!(beta)), (PERIOD.into(), json!(period))]);
    built.for_mlx_lm.insert("rope_parameters".into(), rope.into());
    Ok(built)
}

#[derive(Clone, Debug, Tree)]
struct MinistralBlock {
    input_layernorm: Norm,
    self_attn: Attention,
    post_attention_layernorm: Norm,
    mlp: Mlp,
    /// A query is multiplied by `1 + beta · ln(1 + floor(position / period))`.
    beta: f64,
    period: i32,
}

impl MinistralBlock {
    fn attend(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let attention = &self.self_attn;
        let mut queries = attention.rotated(&attention.q_proj.forward(x)?, None, pass)?;
        // Most texts end within the first period, where every gain is 1.
        if self.beta > 0.0 && pass.lengths().iter().any(|&length| length > self.period) {
            let periods = pass.positions()?.floor_divide(self.period)?.astype(Dtype::Float32)?;
            let gains = ((periods.log1p()? * self.beta)? + 1.0)?.astype(queries.dtype())?;
            queries = (queries * gains.reshape([-1, 1, x.dim(1)?, 1]))?;
        }
        attention.o_proj.forward(&attention.attend(&queries, x, AttentionOptions::new(), pass)?)
    }
}

impl Block for MinistralBlock {
    fn memory(&self) -> Memory {
        self.self_attn.memory()
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let x = (x + self.attend(&self.input_layernorm.forward(x)?, pass))?;
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)
    }
}
