//! Scaled dot-product attention.

use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::{Result, ensure, invalid};
use crate::ffi;
use crate::options::options;
use crate::probe::{self, Knob, Masking};

/// Which keys each query may attend to.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Mask<'a> {
    /// All of them.
    #[default]
    None,
    /// Those up to its own position. The last query lines up with the last key, so the keys may
    /// start with cached ones.
    Causal,
    /// An array that broadcasts to `[batch, heads, queries, keys]`. A boolean one is true where
    /// attention is allowed. A floating-point one is added to the scores.
    Array(&'a Array),
}

impl<'a> From<&'a Array> for Mask<'a> {
    fn from(mask: &'a Array) -> Self {
        Self::Array(mask)
    }
}

impl<'a> From<Option<&'a Array>> for Mask<'a> {
    fn from(mask: Option<&'a Array>) -> Self {
        mask.map_or(Self::None, Self::Array)
    }
}

options! {
    /// Options of [`scaled_dot_product_attention`]. A [`Mask`] or a mask array converts to this.
    pub struct AttentionOptions<'a> {
        mask(manual): Mask<'a> = Mask::None,
        /// One extra score for each query head, which takes a share of the softmax and has no value.
        sinks: &'a Array,
        /// Uses the fused GPU kernel even where MLX expects separate operations to be faster. It
        /// is an error if that kernel cannot take the inputs.
        force_fused: bool = false,
    }
}

impl<'a> AttentionOptions<'a> {
    /// Which keys each query may attend to. The default is all of them.
    pub fn mask(self, mask: impl Into<Mask<'a>>) -> Self {
        Self { mask: mask.into(), ..self }
    }
}

impl<'a> From<Mask<'a>> for AttentionOptions<'a> {
    fn from(mask: Mask<'a>) -> Self {
        Self::new().mask(mask)
    }
}

impl<'a> From<&'a Array> for AttentionOptions<'a> {
    fn from(mask: &'a Array) -> Self {
        Self::new().mask(mask)
    }
}

/// `softmax(scale · q kᵀ) v`, with the softmax in `f32`.
///
/// Each input is `[batch, heads, positions, features]`. For grouped-query attention give `k` and
/// `v` fewer heads than `q`, without repeating them.
#[doc(alias = "sdpa")]
pub fn scaled_dot_product_attention<'a>(
    q: &Array,
    k: &Array,
    v: &Array,
    scale: f32,
    options: impl Into<AttentionOptions<'a>>,
) -> Result<Array> {
    const NAME: &str = "scaled_dot_product_attention";
    let AttentionOptions { mask, sinks, force_fused } = options.into();
    let unfit = |why| {
        let [q, k, v] = [q, k, v].map(Array::summary);
        invalid!("{NAME} of {q}, {k}, {v}: {why}")
    };
    let (&[_, _, queries, head_dim], &[_, key_heads, keys, _], &[_, _, values, _]) =
        (q.shape(), k.shape(), v.shape())
    else {
        return Err(unfit("each must be [batch, heads, positions, features]"));
    };
    if key_heads == 0 {
        return Err(unfit("the keys have no heads"));
    }
    if keys != values {
        return Err(unfit("the keys and values differ in length"));
    }
    let (mode, mask) = match mask {
        Mask::None => ("", None),
        Mask::Causal => ("causal", None),
        Mask::Array(mask) => {
            // MLX would add a tokenizer's mask of zeros and ones to the scores.
            let is_clear = mask.dtype() == Dtype::Bool || mask.dtype().is_float();
            ensure!(is_clear, "{NAME}: the mask {} must be bool or float", mask.summary());
            ("array", Some(mask))
        }
    };
    let scale = probe::number(Knob::AttentionScale { head_dim }, scale);
    let tried = probe::mask(|| Masking {
        array: mask.cloned(),
        is_causal: mode == "causal",
        queries,
        keys,
    });
    let (mode, mask) = match &tried {
        None => (mode, mask),
        Some(Masking { array: None, .. }) => ("", None),
        Some(Masking { array, .. }) => ("array", array.as_ref()),
    };
    let attended =
        ffi::fast::scaled_dot_product_attention(q, k, v, scale, mode, mask, sinks, force_fused)?;
    // The fused kernels expect at least one key.
    if keys == 0 { ffi::ops::zeros(attended.shape(), attended.dtype()) } else { Ok(attended) }
}
