//! Edits to a loaded model. A path that matches nothing is an error, so no mistake is left unplanted.

use std::any::{Any, type_name};

use mlx_rs::nn::{
    Activation, BatchNorm, BatchNormOptions, LayerNorm, LayerNormOptions, Mode, Rope, RopeOptions,
};
use mlx_rs::prelude::*;
use mlx_rs::tree;

/// Changes each part of type `N` that is at or below `path`. The empty path is the whole model.
pub fn parts<N: Any>(
    model: &mut dyn Tree,
    path: &str,
    change: impl Fn(&N) -> Result<N>,
) -> Result<()> {
    let mut is_found = false;
    tree::for_each_node_mut(model, |at, part: &mut N| {
        if path.is_empty() || format!("{at}.").starts_with(&format!("{path}.")) {
            (*part, is_found) = (change(part)?, true);
        }
        Ok(())
    })?;
    is_found.then_some(()).ok_or_else(|| missing(type_name::<N>(), path))
}

/// Changes the array at `path`.
pub fn weight(
    model: &mut dyn Tree,
    path: &str,
    change: impl FnOnce(&Array) -> Result<Array>,
) -> Result<()> {
    let changed = change(&read(model, path)?)?.contiguous()?;
    nn::load(model, [(path.to_owned(), changed)], nn::LoadOptions::new().allow_missing(true))?;
    Ok(())
}

pub fn copy(model: &mut dyn Tree, from: &str, to: &str) -> Result<()> {
    let source = read(model, from)?;
    weight(model, to, |_| Ok(source))
}

/// Exchanges the weights of two sublayers of `layer`.
pub fn swap(model: &mut dyn Tree, layer: &str, sublayers: [&str; 2]) -> Result<()> {
    let [first, second] = sublayers.map(|name| format!("{layer}.{name}.weight"));
    let kept = read(model, &second)?;
    copy(model, &first, &second)?;
    weight(model, &first, |_| Ok(kept))
}

pub fn activation(model: &mut dyn Tree, path: &str, activation: Activation) -> Result<()> {
    parts(model, path, |_| Ok(activation))
}

pub fn rope(model: &mut dyn Tree, path: &str, base: f32, traditional: bool) -> Result<()> {
    let options = RopeOptions::new().base(base).traditional(traditional);
    parts(model, path, |old: &Rope| Rope::new(old.dims(), options.clone()))
}

pub fn layer_norm_eps(model: &mut dyn Tree, path: &str, eps: f32) -> Result<()> {
    rebuild(model, path, |dims| LayerNorm::new(dims, LayerNormOptions::new().eps(eps)))
}

pub fn batch_norm_eps(model: &mut dyn Tree, path: &str, eps: f32) -> Result<()> {
    rebuild(model, path, |dims| BatchNorm::new(dims, BatchNormOptions::new().eps(eps)))?;
    parts(model, path, |_| Ok(Mode::Eval))
}

/// Replaces norms with new ones of the same width, which take over their arrays.
fn rebuild<N: Any + Tree>(
    model: &mut dyn Tree,
    path: &str,
    new: impl Fn(i32) -> Result<N>,
) -> Result<()> {
    parts(model, path, |old: &N| {
        let arrays = tree::leaves(old);
        let mut norm = new(arrays[0].dim(0)?)?;
        tree::set_leaves(&mut norm, arrays).map(|()| norm)
    })
}

fn read(model: &dyn Tree, path: &str) -> Result<Array> {
    let found = tree::flatten(model).into_iter().find(|(name, _)| name == path);
    found.map(|(_, array)| array).ok_or_else(|| missing("array", path))
}

fn missing(what: &str, path: &str) -> Error {
    Error::other(format!("the model has no {what} at {path:?}"))
}
