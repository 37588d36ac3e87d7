//! How a model is loaded.

use std::fmt;

use mlx_rs::ops::Quantization;
use mlx_rs::{Dtype, Result};

use crate::config::Config;
use crate::decoder::Decoder;

/// Options of [`Model::load`](crate::Model::load).
#[derive(Default)]
#[must_use]
pub struct LoadOptions<'a> {
    pub(super) dtype: Option<Dtype>,
    pub(super) quantization: Option<Quantization>,
    pub(super) progress: Option<Box<dyn FnMut(u64, u64) + 'a>>,
    pub(super) architectures: Vec<Custom<'a>>,
}

/// An architecture of the caller's.
pub(super) struct Custom<'a> {
    pub model_type: String,
    pub build: Box<Build<'a>>,
}

type Build<'a> = dyn Fn(&Config) -> Result<Box<dyn Decoder>> + 'a;

impl<'a> LoadOptions<'a> {
    /// The defaults, for which `()` also stands.
    pub fn new() -> Self {
        Self::default()
    }

    /// Computes in `Float32`, `Bfloat16` or `Float16`. The default is the type of the weights.
    pub fn dtype(mut self, dtype: Dtype) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Quantizes, as it is read, each layer whose rows are a whole number of groups, except for
    /// the routers among experts.
    pub fn quantize(mut self, quantization: Quantization) -> Self {
        self.quantization = Some(quantization);
        self
    }

    /// Has `build` make the model if `config.json` has this `model_type`, even if a built-in family
    /// has that name. The weights that `build` gives its layers are replaced, so lazy random ones
    /// cost nothing.
    pub fn architecture<D: Decoder>(
        mut self,
        model_type: impl Into<String>,
        build: impl Fn(&Config) -> Result<D> + 'a,
    ) -> Self {
        let build =
            Box::new(move |config: &Config| Ok(Box::new(build(config)?) as Box<dyn Decoder>));
        self.architectures.push(Custom { model_type: model_type.into(), build });
        self
    }

    /// Calls `listener` with the bytes that have been read, and their total.
    pub fn progress(mut self, listener: impl FnMut(u64, u64) + 'a) -> Self {
        self.progress = Some(Box::new(listener));
        self
    }
}

impl From<()> for LoadOptions<'_> {
    fn from((): ()) -> Self {
        Self::new()
    }
}

impl fmt::Debug for LoadOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadOptions")
            .field("dtype", &self.dtype)
            .field("quantization", &self.quantization)
            .finish_non_exhaustive()
    }
}
