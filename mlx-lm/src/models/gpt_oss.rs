//! gpt-oss: attention with sinks, and experts that are published in MXFP4.

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::nn::{AttentionOptions, Linear, SwitchLinear};
use mlx_rs::prelude::*;
use serde_json::json;

use super::{Built, Family};
use crate::cache::Memory;
use crate::config::Config;
use crate::decoder::Pass;
use crate::error::ensure;
use crate::layers::{
    Attention, Block, Experts, Norm, Settings, Transformer, linear, placeholder, top_k,
};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 131072, "sliding_window": 128, "head_dim": 64,
    "num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 2880,
    "num_experts_per_tok": 4, "attention_bias": true, "rms_norm_eps": 1e-5, "rope_theta": 150000
}"#;

pub(super) const FAMILY: Family = Family::new(&["gpt_oss"], DEFAULTS, build);

fn build(config: &Config) -> Result<Built> {
    let config = &with_default_rope(config);
    let fields = config.fields();
    let count_keys = ["num_local_experts", "num_experts"];
    let mut settings = Settings::read(config, &count_keys)?;
    settings.slide(fields, Settings::stated_window(fields)?, |layer| layer % 2 == 0)?;

    let (count, top_k) =
        Experts::counts(fields, fields.first_present(&count_keys), "num_experts_per_tok")?;
    let alpha = fields.positive("swiglu_alpha")?.unwrap_or(1.702);
    let limit = fields.positive("swiglu_limit")?.unwrap_or(7.0);

    let Settings { hidden_size, intermediate_size: width, heads, .. } = settings;
    let stack = |input, output| {
        let bias = placeholder([count, output])?;
        SwitchLinear::from_parts(placeholder([count, output, input])?, Some(bias))
    };
    let mut built = Built::transformer(config, &settings, |settings, layer| {
        let experts = ClampedExperts {
            gate_proj: stack(hidden_size, width)?,
            up_proj: stack(hidden_size, width)?,
            down_proj: stack(width, hidden_size)?,
            alpha,
            limit,
        };
        Ok(GptOssBlock {
            input_layernorm: settings.norm(hidden_size)?,
            self_attn: SinkAttention {
                attention: Attention::new(settings, layer)?,
                sinks: placeholder([heads])?,
            },
            post_attention_layernorm: settings.norm(hidden_size)?,
            mlp: Mixture { router: linear(hidden_size, count, true)?, experts, top_k },
        })
    })?;
    // Here a null would stand for the default YaRN.
    let scaling = settings.rope.scaling().map_or(json!({"rope_type": "default"}), Into::into);
    built
        .for_mlx_lm
        .extend([("num_local_experts".into(), json!(count)), ("rope_scaling".into(), scaling)]);
    Ok(built)
}

/// This cannot be among the defaults, where it would overrule a file's `rope_parameters`.
fn with_default_rope(config: &Config) -> Config {
    let mut config = config.clone();
    if ["rope_parameters", "rope_scaling"].iter().all(|key| config.fields().get(key).is_none()) {
        let yarn = json!({
            "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096,
            "truncate": false,
        });
        config.settings.insert("rope_scaling".into(), yarn);
    }
    config
}

#[derive(Clone, Debug, Tree)]
struct GptOssBlock {
    input_layernorm: Norm,
    self_attn: SinkAttention,
    post_attention_layernorm: Norm,
    mlp: Mixture,
}

#[derive(Clone, Debug, Tree)]
struct SinkAttention {
    #[tree(flatten)]
    attention: Attention,
    sinks: Array,
}

impl SinkAttention {
    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let Self { attention, sinks } = self;
        let queries = attention.rotated(&attention.q_proj.forward(x)?, None, pass)?;
        let options = AttentionOptions::new().sinks(sinks);
        attention.o_proj.forward(&attention.attend(&queries, x, options, pass)?)
    }
}

