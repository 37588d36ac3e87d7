//! The outcome of a comparison.

use serde::{Serialize, Serializer};
use serde_json::json;

use super::rounding::Judgement;
use super::{Cause, DifferenceMap, Hint, Layout, Metrics, Tolerance};
use crate::io::TensorInfo;

/// How each expected tensor fared, in execution order.
///
/// It prints as a table, and serializes as `mlx compare --json` does.
#[derive(Clone, Debug)]
#[must_use = "a report that has not passed is not an `Err`"]
pub struct Report {
    pub(super) tensors: Vec<Comparison>,
    pub(super) unchecked: Vec<String>,
}

impl Report {
    /// Whether every tensor passed.
    pub fn passed(&self) -> bool {
        self.first_divergence().is_none()
    }

    /// The first tensor that failed. Later ones usually fail because of it.
    pub fn first_divergence(&self) -> Option<&Comparison> {
        self.tensors.iter().find(|tensor| !tensor.passed())
    }

    /// The first tensor whose error is more than rounding explains, whether or not it failed.
    ///
    /// This is where to look for a mistake. A small one passes at first, and fails layers later if
    /// at all.
    pub fn first_suspect(&self) -> Option<&Comparison> {
        self.tensors.iter().find(|tensor| tensor.is_suspect())
    }

    /// Every tensor.
    pub fn tensors(&self) -> &[Comparison] {
        &self.tensors
    }

    /// The tensor with this name.
    pub fn get(&self, name: &str) -> Option<&Comparison> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    /// The names that only the actual side has. They do not fail the comparison.
    pub fn unchecked(&self) -> &[String] {
        &self.unchecked
    }

    /// The positions of up to `count` tensors that differ: the first failure, the first suspect,
    /// and then the worst.
    pub(super) fn worst(&self, count: usize) -> Vec<usize> {
        let mut differing: Vec<_> = (self.tensors.iter().enumerate())
            .filter_map(|(position, tensor)| {
                let metrics = tensor.metrics().filter(|metrics| metrics.worst_index().is_some())?;
                let error = tensor.problem().map_or(metrics.relative_l2(), |_| f64::INFINITY);
                Some((position, tensor.passed(), error))
            })
            .collect();
        let first = differing.iter().position(|&(_, passed, _)| !passed);
        let first = first.map(|index| differing.remove(index));
        let suspect = self.tensors.iter().position(Comparison::is_suspect);
        let suspect = differing.iter().position(|&(position, ..)| Some(position) == suspect);
        let suspect = suspect.map(|index| differing.remove(index));
        differing.sort_by(|a, b| a.1.cmp(&b.1).then(b.2.total_cmp(&a.2)));
        let ranked = first.into_iter().chain(suspect).chain(differing);
        ranked.take(count).map(|(position, ..)| position).collect()
    }
}

/// How one expected tensor fared.
#[derive(Clone, Debug)]
pub struct Comparison {
    name: String,
    actual: Option<(String, Vec<i32>)>,
    expected: (String, Vec<i32>),
    tolerance: Tolerance,
    pub(super) metrics: Option<Metrics>,
    pub(super) layout: Option<Layout>,
    pub(super) judgement: Judgement,
    pub(super) is_strict: bool,
    pub(super) cause: Option<Cause>,
    pub(super) hint: Option<Hint>,
    pub(super) map: Option<DifferenceMap>,
}

impl Comparison {
    pub(super) fn new(
        actual: Option<&TensorInfo>,
        expected: &TensorInfo,
        tolerance: Tolerance,
    ) -> Self {
        let header =
            |tensor: &TensorInfo| (tensor.stored_type().to_owned(), tensor.shape().to_vec());
        Self {
            name: expected.name().to_owned(),
            actual: actual.map(header),
            expected: header(expected),
            tolerance,
            metrics: None,
            layout: None,
            judgement: Judgement::default(),
            is_strict: false,
            cause: None,
            hint: None,
            map: None,
        }
    }

    /// The tensor's name on the expected side.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the actual tensor exists, has the expected shape and is within the tolerance. In a
    /// [strict](super::CompareOptions::strict) comparison it must not be a suspect either.
    pub fn passed(&self) -> bool {
        self.is_within_tolerance() && !(self.is_strict && self.is_suspect())
    }

    pub(super) fn is_within_tolerance(&self) -> bool {
        self.metrics.as_ref().is_some_and(|metrics| self.tolerance.admits(metrics))
    }

    /// Whether the error is above the [`rounding_limit`](Self::rounding_limit), so that something
    /// went wrong here and not earlier. A tensor of the wrong shape is a suspect, and a missing one
    /// is not.
    pub fn is_suspect(&self) -> bool {
        self.judgement.is_suspect
    }

    /// The greatest relative L2 error that the tensor's types and the errors before it explain.
    pub fn rounding_limit(&self) -> f64 {
        self.judgement.limit
    }

