//! Attention.

use super::position::{alibi_penalty, distances};
use super::support::{check_shape, check_sizes, float_dtype, product, widen};
use super::{Linear, LinearOptions};
use crate::error::{Result, ensure};
use crate::fast::{self, Mask};
use crate::ops::{self, select};
use crate::options::options;
use crate::{Array, Dtype, Tree};

options! {
    /// Options of [`MultiHeadAttention`].
    pub struct MultiHeadAttentionOptions {
        /// The width of the queries that come in. The default is `dims`.
        query_input_dims: i32,
        /// The width of the keys that come in. The default is `dims`.
        key_input_dims: i32,
        /// The width of the values that come in. The default is that of the keys.
        value_input_dims: i32,
        /// The width of the projected values, over all heads. The default is `dims`.
        value_dims: i32,
        /// The width of the result. The default is `dims`.
        value_output_dims: i32,
        /// Whether the four projections have biases. Off by default.
        bias: bool = false,
    }
}

/// Attention with several heads, between the projections `query_proj`, `key_proj`, `value_proj` and
/// `out_proj` (Vaswani et al., 2017).
#[derive(Clone, Debug, Tree)]
pub struct MultiHeadAttention {
    query_proj: Linear,
    key_proj: Linear,
    value_proj: Linear,
    out_proj: Linear,
    heads: i32,
}

impl MultiHeadAttention {
    /// A layer whose projected queries and keys are `dims` wide over all `heads`.
    pub fn new(
        dims: i32,
        heads: i32,
        options: impl Into<MultiHeadAttentionOptions>,
    ) -> Result<Self> {
        let options = options.into();
        let key_input_dims = options.key_input_dims.unwrap_or(dims);
        let value_dims = options.value_dims.unwrap_or(dims);
        check_sizes("MultiHeadAttention", &[dims, heads])?;
        for width in [dims, value_dims] {
            ensure!(
                width % heads == 0,
                "MultiHeadAttention: {width} does not split into {heads} heads"
            );
        }
        let linear =
            |input, output| Linear::new(input, output, LinearOptions::new().bias(options.bias));
        Ok(Self {
            query_proj: linear(options.query_input_dims.unwrap_or(dims), dims)?,
            key_proj: linear(key_input_dims, dims)?,
            value_proj: linear(options.value_input_dims.unwrap_or(key_input_dims), value_dims)?,
            out_proj: linear(value_dims, options.value_output_dims.unwrap_or(dims))?,
            heads,
        })
    }

    /// Attends from `queries` to `keys` and `values`, each `[batch, positions, features]`.
    pub fn forward(
        &self,
        queries: &Array,
        keys: &Array,
        values: &Array,
        mask: Mask<'_>,
    ) -> Result<Array> {
        let heads = |projection: &Linear, x: &Array| {
            let is_batch = x.ndim() == 3;
            ensure!(
                is_batch,
                "MultiHeadAttention: {} is not [batch, positions, features]",
                x.summary()
            );
            // With three axes, a product and its gradient would each add reshapes of their own.
            let projected = projection.forward(&x.flatten(0, 1)?)?;
            let [batch, positions, _] = x.dims()?;
            let features = projected.dim(1)? / self.heads;
            projected.reshape([batch, positions, self.heads, features])?.swapaxes(1, 2)
        };
        let q = heads(&self.query_proj, queries)?;
        let (k, v) = (heads(&self.key_proj, keys)?, heads(&self.value_proj, values)?);
        let scale = (q.dim(-1)? as f32).sqrt().recip();
        let attended = fast::scaled_dot_product_attention(&q, &k, &v, scale, mask)?;
        let [batch, heads, positions, features] = attended.dims()?;
        let shape = [product(&[batch, positions])?, product(&[heads, features])?];
        let merged = attended.swapaxes(1, 2)?.reshape(shape)?;
        self.out_proj.forward(&merged)?.unflatten(0, [batch, positions])
    }
}

/// [`Mask::Causal`] as a boolean `[queries, keys]` array, to combine with other masks.
#[doc(alias = "create_additive_causal_mask")]
pub fn causal_mask(queries: i32, keys: i32) -> Result<Array> {
    ensure!(
        queries >= 0 && keys >= 0,
        "causal_mask: the lengths {queries} and {keys} are negative"
    );
    distances(queries, keys, keys - queries)?.greater_equal(0)
}

