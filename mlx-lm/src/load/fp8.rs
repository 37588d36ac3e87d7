//! Checkpoints whose matrices are 8-bit floats, with one scale for each block or for the whole.

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::prelude::*;

use crate::config::Config;
use crate::error::{ensure, error};

const SCALE: &str = "_scale_inv";
/// For quantizing activations, which stay as they are here.
const ACTIVATION_SCALE: &str = "activation_scale";

pub(super) fn is_scale(name: &str) -> bool {
    name.ends_with(SCALE)
}

/// Multiplies each matrix, which has been read into a wider type, by its scales. `file` is where
/// `tensors` came from.
pub(super) fn apply_scales(
    tensors: &mut Weights,
    file: &Checkpoint,
    config: &Config,
) -> Result<()> {
    let Some(block) = config.quantization.fp8_block else { return Ok(()) };
    // Without its scales a matrix would load, hundreds of times too large.
    for stored in file.tensors().iter().filter(|tensor| tensor.stored_type().starts_with("F8_")) {
        let name = stored.name();
        let is_scaled = is_scale(name) || tensors.contains_key(&format!("{name}{SCALE}"));
        ensure!(is_scaled, InvalidFile, "{name} is in 8-bit floats, but {name}{SCALE} is missing");
    }
    tensors.retain(|name, _| !name.ends_with(ACTIVATION_SCALE));
    let names: Vec<_> = tensors.keys().filter(|name| is_scale(name)).cloned().collect();
    for name in names {
        let Some(scales) = tensors.remove(&name) else { continue };
        let weight = tensors.get_mut(&name[..name.len() - SCALE.len()]);
        let weight = weight.ok_or_else(|| error!(InvalidFile, "{name} scales no tensor"))?;
        *weight = scaled(weight, scales, block).map_err(|error| error.context(&name))?;
    }
    Ok(())
}

fn scaled(weight: &Array, mut scales: Array, block: [i32; 2]) -> Result<Array> {
    ensure!(
        scales.dtype().is_float(),
        InvalidFile,
        "the scales are {}, not floats",
        scales.dtype()
    );
    if scales.size() > 1 {
        let (shape, found) = (weight.shape(), scales.shape().to_vec());
        for (axis, size) in [-2, -1].into_iter().zip(block) {
            let (length, count) = (weight.dim(axis)?, scales.dim(axis)?);
            let fits = found.len() == shape.len() && [1, (length - 1) / size + 1].contains(&count);
            ensure!(fits, InvalidFile, "{found:?} does not fit {shape:?} in blocks of {block:?}");
            let blocks = ops::arange(0, length, 1, Dtype::Int32)?.floor_divide(size)?;
            scales = scales.take(&blocks.minimum(count - 1)?, axis)?;
        }
    } else {
        scales = scales.reshape(())?;
    }
    (weight * scales)?.astype(weight.dtype())
}