    /// How the actual tensor is arranged, if that
    /// [was accepted](super::CompareOptions::accept_layouts) as another layout of the expected one.
    /// An index in the [`metrics`](Self::metrics) is then one into the actual tensor.
    pub fn layout(&self) -> Option<&Layout> {
        self.layout.as_ref()
    }

    /// The distances, or `None` if the actual tensor is missing or has another shape.
    pub fn metrics(&self) -> Option<&Metrics> {
        self.metrics.as_ref()
    }

    /// The limits that the tensor was held to.
    pub fn tolerance(&self) -> Tolerance {
        self.tolerance
    }

    /// The mistake that explains a failure or a suspect, if one of the usual ones was confirmed.
    pub fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }

    /// A guess at the mistake in a suspect that has no confirmed [`cause`](Self::cause).
    pub fn hint(&self) -> Option<&Hint> {
        self.hint.as_ref().filter(|_| self.cause.is_none())
    }

    /// All that there is to say besides the distances, as the tables of a report show it.
    pub fn notes(&self) -> Vec<String> {
        let notes = [
            self.problem(),
            self.layout().map(ToString::to_string),
            self.is_suspect().then(|| "suspect".to_owned()),
            self.cause().map(ToString::to_string),
            self.hint().map(|hint| format!("hint: {hint}")),
        ];
        notes.into_iter().flatten().collect()
    }

    /// The picture that [`difference_maps`](super::CompareOptions::difference_maps) asks for.
    pub fn difference_map(&self) -> Option<&DifferenceMap> {
        self.map.as_ref()
    }

    /// The actual tensor's shape, or `None` if it is missing.
    pub fn actual_shape(&self) -> Option<&[i32]> {
        self.actual.as_ref().map(|(_, shape)| shape.as_slice())
    }

    /// The expected tensor's shape.
    pub fn expected_shape(&self) -> &[i32] {
        &self.expected.1
    }

    /// The actual tensor's [stored type](TensorInfo::stored_type), or `None` if it is missing.
    pub fn actual_type(&self) -> Option<&str> {
        self.actual.as_ref().map(|(stored, _)| stored.as_str())
    }

    /// The expected tensor's [stored type](TensorInfo::stored_type).
    pub fn expected_type(&self) -> &str {
        &self.expected.0
    }

    /// What is wrong other than a distance, in words: that the tensor is missing, has another
    /// shape, or has NaNs or infinities that are not matched.
    pub fn problem(&self) -> Option<String> {
        let Some(shape) = self.actual_shape() else { return Some("missing".into()) };
        let Some(metrics) = self.metrics() else {
            return Some(format!("shape {shape:?}, expected {:?}", self.expected_shape()));
        };
        match (metrics.nan_mismatches(), metrics.infinity_mismatches()) {
            (0, 0) => None,
            (nans, 0) => Some(format!("{nans} unmatched NaN")),
            (0, infinities) => Some(format!("{infinities} unmatched inf")),
            (nans, infinities) => Some(format!("{nans} unmatched NaN, {infinities} unmatched inf")),
        }
    }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        json!({
            "passed": self.passed(),
            "first_divergence": self.first_divergence().map(Comparison::name),
            "first_suspect": self.first_suspect().map(Comparison::name),
            "tensors": self.tensors,
            "unchecked": self.unchecked,
        })
        .serialize(serializer)
    }
}

impl Serialize for Comparison {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let metrics = self.metrics();
        json!({
            "name": self.name,
            "passed": self.passed(),
            "cosine": metrics.map(Metrics::cosine),
            "relative_l2": metrics.map(Metrics::relative_l2),
            "max_abs_diff": metrics.map(Metrics::max_abs_diff),
            "min_abs_diff": metrics.map(Metrics::min_abs_diff),
            "euclidean": metrics.map(Metrics::euclidean),
            "manhattan": metrics.map(Metrics::manhattan),
            "worst_index": metrics.and_then(Metrics::worst_index),
            "nan_mismatches": metrics.map(Metrics::nan_mismatches),
            "infinity_mismatches": metrics.map(Metrics::infinity_mismatches),
            "actual_type": self.actual_type(),
            "actual_shape": self.actual_shape(),
            "expected_type": self.expected_type(),
            "expected_shape": self.expected_shape(),
            "tolerance": self.tolerance,
            "problem": self.problem(),
            "cause": self.cause().map(|c| json!({ "kind": c.kind(), "message": c.to_string() })),
            "hint": self.hint().map(|h| json!({ "kind": h.kind(), "message": h.to_string() })),
            "suspect": self.is_suspect(),
            "rounding_limit": self.rounding_limit(),
            "layout": self.layout().map(ToString::to_string),
        })
        .serialize(serializer)
    }
}
