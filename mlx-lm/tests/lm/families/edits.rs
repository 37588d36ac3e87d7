//! A family's folder with other settings, or loaded in another way.

use mlx_lm::{Config, LoadOptions, Model, Source};
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;
use mlx_rs::tree;
use serde_json::Value;

use super::checks::full;
use crate::fixtures::{self, Copy, load, path};
use crate::support::assert_error;

/// Loads the folder `name` with the keys of `changes` in its `config.json`.
pub fn load_with(name: &str, changes: Value) -> Result<Model> {
    load(Copy::of(&full(name)).edit_json("config.json", |file| {
        file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    }))
}

/// Each of `changes` to the settings of `name`, alone, gives an error that names its key.
#[track_caller]
pub fn assert_each_is_refused(name: &str, changes: Value) {
    for (key, value) in changes.as_object().unwrap() {
        let mut file = fixtures::json(&format!("{}/config.json", full(name)));
        file[key] = value.clone();
        assert_error(Config::from_json(&file.to_string()), &[key]);
    }
}

/// The type of each of `paths` in the model `name`, in `bfloat16` and quantized.
pub fn dtypes<const N: usize>(name: &str, paths: [String; N]) -> Result<[Dtype; N]> {
    let options = LoadOptions::new().dtype(Dtype::Bfloat16).quantize(Quantization::affine(32, 4)?);
    let model = Model::load(&Source::open(path(&full(name)))?, options)?;
    let weights = mlx_rs::io::Weights::from_iter(tree::flatten(&model));
    Ok(paths.map(|path| weights[&path].dtype()))
}
