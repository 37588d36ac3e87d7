//! A family's folder with other settings.

use mlx_lm::Model;
use mlx_rs::Result;
use serde_json::Value;

use super::checks::full;
use crate::fixtures::{Copy, load};

/// Loads the folder `name` with the keys of `changes` in its `config.json`.
pub fn load_with(name: &str, changes: Value) -> Result<Model> {
    load(Copy::of(&full(name)).edit_json("config.json", |file| {
        file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    }))
}
