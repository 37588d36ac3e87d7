//! Dropout.

use super::Mode;
use super::module::modules;
use crate::error::{Result, ensure};
use crate::{Array, Tree, ops, probe, random};

/// While training, zeroes values at random and scales up the rest to keep the mean.
#[derive(Clone, Debug, Tree)]
#[doc(alias = "Dropout2d", alias = "Dropout3d")]
pub struct Dropout {
    probability: f64,
    spatial_axes: usize,
    mode: Mode,
}

impl Dropout {
    /// Drops each element with the given probability, which is at least 0 and below 1.
    pub fn new(probability: f64) -> Result<Self> {
        Self::channels(probability, 0)
    }

    /// Drops whole channels: one draw serves every position along the `spatial_axes` axes that come
    /// before the last. With 2 it is `Dropout2d`, and with 3 `Dropout3d`.
    pub fn channels(probability: f64, spatial_axes: usize) -> Result<Self> {
        ensure!(
            (0.0..1.0).contains(&probability),
            "Dropout: the probability must be at least 0 and below 1, not {probability}"
        );
        Ok(Self { probability, spatial_axes, mode: Mode::Train })
    }

    /// Applies the layer. In [`Mode::Eval`] it returns `x`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        let axes = self.spatial_axes;
        ensure!(
            axes == 0 || axes < x.ndim(),
            "Dropout: {} lacks {axes} spatial axes and a channel axis",
            x.summary()
        );
        if self.mode == Mode::Eval || self.probability == 0.0 {
            return Ok(x.clone());
        }
        probe::training("Dropout");
        let mut shape = x.shape().to_vec();
        shape.iter_mut().rev().skip(1).take(axes).for_each(|length| *length = 1);
        let keep = 1.0 - self.probability;
        ops::select(&random::bernoulli(keep, shape, ())?, x * keep.recip(), 0)
    }
}

modules!(Dropout);