#[derive(Clone, Debug, Tree)]
struct Mixture {
    router: Linear,
    experts: ClampedExperts,
    top_k: i32,
}

impl Mixture {
    fn forward(&self, x: &Array) -> Result<Array> {
        let scores = self.router.forward(x)?.astype(Dtype::Float32)?;
        let chosen = top_k(&scores, self.top_k)?;
        let weights = scores.take_along_axis(&chosen, -1)?.softmax(-1)?;
        let outputs = self.experts.forward(&x.expand_dims(-2)?, &chosen)?;
        (&outputs * weights.astype(outputs.dtype())?.expand_dims(-1))?.sum(-2)
    }
}

/// Experts with biases, and a SwiGLU whose two inputs are clamped.
#[derive(Clone, Debug, Tree)]
struct ClampedExperts {
    gate_proj: SwitchLinear,
    up_proj: SwitchLinear,
    down_proj: SwitchLinear,
    /// The steepness of the sigmoid.
    alpha: f64,
    limit: f64,
}

impl ClampedExperts {
    fn forward(&self, x: &Array, chosen: &Array) -> Result<Array> {
        let gate = self.gate_proj.forward(x, chosen)?.minimum(self.limit)?;
        let up = self.up_proj.forward(x, chosen)?.minimum(self.limit)?.maximum(-self.limit)?;
        let gate = (&gate * (&gate * self.alpha)?.sigmoid())?;
        self.down_proj.forward(&(gate * (up + 1.0))?, chosen)
    }
}

impl Block for GptOssBlock {
    fn memory(&self) -> Memory {
        self.self_attn.attention.memory()
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let x = (x + self.self_attn.forward(&self.input_layernorm.forward(x)?, pass))?;
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)
    }

    fn convert(_: &Transformer<Self>, tensors: &mut Weights, _: &Checkpoint) -> Result<()> {
        for name in Vec::from_iter(tensors.keys().cloned()) {
            convert_experts(tensors, &name).map_err(|error| error.context(&name))?;
        }
        Ok(())
    }

    fn is_tunable(path: &str) -> bool {
        !path.ends_with(".mlp.router")
    }
}

/// If `name` is one of transformers' tensors of experts, replaces it with mlx-lm's.
fn convert_experts(tensors: &mut Weights, name: &str) -> Result<()> {
    let Some((experts, last)) = name.rsplit_once('.') else { return Ok(()) };
    let Some((layer @ ("gate_up" | "down"), suffix)) = last.split_once("_proj") else {
        return Ok(());
    };
    let stored = &tensors[name];
    let (part, tensor) = match (suffix, stored.shape(), stored.dtype()) {
        ("", [_, _, _], _) => ("weight", stored.swapaxes(1, 2)?),
        ("_bias", [_, _], _) => ("bias", stored.clone()),
        // A block is 32 codes, in the order that MLX packs them.
        ("_blocks", [_, _, _, 16], Dtype::Uint8) => {
            ("weight", stored.flatten(2, 3)?.view(Dtype::Uint32)?)
        }
        ("_scales", [_, _, _], Dtype::Uint8) => ("scales", stored.clone()),
        // Loading reports it as unexpected.
        _ => return Ok(()),
    };
    let layers = if layer == "down" {
        vec![("down_proj", tensor)]
    } else {
        let outputs = tensor.dim(1)?;
        ensure!(outputs % 2 == 0, InvalidFile, "{outputs} outputs are not pairs of gate and up");
        let pairs = tensor.unflatten(1, [outputs / 2, 2])?;
        vec![("gate_proj", pairs.get((.., .., 0))?), ("up_proj", pairs.get((.., .., 1))?)]
    };
    tensors.remove(name);
    for (layer, tensor) in layers {
        let path = format!("{experts}.{layer}.{part}");
        ensure!(!tensors.contains_key(&path), InvalidFile, "{path} is stored in two forms");
        tensors.insert(path, tensor);
    }
    Ok(())
}
