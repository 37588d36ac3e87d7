//! Testing guesses at why a tensor differs.

use std::cell::Cell;
use std::slice;

use super::{Cause, Metrics, Tolerance, rotary};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::io::{TensorInfo, widen};

/// How many elements a guess is tried on before it is tried on all of them.
const SAMPLES: usize = 96;
/// How many guesses may be tried on every element, which bounds the time for one tensor.
const FULL_TRIALS: usize = 12;
/// With more axes than this that are longer than one, their orders are too many to try.
const MAX_PERMUTED_AXES: usize = 6;

/// Looks for a cause in the two tensors alone. Undoing it must bring them within `tolerance`.
///
/// A fitted line takes up some of any error, so it must leave no more than `max_left_by_fit`.
pub(super) fn diagnose(
    actual: &TensorInfo,
    expected: &TensorInfo,
    tolerance: Tolerance,
    max_left_by_fit: f64,
) -> Result<Option<Cause>> {
    let Some(mismatch) = Mismatch::read(actual, expected, tolerance)? else { return Ok(None) };
    Ok(if mismatch.actual.shape == mismatch.expected.shape {
        (mismatch.overflow().or_else(|| mismatch.permuted()))
            .or_else(|| mismatch.scaled(max_left_by_fit))
            .or_else(|| rotary::layout(&mismatch))
            .or_else(|| rotary::pairing(&mismatch))
            .or_else(|| rotary::offset(&mismatch))
    } else {
        let is_reshaped = mismatch.is_cured_by(|position| mismatch.actual.at(position));
        is_reshaped.then_some(Cause::Reshaped).or_else(|| mismatch.permuted())
    })
}

/// A real tensor in host memory, in its own dtype.
pub(super) struct Values {
    bytes: Vec<u8>,
    dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Values {
    fn read(tensor: &TensorInfo) -> Result<Self> {
        let shape = tensor.shape().iter().map(|&length| length as usize).collect();
        Ok(Self { bytes: tensor.to_bytes()?, dtype: tensor.readable_dtype()?, shape })
    }

    fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub(super) fn at(&self, position: usize) -> f64 {
        let mut value = 0.0;
        widen(self.dtype, &self.bytes[position * self.dtype.size()..], slice::from_mut(&mut value));
        value
    }

    pub(super) fn stride(&self, axis: usize) -> usize {
        self.shape[axis + 1..].iter().product()
    }

    /// [`at`](Self::at), of this tensor with its axes in the order of `axes`.
    pub(super) fn transposed(&self, axes: &[i32]) -> impl Fn(usize) -> f64 {
        let step = |&axis: &i32| (self.shape[axis as usize], self.stride(axis as usize));
        let steps: Vec<_> = axes.iter().rev().map(step).filter(|&(length, _)| length > 1).collect();
        move |mut position| {
            let mut source = 0;
            for &(length, stride) in &steps {
                source += position % length * stride;
                position /= length;
            }
            self.at(source)
        }
    }
}

/// Two tensors of one size that did not pass.
pub(super) struct Mismatch {
    pub actual: Values,
    expected: Values,
    tolerance: Tolerance,
    trials: Cell<usize>,
}

impl Mismatch {
    /// `None` if the tensors are complex or empty, or differ in size.
    pub(super) fn read(
        actual: &TensorInfo,
        expected: &TensorInfo,
        tolerance: Tolerance,
    ) -> Result<Option<Self>> {
        let is_complex =
            actual.readable_dtype()?.is_complex() || expected.readable_dtype()?.is_complex();
        if is_complex || actual.size() != expected.size() || actual.size() == 0 {
            return Ok(None);
        }
        let (actual, expected) = (Values::read(actual)?, Values::read(expected)?);
        Ok(Some(Self { actual, expected, tolerance, trials: Cell::new(FULL_TRIALS) }))
    }

    /// Whether the tensor passes if `repaired` gives the actual value for each expected position.
    pub(super) fn is_cured_by(&self, repaired: impl Fn(usize) -> f64) -> bool {
        self.error_after(repaired).is_some()
    }

    /// The relative L2 error that is left, if it passes.
    fn error_after(&self, repaired: impl Fn(usize) -> f64) -> Option<f64> {
        let count = self.expected.len();
        if count > SAMPLES {
            if self.sampled_error(&repaired) > 4.0 * self.tolerance.max_relative_l2() {
                return None;
            }
            self.trials.set(self.trials.get().checked_sub(1)?);
        }
        let metrics = Metrics::of_pairs(count, |at| (repaired(at), self.expected.at(at)));
        self.tolerance.admits(&metrics).then(|| metrics.relative_l2())
    }

    /// An estimate of the relative L2 error that is left, from a few elements.
    pub(super) fn sampled_error(&self, repaired: impl Fn(usize) -> f64) -> f64 {
        let count = self.expected.len();
        // Multiples of the golden ratio spread evenly and fall in step with no axis.
        let scatter = |n: usize| match count > SAMPLES {
            true => (((n + 1) as f64 * 0.618_033_988_749_895).fract() * count as f64) as usize,
            false => n,
        };
        let pair = |at| (repaired(at), self.expected.at(at));
        Metrics::of_pairs(count.min(SAMPLES), |n| pair(scatter(n))).relative_l2()
    }

