//! Losses.
//!
//! None is reduced: each gives one value for each example or element, for the caller to weigh, mask,
//! `.mean(..)` or `.sum(..)`. Half-precision inputs give a `float32` loss. Predictions and targets
//! must have the same shape, because broadcasting `[n]` against `[n, 1]` is seldom meant.

use std::f64::consts::{LN_2, TAU};

use super::log_softmax;
use super::support::{check_shape, widen};
use crate::error::{Result, ensure};
use crate::ops::select;
use crate::ops::support::{clamp_positions, runs_on_cpu};
use crate::options::options;
use crate::{Array, backend, fast};

options! {
    /// Options of [`cross_entropy`].
    pub struct CrossEntropyOptions<'a> {
        /// The axis of the classes. The default is the last.
        axis: i32 = -1,
        /// The share of each target that is spread over all classes. The default is 0.
        label_smoothing: f64 = 0.0,
        /// A factor for each loss, in the shape of the result.
        weights: &'a Array,
        /// A class number whose loss is zero. PyTorch's is -100.
        ignore_index: i32,
    }
}

/// The cross entropy between the softmax of `logits` and `targets`.
///
/// `targets` holds either class numbers, in the shape of `logits` without the class axis, or
/// probabilities, in the shape of `logits`. A number out of range counts as the nearest class.
pub fn cross_entropy<'a>(
    logits: &Array,
    targets: &Array,
    options: impl Into<CrossEntropyOptions<'a>>,
) -> Result<Array> {
    const NAME: &str = "cross_entropy";
    let CrossEntropyOptions { axis, label_smoothing, weights, ignore_index } = options.into();
    ensure!(
        (0.0..1.0).contains(&label_smoothing),
        "{NAME}: label_smoothing must be at least 0 and below 1, not {label_smoothing}"
    );
    let log_probabilities = || log_softmax(&widen(logits)?, axis);
    let mut loss = if targets.dtype().is_float() {
        logits.check_axis(NAME, axis)?;
        check_shape(NAME, "target probabilities", targets, logits.shape())?;
        ensure!(ignore_index.is_none(), "{NAME}: ignore_index needs class numbers as targets");
        // A class that is masked out has a logit of minus infinity, and must add nothing.
        let finite =
            select(&logits.isneginf()?.logical_and(targets.equal(0))?, 0, log_probabilities())?;
        (-(finite * targets)?.sum(axis)?)?
    } else {
        check_classes(NAME, logits, targets, axis)?;
        // Only CUDA has the fused kernel. MLX's stand-in for it is inexact on large logits.
        if backend::has_cuda() && !runs_on_cpu() {
            fast::cross_entropy(&logits.moveaxis(axis, -1)?, targets)?
        } else {
            nll_loss(&log_probabilities()?, targets, axis)?
        }
    };
    if label_smoothing > 0.0 {
        let spread = (log_probabilities()?.mean(axis)? * label_smoothing)?;
        loss = ((loss * (1.0 - label_smoothing))? - spread)?;
    }
    if let Some(ignored) = ignore_index {
        let ignored = Array::scalar(ignored)?;
        loss = select(&targets.equal(&ignored)?, 0, &loss)?;
    }
    weigh(NAME, loss, weights)
}

/// The negated entry of `log_probabilities` that each class number in `targets` picks along `axis`.
/// A number out of range counts as the nearest class.
pub fn nll_loss(log_probabilities: &Array, targets: &Array, axis: i32) -> Result<Array> {
    check_classes("nll_loss", log_probabilities, targets, axis)?;
    let last = (log_probabilities.dim(axis)? - 1).max(0) as usize;
    let classes = clamp_positions("nll_loss", targets, last)?.expand_dims(axis)?;
    widen(&log_probabilities.take_along_axis(&classes, axis)?.squeeze(axis)?)?.negative()
}

options! {
    /// Options of [`binary_cross_entropy`].
    pub struct BinaryCrossEntropyOptions<'a> {
        /// Whether the inputs are logits, as by default, or else probabilities, whose logarithms
        /// are then kept above -100.
        with_logits: bool = true,
        /// A factor for each loss, in the shape of the result.
        weights: &'a Array,
    }
}

