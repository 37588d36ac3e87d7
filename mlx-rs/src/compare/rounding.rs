//! How much error rounding explains.

use super::Metrics;
use crate::dtype::Dtype;
use crate::error::Result;
use crate::io::TensorInfo;

/// How many times a right layer may multiply the largest error before it, as a norm does when it
/// scales down a few huge channels that had made the error look small. Right ports stay under 3.
const GROWTH: f64 = 8.0;
/// Errors above this come from 16-bit rounding, and leave less room before they hide any mistake.
const COARSE: f64 = 1e-4;
const COARSE_GROWTH: f64 = 5.0;

/// Whether one tensor's error is explained.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Judgement {
    /// The greatest relative L2 error that is.
    pub limit: f64,
    pub is_suspect: bool,
}

/// The errors of the tensors so far.
#[derive(Default)]
pub(super) struct Rounding {
    /// The largest that was only rounding.
    settled: f64,
    /// The largest since a suspect, whose error the later layers inherit.
    inherited: f64,
}

impl Rounding {
    /// Judges the next tensor. It has no `metrics` if its shape is wrong.
    ///
    /// `isolated_error` gives its error when its layer has right inputs, if that can be measured.
    pub fn judge(
        &mut self,
        [actual, expected]: [&TensorInfo; 2],
        metrics: Option<&Metrics>,
        isolated_error: impl FnOnce() -> Result<Option<f64>>,
    ) -> Result<Judgement> {
        let before = self.settled.max(self.inherited);
        let floor = floor(actual).zip(floor(expected)).map(|(a, e)| a.max(e));
        let mut limit = match floor {
            Some(floor) if self.settled > COARSE => floor.max(COARSE_GROWTH * before),
            Some(floor) => floor.max(GROWTH * before),
            // After coarse rounding, an integer such as the likeliest token may be any other.
            None if before > COARSE => f64::INFINITY,
            None => 0.0,
        };
        let Some(metrics) = metrics else { return Ok(Judgement { limit, is_suspect: true }) };
        let error = error(metrics);
        // A layer that is right on right inputs has only enlarged an earlier error.
        if error > limit && error.is_finite() && isolated_error()?.is_some_and(|own| own <= limit) {
            limit = error;
        }
        let is_suspect = error > limit;
        // One wrong index can change everything that is computed from it.
        let passed_on = if floor.is_none() && error > 0.0 { 1.0 } else { error };
        if is_suspect || self.inherited > 0.0 {
            self.inherited = self.inherited.max(passed_on);
        } else {
            self.settled = self.settled.max(passed_on);
        }
        Ok(Judgement { limit, is_suspect })
    }

    /// Notes that the port went on with the reference's value, and so inherits no mistake.
    pub fn restart(&mut self) {
        self.inherited = 0.0;
    }
}

/// The relative L2 error, or infinity if a NaN or an infinity is not matched.
pub(super) fn error(metrics: &Metrics) -> f64 {
    let is_finite = metrics.nan_mismatches() + metrics.infinity_mismatches() == 0;
    if is_finite { metrics.relative_l2() } else { f64::INFINITY }
}

/// The error that a right layer may have on exact inputs, or `None` for an integer or a boolean.
fn floor(tensor: &TensorInfo) -> Option<f64> {
    let dtype = tensor.dtype()?;
    // Quantized types, and floats of 8 bits or fewer, are read as wider ones.
    let is_packed = tensor.nbytes() < (tensor.size() * dtype.size()) as u64;
    match dtype {
        _ if is_packed => Some(0.25),
        Dtype::Bfloat16 => Some(4e-2),
        Dtype::Float16 => Some(5e-3),
        Dtype::Float32 | Dtype::Complex64 => Some(5e-6),
        Dtype::Float64 => Some(1e-12),
        _ => None,
    }
}