    fn overflow(&self) -> Option<Cause> {
        let own = self.actual.dtype;
        // A result is often widened after it has overflowed.
        let floats =
            [(Dtype::Float16, 65504.0), (Dtype::Bfloat16, 3.38e38), (Dtype::Float32, 3.4e38)];
        let (dtype, largest) = match own {
            Dtype::Bool => return None,
            _ if own.is_integer() => return self.wrapped(),
            _ => floats.into_iter().rfind(|&(dtype, largest)| {
                let is_possible = dtype == own || dtype == Dtype::Float16 || own == Dtype::Float64;
                is_possible && self.pairs().any(|pair| overflows(pair, largest))
            })?,
        };
        self.overflow_where(dtype, |pair| overflows(pair, largest))
    }

    fn wrapped(&self) -> Option<Cause> {
        let dtype = self.actual.dtype;
        let period = 2f64.powi(8 * dtype.size() as i32);
        self.overflow_where(dtype, |(a, e)| a != e && (a - e) % period == 0.0)
    }

    fn overflow_where(&self, dtype: Dtype, is_lost: impl Fn((f64, f64)) -> bool) -> Option<Cause> {
        let count = self.pairs().filter(|&pair| is_lost(pair)).count();
        // The lost values are left out, or their size would hide any error in the others.
        let others = || {
            Metrics::of_pairs(self.expected.len(), |position| {
                let pair = (self.actual.at(position), self.expected.at(position));
                if is_lost(pair) { (0.0, 0.0) } else { pair }
            })
        };
        (count > 0 && self.tolerance.admits(&others())).then_some(Cause::Overflow { dtype, count })
    }

    fn pairs(&self) -> impl Iterator<Item = (f64, f64)> {
        (0..self.expected.len())
            .map(|position| (self.actual.at(position), self.expected.at(position)))
    }

    fn permuted(&self) -> Option<Cause> {
        let mut orders = self.permutations().into_iter();
        let axes = orders.find(|axes| self.is_cured_by(self.actual.transposed(axes)))?;
        Some(Cause::Permuted { axes })
    }

    /// Each other order of the actual tensor's axes that gives the expected shape.
    pub(super) fn permutations(&self) -> Vec<Vec<i32>> {
        let (from, to) = (&self.actual.shape, &self.expected.shape);
        let long_axes = from.iter().filter(|&&length| length > 1).count();
        if from.len() != to.len() || long_axes > MAX_PERMUTED_AXES {
            return Vec::new();
        }
        let mut orders = vec![Vec::new()];
        for &length in to {
            let extended = orders.iter().flat_map(|order: &Vec<i32>| {
                let unused = (0..from.len() as i32)
                    .filter(move |axis| from[*axis as usize] == length && !order.contains(axis));
                // One axis of length one is as good as another.
                let count = if length == 1 { 1 } else { usize::MAX };
                unused.take(count).map(move |axis| [&order[..], &[axis]].concat())
            });
            orders = extended.collect();
        }
        orders.retain(|order| !order.is_sorted());
        orders
    }

    /// Fits a factor, an offset, and then both, by least squares.
    fn scaled(&self, max_left: f64) -> Option<Cause> {
        let [mut n, mut sum_a, mut sum_e, mut sum_ae, mut sum_ee] = [0.0; 5];
        for (a, e) in self.pairs().filter(|(a, e)| a.is_finite() && e.is_finite()) {
            [n, sum_a, sum_e] = [n + 1.0, sum_a + a, sum_e + e];
            [sum_ae, sum_ee] = [sum_ae + a * e, sum_ee + e * e];
        }
        // Integers stay exact only with exact coefficients.
        let tidy = |value: f64| f64::from(value as f32);
        let fit = |factor: f64, offset: f64, least_count: f64| {
            let (factor, offset) = (tidy(factor), tidy(offset));
            // A line passes through any few points.
            let is_telling = n >= least_count && factor.is_normal() && offset.is_finite();
            let undone = |position| (self.actual.at(position) - offset) / factor;
            let error = is_telling.then(|| self.error_after(undone))??;
            (error <= max_left).then_some((error, Cause::Scaled { factor, offset }))
        };
        let simple = [fit(sum_ae / sum_ee, 0.0, 3.0), fit(1.0, (sum_a - sum_e) / n, 3.0)];
        let best = simple.into_iter().flatten().min_by(|a, b| a.0.total_cmp(&b.0));
        let slope = (n * sum_ae - sum_a * sum_e) / (n * sum_ee - sum_e * sum_e);
        best.or_else(|| fit(slope, (sum_a - slope * sum_e) / n, 5.0)).map(|(_, cause)| cause)
    }
}

/// Whether a finite expected value is past `largest`, and the actual one is not finite or stuck there.
fn overflows((actual, expected): (f64, f64), largest: f64) -> bool {
    expected.is_finite()
        && expected.abs() > largest
        && (!actual.is_finite() || actual.abs() == largest)
}