/// The cross entropy of each yes-or-no prediction, against targets between 0 and 1.
pub fn binary_cross_entropy<'a>(
    inputs: &Array,
    targets: &Array,
    options: impl Into<BinaryCrossEntropyOptions<'a>>,
) -> Result<Array> {
    const NAME: &str = "binary_cross_entropy";
    let BinaryCrossEntropyOptions { with_logits, weights } = options.into();
    let [x, y] = alike(NAME, [inputs, targets])?;
    let loss = if with_logits {
        (x.logaddexp(0)? - &x * &y)?
    } else {
        // The logarithm never sees zero, where its gradient would turn into NaN.
        let log = |p: &Array| {
            let is_zero = p.equal(0)?;
            select(&is_zero, -100.0, select(&is_zero, 1, p)?.log()?.maximum(-100.0))
        };
        (((&y - 1.0)? * log(&(1.0 - &x)?))? - &y * log(&x))?
    };
    weigh(NAME, loss, weights)
}

/// The absolute error.
pub fn l1_loss(predictions: &Array, targets: &Array) -> Result<Array> {
    error("l1_loss", predictions, targets)?.abs()
}

/// The squared error.
pub fn mse_loss(predictions: &Array, targets: &Array) -> Result<Array> {
    error("mse_loss", predictions, targets)?.square()
}

/// Half the squared error up to `delta`, and growing in a straight line beyond. The usual `delta`
/// is 1.
pub fn huber_loss(predictions: &Array, targets: &Array, delta: f64) -> Result<Array> {
    ensure!(delta > 0.0, "huber_loss: delta must be positive, not {delta}");
    let distance = error("huber_loss", predictions, targets)?.abs()?;
    let near = distance.minimum(delta)?;
    &near * (distance - &near * 0.5)
}

/// [`huber_loss`] divided by its threshold `beta`, which at 0 is [`l1_loss`]. The usual `beta` is 1.
pub fn smooth_l1_loss(predictions: &Array, targets: &Array, beta: f64) -> Result<Array> {
    ensure!(beta >= 0.0, "smooth_l1_loss: beta must be zero or positive, not {beta}");
    if beta == 0.0 {
        l1_loss(predictions, targets)
    } else {
        huber_loss(predictions, targets, beta)? / beta
    }
}

/// The logarithm of the hyperbolic cosine of the error.
pub fn log_cosh_loss(predictions: &Array, targets: &Array) -> Result<Array> {
    let error = error("log_cosh_loss", predictions, targets)?;
    error.logaddexp(-&error)? - LN_2
}

/// `max(0, 1 - prediction · target)`, for targets of -1 or 1.
pub fn hinge_loss(predictions: &Array, targets: &Array) -> Result<Array> {
    let [x, y] = alike("hinge_loss", [predictions, targets])?;
    (1.0 - (x * y)?)?.maximum(0)
}

/// `max(0, margin - target · (first - second))`, for targets of -1 or 1. The usual margin is 0.
pub fn margin_ranking_loss(
    first: &Array,
    second: &Array,
    targets: &Array,
    margin: f64,
) -> Result<Array> {
    let [first, second, y] = alike("margin_ranking_loss", [first, second, targets])?;
    (margin - (y * (first - second))?)?.maximum(0)
}

/// The Kullback-Leibler divergence of `targets` from `inputs`, both log-probabilities along `axis`.
pub fn kl_div_loss(inputs: &Array, targets: &Array, axis: i32) -> Result<Array> {
    inputs.check_axis("kl_div_loss", axis)?;
    let [x, y] = alike("kl_div_loss", [inputs, targets])?;
    (y.exp()? * select(&y.isneginf()?, 0, &y - x))?.sum(axis)
}

options! {
    /// Options of [`gaussian_nll_loss`].
    pub struct GaussianNllOptions {
        /// Whether to include the constant `log(2π) / 2`.
        full: bool = false,
        /// The least variance. The default is 1e-6.
        eps: f64 = 1e-6,
    }
}

