//! Merges an adapter into its model, in a new folder.

use std::path::Path;

use mlx_rs::nn::{Weight, lora};
use mlx_rs::prelude::*;
use mlx_rs::tree;

use super::adapter;
use crate::error::ensure;
use crate::load::LoadOptions;
use crate::model::Model;
use crate::save::{NewFolder, first_quantization};
use crate::source::Source;

/// Options of [`fuse`].
#[derive(Debug, Default)]
#[must_use]
pub struct FuseOptions<'a> {
    dequantize: bool,
    load: LoadOptions<'a>,
}

impl<'a> FuseOptions<'a> {
    /// The defaults, for which `()` also stands.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes every layer dense. By default a quantized layer is rounded to its format again, which
    /// loses the corrections that are smaller than a quantization step.
    pub fn dequantize(self, dequantize: bool) -> Self {
        Self { dequantize, ..self }
    }

    /// How the model is loaded. Its dtype is the one that is written.
    pub fn load(self, load: LoadOptions<'a>) -> Self {
        Self { load, ..self }
    }
}

impl From<()> for FuseOptions<'_> {
    fn from((): ()) -> Self {
        Self::new()
    }
}

/// What [`fuse`] wrote.
#[derive(Clone, Debug)]
pub struct Fused {
    layer_count: usize,
    nbytes: u64,
    is_quantized: bool,
}

impl Fused {
    /// The number of layers that had an adapter.
    pub fn layer_count(&self) -> usize {
        self.layer_count
    }

    /// The size of the weights.
    pub fn nbytes(&self) -> u64 {
        self.nbytes
    }

    /// Whether any layer is quantized.
    pub fn is_quantized(&self) -> bool {
        self.is_quantized
    }
}

/// Adds the adapters in the folder `adapter` to a model's weights, and writes the result as a new
/// folder, which this crate and Python's mlx-lm can load.
///
/// The folder appears whole or not at all. It is an error if it exists and is not empty.
pub fn fuse<'a>(
    source: &Source,
    adapter: impl AsRef<Path>,
    destination: impl AsRef<Path>,
    options: impl Into<FuseOptions<'a>>,
) -> Result<Fused> {
    let FuseOptions { dequantize, load } = options.into();
    let folder = NewFolder::begin(source, destination.as_ref(), "fused")?;
    let mut model = Model::load(source, load)?;
    adapter::load(&mut model, adapter)?;
    if dequantize {
        // A block-float format decodes to `bfloat16`, whatever the model's type is.
        let dtype = model.dtype();
        tree::for_each_node_mut(&mut model, |_, weight: &mut Weight| {
            if weight.quantized().is_some() {
                *weight = weight.to_dense()?.astype(dtype)?.into();
            }
            Ok(())
        })?;
    }
    let layer_count = lora::fuse(&mut model, ())?;
    check_finite(&model)?;

    let quantization = first_quantization(&model);
    folder.finish(&model, quantization)?;
    let nbytes = nn::count_parameters(&model).bytes() as u64;
    Ok(Fused { layer_count, nbytes, is_quantized: quantization.is_some() })
}

/// This also computes the sums one at a time, which bounds the memory that they take.
fn check_finite(model: &Model) -> Result<()> {
    let mut weights = Vec::new();
    tree::for_each_node(model, |layer, weight: &Weight| {
        weights.extend(tree::leaves(weight).into_iter().map(|part| (layer.to_owned(), part)));
    });
    for (layer, part) in weights.iter().filter(|(_, part)| part.dtype().is_float()) {
        ensure!(
            part.isfinite()?.all(..)?.item()?,
            InvalidArgument,
            "{layer} would not be finite in {}; the adapter is damaged, or needs a wider dtype",
            part.dtype()
        );
    }
    Ok(())
}
