//! The gated delta rule.

use super::chunks::{Decays, check_length, in_chunks};
use super::steps::{column, recur, row};
use super::{group_shape, sequence, start};
use crate::error::Result;
use crate::ffi::array::{ArrayList, exactly};
use crate::nn::support::{check_shape, float_dtype, widen};
use crate::ops::support::stays_on_our_kernels;
use crate::ops::{self, select};
use crate::{Array, Dtype, ffi};

/// The gated delta rule (Yang et al., 2024): `s = decay · s`, then `s = s + beta · (v - s k) kᵀ`, then
/// `y = s q`. It returns every `y` and the last `s`.
///
/// `q` and `k` are `[batch, steps, groups, size]`, already normalized and scaled; neighbouring heads
/// share a group. `v` and `y` are `[batch, steps, heads, width]`. `decay`, which lies between 0 and 1,
/// and `beta` are `[batch, steps, heads]`. `state` is `[batch, heads, width, size]`, by default zeros.
///
/// A position whose `decay` is 1 and whose `beta` is 0 leaves the state as it is, which masks padding.
/// The sequence is read in chunks of 64 positions, and a NaN or infinity in the input can spoil the
/// earlier outputs of its chunk.
pub fn gated_delta_rule(
    q: &Array,
    k: &Array,
    v: &Array,
    decay: &Array,
    beta: &Array,
    state: Option<&Array>,
) -> Result<(Array, Array)> {
    const NAME: &str = "gated_delta_rule";
    let [batch, steps, heads, width] = sequence(NAME, v)?;
    let [groups, size] = group_shape(NAME, v, [("q", q), ("k", k)])?;
    check_shape(NAME, "decay", decay, &[batch, steps, heads])?;
    check_shape(NAME, "beta", beta, &[batch, steps, heads])?;
    let state = start(NAME, state, &[batch, heads, width, size])?;
    check_length(NAME, steps)?;
    let inputs = [widen(q)?, widen(k)?, widen(v)?, widen(decay)?, widen(beta)?, state.clone()];
    if inputs.iter().all(|input| input.dtype() == Dtype::Float32) && stays_on_our_kernels(&inputs)?
    {
        let [y, state] = exactly(ffi::cpu::delta_rule(&ArrayList::new(&inputs)?)?)?;
        return Ok((y.astype(float_dtype(v))?, state));
    }
    if steps > 1 {
        return in_chunks(NAME, [v, q, k, &column(decay)?, &column(beta)?], groups, state, chunk);
    }
    let (q, k) = (q.repeat(heads / groups, 2)?, k.repeat(heads / groups, 2)?);
    let inputs =
        [column(&q)?, row(&k)?, column(v)?, decay.expand_dims([3, 4])?, beta.expand_dims([3, 4])?];
    recur(inputs, state, v, |[q, k, v, decay, beta], s| {
        let s = (s * decay)?;
        let surprise = (v - s.matmul(&k.swapaxes(2, 3)?))?;
        let s = (s + (beta * surprise)? * k)?;
        Ok((s.matmul(q)?, s))
    })
}

/// What a position writes depends on what the earlier ones wrote under similar keys, so the writes
/// of a chunk are the solution of a triangular system.
fn chunk([v, q, k, decay, beta]: [&Array; 5], state: &Array) -> Result<(Array, Array)> {
    let decays = Decays::from_factors(decay)?;
    let overlaps = (decays.between(k, k)? * beta)?;
    let surprises = (v - decays.recall(state, k)?)?;
    let writes = unit_lower_inverse(&overlaps)?.matmul(&(beta * surprises)?)?;
    decays.advance(state, q, k, &writes)
}

/// The inverse of the matrix that has ones on its diagonal and the entries of `lower` below it.
///
/// It inverts diagonal blocks of twice the size in each round: `[[A, 0], [C, B]]` has the inverse
/// `[[A⁻¹, 0], [-B⁻¹ C A⁻¹, B⁻¹]]`. Every intermediate is thus part of the answer. A power series
/// would take as many products, but its terms reach 10¹⁷ when keys repeat.
fn unit_lower_inverse(lower: &Array) -> Result<Array> {
    let length = lower.dim(-1)?;
    let columns = ops::arange(0, length, 1, Dtype::Int32)?;
    let corners = |size: i32| {
        let blocks = columns.floor_divide(size)?;
        // `C` has the rows of an odd block, and the columns of the block before it.
        let is_second = column(&blocks.remainder(2)?.equal(1)?)?;
        let is_before = column(&blocks)?.equal(&(&blocks + 1)?)?;
        select(&is_second.logical_and(&is_before)?, lower, 0)
    };
    let identity = column(&columns)?.equal(&columns)?.astype(lower.dtype())?;
    let (mut inverse, mut size) = ((identity - corners(1)?)?, 2);
    while size < length {
        inverse = (&inverse - inverse.matmul(&corners(size)?)?.matmul(&inverse)?)?;
        size *= 2;
    }
    Ok(inverse)
}
