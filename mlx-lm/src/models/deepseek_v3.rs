//! DeepSeek-V3: latent attention, and routed experts beside shared ones.

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::prelude::*;
use serde_json::json;

use super::{Built, Family, qwen3_moe};
use crate::cache::Memory;
use crate::config::{Config, MAX_HEADS, MAX_LAYERS, MAX_WIDTH};
use crate::decoder::{Decoder, Pass};
use crate::error::ensure;
use crate::fields::Fields;
use crate::layers::{
    Block, Experts, GroupedRouter, LatentAttention, Mlp, Norm, Settings, Transformer,
};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 4096, "intermediate_size": 18432, "num_attention_heads": 128,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "rope_interleave": true, "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
    "routed_scaling_factor": 2.5
}"#;

pub(super) const FAMILY: Family = Family::new(&["deepseek_v3"], DEFAULTS, build);

pub(super) fn build(config: &Config) -> Result<Built> {
    let (settings, fields) = (read_settings(config)?, config.fields());
    let is_dense = dense_layers(fields, config.layer_count())?;
    // The other spelling comes first, since the usual one has a default.
    let key = fields.first_present(&["num_local_experts", "n_routed_experts"]);
    let (count, top_k) = Experts::counts(fields, key, "num_experts_per_tok")?;
    let width = fields.size("moe_intermediate_size", MAX_WIDTH)?;
    let shared = fields.integer("n_shared_experts", 0, MAX_WIDTH / width)?.filter(|&n| n > 0);
    let key = fields.first_present(&["num_nextn_predict_layers", "num_mtp_layers"]);
    let prediction_layers = fields.integer(key, 0, MAX_LAYERS)?.unwrap_or(1) as usize;

    let hidden_size = config.hidden_size;
    let mut built = Built::transformer(config, &settings, |settings, layer| {
        let mlp = if is_dense[layer] {
            FeedForward::Dense(Box::new(Mlp::new(settings, settings.intermediate_size)?))
        } else {
            FeedForward::Sparse(Box::new(Mixture {
                gate: GroupedRouter::new(fields, hidden_size, count, top_k)?,
                switch_mlp: Experts::new(count, hidden_size, width, settings.activation)?,
                shared_experts: shared.map(|n| Mlp::new(settings, n * width)).transpose()?,
            }))
        };
        Ok(LatentBlock {
            input_layernorm: settings.norm(hidden_size)?,
            self_attn: LatentAttention::new(settings, fields)?,
            post_attention_layernorm: settings.norm(hidden_size)?,
            mlp,
            prediction_layers,
        })
    })?;
    let leading = is_dense.iter().take_while(|&&is_dense| is_dense).count();
    built.for_mlx_lm.extend([
        ("n_routed_experts".into(), json!(count)),
        ("n_shared_experts".into(), json!(shared)),
        ("first_k_dense_replace".into(), json!(leading)),
    ]);
    Ok(built)
}

/// The usual settings, with a `head_dim` that counts only the features that turn.
fn read_settings(config: &Config) -> Result<Settings> {
    const ROPE_DIM: &str = "qk_rope_head_dim";
    let (fields, mut config) = (config.fields(), config.clone());
    let rope_dim = fields.size(ROPE_DIM, MAX_HEADS)?;
    ensure!(rope_dim % 2 == 0, InvalidFile, "\"{ROPE_DIM}\" is {rope_dim}, not an even number");
    // The sparse attention of DeepSeek-V3.2, and the query scaling of Mistral Large 3.
    if let Some(key) = ["index_topk", "llama_4_scaling"].iter().find(|k| fields.get(k).is_some()) {
        return Err(fields.unsupported(key));
    }
    config.settings.insert("head_dim".into(), json!(rope_dim));
    let settings = Settings::read(&config, &["num_local_experts", "mscale", "mscale_all_dim"])?;
    let interleaved_rope = fields.flag("rope_interleave")?.unwrap_or(false);
    Ok(Settings { interleaved_rope, ..settings })
}

/// For each of `count` layers, whether it has no experts.
fn dense_layers(fields: Fields, count: usize) -> Result<Vec<bool>> {
    if fields.integer("moe_layer_freq", 1, MAX_LAYERS)?.is_some_and(|step| step != 1) {
        return Err(fields.unsupported("moe_layer_freq"));
    }
    let Some(types) = fields.texts("mlp_layer_types")? else {
        let leading = fields.integer("first_k_dense_replace", 0, MAX_LAYERS)?.unwrap_or(0);
        return Ok((0..count as i32).map(|layer| layer < leading).collect());
    };
    let found = types.len();
    ensure!(found == count, InvalidFile, "\"mlp_layer_types\" lists {found} of {count} layers");
    let is_dense = |name| match name {
        "dense" | "sparse" => Ok(name == "dense"),
        _ => Err(fields.unsupported("mlp_layer_types")),
    };
    types.into_iter().map(is_dense).collect()
}

#[derive(Clone, Debug, Tree)]
struct LatentBlock {
    input_layernorm: Norm,
    self_attn: LatentAttention,
    post_attention_layernorm: Norm,
    mlp: FeedForward,
    /// How many blocks a checkpoint may have after the last. They predict further tokens.
    prediction_layers: usize,
}

#[derive(Clone, Debug, Tree)]
enum FeedForward {
    Dense(Box<Mlp>),
    Sparse(Box<Mixture>),
}

#[derive(Clone, Debug, Tree)]
struct Mixture {
    gate: GroupedRouter,
    switch_mlp: Experts,
    shared_experts: Option<Mlp>,
}

impl Mixture {
    fn forward(&self, x: &Array) -> Result<Array> {
        let (chosen, weights) = self.gate.forward(x)?;
        let routed = self.switch_mlp.forward(x, &chosen, &weights)?;
        match &self.shared_experts {
            Some(shared) => routed + shared.forward(x),
            None => Ok(routed),
        }
    }
}

impl Block for LatentBlock {
    fn memory(&self) -> Memory {
        Memory::Attention
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let x = (x + self.self_attn.forward(&self.input_layernorm.forward(x)?, pass))?;
        let normed = self.post_attention_layernorm.forward(&x)?;
        x + match &self.mlp {
            FeedForward::Dense(mlp) => mlp.forward(&normed),
            FeedForward::Sparse(mixture) => mixture.forward(&normed),
        }
    }

    fn rename(model: &Transformer<Self>, name: &str) -> Option<String> {
        let count = model.layers.len();
        let unused = count..count + model.layers[0].prediction_layers;
        let is_unused = model.block_of(name).is_some_and(|block| unused.contains(&block));
        (!is_unused).then(|| name.to_owned())
    }

    fn convert(model: &Transformer<Self>, tensors: &mut Weights, _: &Checkpoint) -> Result<()> {
        // Given no shared experts, transformers saves empty ones.
        tensors.retain(|name, tensor| tensor.size() > 0 || !name.contains(".shared_experts."));
        for (layer, block) in model.layers.iter().enumerate() {
            block.self_attn.split_stored(tensors, &format!("model.layers.{layer}.self_attn"))?;
        }
        qwen3_moe::Mixture::stack(tensors)
    }

    /// The scores of experts differ by less than 16 bits can tell.
    fn stays_f32(path: &str) -> bool {
        path.ends_with(".mlp.gate.e_score_correction_bias") || path.ends_with(".mlp.gate.weight")
    }

    fn is_tunable(path: &str) -> bool {
        !path.ends_with(".mlp.gate")
    }
}
