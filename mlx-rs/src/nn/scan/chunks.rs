//! Running a recurrence on many positions at once, as matrix products.
//!
//! This serves the recurrences of the form `s = decay · s + u kᵀ`, `y = s q`, with one decay for each
//! head. Inside a chunk, an array is `[batch, groups, heads of a group, positions, features]`, and
//! one that a group shares has length 1 on the third axis.

use super::steps::column;
use crate::error::{Result, ensure};
use crate::nn::support::{float_dtype, widen};
use crate::ops::{self, select};
use crate::{Array, Dtype};

/// The positions in a chunk. Longer chunks need fewer nodes, but more arithmetic for each position.
const CHUNK: i32 = 64;

const MAX_POSITIONS: i32 = 1 << 20;

pub(super) fn check_length(function: &str, steps: i32) -> Result<()> {
    ensure!(
        steps <= MAX_POSITIONS,
        "{function}: {steps} positions are more than the limit of {MAX_POSITIONS}"
    );
    Ok(())
}

/// Runs `step` on each chunk of `inputs`, which are `[batch, steps, heads or groups, features]`, and
/// joins its outputs in the form of the first input.
pub(super) fn in_chunks<const N: usize>(
    function: &str,
    inputs: [&Array; N],
    groups: i32,
    state: Array,
    step: impl Fn([&Array; N], &Array) -> Result<(Array, Array)>,
) -> Result<(Array, Array)> {
    let (steps, dtype) = (inputs[0].dim(1)?, float_dtype(inputs[0]));
    check_length(function, steps)?;
    let cuts = Vec::from_iter((CHUNK..steps).step_by(CHUNK as usize));
    // Unlike a slice for each chunk, one split has a gradient of linear size.
    let pieces = inputs.iter().map(|x| x.split_at(&cuts[..], 1)).collect::<Result<Vec<_>>>()?;
    let by_group = |x: &Array| x.unflatten(1, [groups, -1]);
    let (mut state, mut outputs) = (by_group(&state)?, Vec::new());
    for index in 0..=cuts.len() {
        let arranged = |pieces: &Vec<Array>| {
            let piece = &pieces[index];
            by_group(&widen(&piece.astype(float_dtype(piece))?)?.swapaxes(1, 2)?)
        };
        let chunk = pieces.iter().map(arranged).collect::<Result<Vec<_>>>()?;
        let (output, next) = step(std::array::from_fn(|input| &chunk[input]), &state)?;
        let output = output.astype(dtype)?.flatten(1, 2)?.swapaxes(1, 2)?;
        // Left to itself, MLX would compute every chunk's state first, and keep them all.
        state = if index < cuts.len() { ops::depends([next], [&output])?.remove(0) } else { next };
        outputs.push(output);
    }
    Ok((ops::concatenate(outputs, 1)?, state.flatten(1, 2)?))
}

/// How much of the state survives each stretch of a chunk.
///
/// Each stretch is accumulated by itself. Taking it as the quotient or difference of two running
/// totals would fail after a decay of 0, and lose the digits of weak decays after strong ones.
pub(super) struct Decays {
    /// From before the chunk to each position, `[..., positions, 1]`.
    from_start: Array,
    /// From the column's position to the row's, and 0 if the row's is earlier.
    pairs: Array,
}

impl Decays {
    /// From each position's decay, `[..., positions, 1]`.
    pub(super) fn from_factors(decays: &Array) -> Result<Self> {
        Self::accumulate(decays, 1, |decays| decays.cumprod(-2, ()))
    }

    /// From the logarithm of each position's decay, `[..., positions, 1]`.
    pub(super) fn from_logarithms(logarithms: &Array) -> Result<Self> {
        Self::accumulate(logarithms, 0, |logarithms| logarithms.cumsum(-2, ())?.exp())
    }

    fn accumulate(
        terms: &Array,
        neutral: i32,
        total: impl Fn(&Array) -> Result<Array>,
    ) -> Result<Self> {
        let positions = ops::arange(0, terms.dim(-2)?, 1, Dtype::Int32)?;
        let is_later = column(&positions)?.greater(&positions)?;
        let pairs = total(&select(&is_later, terms, neutral)?)?;
        Ok(Self { from_start: total(terms)?, pairs: select(&is_later.t()?, 0, pairs)? })
    }

    /// How much each query reads of what was written under each key of the chunk.
    pub(super) fn between(&self, queries: &Array, keys: &Array) -> Result<Array> {
        queries.matmul(&transposed(keys)?)? * &self.pairs
    }

    /// What each query reads from the state with which the chunk began.
    pub(super) fn recall(&self, state: &Array, queries: &Array) -> Result<Array> {
        queries.matmul(&transposed(state)?)? * &self.from_start
    }

    /// The chunk's outputs and its last state, given what each position writes under its key.
    pub(super) fn advance(
        &self,
        state: &Array,
        queries: &Array,
        keys: &Array,
        writes: &Array,
    ) -> Result<(Array, Array)> {
        let output =
            (self.between(queries, keys)?.matmul(writes)? + self.recall(state, queries)?)?;
        let last_row = |x: &Array| x.get((.., .., .., -1..));
        let surviving = (writes * transposed(&last_row(&self.pairs)?)?)?;
        let kept = (state * last_row(&self.from_start)?)?;
        Ok((output, (kept + transposed(&surviving)?.matmul(keys)?)?))
    }
}

fn transposed(matrices: &Array) -> Result<Array> {
    matrices.swapaxes(-1, -2)
}
