//! Writes a quantized folder in mlx-lm's format.

use std::fs;
use std::path::Path;

use mlx_rs::io::{self, SaveOptions};
use mlx_rs::nn::{QuantizedWeight, Weight};
use mlx_rs::ops::Quantization;
use mlx_rs::{Array, Result, Tree, tree};
use serde_json::{Value, json};

use crate::config::{Config, quantization};
use crate::error::{ensure, error, in_file};
use crate::files::{self, Object};
use crate::load::LoadOptions;
use crate::model::Model;
use crate::source::{COMPANION_FILES, Source, Storage};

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

    let config =
        config_for(&model, files::read_object(&original.join("config.json"))?, quantization);
    files::write_json(&folder.path().join("config.json"), &config.into())?;
    for name in COMPANION_FILES.iter().filter(|name| original.join(name).exists()) {
        let from = original.join(name);
        fs::write(folder.path().join(name), files::read_text(&from)?).map_err(in_file(&from))?;
    }
    let saving = SaveOptions::new().metadata("format", "mlx").max_shard_size(SHARD_BYTES);
    io::save_weights(folder.path(), &model, saving)?;
    folder.commit().map(|()| summary)
}

/// The `config.json` of the quantized folder, which has only the text model.
fn config_for(model: &Model, mut file: Object, quantization: Quantization) -> Object {
    let Config { vocab_size, hidden_size, layer_count, tied_head, is_custom, .. } = *model.config;
    if !is_custom {
        if file.get("text_config").is_some_and(Value::is_object) {
            file.clone_from(&model.config.settings);
            file.remove("architectures");
            file.insert("eos_token_id".into(), json!(model.config.eos_tokens));
        }
        let common = [
            ("model_type", json!(model.config.model_type())),
            ("vocab_size", json!(vocab_size)),
            ("hidden_size", json!(hidden_size)),
            ("num_hidden_layers", json!(layer_count)),
            ("tie_word_embeddings", json!(tied_head)),
        ];
        // mlx-lm's defaults are its own, so those that we relied on are spelled out.
        for (key, value) in &model.config.settings {
            file.entry(key).or_insert_with(|| value.clone());
        }
        file.extend(common.map(|(key, value)| (key.to_owned(), value)));
        file.extend(Object::clone(&model.for_mlx_lm));
    }
    let mut formats = quantization::to_json(quantization);
    // A layer that was packed in the original keeps its format.
    tree::for_each_node(model, |layer, weight: &QuantizedWeight| {
        if weight.quantization() != quantization {
            formats[layer] = quantization::to_json(weight.quantization());
        }
    });
    for key in ["quantization", "quantization_config"] {
        file.insert(key.into(), formats.clone());
    }
    for key in ["dtype", "torch_dtype"] {
        file.insert(key.into(), model.dtype().name().into());
    }
    file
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
