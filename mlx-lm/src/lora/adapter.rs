//! An adapter's folder, in the layout of Python's mlx-lm.

use std::fs;
use std::io::Write;
use std::path::Path;

use mlx_rs::io::Checkpoint;
use mlx_rs::nn::lora;
use mlx_rs::{Result, Tree, atomic, tree};
use serde_json::json;

use super::TrainOptions;
use crate::error::{ensure, in_file};
use crate::fields::{Fields, missing};
use crate::files;
use crate::model::Model;

const WEIGHTS: &str = "adapters.safetensors";
const SETTINGS: &str = "adapter_config.json";
/// What Python's mlx-lm puts before the paths of a text model that is part of a multimodal one.
const PREFIX: &str = "language_model.";

/// A model under [`PREFIX`].
#[derive(Tree)]
struct Wrapper {
    language_model: Model,
}

/// Some families' own paths have the prefix already.
fn lacks_prefix(model: &Model) -> bool {
    !tree::flatten(model).iter().any(|(path, _)| path.starts_with(PREFIX))
}

/// Adds the adapters in `folder` to `model`, and returns how many layers they adapt.
///
/// Their paths may start with `language_model.`, as mlx-lm writes them for a multimodal model. If
/// any does not fit, the error lists them all and the model is unchanged.
pub fn load(model: &mut Model, folder: impl AsRef<Path>) -> Result<usize> {
    let [settings, weights] = [SETTINGS, WEIGHTS].map(|name| folder.as_ref().join(name));
    let scale = scale(Fields(&files::read_object(&settings)?)).map_err(in_file(&settings))?;
    let options = lora::LoadOptions::new().scale(scale);
    let file = Checkpoint::open(&weights, ())?;
    let has_prefix = file.tensors().iter().any(|tensor| tensor.name().starts_with(PREFIX));
    let count = if has_prefix && lacks_prefix(model) {
        let mut wrapper = Wrapper { language_model: model.clone() };
        lora::load(&weights, &mut wrapper, options).inspect(|_| *model = wrapper.language_model)?
    } else {
        lora::load(&weights, model, options)?
    };
    model.disown_caches();
    Ok(count)
}

fn scale(settings: Fields) -> Result<f64> {
    ensure!(settings.get("peft_type").is_none(), Unsupported, "PEFT's adapters are not supported");
    if settings.text("fine_tune_type")?.is_some_and(|kind| kind != "lora") {
        return Err(settings.unsupported("fine_tune_type"));
    }
    let parameters =
        settings.object("lora_parameters")?.ok_or_else(|| missing("lora_parameters"))?;
    parameters.positive("scale")?.ok_or_else(|| missing("scale"))
}

/// Each file is replaced atomically.
pub(super) fn save(model: &Model, options: &TrainOptions, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(in_file(folder))?;
    if model.config.is_wrapped && lacks_prefix(model) {
        lora::save(folder.join(WEIGHTS), &Wrapper { language_model: model.clone() })?;
    } else {
        lora::save(folder.join(WEIGHTS), model)?;
    }
    let settings = json!({
        "fine_tune_type": "lora",
        "num_layers": options.layers,
        "lora_parameters": { "rank": options.rank, "scale": options.scale, "dropout": 0.0 },
    });
    let text = format!("{settings:#}\n");
    atomic::replace(&folder.join(SETTINGS), |file| Ok(file.write_all(text.as_bytes())?))
}
