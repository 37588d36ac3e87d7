//! Multi-head latent attention, from "DeepSeek-V2" (DeepSeek-AI, 2024).
//!
//! Every head's keys and values are linear in one short vector for each position. Those two maps
//! are applied to the queries and to the result instead, so only that latent is ever cached.

use std::collections::BTreeMap;

use mlx_rs::io::Weights;
use mlx_rs::nn::{self, Linear, Rope, Weight};
use mlx_rs::prelude::*;
use mlx_rs::tree;

use super::{Norm, Settings, linear, merge_heads, placeholder, split_heads};
use crate::config::{MAX_HEADS, RopeConfig};
use crate::decoder::Pass;
use crate::fields::Fields;

/// The norms of the latents do not follow `rms_norm_eps`.
const NORM_EPS: f64 = 1e-6;
const MAX_RANK: i32 = 1 << 16;

#[derive(Clone, Debug, Tree)]
pub(crate) struct LatentAttention {
    #[tree(flatten)]
    queries: Queries,
    kv_a_proj_with_mqa: Linear,
    kv_a_layernorm: Norm,
    /// `[heads, rank, plain_dim]`: the transpose of each head's map from the latent to its keys.
    embed_q: Weight,
    /// `[heads, value_dim, rank]`: each head's map from the latent to its values.
    unembed_out: Weight,
    o_proj: Linear,
    rope: Rope,
    heads: i32,
    rank: i32,
    /// How many features of a query, from the first, do not turn.
    plain_dim: i32,
    value_dim: i32,
    /// Multiplies the part of a score that comes from the features that turn.
    rope_gain: f64,
    scale: f32,
}

#[derive(Clone, Debug, Tree)]
enum Queries {
    Direct { q_proj: Box<Linear> },
    LowRank { q_a_proj: Box<Linear>, q_a_layernorm: Norm, q_b_proj: Box<Linear> },
}

impl LatentAttention {
    /// In `settings`, `head_dim` counts only the features that turn.
    pub fn new(settings: &Settings, fields: Fields) -> Result<Self> {
        let Settings { hidden_size, heads, head_dim: rope_dim, qkv_bias, .. } = *settings;
        let rank = fields.size("kv_lora_rank", MAX_RANK)?;
        let plain_dim = fields.size("qk_nope_head_dim", MAX_HEADS)?;
        let value_dim = fields.size("v_head_dim", MAX_HEADS)?;
        let query_dim = plain_dim + rope_dim;
        let to_queries = |input| linear(input, heads * query_dim, false).map(Box::new);
        let queries = match fields.integer("q_lora_rank", 1, MAX_RANK)? {
            None => Queries::Direct { q_proj: to_queries(hidden_size)? },
            Some(rank) => Queries::LowRank {
                q_a_proj: Box::new(linear(hidden_size, rank, qkv_bias)?),
                q_a_layernorm: Norm::new(rank, NORM_EPS)?,
                q_b_proj: to_queries(rank)?,
            },
        };
        Ok(Self {
            queries,
            kv_a_proj_with_mqa: linear(hidden_size, rank + rope_dim, qkv_bias)?,
            kv_a_layernorm: Norm::new(rank, NORM_EPS)?,
            embed_q: placeholder([heads, rank, plain_dim])?.into(),
            unembed_out: placeholder([heads, value_dim, rank])?.into(),
            o_proj: linear(heads * value_dim, hidden_size, settings.output_bias)?,
            rope: settings.rope.layer(settings.interleaved_rope)?,
            heads,
            rank,
            plain_dim,
            value_dim,
            rope_gain: settings.rope.magnitude.powi(2),
            scale: (whole_gain(&settings.rope)?.powi(2) / f64::from(query_dim).sqrt()) as f32,
        })
    }

