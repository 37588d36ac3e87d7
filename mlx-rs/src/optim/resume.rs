//! Saving a run, and taking it up again.

use std::collections::HashSet;
use std::path::Path;

use super::frozen::LeftOut;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::io::{self, Checkpoint, SaveOptions, Weights};
use crate::nn::{self, LoadOptions, Stamp};
use crate::{Array, Dtype, Tree, random, tree};

const WHOLE: Stamp = Stamp { content: "training state", version: 1 };
const WITHOUT_FROZEN: Stamp =
    Stamp { content: "training state without frozen weights", version: 1 };
const PREFIX: &str = "state.";
const RANDOM_KEY: &str = "random_key";

/// Writes every array of `state` and the process's random key to one safetensors file. The file is
/// replaced atomically, so a crash leaves the previous one whole.
///
/// `state` is usually a struct of a model and its optimizer, which holds the step count. Constants
/// are not saved: keep whatever else must survive, such as a position in the data, in an array.
pub fn save_state(path: impl AsRef<Path>, state: &dyn Tree) -> Result<()> {
    check_paths(state)?;
    save(path.as_ref(), tree::flatten(state), WHOLE.options())
}

/// [`save_state`] without the [frozen](nn::freeze) weights, which are nearly all of a model that
/// has LoRA adapters. Buffers, such as running statistics, are saved even if they are frozen.
///
/// The file has a checksum of each weight that it leaves out. Before [`load_state`], give the model
/// those same weights and freeze them: other values are refused. So if a frozen weight changes
/// during the run, or was trained before it was frozen, use [`save_state`].
///
/// ```
/// use mlx_rs::nn::{Linear, lora};
/// use mlx_rs::optim::{self, Adam};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.safetensors");
/// let mut model = Linear::new(256, 256, ())?;
/// lora::attach(&mut model, |_| true, ())?;
/// let optimizer = Adam::new(&model, 1e-4, ())?;
/// let mut run = (model, optimizer);
/// optim::save_state_without_frozen(&path, &run)?;
/// assert!(std::fs::metadata(&path)?.len() < 256 * 256);
/// optim::load_state(&path, &mut run)?;
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub fn save_state_without_frozen(path: impl AsRef<Path>, state: &dyn Tree) -> Result<()> {
    check_paths(state)?;
    let left_out = LeftOut::of(state)?;
    let mut arrays = tree::flatten(state);
    arrays.retain(|(name, _)| !left_out.contains(name));
    save(path.as_ref(), arrays, left_out.record(WITHOUT_FROZEN.options())?)
}

fn check_paths(state: &dyn Tree) -> Result<()> {
    let mut seen = HashSet::new();
    for (name, _) in tree::flatten(state) {
        ensure!(seen.insert(name.clone()), "save_state: two arrays have the path {name:?}");
    }
    Ok(())
}

fn save(path: &Path, arrays: Vec<(String, Array)>, options: SaveOptions<'_>) -> Result<()> {
    let mut tensors = Weights::from([(RANDOM_KEY.to_owned(), random::state()?)]);
    tensors.extend(arrays.into_iter().map(|(name, array)| (format!("{PREFIX}{name}"), array)));
    io::save_weights(path, &tensors, options)
}

/// Restores what [`save_state`] or [`save_state_without_frozen`] wrote, into a `state` that was
/// built the same way. The run then goes on exactly as it would have.
///
/// Loading is [strict](nn::load). After an error, `state` and the random key are unchanged.
pub fn load_state(path: impl AsRef<Path>, state: &mut dyn Tree) -> Result<()> {
    let path = path.as_ref();
    restore(Checkpoint::open(path, ())?, state).map_err(|error| error.context(path.display()))
}

fn restore(file: Checkpoint, state: &mut dyn Tree) -> Result<()> {
    let kept = match WITHOUT_FROZEN.check(&file) {
        Ok(()) => LeftOut::read(&file)?.find_in(state)?,
        // The content is right, and its version is not.
        Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
        Err(_) => WHOLE.check(&file).map(|()| Weights::new())?,
    };
    let mut tensors = file.read_all(())?;
    let key = (tensors.remove(RANDOM_KEY))
        .filter(|key| key.dtype() == Dtype::Uint32 && key.shape() == [2])
        .ok_or_else(|| {
            Error::new(ErrorKind::InvalidFile, "the random key is missing or damaged")
        })?;
    let unprefixed = |name: String| name.strip_prefix(PREFIX).map_or(name.clone(), str::to_owned);
    let tensors = tensors.into_iter().map(|(name, array)| (unprefixed(name), array));
    let options = LoadOptions { suggests_options: false, ..LoadOptions::new() };
    nn::load(state, tensors.chain(kept), options)?;
    random::set_state(&key)
}
