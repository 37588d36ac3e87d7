//! Adapters on disk.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Adaptable, Adapter, install};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::io::{self, Checkpoint, Weights};
use crate::nn::Dropout;
use crate::nn::stamp::Stamp;
use crate::nn::support::join;
use crate::options::options;
use crate::{Tree, tree};

const STAMP: Stamp = Stamp { content: "LoRA adapters", version: 1 };

/// The metadata entry that holds a JSON object from each layer's path to its scale.
const SCALES: &str = "mlx-rs.lora_scales";

options! {
    /// Options of [`load`].
    pub struct LoadOptions {
        /// The scale of every adapter, in place of those that the file records. A file from mlx-lm
        /// records none: its scale is in the `adapter_config.json` beside it.
        scale: f64,
        /// The probability of dropout, for further training. The default is 0.
        dropout: f64 = 0.0,
    }
}

/// Writes the adapters of `model`, with their scales, to one safetensors file, atomically.
pub fn save(path: impl AsRef<Path>, model: &dyn Tree) -> Result<()> {
    let (mut tensors, mut scales) = (Weights::new(), BTreeMap::new());
    tree::for_each_node(model, |layer, adapter: &Adapter| {
        tensors.insert(join(layer, "lora_a"), adapter.lora_a.clone());
        tensors.insert(join(layer, "lora_b"), adapter.lora_b.clone());
        scales.insert(layer.to_owned(), adapter.scale);
    });
    ensure!(!scales.is_empty(), "lora: the model has no adapters to save");
    let scales = serde_json::to_string(&scales).map_err(Error::other)?;
    io::save_weights(path, &tensors, STAMP.options().metadata(SCALES, scales.as_str()))
}

/// Attaches the adapters in a file to a model that does not have them yet, freezes everything else
/// as [`attach`](super::attach) does, and returns how many there were.
///
/// If any does not fit, the error lists them all and the model is unchanged.
pub fn load(
    path: impl AsRef<Path>,
    model: &mut dyn Tree,
    options: impl Into<LoadOptions>,
) -> Result<usize> {
    let path = path.as_ref();
    let file = Checkpoint::open(path, ())?;
    let named = |error: Error| error.context(path.display());
    let mut adapters = read(file, model, &options.into()).map_err(named)?;
    install(model, &mut |layer, _| Ok(adapters.remove(layer))).map_err(named)
}

fn read(
    file: Checkpoint,
    model: &dyn Tree,
    options: &LoadOptions,
) -> Result<BTreeMap<String, Adapter>> {
    let scales = recorded_scales(&file, options)?;
    let dropout = Dropout::new(options.dropout)?;
    let mut tensors = file.read_all(())?;
    let (mut adapters, mut problems) = (BTreeMap::new(), Vec::new());
    tree::for_each_node(model, |path, layer: &Adaptable| {
        let factors = ["lora_a", "lora_b"].map(|name| tensors.remove(&join(path, name)));
        let scale = options.scale.or(scales.get(path).copied()).filter(|scale| scale.is_finite());
        match (factors, scale) {
            ([None, None], _) => {}
            ([Some(lora_a), Some(lora_b)], Some(scale)) if layer.fits(&lora_a, &lora_b) => {
                let adapter = Adapter { lora_a, lora_b, scale, dropout: dropout.clone() };
                adapters.insert(path.to_owned(), adapter);
            }
            (_, None) => problems.push(format!("{path:?} has no finite scale")),
            (factors, _) => {
                let [a, b] = factors.map(|factor| factor.map_or("nothing".into(), |f| f.summary()));
                let shape = layer.weight.shape();
                problems.push(format!("{path:?} is {shape:?}, but its factors are {a} and {b}"));
            }
        }
    });
    problems.extend(tensors.keys().map(|name| format!("{name:?} is not the adapter of any layer")));
    ensure!(problems.is_empty(), "the adapters do not fit the model:\n  {}", problems.join("\n  "));
    Ok(adapters)
}

fn recorded_scales(file: &Checkpoint, options: &LoadOptions) -> Result<BTreeMap<String, f64>> {
    if !Stamp::is_on(file) {
        ensure!(options.scale.is_some(), "the file records no scale; give LoadOptions::scale");
        return Ok(BTreeMap::new());
    }
    STAMP.check(file)?;
    let scales = file.metadata().get(SCALES).and_then(io::Value::as_str).unwrap_or_default();
    serde_json::from_str(scales)
        .map_err(|error| Error::new(ErrorKind::InvalidFile, error).context(SCALES))
}
