//! The tiny models in tests/data/lm.

use std::fs;
use std::path::{Path, PathBuf};

use mlx_lm::{GenerateOptions, LoadOptions, Model, Source, Tokenizer};
use mlx_rs::compare::CompareOptions;
use mlx_rs::io::{self, Checkpoint, Weights};
use mlx_rs::prelude::*;
use serde_json::Value;
use tempfile::TempDir;

pub const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// Each has a folder and a reference of that name.
pub const FAMILIES: [&str; 7] =
    ["llama2", "llama3", "mistral", "qwen2", "qwen3", "gemma3", "gemma3-vision"];

pub fn path(name: &str) -> PathBuf {
    crate::support::data("lm").join(name)
}

/// Two dense models, and each in the folder `families` that has a reference of its own.
pub fn families() -> Vec<String> {
    let names = fs::read_dir(path("families")).unwrap().map(|entry| entry.unwrap().file_name());
    let newer = names.filter_map(|name| {
        Some(format!("families/{}", name.to_str()?.strip_suffix(".safetensors")?))
    });
    let all = ["llama3", "gemma3"].map(String::from).into_iter().chain(newer);
    all.filter(|name| path(name).is_dir()).collect()
}

pub fn json(name: &str) -> Value {
    serde_json::from_str(&fs::read_to_string(path(name)).unwrap()).unwrap()
}

pub fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

/// Loads in `Float32`, as the references were computed.
pub fn load(model: impl AsRef<Path>) -> Result<Model> {
    Model::load(&Source::open(&model)?, LoadOptions::new().dtype(Dtype::Float32))
}

pub fn model(name: &str) -> Model {
    load(path(name)).unwrap()
}

pub fn tokenizer(name: &str) -> Tokenizer {
    Tokenizer::load(&Source::open(path(name)).unwrap()).unwrap()
}

/// A tensor of the reference that was recorded for a model.
pub fn reference(model: &str, tensor: &str) -> Array {
    Checkpoint::open(path(&format!("{model}.safetensors")), ()).unwrap().read(tensor).unwrap()
}

pub fn reference_tokens(model: &str, tensor: &str) -> Vec<u32> {
    reference(model, tensor).astype(Dtype::Uint32).unwrap().to_vec().unwrap()
}

/// The 24 tokens that every family's reference starts from.
pub fn prompt() -> Vec<u32> {
    reference_tokens("llama3", "input_ids")
}

/// Exactly `count` greedy tokens.
pub fn exactly(count: usize) -> GenerateOptions {
    GenerateOptions::new().max_tokens(count).ignore_eos(true)
}

pub fn generate(model: &Model, prompt: &[u32], options: GenerateOptions) -> Vec<u32> {
    model.generate(prompt, options).unwrap().collect::<Result<_>>().unwrap()
}

/// What two `Float32` computations of the same thing meet.
pub fn tight() -> CompareOptions<'static> {
    CompareOptions::new().min_cosine(0.99999).max_relative_l2(1e-4)
}

#[track_caller]
pub fn assert_verifies(model: &Model, name: &str) {
    let result = mlx_lm::verify(model, path(&format!("{name}.safetensors")), tight()).unwrap();
    assert!(result.passed() && result.greedy_tokens_match() == Some(true), "{name}\n{result}");
}

/// A copy of a model's folder, to alter.
pub struct Copy(TempDir);

impl Copy {
    pub fn of(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(path(name)).unwrap().map(|entry| entry.unwrap()) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        Self(folder)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn edit_json(self, name: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut value = serde_json::from_slice(&fs::read(self.file(name)).unwrap()).unwrap();
        edit(&mut value);
        fs::write(self.file(name), value.to_string()).unwrap();
        self
    }

    pub fn edit_weights(self, edit: impl FnOnce(&mut Weights)) -> Self {
        let mut weights = io::load_weights(&self, ()).unwrap();
        edit(&mut weights);
        io::save_weights(self.file("model.safetensors"), &weights, ()).unwrap();
        self
    }
}

impl AsRef<Path> for Copy {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}
