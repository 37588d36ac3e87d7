//! Seeded cases, and how close a result has to be.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mlx_rs::cpu::{self, Kernels};
use mlx_rs::prelude::*;

use crate::support;

pub const FLOATS: [Dtype; 3] = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16];

/// The relative error of one rounding to `f32`.
pub const ROUNDING: f64 = f32::EPSILON as f64 / 2.0;

/// How far the errors of two equally good orders of rounding can differ, as a factor.
pub const CHANCE: f64 = 1.05;

/// Runs `body` on the CPU, or says that there are no kernels of ours to test.
pub fn with_our_kernels(body: impl FnOnce() -> Result<()>) -> Result<()> {
    if cpu::kernels() == Kernels::Stock {
        support::skip("MLX's own CPU kernels are in use");
        return Ok(());
    }
    Device::cpu().scope(body)
}

/// Runs `count` seeded cases, taking the floating-point types in turn.
pub fn for_cases(count: u64, case: impl Fn(&mut Rng, Dtype) -> Result<()>) -> Result<()> {
    with_our_kernels(|| {
        (0..count).zip(FLOATS.into_iter().cycle()).try_for_each(|(seed, dtype)| {
            case(&mut Rng::with_seed(seed), dtype).with_context(|| format!("seed {seed}, {dtype}"))
        })
    })
}

/// The value of `dtype` nearest to the `f32` nearest to `value`.
pub fn rounded(value: f64, dtype: Dtype) -> f64 {
    match dtype {
        Dtype::Float16 => f16::from_f32(value as f32).into(),
        Dtype::Bfloat16 => bf16::from_f32(value as f32).into(),
        _ => (value as f32).into(),
    }
}

pub fn values_of(array: &Array) -> Result<Vec<f64>> {
    Ok(match array.dtype() {
        Dtype::Float16 => array.to_vec::<f16>()?.into_iter().map(f64::from).collect(),
        Dtype::Bfloat16 => array.to_vec::<bf16>()?.into_iter().map(f64::from).collect(),
        _ => array.to_vec::<f32>()?.into_iter().map(f64::from).collect(),
    })
}

/// A true value, and how far a kernel may be from it before it rounds its result.
#[derive(Clone, Copy, Debug)]
pub struct Truth {
    pub value: f64,
    pub slack: f64,
}

impl Truth {
    /// Allows as much error as this many roundings to `f32`.
    pub fn within(roundings: f64, value: f64) -> Self {
        Self { value, slack: roundings * ROUNDING * value.abs() }
    }

    /// A sum, whose error is relative to its terms' sizes and not to itself.
    pub fn sum(terms: impl IntoIterator<Item = f64>) -> Self {
        let (mut value, mut size) = (0.0, 0.0);
        for term in terms {
            value += term;
            size += term.abs();
        }
        Self { value, slack: 8.0 * ROUNDING * size }
    }

    pub fn plus_slack(self, slack: f64) -> Self {
        Self { slack: self.slack + slack, ..self }
    }

    fn admits(self, found: f64, dtype: Dtype) -> bool {
        if !self.value.is_finite() {
            return found == self.value || (found.is_nan() && self.value.is_nan());
        }
        let bound = |sign: f64| rounded(self.value + sign * self.slack, dtype);
        (bound(-1.0)..=bound(1.0)).contains(&found)
    }
}

/// Checks that each element is its truth, moved by at most its slack and then rounded once.
pub fn expect(found: &Array, dtype: Dtype, truths: impl IntoIterator<Item = Truth>) -> Result<()> {
    let (values, truths) = (values_of(found)?, Vec::from_iter(truths));
    let shape = found.shape();
    ensure!(found.dtype() == dtype, "the result is {}", found.dtype());
    ensure!(values.len() == truths.len(), "{shape:?} does not have {} elements", truths.len());
    for (at, (value, truth)) in values.into_iter().zip(truths).enumerate() {
        ensure!(
            truth.admits(value, dtype),
            "element {at} of {shape:?} is {value:e}, not {truth:?}"
        );
    }
    Ok(())
}

/// The root-mean-square error, in which a value that is not finite counts as none.
pub fn rms_error(found: Vec<f64>, truths: &[Truth]) -> f64 {
    let squares = found.iter().zip(truths).map(|(found, truth)| (found - truth.value).powi(2));
    (squares.filter(|square| square.is_finite()).sum::<f64>() / truths.len() as f64).sqrt()
}

/// The largest value, or NaN if there is one.
pub fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::NEG_INFINITY, |a, b| if a > b || a.is_nan() { a } else { b })
}

pub fn softmax(logits: &[f64]) -> Vec<f64> {
    let peak = largest(logits.iter().copied());
    let total: f64 = logits.iter().map(|logit| (logit - peak).exp()).sum();
    logits.iter().map(|logit| (logit - peak).exp() / total).collect()
}

unsafe extern "C" {
    pub safe fn erf(x: f64) -> f64;
}

#[test]
fn the_check_refuses_a_neighbouring_value() -> Result<()> {
    let passes = |found: bf16, value| {
        let truth = Truth::within(8.0, value);
        anyhow::Ok(expect(&Array::scalar(found)?, Dtype::Bfloat16, [truth]).is_ok())
    };
    assert!(passes(bf16::ONE, 1.001)? && passes(bf16::NAN, f64::NAN)?);
    assert!(!passes(bf16::ONE + bf16::EPSILON, 1.001)?);
    assert!(!passes(bf16::NAN, 1.0)? && !passes(bf16::MAX, f64::INFINITY)?);
    Ok(())
}
