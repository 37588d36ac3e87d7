//! The short convolution of a state-space block.

use super::{sequence, start};
use crate::error::Result;
use crate::nn::support::{check_shape, float_dtype, widen};
use crate::ops::{self, ConvOptions};
use crate::{Array, Device, DeviceKind};

/// The most taps for which the graph gets a product each.
const MAX_SHIFTS: i32 = 16;

/// The causal, depthwise convolution of a state-space block. It returns the output and the state
/// from which to go on.
///
/// `x` and the output are `[batch, steps, channels]`, and `weight` is `[channels, taps]`. The state
/// is the last `taps - 1` inputs, `[batch, taps - 1, channels]`, and starts as zeros.
#[doc(alias = "causal_conv1d")]
pub fn ssm_conv(x: &Array, weight: &Array, state: Option<&Array>) -> Result<(Array, Array)> {
    const NAME: &str = "ssm_conv";
    let ([batch, steps, channels], [_, taps]) = (sequence(NAME, x)?, sequence(NAME, weight)?);
    check_shape(NAME, "the weight", weight, &[channels, taps])?;
    let past = start(NAME, state, &[batch, taps - 1, channels])?.astype(x.dtype())?;
    let inputs = ops::concatenate([&past, x], 1)?;
    let y = if taps <= MAX_SHIFTS && Device::current().kind() == DeviceKind::Cpu {
        sum_of_shifts(&inputs, weight, steps)?
    } else {
        ops::conv1d(&inputs, &weight.expand_dims(-1)?, ConvOptions::new().groups(channels))?
    };
    // A copy, so that the state does not keep the whole sequence alive.
    Ok((y.astype(float_dtype(x))?, inputs.get((.., steps..))?.contiguous()?))
}

/// The convolution as one product for each tap. These run along the channels in vectors, whereas
/// MLX's CPU convolution takes one channel at a time.
fn sum_of_shifts(inputs: &Array, weight: &Array, steps: i32) -> Result<Array> {
    let (inputs, taps) = (widen(inputs)?, widen(weight)?.t()?.contiguous()?);
    if steps == 1 {
        return (inputs * taps)?.sum(1)?.expand_dims(1);
    }
    let term = |tap: i32| inputs.get((.., tap..tap + steps))? * taps.get(tap)?;
    (1..taps.dim(0)?).try_fold(term(0)?, |sum, tap| sum + term(tap)?)
}
