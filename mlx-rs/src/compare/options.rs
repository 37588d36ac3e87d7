//! What is compared, and how close it has to be.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use serde::Serialize;

use super::Metrics;
use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::io::{Callback, Filter, Listener, Progress, Rename, TensorInfo};
use crate::options::options;
use crate::tree::{self, Tree};

options! {
    /// Options for [`check`](super::check), [`compare`](super::compare) and
    /// [`assert_close!`](crate::assert_close).
    pub struct CompareOptions<'a> {
        /// Whether a [suspect](super::Comparison::is_suspect) fails although it is within the
        /// limits. It is off by default, and catches small mistakes.
        strict: bool = false,
        /// Whether each [`tapped`](super::tapped) hands the port the reference's value, so that one
        /// run shows every wrong layer. It is off by default, and needs [`check`](super::check).
        isolate: bool = false,
        /// Whether a tensor may have its axes in another order than the reference's, or another
        /// shape, if its values then match. It is off by default, and suits channels-last ports.
        accept_layouts: bool = false,
        /// The least cosine similarity that passes, in place of the default for the types.
        min_cosine: f64,
        /// The greatest relative L2 error that passes, in place of the default for the types.
        max_relative_l2: f64,
        /// The greatest difference in any one element that passes. By default there is no limit.
        max_abs_diff: f64,
        /// Whether integers and booleans must be equal, as by default, or only as close as floats.
        exact_integers: bool = true,
        /// Whether to look for the [`Cause`](super::Cause) of each failure and suspect, as by
        /// default.
        diagnose: bool = true,
        /// How many tensors get a [`DifferenceMap`](super::DifferenceMap): the first that
        /// diverges, and then the worst. By default none do.
        difference_maps: usize = 0,
        filter(manual): Filter<'a>,
        rename(manual): Rename<'a>,
        progress(manual): Listener<'a>,
        weights(manual): Vec<(String, Array)> = Vec::new(),
    }
}

impl<'a> CompareOptions<'a> {
    /// Compares only the tensors whose name, after any renaming, `keep` accepts.
    pub fn filter(mut self, keep: impl Fn(&str) -> bool + 'a) -> Self {
        self.filter = Some(Callback(Rc::new(keep)));
        self
    }

    /// Turns each name in `actual` into its name in `expected`.
    pub fn rename(mut self, rename: impl Fn(&str) -> String + 'a) -> Self {
        self.rename = Some(Callback(Rc::new(rename)));
        self
    }

    /// Calls `listener` at the start and after each expected tensor.
    pub fn progress(mut self, listener: impl FnMut(Progress) + 'a) -> Self {
        self.progress = Some(Callback(Rc::new(RefCell::new(listener))));
        self
    }

    /// The port's model, so that [`check`](super::check) can call a weight by its path.
    pub fn weights(mut self, model: &(impl Tree + ?Sized)) -> Self {
        self.weights = tree::flatten(model);
        self
    }

    /// A name of the actual side as the expected side has it.
    pub(super) fn renamed(&self, name: &str) -> String {
        self.rename.as_ref().map_or_else(|| name.to_owned(), |Callback(rename)| rename(name))
    }

    pub(super) fn check(&self) -> Result<()> {
        let cosine = self.min_cosine.unwrap_or(1.0);
        ensure!((-1.0..=1.0).contains(&cosine), "a cosine is from -1 to 1, not {cosine}");
        for limit in [self.max_relative_l2, self.max_abs_diff].into_iter().flatten() {
            ensure!(limit >= 0.0, "a limit on an error is zero or more, not {limit}");
        }
        Ok(())
    }

    pub(super) fn tolerance(&self, actual: &TensorInfo, expected: &TensorInfo) -> Tolerance {
        let either = |test: fn(Dtype) -> bool| {
            [actual, expected].iter().any(|tensor| tensor.dtype().is_some_and(test))
        };
        if self.exact_integers && either(|dtype| dtype.is_integer() || dtype == Dtype::Bool) {
            return Tolerance { min_cosine: -1.0, max_relative_l2: 0.0, max_abs_diff: Some(0.0) };
        }
        let is_coarse = actual.is_quantized()
            || expected.is_quantized()
            || either(|dtype| matches!(dtype, Dtype::Float16 | Dtype::Bfloat16));
        let (cosine, relative_l2) = if is_coarse { (0.999, 5e-2) } else { (0.9999, 1e-3) };
        Tolerance {
            min_cosine: self.min_cosine.unwrap_or(cosine),
            max_relative_l2: self.max_relative_l2.unwrap_or(relative_l2),
            max_abs_diff: self.max_abs_diff,
        }
    }
}

/// The limits that one tensor was held to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Tolerance {
    min_cosine: f64,
    max_relative_l2: f64,
    max_abs_diff: Option<f64>,
}

impl Tolerance {
    /// The least cosine similarity that passes.
    pub fn min_cosine(&self) -> f64 {
        self.min_cosine
    }

    /// The greatest relative L2 error that passes.
    pub fn max_relative_l2(&self) -> f64 {
        self.max_relative_l2
    }

    /// The greatest difference in one element that passes, if there is a limit.
    pub fn max_abs_diff(&self) -> Option<f64> {
        self.max_abs_diff
    }

    /// These limits, with the one on the relative error lowered to `error`.
    pub(super) fn at_most(self, error: f64) -> Self {
        Self { max_relative_l2: self.max_relative_l2.min(error), ..self }
    }

    pub(super) fn admits(&self, metrics: &Metrics) -> bool {
        metrics.nan_mismatches() == 0
            && metrics.infinity_mismatches() == 0
            && metrics.cosine() >= self.min_cosine
            && metrics.relative_l2() <= self.max_relative_l2
            && self.max_abs_diff.is_none_or(|limit| metrics.max_abs_diff() <= limit)
    }
}

impl fmt::Display for Tolerance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { min_cosine, max_relative_l2, max_abs_diff } = *self;
        if max_abs_diff == Some(0.0) {
            return f.write_str("every value equal");
        }
        write!(f, "cosine >= {min_cosine}, relative L2 <= {max_relative_l2:e}")?;
        max_abs_diff.map_or(Ok(()), |limit| write!(f, ", every difference <= {limit:e}"))
    }
}
