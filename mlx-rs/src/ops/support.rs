//! Steps that the guards of several products share.

use std::borrow::Cow;

use super::clamp::clamp_between;
use super::promote::is_half;
use crate::array::{Array, Dims};
use crate::cpu;
use crate::device::{Device, DeviceKind};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::ffi::{ops as ffi, tracing};

pub(crate) fn runs_on_cpu() -> bool {
    Device::current().kind() == DeviceKind::Cpu
}

/// Whether only our CPU kernels will see a node that is built from `arrays` now: no derivative or
/// batching rule, no exported file, and no replay at other shapes.
pub(crate) fn stays_on_our_kernels<'a>(
    arrays: impl IntoIterator<Item = &'a Array>,
) -> Result<bool> {
    if !runs_on_cpu() || cpu::kernels() == cpu::Kernels::Stock {
        return Ok(false);
    }
    if tracing::is_tracing() {
        tracing::is_only_compiling()
    } else {
        Ok(!tracing::is_traced(arrays)?)
    }
}

/// `array` as `f32` if it has half precision and is bound for the CPU.
pub(crate) fn widen_on_cpu(array: &Array) -> Result<Cow<'_, Array>> {
    if is_half(array.dtype()) && runs_on_cpu() {
        return ffi::astype(array, Dtype::Float32).map(Cow::Owned);
    }
    Ok(Cow::Borrowed(array))
}

/// Clamps integers to `0..=last` in the graph. Unlike an index, a negative one does not wrap.
pub(crate) fn clamp_positions(function: &str, positions: &Array, last: usize) -> Result<Array> {
    let last = i32::try_from(last).unwrap_or(i32::MAX);
    clamp_between(positions, 0, last).map_err(|error| error.context(function))
}

/// The axes before an array's last two.
pub(crate) fn batch_shape(matrices: &Array) -> &[i32] {
    &matrices.shape()[..matrices.ndim().saturating_sub(2)]
}

/// `array` with axes of length one put in front, until it has `ndim` axes.
pub(crate) fn with_rank(array: &Array, ndim: usize) -> Result<Array> {
    let mut shape = Dims::from_elem(1, ndim.saturating_sub(array.ndim()));
    shape.extend_from_slice(array.shape());
    ffi::reshape(array, &shape)
}

/// The end of a message about `x`, if it has its `channels` on the second axis, as PyTorch does.
pub(crate) fn channels_last_advice(x: &Array, channels: i64) -> &'static str {
    match x.shape() {
        &[_, second, _, ..] if i64::from(second) == channels => {
            "; channels go last in MLX, so try `x.moveaxis(1, -1)`"
        }
        _ => "",
    }
}
