//! Running a recurrence one position at a time.

use crate::error::Result;
use crate::nn::support::{float_dtype, widen};
use crate::{Array, ops};

/// Runs `step` on each position of `inputs`, and stacks its outputs in the form of `values`.
pub(super) fn recur<const N: usize>(
    inputs: [Array; N],
    mut state: Array,
    values: &Array,
    step: impl Fn([&Array; N], &Array) -> Result<(Array, Array)>,
) -> Result<(Array, Array)> {
    // Unlike a slice for each step, one split has a gradient of linear size.
    let steps = inputs.iter().map(|input| widen(input)?.unstack(1)).collect::<Result<Vec<_>>>()?;
    let mut outputs = Vec::new();
    let at = |position: usize| std::array::from_fn(|input| &steps[input][position]);
    for slices in (0..values.dim(1)? as usize).map(at) {
        let (output, next) = step(slices, &state)?;
        outputs.push(output);
        state = next;
    }
    Ok((ops::stack(outputs, 1)?.reshape(values.shape())?.astype(float_dtype(values))?, state))
}

pub(super) fn row(vectors: &Array) -> Result<Array> {
    vectors.expand_dims(-2)
}

pub(super) fn column(vectors: &Array) -> Result<Array> {
    vectors.expand_dims(-1)
}
