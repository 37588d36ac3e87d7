//! Batch normalization, the one layer that changes as it runs.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, mem};

use super::Mode;
use super::module::modules;
use super::norm::{Affine, check_settings};
use super::support::{check_features, float_dtype, widen};
use crate::error::{Result, ensure, invalid};
use crate::options::options;
use crate::probe::{self, Knob};
use crate::transforms::leaks;
use crate::tree::{Visitor, VisitorMut};
use crate::{Array, Dtype, Tree, ops};

options! {
    /// Options of [`BatchNorm`].
    pub struct BatchNormOptions {
        /// Added to the variance. The default is 1e-5.
        eps: f32 = 1e-5,
        /// The newest batch's share of the running statistics. The default is 0.1.
        momentum: f64 = 0.1,
        /// Whether there are the parameters `weight` and `bias`. On by default.
        affine: bool = true,
        /// Whether to keep running statistics for evaluation. On by default.
        track_running_stats: bool = true,
    }
}

/// Normalizes each channel over a batch while training, and by the buffers `running_mean` and
/// `running_var` in [`Mode::Eval`].
///
/// Training updates the buffers through `&self`. A compiled function that trains must therefore
/// have the layer in its [state](crate::transforms::compile_mut), not among its captures: under
/// `compile`, `vmap` or export, training a captured layer is an error, and leaves it as it was.
/// Transforms that work on a copy of their input, such as `grad` and `checkpoint`, update only that
/// copy.
#[derive(Clone, Debug, Tree)]
pub struct BatchNorm {
    #[tree(flatten)]
    affine: Affine,
    #[tree(flatten)]
    running: Option<Running>,
    dims: i32,
    eps: f32,
    momentum: f64,
    mode: Mode,
}

impl BatchNorm {
    /// A layer for `dims` channels.
    pub fn new(dims: i32, options: impl Into<BatchNormOptions>) -> Result<Self> {
        let BatchNormOptions { eps, momentum, affine, track_running_stats } = options.into();
        check_settings("BatchNorm", dims, eps)?;
        ensure!((0.0..=1.0).contains(&momentum), "BatchNorm: momentum {momentum} is not in 0 to 1");
        let (mean, variance) =
            (ops::zeros(dims, Dtype::Float32)?, ops::ones(dims, Dtype::Float32)?);
        let running = track_running_stats.then(|| Running::new(Statistics { mean, variance }));
        let affine = Affine::new(dims, affine, affine)?;
        Ok(Self { affine, running, dims, eps, momentum, mode: Mode::Train })
    }

    /// Normalizes `[batch, positions..., dims]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        check_features("BatchNorm", x, self.dims)?;
        let wide = widen(x)?;
        let Statistics { mean, variance } = match (&self.running, self.mode) {
            (Some(running), Mode::Eval) => running.snapshot(),
            _ => self.measure(&wide)?,
        };
        let eps = probe::number(Knob::Epsilon, self.eps);
        let normalized = ((wide - mean)? * (widen(&variance)? + eps)?.rsqrt())?;
        self.affine.apply(normalized)?.astype(float_dtype(x))
    }

    fn measure(&self, x: &Array) -> Result<Statistics> {
        let count = (x.size() / self.dims as usize) as f64;
        ensure!(count > 1.0, "BatchNorm: {} has too few values a channel to measure", x.summary());
        let axes: Vec<_> = (0..x.ndim() as i32 - 1).collect();
        let batch = Statistics { mean: x.mean(&axes[..])?, variance: x.var(&axes[..], ())? };
        if let Some(running) = &self.running {
            probe::training("BatchNorm");
            let blend = |old: &Array, new: &Array, correction: f64| {
                let kept = (widen(old)? * (1.0 - self.momentum))?;
                (kept + new.stop_gradient()? * (self.momentum * correction))?.astype(old.dtype())
            };
            running.update(|old| {
                let variance = blend(&old.variance, &batch.variance, count / (count - 1.0))?;
                Ok(Statistics { mean: blend(&old.mean, &batch.mean, 1.0)?, variance })
            })?;
        }
        Ok(batch)
    }
}

modules!(BatchNorm);

#[derive(Clone, Debug, Tree)]
struct Statistics {
    #[tree(buffer, rename = "running_mean")]
    mean: Array,
    #[tree(buffer, rename = "running_var")]
    variance: Array,
}

/// The only strong reference. A transform keeps a weak one, to see whether the layer outlives it.
struct Running(Arc<Mutex<Statistics>>);

fn lock(statistics: &Mutex<Statistics>) -> MutexGuard<'_, Statistics> {
    statistics.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Running {
    fn new(statistics: Statistics) -> Self {
        Self(Arc::new(Mutex::new(statistics)))
    }

    fn update(&self, next: impl FnOnce(&Statistics) -> Result<Statistics>) -> Result<()> {
        let old = {
            let mut current = lock(&self.0);
            let new = next(&current)?;
            mem::replace(&mut *current, new)
        };
        leaks::after_trace(|| {
            let layer = Arc::downgrade(&self.0);
            Box::new(move || {
                let Some(layer) = layer.upgrade() else { return Ok(()) };
                let mean = lock(&layer).mean.clone();
                if !leaks::has_placeholder(&mean)? {
                    return Ok(());
                }
                let _placeholders = mem::replace(&mut *lock(&layer), old);
                Err(invalid!(
                    "BatchNorm: a captured layer cannot update its running statistics under vmap, \
                     compile or export; set it to Mode::Eval, or make it the state of compile_mut"
                ))
            })
        });
        Ok(())
    }

    fn snapshot(&self) -> Statistics {
        lock(&self.0).clone()
    }
}

impl Clone for Running {
    fn clone(&self) -> Self {
        Self::new(self.snapshot())
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.snapshot().fmt(f)
    }
}

impl Tree for Running {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.snapshot().visit(visitor);
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) {
        lock(&self.0).visit_mut(visitor);
    }
}
