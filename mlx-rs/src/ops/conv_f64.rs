//! Convolution in `f64`, which MLX refuses or computes in `f32`, as a product with the windows.

use super::create::zeros;
use crate::array::{Array, Dims};
use crate::error::Result;
use crate::ffi::ops as ffi;

/// As MLX's function of this name, for padding that is not negative.
#[allow(clippy::too_many_arguments)]
pub(super) fn conv_general(
    input: &Array,
    weight: &Array,
    stride: &[i32],
    low: &[i32],
    high: &[i32],
    kernel_step: &[i32],
    input_step: &[i32],
    groups: i32,
    flip: bool,
) -> Result<Array> {
    // Never evaluated: it checks the arguments, and knows the shape.
    let planned =
        ffi::conv_general(input, weight, stride, low, high, kernel_step, input_step, groups, flip)?;
    if planned.size() == 0 {
        return zeros(planned.shape(), planned.dtype());
    }
    let around = |edge: i32, spatial: &[i32]| [&[edge], spatial, &[edge]].concat();
    let (starts, steps) = (around(0, low), around(1, input_step));
    let each_axis = input.shape().iter().zip(&starts).zip(&steps);
    let stops: Dims =
        each_axis.map(|((length, start), step)| start + (length - 1) * step + 1).collect();
    let shape: Dims = stops.iter().zip(around(0, high)).map(|(stop, after)| stop + after).collect();
    let padded =
        ffi::slice_update(&zeros(&shape[..], planned.dtype())?, input, &starts, &stops, &steps)?;

    // As [groups, batch, positions.., taps.., channels of a group].
    let (last, channels) = (shape.len() - 1, weight.dim(-1)?);
    let pitch =
        |axis: usize| shape[axis + 1..].iter().map(|&length| i64::from(length)).product::<i64>();
    let spatial = |steps: &[i32]| {
        Vec::from_iter((1..).zip(steps).map(|(axis, &step)| pitch(axis) * i64::from(step)))
    };
    let strides =
        [vec![channels.into(), pitch(0)], spatial(stride), spatial(kernel_step), vec![1]].concat();
    let lengths = [&[groups], &planned.shape()[..last], &weight.shape()[1..]].concat();
    let windows = padded.as_strided(&lengths[..], &strides, 0)?;
    let windows = windows.flatten(last as i32 + 1, -1)?.flatten(1, last as i32)?;

    let weight =
        if flip { weight.flip(&Vec::from_iter(1..last as i32)[..])? } else { weight.clone() };
    let weight = weight.flatten(1, -1)?.unflatten(0, [groups, -1])?.swapaxes(1, 2)?;
    windows.matmul(&weight)?.swapaxes(0, 1)?.reshape(planned.shape())
}
