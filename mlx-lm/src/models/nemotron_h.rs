//! Nemotron-H: each block is one layer, of Mamba-2, attention, a feed-forward layer or experts.

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::nn::{self, Linear, SwitchLinear};
use mlx_rs::prelude::*;
use serde_json::json;

use super::{Built, Family};
use crate::cache::Memory;
use crate::config::{Config, MAX_WIDTH};
use crate::decoder::Pass;
use crate::error::error;
use crate::fields::{Fields, missing};
use crate::files::Object;
use crate::layers::{
    Attention, Block, Experts, GroupedRouter, Mamba, Norm, Settings, ShortConv, Transformer,
    linear, placeholder, stack_experts,
};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 4096, "vocab_size": 131072, "hidden_size": 4096,
    "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 8,
    "head_dim": 128, "attention_bias": false, "mlp_bias": false, "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8,
    "conv_kernel": 4, "use_conv_bias": true, "use_bias": false, "n_routed_experts": 8,
    "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688, "n_group": 1, "topk_group": 1,
    "norm_topk_prob": true, "routed_scaling_factor": 1.0
}"#;

pub(super) const FAMILY: Family =
    Family { respell, ..Family::new(&["nemotron_h"], DEFAULTS, build) };

const PATTERN: &str = "hybrid_override_pattern";

/// Older keys, each with the one that it overrules.
const ALIASES: [(&str, &str); 5] = [
    ("mamba_n_groups", "n_groups"),
    ("mamba_d_conv", "conv_kernel"),
    ("mamba_dt_limit", "time_step_limit"),
    ("mamba_conv_bias", "use_conv_bias"),
    ("num_local_experts", "n_routed_experts"),
];

/// transformers 5 saves a list of the blocks' types in place of the pattern and its length.
fn respell(file: &mut Object) -> Result<()> {
    for (older, key) in ALIASES {
        if let Some(value) = Fields(file).get(older).cloned() {
            file.insert(key.into(), value);
        }
    }
    if let Some(size) = Fields(file).get("attention_head_dim").cloned() {
        file.entry("head_dim").or_insert(size);
    }
    let fields = Fields(file);
    let key = fields.first_present(&["layers_block_type", "layer_types"]);
    let letter = |name| match name {
        "linear_attention" | "mamba" => Ok('M'),
        "full_attention" | "attention" => Ok('*'),
        "mlp" => Ok('-'),
        "moe" => Ok('E'),
        _ => Err(error!(Unsupported, "{name:?} in \"{key}\" is not supported")),
    };
    let pattern = match fields.texts(key)? {
        Some(types) => types.into_iter().map(letter).collect::<Result<_>>()?,
        None => fields.text(PATTERN)?.ok_or_else(|| missing(PATTERN))?.to_owned(),
    };
    file.insert("num_hidden_layers".into(), json!(pattern.chars().count()));
    file.insert(PATTERN.into(), pattern.into());
    Ok(())
}

fn build(config: &Config) -> Result<Built> {
    let fields = config.fields();
    let mut settings = Settings::read(config, &["num_local_experts"])?;
    settings.norm_eps = fields.positive("layer_norm_epsilon")?.unwrap_or(1e-5);
    let window = Settings::stated_window(fields)?;
    for (key, is_asked) in [
        ("mlp_hidden_act", fields.text("mlp_hidden_act")?.is_some_and(|name| name != "relu2")),
        ("sliding_window", window.is_some_and(|window| window < settings.context_length)),
        ("attention_bias", settings.qkv_bias),
        ("rope_scaling", settings.rope.scaling().is_some()),
    ] {
        if is_asked {
            return Err(fields.unsupported(key));
        }
    }

    let pattern = fields.text(PATTERN)?.ok_or_else(|| missing(PATTERN))?;
    let mut built = Built::transformer(config, &settings, |settings, layer| {
        let mixer = match pattern.chars().nth(layer) {
            Some('M') => Mixer::Mamba(Box::new(Mamba::new(settings, fields)?)),
            // The Mamba layers already tell positions apart.
            Some('*') => Mixer::Attention(Box::new(Attention {
                rope: None,
                ..Attention::new(settings, layer)?
            })),
            Some('-') => {
                Mixer::Dense(Box::new(ReluMlp::new(settings, settings.intermediate_size)?))
            }
            Some('E') => Mixer::Sparse(Box::new(Mixture::new(settings, fields)?)),
            _ => return Err(fields.unsupported(PATTERN)),
        };
        Ok(NemotronBlock { norm: settings.norm(config.hidden_size)?, mixer })
    })?;
    built.for_mlx_lm.extend([
        (PATTERN.into(), json!(pattern)),
        ("mamba_proj_bias".into(), json!(fields.flag("use_bias")?.unwrap_or(false))),
        ("time_step_limit".into(), json!(Mamba::step_limits(fields)?)),
    ]);
    Ok(built)
}

#[derive(Clone, Debug, Tree)]
struct NemotronBlock {
    norm: Norm,
    mixer: Mixer,
}

#[derive(Clone, Debug, Tree)]
enum Mixer {
    Mamba(Box<Mamba>),
    Attention(Box<Attention>),
    Dense(Box<ReluMlp>),
    Sparse(Box<Mixture>),
}