    pub fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let queries = match &self.queries {
            Queries::Direct { q_proj } => q_proj.forward(x)?,
            Queries::LowRank { q_a_proj, q_a_layernorm, q_b_proj } => {
                q_b_proj.forward(&q_a_layernorm.forward(&q_a_proj.forward(x)?)?)?
            }
        };
        let queries = split_heads(&queries, self.plain_dim + self.rope.dims())?.swapaxes(1, 2)?;
        let (plain, turning) = split_features(&queries, self.plain_dim)?;
        let turned = (pass.rotate(&self.rope, &turning)? * self.rope_gain)?;
        let queries = ops::concatenate([project_heads(&self.embed_q, &plain)?, turned], -1)?;

        let compressed = self.kv_a_proj_with_mqa.forward(x)?.expand_dims(1)?;
        let (latent, turning) = split_features(&compressed, self.rank)?;
        let keys = [self.kv_a_layernorm.forward(&latent)?, pass.rotate(&self.rope, &turning)?];

        let attended = pass.attend_to_keys(&queries, ops::concatenate(keys, -1)?, self.scale)?;
        let (latent, _) = split_features(&attended, self.rank)?;
        self.o_proj.forward(&merge_heads(&project_heads(&self.unembed_out, &latent)?)?)
    }

    /// Replaces `kv_b_proj`, if it is stored below `path`, with its two halves.
    pub fn split_stored(&self, tensors: &mut Weights, path: &str) -> Result<()> {
        let Self { heads, rank, plain_dim, value_dim, .. } = *self;
        let layer = format!("{path}.kv_b_proj");
        let take = |part| tensors.remove_entry(&format!("{layer}.{part}"));
        let stored: Weights = ["weight", "scales", "biases"].into_iter().filter_map(take).collect();
        if stored.is_empty() {
            return Ok(());
        }
        // Loading it by itself checks its shape, and finds its format if it is quantized.
        let whole = Weight::from(placeholder([heads * (plain_dim + value_dim), rank])?);
        let mut whole = BTreeMap::from([(layer, whole)]);
        nn::load(&mut whole, stored, nn::LoadOptions::new().infer_quantization(true))?;

        let by_head = |array: &Array| array.unflatten(0, [heads, plain_dim + value_dim]);
        let norm = tensors.get(&format!("{path}.kv_a_layernorm.weight")).map(Array::dtype);
        for whole in whole.values() {
            for (part, array) in tree::flatten(whole) {
                let values = by_head(&array)?.get((.., plain_dim..))?;
                tensors.insert(format!("{path}.unembed_out.{part}"), values);
            }
            // Transposing would part the quantized groups, and rounding again would add error.
            let keys = by_head(&whole.to_dense()?)?.get((.., ..plain_dim))?.swapaxes(1, 2)?;
            let keys = keys.astype(norm.unwrap_or(keys.dtype()))?;
            tensors.insert(format!("{path}.embed_q.weight"), keys);
        }
        Ok(())
    }
}

/// What YaRN's `mscale_all_dim` multiplies all of each query and key by.
fn whole_gain(rope: &RopeConfig) -> Result<f64> {
    let fields = Fields(&rope.settings);
    fields.zero_or_positive("mscale")?;
    let factor = fields.positive("factor")?.unwrap_or(1.0).max(1.0);
    Ok(1.0 + 0.1 * fields.zero_or_positive("mscale_all_dim")? * factor.ln())
}

/// The features of `[rows, heads, count, features]` before `at`, and the rest.
fn split_features(x: &Array, at: i32) -> Result<(Array, Array)> {
    Ok((x.get((.., .., .., ..at))?, x.get((.., .., .., at..))?))
}

/// Multiplies each head of `x`, `[rows, heads, count, input]`, by the transpose of its own matrix.
fn project_heads(weight: &Weight, x: &Array) -> Result<Array> {
    let [rows, _, count, _] = x.dims()?;
    // With the rows joined, each matrix is read once.
    let x = x.swapaxes(0, 1)?.flatten(1, 2)?;
    let y = match weight.dense() {
        Some(matrices) => x.matmul(&matrices.swapaxes(1, 2)?)?,
        None => weight.project(&x)?,
    };
    y.unflatten(1, [rows, count])?.swapaxes(0, 1)
}
