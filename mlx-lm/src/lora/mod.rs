//! Fine-tuning with low-rank adapters, in folders that Python's mlx-lm also reads and writes.
//!
//! ```no_run
//! use mlx_lm::lora::{self, Dataset, TrainOptions};
//! use mlx_lm::{Model, Source, Tokenizer};
//!
//! let source = Source::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let mut model = Model::load(&source, ())?;
//! let data = Dataset::load("facts.jsonl", &Tokenizer::load(&source)?)?;
//! let mut training = lora::train(&mut model, &data, TrainOptions::new().steps(50))?;
//! for loss in &mut training {
//!     println!("{}", loss?);
//! }
//! training.save("adapter")?;
//!
//! let mut tuned = Model::load(&source, ())?;
//! lora::load(&mut tuned, "adapter")?;
//! # Ok::<(), mlx_rs::Error>(())
//! ```

mod data;
mod options;
mod train;

use std::path::Path;

use mlx_rs::Result;
use mlx_rs::nn::lora;

pub use self::data::Dataset;
pub use self::options::TrainOptions;
pub use self::train::{Training, train};
use crate::error::{ensure, in_file};
use crate::fields::{Fields, missing};
use crate::files;
use crate::model::Model;

const WEIGHTS: &str = "adapters.safetensors";
const SETTINGS: &str = "adapter_config.json";

/// Adds the adapters in `folder` to `model`, and returns how many layers they adapt.
///
/// If any does not fit, the error lists them all and the model is unchanged.
pub fn load(model: &mut Model, folder: impl AsRef<Path>) -> Result<usize> {
    let settings = folder.as_ref().join(SETTINGS);
    let scale = scale(Fields(&files::read_object(&settings)?)).map_err(in_file(&settings))?;
    let count =
        lora::load(folder.as_ref().join(WEIGHTS), model, lora::LoadOptions::new().scale(scale))?;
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