/// The negative log-likelihood of each target under a normal distribution.
pub fn gaussian_nll_loss(
    means: &Array,
    targets: &Array,
    variances: &Array,
    options: impl Into<GaussianNllOptions>,
) -> Result<Array> {
    let GaussianNllOptions { full, eps } = options.into();
    let [means, targets, variances] = alike("gaussian_nll_loss", [means, targets, variances])?;
    let variances = variances.maximum(eps)?;
    let twice = (variances.log()? + (targets - means)?.square()? / &variances)?;
    (twice + if full { TAU.ln() } else { 0.0 })? * 0.5
}

options! {
    /// Options of [`triplet_loss`].
    pub struct TripletOptions {
        /// The axis of the features. The default is the last.
        axis: i32 = -1,
        /// The order of the distance. The default is 2.
        p: f64 = 2.0,
        /// How much farther the negative should be than the positive. The default is 1.
        margin: f64 = 1.0,
        /// Added under the root, to keep the gradient finite. The default is 1e-6.
        eps: f64 = 1e-6,
    }
}

/// By how much each anchor fails to be nearer to its positive than to its negative.
pub fn triplet_loss(
    anchors: &Array,
    positives: &Array,
    negatives: &Array,
    options: impl Into<TripletOptions>,
) -> Result<Array> {
    let TripletOptions { axis, p, margin, eps } = options.into();
    ensure!(p > 0.0, "triplet_loss: p must be positive, not {p}");
    anchors.check_axis("triplet_loss", axis)?;
    let [anchors, positives, negatives] = alike("triplet_loss", [anchors, positives, negatives])?;
    let distance =
        |to: Array| ((&anchors - to)?.abs()?.power(p)?.sum(axis)? + eps)?.power(p.recip());
    ((distance(positives)? - distance(negatives))? + margin)?.maximum(0)
}

options! {
    /// Options of [`cosine_similarity_loss`].
    pub struct CosineSimilarityOptions {
        /// The axis of the features. The default is 1.
        axis: i32 = 1,
        /// The least product of the two norms. The default is 1e-8.
        eps: f64 = 1e-8,
    }
}

/// The cosine of the angle between `a` and `b`. As in Python MLX it is a similarity: to bring them
/// together, minimize its negative.
pub fn cosine_similarity_loss(
    a: &Array,
    b: &Array,
    options: impl Into<CosineSimilarityOptions>,
) -> Result<Array> {
    let CosineSimilarityOptions { axis, eps } = options.into();
    a.check_axis("cosine_similarity_loss", axis)?;
    let [a, b] = alike("cosine_similarity_loss", [a, b])?;
    let norm = |x: &Array| x.square()?.sum(axis)?.maximum(f32::MIN_POSITIVE)?.sqrt();
    (&a * &b)?.sum(axis)? / (norm(&a)? * norm(&b))?.maximum(eps)
}

/// Checks that the arrays have one shape, and widens them.
fn alike<const N: usize>(function: &str, arrays: [&Array; N]) -> Result<[Array; N]> {
    let mut wide = arrays.map(Array::clone);
    for array in &mut wide {
        let (first, other) = (arrays[0].shape(), array.shape());
        ensure!(first == other, "{function}: the shapes {first:?} and {other:?} must be the same");
        *array = widen(array)?;
    }
    Ok(wide)
}

fn error(function: &str, predictions: &Array, targets: &Array) -> Result<Array> {
    let [predictions, targets] = alike(function, [predictions, targets])?;
    predictions - targets
}

fn check_classes(function: &str, scores: &Array, targets: &Array, axis: i32) -> Result<()> {
    let mut shape = scores.shape().to_vec();
    shape.remove(scores.check_axis(function, axis)?);
    check_shape(function, "the class numbers", targets, &shape)
}

fn weigh(function: &str, loss: Array, weights: Option<&Array>) -> Result<Array> {
    let Some(weights) = weights else { return Ok(loss) };
    check_shape(function, "the weights", weights, loss.shape())?;
    loss * weights
}