options! {
    /// Options of [`attention`].
    pub struct AttentionOptions<'a> {
        /// Which keys each query may attend to. The default is all of them.
        mask: Mask<'a> = Mask::None,
        /// A slope for each query head, as from [`alibi_slopes`](super::alibi_slopes). A score loses
        /// its slope times the distance from query to key, the last query being at the last key.
        alibi_slopes: &'a Array,
        /// Squashes each scaled score to `softcap · tanh(score / softcap)`, before slopes and mask.
        softcap: f32,
        /// One extra score for each query head, which takes a share of the softmax and has no value.
        /// It is not scaled, capped or masked.
        sinks: &'a Array,
    }
}

impl AttentionOptions<'_> {
    /// Whether nothing but the mask changes the scaled scores.
    #[doc(hidden)]
    pub fn is_plain(&self) -> bool {
        let Self { mask: _, alibi_slopes, softcap, sinks } = self;
        alibi_slopes.is_none() && softcap.is_none() && sinks.is_none()
    }
}

/// [`fast::scaled_dot_product_attention`] with ALiBi and logit soft-capping. The values may differ in
/// width from the keys.
///
/// With neither it is that function, and sinks are rounded to the dtype of `q`. With either it is
/// composed of plain operations, and holds all `[batch, heads, queries, keys]` scores in `float32`.
pub fn attention<'a>(
    q: &Array,
    k: &Array,
    v: &Array,
    scale: f32,
    options: impl Into<AttentionOptions<'a>>,
) -> Result<Array> {
    let options = options.into();
    if let (Some(sinks), &[_, heads, _, _]) = (options.sinks, q.shape()) {
        check_shape("attention", "the sinks", sinks, &[heads])?;
        ensure!(sinks.dtype().is_float(), "attention: the sinks {} must be float", sinks.summary());
    }
    if options.alibi_slopes.is_none() && options.softcap.is_none() {
        // MLX refuses sinks that are wider than the result.
        let sinks = options.sinks.map(|sinks| sinks.astype(float_dtype(q))).transpose()?;
        let mut fused = fast::AttentionOptions::from(options.mask);
        if let Some(sinks) = &sinks {
            fused = fused.sinks(sinks);
        }
        return fast::scaled_dot_product_attention(q, k, v, scale, fused);
    }
    attend(q, k, v, scale, &options).map_err(|error| {
        error.context(format_args!(
            "attention of {}, {}, {}",
            q.summary(),
            k.summary(),
            v.summary()
        ))
    })
}

fn attend(
    q: &Array,
    k: &Array,
    v: &Array,
    scale: f32,
    options: &AttentionOptions<'_>,
) -> Result<Array> {
    let ([batch, heads, queries, width], [_, key_heads, keys, _]) = (q.dims()?, k.dims()?);
    let [.., value_width] = v.dims::<4>()?;
    ensure!(key_heads > 0 && heads % key_heads == 0, "the key heads must divide the query heads");
    ensure!(k.shape() == [batch, key_heads, keys, width], "the keys do not match the queries");
    ensure!(v.shape()[..3] == k.shape()[..3], "the values do not match the keys");

    // The queries that share a key head become one long run, so that no key is repeated.
    let run = product(&[heads / key_heads, queries])?;
    let runs = (widen(q)? * scale)?.reshape([batch, key_heads, run, width])?;
    let mut scores = runs.matmul(&k.swapaxes(2, 3)?)?.reshape([batch, heads, queries, keys])?;
    if let Some(cap) = options.softcap {
        ensure!(cap > 0.0 && cap.is_finite(), "softcap must be positive, not {cap}");
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    if let Some(slopes) = options.alibi_slopes {
        check_shape("ALiBi", "the slopes", slopes, &[heads])?;
        scores = (scores - alibi_penalty(slopes, &distances(queries, keys, keys - queries)?))?;
    }
    scores = match options.mask {
        Mask::None => scores,
        Mask::Causal => masked(scores, &causal_mask(queries, keys)?)?,
        Mask::Array(mask) => masked(scores, mask)?,
    };
    let shares = match options.sinks {
        None => scores.softmax(-1)?,
        Some(sinks) => {
            let sinks = sinks.reshape([heads, 1, 1])?.broadcast_to([batch, heads, queries, 1])?;
            ops::concatenate([scores, sinks], -1)?.softmax(-1)?.get((.., .., .., ..keys))?
        }
    };
    let attended = shares.reshape([batch, key_heads, run, keys])?.matmul(v)?;
    attended.reshape([batch, heads, queries, value_width])?.astype(float_dtype(q))
}

fn masked(scores: Array, mask: &Array) -> Result<Array> {
    let mask = mask.broadcast_to(scores.shape())?;
    if mask.dtype() == Dtype::Bool {
        // A finite floor keeps a query that may attend to nothing from giving NaN.
        return select(&mask, scores, f32::MIN);
    }
    ensure!(mask.dtype().is_float(), "the mask must be bool or float, not {}", mask.dtype());
    scores + mask
}
