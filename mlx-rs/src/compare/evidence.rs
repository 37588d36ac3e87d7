//! A suspect as arrays, and the one rule that decides between a cause and a hint.

use super::{Cause, Comparison, Hint};
use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::Result;
use crate::io::TensorInfo;
use crate::ops;
use crate::stream::on_cpu;

/// A larger tensor is not examined, since several copies of it would be held in `f64`.
const MAX_ELEMENTS: usize = 1 << 25;
/// With fewer elements than this, a match could be luck.
const MIN_ELEMENTS: usize = 16;
/// A cause must leave less error than this. Rounding to 16 bits leaves more, and could hide that
/// the true mistake is a similar one.
const MAX_LEFT_BY_CAUSE: f64 = 1e-4;
/// How many times smaller a cause must make the error.
pub(super) const CAUSE_GAIN: f64 = 8.0;
/// How many times smaller a hint must make it.
const HINT_GAIN: f64 = 4.0;

/// The two sides of one tensor in `f64`, in the same layout. Compute with them [`on_cpu`].
pub(super) struct Sides {
    pub actual: Array,
    pub expected: Array,
}

impl Sides {
    /// `None` unless they are real floats of one shape, and of a size worth examining.
    pub fn read(actual: &TensorInfo, expected: &TensorInfo) -> Result<Option<Self>> {
        let are_floats = [actual, expected].iter().all(|t| t.dtype().is_some_and(Dtype::is_float));
        let fits = (MIN_ELEMENTS..=MAX_ELEMENTS).contains(&actual.size());
        if !(are_floats && fits && actual.shape() == expected.shape()) {
            return Ok(None);
        }
        Ok(Some(Self { actual: wide(&load(actual)?)?, expected: wide(&load(expected)?)? }))
    }
}

pub(super) fn load(tensor: &TensorInfo) -> Result<Array> {
    Array::from_bytes(&tensor.to_bytes()?, tensor.shape(), tensor.readable_dtype()?)
}

/// `array` in `f64`. An infinity, as in masked logits, becomes zero so that distances are finite.
pub(super) fn wide(array: &Array) -> Result<Array> {
    on_cpu(|| {
        let array = array.astype(Dtype::Float64)?;
        ops::select(&array.isinf()?, 0, &array)
    })
}

pub(super) fn dot(a: &Array, b: &Array) -> Result<f64> {
    on_cpu(|| (a * b)?.sum(..)?.item())
}

/// The relative L2 error, which is infinite if there is a NaN.
pub(super) fn distance(actual: &Array, expected: &Array) -> Result<f64> {
    let difference = on_cpu(|| actual - expected)?;
    let error = (dot(&difference, &difference)? / dot(expected, expected)?).sqrt();
    Ok(if error.is_nan() { f64::INFINITY } else { error })
}

/// The mistakes that have been tried on one suspect.
pub(super) struct Findings {
    error: f64,
    limit: f64,
    /// The one that left the least error, with that error.
    best: Option<(f64, Cause)>,
}

impl Findings {
    /// For a suspect with this relative `error`, of which rounding explains `limit`.
    pub fn new(error: f64, limit: f64) -> Self {
        Self { error, limit: limit.min(MAX_LEFT_BY_CAUSE), best: None }
    }

    /// Notes the error that is `left` when `cause` is undone. In a near tie the earlier one stays,
    /// so offer the likelier first.
    pub fn offer(&mut self, left: f64, cause: Cause) {
        if left < self.best.as_ref().map_or(self.error, |(least, _)| 0.7 * least) {
            self.best = Some((left, cause));
        }
    }

    /// Whether a mistake explains so much that no other needs trying.
    pub fn is_settled(&self) -> bool {
        self.best.as_ref().is_some_and(|(left, _)| *left <= self.limit.min(self.error / 100.0))
    }

    /// Gives `comparison` the best finding, if it is good enough. Returns whether it was.
    pub fn conclude(self, comparison: &mut Comparison) -> bool {
        let Some((left, cause)) = self.best else { return false };
        if left <= self.limit.min(self.error / CAUSE_GAIN) {
            comparison.cause = Some(cause);
        } else if left <= self.error / HINT_GAIN {
            comparison.hint = Some(Hint::partly(&cause, left / self.error));
        }
        left <= self.error / HINT_GAIN
    }
}
