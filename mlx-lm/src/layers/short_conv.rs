//! The causal, depthwise convolution of a recurrent block.

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::nn;
use mlx_rs::prelude::*;

use super::placeholder;
use crate::decoder::Pass;
use crate::fields::{Fields, missing};

const MAX_TAPS: i32 = 1 << 10;

#[derive(Clone, Debug, Tree)]
pub(crate) struct ShortConv {
    /// `[channels, taps, 1]`, as in MLX. PyTorch has `[channels, 1, taps]`.
    pub weight: Array,
    pub bias: Option<Array>,
}

impl ShortConv {
    /// Reads the number of taps under `key`. With only one, the two layouts would look the same.
    pub fn new(fields: Fields, key: &str, channels: i32, has_bias: bool) -> Result<Self> {
        let taps = fields.integer(key, 2, MAX_TAPS)?.ok_or_else(|| missing(key))?;
        let bias = has_bias.then(|| placeholder([channels])).transpose()?;
        Ok(Self { weight: placeholder([channels, taps, 1])?, bias })
    }

    /// The output for `x`, which is `[rows, count, channels]`, and the state to go on from.
    pub fn forward(
        &self,
        x: &Array,
        state: Option<&Array>,
        pass: &Pass<'_>,
    ) -> Result<(Array, Array)> {
        let (y, state) = nn::ssm_conv(&pass.mask_padding(x)?, &self.weight.squeeze(-1)?, state)?;
        match &self.bias {
            Some(bias) => Ok(((y + bias)?, state)),
            None => Ok((y, state)),
        }
    }

    /// Gives MLX's layout to the weights whose names end with `suffix`.
    pub fn convert(tensors: &mut Weights, suffix: &str) -> Result<()> {
        for (name, weight) in tensors {
            if name.ends_with(suffix) && has_pytorch_layout(weight.shape()) {
                *weight = weight.swapaxes(1, 2)?;
            }
        }
        Ok(())
    }

    /// Whether the weights whose names end with `suffix` have yet to be converted.
    pub fn is_from_pytorch(file: &Checkpoint, suffix: &str) -> bool {
        file.tensors().iter().any(|t| t.name().ends_with(suffix) && has_pytorch_layout(t.shape()))
    }
}

fn has_pytorch_layout(shape: &[i32]) -> bool {
    matches!(shape, [_, 1, taps] if *taps > 1)
}
