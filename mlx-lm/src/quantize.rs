//! Writes a quantized folder in mlx-lm's format.

use std::path::Path;

use mlx_rs::nn::Weight;
use mlx_rs::ops::Quantization;
use mlx_rs::{Array, Result, Tree, tree};

use crate::error::ensure;
use crate::load::LoadOptions;
use crate::model::Model;
use crate::save::NewFolder;
use crate::source::Source;

/// What [`quantize`] wrote.
#[derive(Clone, Debug)]
pub struct Quantized {
    nbytes: u64,
    parameters: u64,
    dense_layers: Vec<String>,
}

/// Quantizes a model into a new folder, which this crate and Python's mlx-lm can load.
///
/// The folder appears whole or not at all. It is an error if it exists and is not empty.
pub fn quantize<'a>(
    source: &Source,
    destination: impl AsRef<Path>,
    quantization: Quantization,
    options: impl Into<LoadOptions<'a>>,
) -> Result<Quantized> {
    let folder = NewFolder::begin(source, destination.as_ref(), "quantized")?;
    let model = Model::load(source, options.into().quantize(quantization))?;
    let summary = summarize(&model)?;
    folder.finish(&model, Some(quantization)).map(|()| summary)
}

fn summarize(model: &Model) -> Result<Quantized> {
    let total = |tree: &dyn Tree, measure: fn(&Array) -> usize| {
        tree::leaves(tree).iter().map(measure).sum::<usize>() as u64
    };
    let (mut dense_layers, mut is_packed) = (Vec::new(), false);
    let mut parameters = total(model, Array::size);
    tree::for_each_node(model, |layer, weight: &Weight| {
        if weight.quantized().is_some() {
            is_packed = true;
            parameters += weight.shape().iter().map(|&length| length as u64).product::<u64>();
            parameters -= total(weight, Array::size);
        } else if model.decoder.is_tunable(layer) {
            dense_layers.push(layer.to_owned());
        }
    });
    ensure!(is_packed, InvalidArgument, "no layer's width is a multiple of the group size");
    Ok(Quantized { nbytes: total(model, Array::nbytes), parameters, dense_layers })
}

impl Quantized {
    /// The size of the weights.
    pub fn nbytes(&self) -> u64 {
        self.nbytes
    }

    /// The bits that a parameter takes on average, with scales and dense layers counted.
    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.nbytes as f64 / self.parameters as f64
    }

    /// The layers that stayed dense, because their rows are not a whole number of groups.
    pub fn dense_layers(&self) -> &[String] {
        &self.dense_layers
    }
}