/// A feed-forward layer with a squared ReLU and no gate.
#[derive(Clone, Debug, Tree)]
struct ReluMlp {
    up_proj: Linear,
    down_proj: Linear,
}

impl ReluMlp {
    fn new(settings: &Settings, width: i32) -> Result<Self> {
        let Settings { hidden_size, mlp_bias, .. } = *settings;
        Ok(Self {
            up_proj: linear(hidden_size, width, mlp_bias)?,
            down_proj: linear(width, hidden_size, mlp_bias)?,
        })
    }

    fn forward(&self, x: &Array) -> Result<Array> {
        self.down_proj.forward(&nn::relu2(&self.up_proj.forward(x)?)?)
    }
}

/// Experts like [`ReluMlp`], which may work in a narrower space, beside one that every token uses.
#[derive(Clone, Debug, Tree)]
struct Mixture {
    gate: GroupedRouter,
    fc1_latent_proj: Option<Linear>,
    #[tree(rename = "switch_mlp.fc1")]
    up_proj: SwitchLinear,
    #[tree(rename = "switch_mlp.fc2")]
    down_proj: SwitchLinear,
    fc2_latent_proj: Option<Linear>,
    shared_experts: ReluMlp,
}

impl Mixture {
    fn new(settings: &Settings, fields: Fields) -> Result<Self> {
        let Settings { hidden_size, mlp_bias, .. } = *settings;
        if fields.integer("n_shared_experts", 0, i32::MAX)? != Some(1) {
            return Err(fields.unsupported("n_shared_experts"));
        }
        let (count, top_k) = Experts::counts(fields, "n_routed_experts", "num_experts_per_tok")?;
        let width = fields.size("moe_intermediate_size", MAX_WIDTH)?;
        let shared_width = fields.size("moe_shared_expert_intermediate_size", MAX_WIDTH)?;
        let latent = fields.integer("moe_latent_size", 1, MAX_WIDTH)?;
        let stack =
            |input, output| SwitchLinear::from_parts(placeholder([count, output, input])?, None);
        Ok(Self {
            gate: GroupedRouter::new(fields, hidden_size, count, top_k)?,
            fc1_latent_proj: latent.map(|size| linear(hidden_size, size, mlp_bias)).transpose()?,
            up_proj: stack(latent.unwrap_or(hidden_size), width)?,
            down_proj: stack(width, latent.unwrap_or(hidden_size))?,
            fc2_latent_proj: latent.map(|size| linear(size, hidden_size, mlp_bias)).transpose()?,
            shared_experts: ReluMlp::new(settings, shared_width)?,
        })
    }

    fn forward(&self, x: &Array) -> Result<Array> {
        let through = |layer: &Option<Linear>, x: Array| match layer {
            Some(layer) => layer.forward(&x),
            None => Ok(x),
        };
        let (chosen, weights) = self.gate.forward(x)?;
        let latent = through(&self.fc1_latent_proj, x.clone())?.expand_dims(-2)?;
        let inner = nn::relu2(&self.up_proj.forward(&latent, &chosen)?)?;
        let outputs = self.down_proj.forward(&inner, &chosen)?;
        let mixed = (outputs * weights.astype(x.dtype())?.expand_dims(-1))?.sum(-2)?;
        through(&self.fc2_latent_proj, mixed)? + self.shared_experts.forward(x)
    }
}

impl Block for NemotronBlock {
    const PATHS: [&str; 3] = ["backbone.embeddings", "backbone.layers", "backbone.norm_f"];

    fn memory(&self) -> Memory {
        match self.mixer {
            Mixer::Mamba(_) => Memory::Recurrent,
            Mixer::Attention(_) => Memory::Attention,
            Mixer::Dense(_) | Mixer::Sparse(_) => Memory::None,
        }
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let normed = self.norm.forward(x)?;
        x + match &self.mixer {
            Mixer::Mamba(mamba) => mamba.forward(&normed, pass),
            Mixer::Attention(attention) => attention.forward(&normed, pass),
            Mixer::Dense(mlp) => mlp.forward(&normed),
            Mixer::Sparse(mixture) => mixture.forward(&normed),
        }
    }

    fn rename(_: &Transformer<Self>, name: &str) -> Option<String> {
        match name.split_once('.') {
            // `mtp` drafts further tokens, for speculative decoding.
            Some(("mtp", _)) => None,
            // Some versions of transformers 5 save it so.
            Some(("backbone", "embedding.weight")) => Some("backbone.embeddings.weight".into()),
            Some(("model", rest)) => Some(format!("backbone.{rest}")),
            _ => Some(name.to_owned()),
        }
    }

    fn convert(_: &Transformer<Self>, tensors: &mut Weights, _: &Checkpoint) -> Result<()> {
        ShortConv::convert(tensors, ".conv1d.weight")?;
        let names = [("up_proj", "fc1"), ("down_proj", "fc2")];
        stack_experts(tensors, ["mixer.experts", "mixer.switch_mlp"], &names)
    }

    fn stays_f32(path: &str) -> bool {
        Mamba::stays_f32(path) || path.contains(".mixer.gate.")
    }

    fn is_tunable(path: &str) -> bool {
        !path.ends_with(".mixer.gate")
    }
}
