//! The building blocks of transformers, which a GPU runs as one kernel each, and custom kernels.
//!
//! ```
//! use mlx_rs::fast::{self, Mask};
//! use mlx_rs::random;
//!
//! // One sequence of five positions, with four query heads that share two key heads.
//! let q = random::normal([1, 4, 5, 8], ())?;
//! let (k, v) = (random::normal([1, 2, 5, 8], ())?, random::normal([1, 2, 5, 8], ())?);
//! let (q, k) = (fast::rope(&q, 8, 0, ())?, fast::rope(&k, 8, 0, ())?);
//! let y = fast::scaled_dot_product_attention(&q, &k, &v, 8f32.sqrt().recip(), Mask::Causal)?;
//! assert_eq!(fast::rms_norm(&y, None, 1e-5)?.shape(), [1, 4, 5, 8]);
//! # Ok::<(), mlx_rs::Error>(())
//! ```

mod attention;
mod delta;
mod kernel;
mod launch;
mod rope;

pub use attention::{AttentionOptions, Mask, scaled_dot_product_attention};
pub use delta::{GatedDeltaOptions, gated_delta_update};
pub use kernel::{CudaKernelOptions, CustomKernel, MetalKernelOptions};
pub use launch::{Launch, TemplateValue};
pub use rope::{Offset, RopeOptions, rope};

use crate::array::Array;
use crate::error::{Result, ensure};
use crate::ops::keepdims;
use crate::ops::support::{clamp_positions, runs_on_cpu, widen_on_cpu};
use crate::probe::{self, Knob};
use crate::{Dtype, backend, ffi};

/// Divides the last axis by its root mean square, then multiplies by `weight` if there is one.
///
/// `eps` is added to the mean square, which is taken in `f32`.
pub fn rms_norm<'a>(x: &Array, weight: impl Into<Option<&'a Array>>, eps: f32) -> Result<Array> {
    let weight = weight.into().map(probe::weight);
    ffi::fast::rms_norm(x, weight.as_deref(), probe::number(Knob::Epsilon, eps))
}

/// Gives the last axis a mean of zero and a variance of one, then applies `weight` and `bias`.
///
/// `eps` is added to the variance, which is taken in `f32`.
pub fn layer_norm<'a>(
    x: &Array,
    weight: impl Into<Option<&'a Array>>,
    bias: impl Into<Option<&'a Array>>,
    eps: f32,
) -> Result<Array> {
    let (weight, eps) = (weight.into().map(probe::weight), probe::number(Knob::Epsilon, eps));
    let (weight, bias) = (weight.as_deref(), bias.into());
    let fused = ffi::fast::layer_norm(x, weight, bias, eps)?;
    // CUDA's gradient kernel misreads the end of a row that is not a multiple of 16 bytes.
    let is_ragged = !(x.dim(-1)? as usize * fused.dtype().size()).is_multiple_of(16);
    if !(is_ragged && backend::has_cuda() && !runs_on_cpu() && ffi::tracing::is_traced([&fused])?) {
        return Ok(fused);
    }
    let x = x.astype(Dtype::Float32)?;
    let centred = (&x - x.mean(keepdims(-1)))?;
    let mut y = (&centred * (centred.square()?.mean(keepdims(-1))? + eps)?.rsqrt())?;
    if let Some(weight) = weight {
        y = (y * weight)?;
    }
    if let Some(bias) = bias {
        y = (y + bias)?;
    }
    y.astype(fused.dtype())
}

/// The negative log-likelihood, in `f32`, of each target under the softmax of the last axis.
///
/// `targets` holds class numbers, and has the shape of `logits` without its last axis. A number
/// out of range counts as the nearest class.
pub fn cross_entropy(logits: &Array, targets: &Array) -> Result<Array> {
    let classes = logits.shape().last().copied().unwrap_or(0);
    ensure!(classes > 0, "cross_entropy: the logits {} have no classes", logits.summary());
    let targets = clamp_positions("cross_entropy", targets, classes as usize - 1)?;
    ffi::fast::cross_entropy(&*widen_on_cpu(logits)?, &targets)
}
