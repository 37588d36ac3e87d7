//! An adapter's folder, in the layout of Python's mlx-lm.

use std::fs;
use std::io::Write;
use std::path::Path;

use mlx_rs::io::Checkpoint;
use mlx_rs::nn::lora;
use mlx_rs::{Result, Tree, atomic};
use serde_json::json;

use super::TrainOptions;
use crate::config::WRAPPER_PREFIX;
use crate::error::{ensure, in_file};
use crate::fields::{Fields, missing};
use crate::files;
use crate::model::Model;

const WEIGHTS: &str = "adapters.safetensors";
const SETTINGS: &str = "adapter_config.json";

/// A model under [`WRAPPER_PREFIX`].
#[derive(Tree)]
struct Wrapper {
    language_model: Model,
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
    let count = if file.tensors().iter().any(|tensor| tensor.name().starts_with(WRAPPER_PREFIX)) {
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
    if model.config.is_wrapped {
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

#[cfg(test)]
mod tests {
    use crate::config::is_wrapped;
    use crate::files::parse_object;

    #[test]
    fn qwen3_5_has_the_prefix_even_without_a_vision_tower() {
        for (name, expected) in [("qwen3_5", true), ("qwen3_5_moe", true), ("qwen3_moe", false)] {
            let file = parse_object(&format!(r#"{{"model_type": "{name}"}}"#)).unwrap();
            assert_eq!(is_wrapped(&file), expected, "{name}");
        }
    }
}
