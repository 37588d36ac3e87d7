//! Writes a quantized folder in mlx-lm's format.

use std::fs;
use std::path::Path;

use mlx_rs::io::{self, SaveOptions};
use mlx_rs::ops::Quantization;
use mlx_rs::{Array, Result, tree};
use serde_json::{Value, json};

use crate::config::{Architecture, quantization};
use crate::error::{ensure, error, in_file};
use crate::files;
use crate::model::Model;
use crate::source::{COMPANION_FILES, Source, Storage};
use crate::weights::LoadOptions;

const SHARD_BYTES: u64 = 5 << 30;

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
    let Storage::Folder(original) = source.storage() else {
        return Err(error!(Unsupported, "a GGUF file cannot be quantized; start from a folder"));
    };
    let folder = files::new_folder(destination.as_ref())?;
    let model = Model::load(source, options.into().quantize(quantization))?;
    let summary = summarize(&model)?;

    let mut config = files::read_object(&original.join("config.json"))?;
    let is_gemma = model.config.architecture == Architecture::Gemma3;
    if is_gemma && let Some(Value::Object(mut text)) = config.remove("text_config") {
        text.insert("architectures".into(), json!(["Gemma3ForCausalLM"]));
        text.insert("eos_token_id".into(), json!(model.config.eos_tokens));
        config = text;
    }
    config.extend(model.config.spelled_for_mlx_lm());
    for key in ["quantization", "quantization_config"] {
        config.insert(key.into(), quantization::to_json(quantization));
    }
    for key in ["dtype", "torch_dtype"] {
        config.insert(key.into(), model.dtype().name().into());
    }
    files::write_json(&folder.path().join("config.json"), &config.into())?;
    for name in COMPANION_FILES.iter().filter(|name| original.join(name).exists()) {
        let from = original.join(name);
        fs::write(folder.path().join(name), files::read_text(&from)?).map_err(in_file(&from))?;
    }
    let saving = SaveOptions::new().metadata("format", "mlx").max_shard_size(SHARD_BYTES);
    io::save_weights(folder.path(), &model, saving)?;
    folder.commit().map(|()| summary)
}

fn summarize(model: &Model) -> Result<Quantized> {
    let (mut dense_layers, mut matrices) = (Vec::new(), 0);
    tree::for_each(model, |leaf| {
        if let (Some(layer), 2) = (leaf.path().strip_suffix(".weight"), leaf.array().ndim()) {
            matrices += 1;
            dense_layers.extend(leaf.array().dtype().is_float().then(|| layer.to_owned()));
        }
    });
    ensure!(
        dense_layers.len() < matrices,
        InvalidArgument,
        "no layer's width is a multiple of the group size"
    );
    let total = |model, measure: fn(&Array) -> usize| {
        tree::leaves(model).iter().map(measure).sum::<usize>() as u64
    };
    let dense = Model::skeleton(model.config().clone())?;
    Ok(Quantized {
        nbytes: total(model, Array::nbytes),
        parameters: total(&dense, Array::size),
        dense_layers,
    })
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
