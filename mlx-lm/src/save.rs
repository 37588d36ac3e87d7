//! Writes a changed model as a folder in mlx-lm's format.

use std::fs;
use std::path::Path;

use mlx_rs::atomic::Draft;
use mlx_rs::io::{self, SaveOptions};
use mlx_rs::nn::QuantizedWeight;
use mlx_rs::ops::Quantization;
use mlx_rs::{Result, tree};
use serde_json::{Value, json};

use crate::config::{Config, quantization};
use crate::error::{error, in_file};
use crate::files::{self, Object};
use crate::model::Model;
use crate::source::{COMPANION_FILES, Source, Storage};

const SHARD_BYTES: u64 = 5 << 30;
const MORE_TEMPLATES: &str = "additional_chat_templates";

/// A folder that appears only once it is whole.
pub(crate) struct NewFolder<'a> {
    original: &'a Path,
    draft: Draft,
}

impl<'a> NewFolder<'a> {
    /// Refuses a bad source or destination before the model is loaded. `changed` says what is to be
    /// done to it, as in "quantized".
    pub fn begin(source: &'a Source, destination: &Path, changed: &str) -> Result<Self> {
        let Storage::Folder(original) = source.storage() else {
            return Err(error!(
                Unsupported,
                "a GGUF file cannot be {changed}; start from a folder"
            ));
        };
        Ok(Self { original, draft: files::new_folder(destination)? })
    }

    /// Writes `model` with the original's tokenizer. `quantization` is its layers' default format.
    pub fn finish(self, model: &Model, quantization: Option<Quantization>) -> Result<()> {
        let (original, folder) = (self.original, self.draft.path());
        let config = files::read_object(&original.join("config.json"))?;
        let config = config_for(model, config, quantization);
        files::write_json(&folder.join("config.json"), &config.into())?;
        for name in COMPANION_FILES.iter().filter(|name| original.join(name).exists()) {
            copy_text(&original.join(name), &folder.join(name))?;
        }
        copy_templates(&original.join(MORE_TEMPLATES), &folder.join(MORE_TEMPLATES))?;
        let saving = SaveOptions::new().metadata("format", "mlx").max_shard_size(SHARD_BYTES);
        io::save_weights(folder, model, saving)?;
        self.draft.commit()
    }
}

fn copy_text(from: &Path, to: &Path) -> Result<()> {
    fs::write(to, files::read_text(from)?).map_err(in_file(from))
}

fn copy_templates(from: &Path, to: &Path) -> Result<()> {
    if !from.is_dir() {
        return Ok(());
    }
    for entry in fs::read_dir(from).map_err(in_file(from))? {
        let name = entry.map_err(in_file(from))?.file_name();
        // macOS leaves a binary `._NAME` beside each file on some disks.
        let text = name.to_string_lossy();
        if text.ends_with(".jinja") && !text.starts_with('.') {
            fs::create_dir_all(to).map_err(in_file(from))?;
            copy_text(&from.join(&name), &to.join(&name))?;
        }
    }
    Ok(())
}

/// The `config.json` of the new folder, which has only the text model.
fn config_for(model: &Model, mut file: Object, quantization: Option<Quantization>) -> Object {
    let Config { vocab_size, hidden_size, layer_count, tied_head, is_custom, .. } = *model.config;
    if !is_custom {
        if model.config.is_wrapped {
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
    let formats = quantization.map(|default| formats(model, default));
    for key in ["quantization", "quantization_config"] {
        match &formats {
            Some(formats) => file.insert(key.into(), formats.clone()),
            None => file.shift_remove(key),
        };
    }
    for key in ["dtype", "torch_dtype"] {
        file.insert(key.into(), model.dtype().name().into());
    }
    file
}

/// The default format, and that of each layer that has another.
fn formats(model: &Model, default: Quantization) -> Value {
    let mut formats = quantization::to_json(default);
    tree::for_each_node(model, |layer, weight: &QuantizedWeight| {
        if weight.quantization() != default {
            formats[layer] = quantization::to_json(weight.quantization());
        }
    });
    formats
}

/// The format of the first layer that is quantized.
pub(crate) fn first_quantization(model: &Model) -> Option<Quantization> {
    let mut first = None;
    tree::for_each_node(model, |_, weight: &QuantizedWeight| {
        first.get_or_insert(weight.quantization());
    });
    first
}
