//! From a model's files to a [`Model`].

mod fp8;
mod gguf;
mod gguf_config;
mod options;
mod weights;

use std::path::Path;

use mlx_rs::prelude::*;

use self::options::Custom;
pub use self::options::LoadOptions;
use crate::config::Config;
use crate::error::{error, in_file};
use crate::fields::{Fields, missing};
use crate::files::{self, Object};
use crate::model::Model;
use crate::models::{self, Built, FAMILIES};
use crate::source::{Download, Source, Storage};

/// Multimodal models that may hold any of several families, which their `text_config` names.
const WRAPPERS: &[&str] = &["mistral3"];

impl Source {
    /// Finds `model`, and downloads it if need be.
    ///
    /// | `model` | |
    /// |---|---|
    /// | a path that exists | a folder with `config.json`, or a GGUF file |
    /// | `owner/name` | a model on Hugging Face |
    /// | `owner/name/file.gguf` | one GGUF file there |
    /// | either of those, then `@revision` | a branch, tag or commit other than `main` |
    ///
    /// The cache is shared with Python's libraries, and a model that is in it needs no network. A
    /// model that no built-in family can run is refused before its weights are downloaded; for one
    /// of those, use [`open_any`](Self::open_any).
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        Self::open_with_progress(model, |_| {})
    }

    /// [`open`](Self::open), which calls `progress` as bytes arrive.
    pub fn open_with_progress(
        model: impl AsRef<Path>,
        mut progress: impl FnMut(Download<'_>),
    ) -> Result<Self> {
        Self::find(model.as_ref(), &mut progress, |config| Config::from_json(config).map(drop))
    }

    /// [`open`](Self::open) for a model of any architecture, such as [your own](crate::Decoder).
    pub fn open_any(model: impl AsRef<Path>) -> Result<Self> {
        Self::find(model.as_ref(), &mut |_| {}, |_| Ok(()))
    }
}

impl Config {
    /// Reads a folder's `config.json` and `generation_config.json`, or a GGUF file's header.
    pub fn load(source: &Source) -> Result<Self> {
        Ok(skeleton_of(source, &[])?.config().clone())
    }

    /// Parses the text of a `config.json`, as transformers 4 or 5 or mlx-lm writes it.
    ///
    /// An unknown architecture is an error, as is a setting that would change the output in a way
    /// that is not implemented.
    pub fn from_json(text: &str) -> Result<Self> {
        Ok(skeleton(parse(&files::parse_object(text)?, &[])?, &[])?.config().clone())
    }
}

impl Model {
    /// Reads a model onto the current device.
    ///
    /// One error lists every tensor that is missing, unexpected or of the wrong shape.
    pub fn load<'a>(source: &Source, options: impl Into<LoadOptions<'a>>) -> Result<Self> {
        let options = options.into();
        let model = skeleton_of(source, &options.architectures)?;
        weights::fill(model, source, options)
    }

    /// Makes a model from `weight`, which gives a dense array for each name and shape.
    ///
    /// They must share one dtype. If `config` has MLX's `quantization` settings, matrices are
    /// quantized by them. Lazy arrays are evaluated one at a time.
    pub fn from_fn(
        config: &Config,
        mut weight: impl FnMut(&str, &[i32]) -> Result<Array>,
    ) -> Result<Self> {
        weights::fill_from_fn(skeleton(config.clone(), &[])?, &mut weight)
    }
}

fn skeleton_of(source: &Source, customs: &[Custom<'_>]) -> Result<Model> {
    let folder = match source.storage() {
        Storage::Folder(folder) => folder,
        Storage::Gguf(file) => {
            let model = gguf_config::read(file, |settings| parse(settings, &[]));
            return model.and_then(|config| skeleton(config, &[])).map_err(in_file(source.path()));
        }
    };
    let path = folder.join("config.json");
    let mut config = parse(&files::read_object(&path)?, customs).map_err(in_file(&path))?;
    let more = folder.join("generation_config.json");
    let generation = files::read_optional_object(&more)?;
    config.add_eos_tokens(Fields(&generation).token_ids("eos_token_id").map_err(in_file(&more))?);
    skeleton(config, customs).map_err(in_file(&path))
}

fn parse(file: &Object, customs: &[Custom<'_>]) -> Result<Config> {
    let outer = Fields(file);
    let mut model_type = outer.text("model_type")?.ok_or_else(|| missing("model_type"))?;
    if customs.iter().any(|custom| custom.model_type == model_type) {
        return Ok(Config { is_custom: true, ..Config::parse(file, model_type, Object::new())? });
    }
    if WRAPPERS.contains(&model_type) {
        let text = outer.object("text_config")?.ok_or_else(|| missing("text_config"))?;
        model_type = text.text("model_type")?.unwrap_or("mistral");
    }
    let (_, family) = models::find(model_type).ok_or_else(|| unknown(model_type))?;
    let mut file = file.clone();
    match file.get_mut("text_config").and_then(|text| text.as_object_mut()) {
        Some(text) => (family.respell)(text)?,
        None => (family.respell)(&mut file)?,
    }
    Config::parse(&file, family.model_types[0], files::parse_object(family.defaults)?)
}

/// The model that `config` describes, with placeholders for weights.
fn skeleton(config: Config, customs: &[Custom<'_>]) -> Result<Model> {
    let model_type = config.model_type();
    let built = if config.is_custom {
        let custom = customs.iter().rfind(|custom| custom.model_type == model_type);
        Built {
            decoder: (custom.ok_or_else(|| unknown(model_type))?.build)(&config)?,
            context_length: config.context_length,
            for_mlx_lm: Object::new(),
            length_threshold: None,
        }
    } else {
        (models::find(model_type).ok_or_else(|| unknown(model_type))?.1.build)(&config)?
    };
    Model::new(config, built)
}

fn unknown(model_type: &str) -> Error {
    let known: Vec<_> = FAMILIES.iter().map(|(architecture, _)| architecture.name()).collect();
    error!(Unsupported, "the architecture {model_type:?} is not one of {}", known.join(", "))
}
