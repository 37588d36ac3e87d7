//! The record of the frozen weights that a saved state leaves out.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result, ensure};
use crate::io::text::{Few, printable};
use crate::io::{Checkpoint, SaveOptions, Value, Weights};
use crate::ops::support::runs_on_cpu;
use crate::{Array, Dtype, Tree, backend, memory, tree};

const METADATA_KEY: &str = "mlx-rs.frozen";

/// Enough to notice that a run is resumed on other weights than it was saved with.
#[derive(PartialEq, Serialize, Deserialize)]
struct Fingerprint {
    dtype: String,
    shape: Vec<i32>,
    crc32: u32,
}

impl Fingerprint {
    fn of(array: &Array) -> Result<Self> {
        let crc32 = if backend::has_cuda() && !runs_on_cpu() {
            // Reading a buffer moves it to managed memory, where kernels are slower. So a copy is
            // read, and is not left in the cache to be used again.
            let crc32 = checksum(&copy_of(array)?)?;
            memory::clear_cache().map(|()| crc32)?
        } else {
            checksum(array)?
        };
        Ok(Self { dtype: array.dtype().to_string(), shape: array.shape().to_vec(), crc32 })
    }
}

fn checksum(array: &Array) -> Result<u32> {
    array.with_bytes(|bytes| Ok(crc32fast::hash(bytes)))
}

/// The same bytes in a new buffer. Arithmetic on floats might change a NaN or a subnormal.
fn copy_of(array: &Array) -> Result<Array> {
    array.expand_dims(-1)?.view(Dtype::Uint8)? * 1
}

pub(super) struct LeftOut(BTreeMap<String, Fingerprint>);

impl LeftOut {
    pub(super) fn of(state: &dyn Tree) -> Result<Self> {
        let fingerprint = |(name, array)| Ok((name, Fingerprint::of(&array)?));
        frozen_weights(state).into_iter().map(fingerprint).collect::<Result<_>>().map(Self)
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(super) fn record<'a>(&self, options: SaveOptions<'a>) -> Result<SaveOptions<'a>> {
        let text = serde_json::to_string(&self.0).map_err(Error::other)?;
        Ok(options.metadata(METADATA_KEY, text))
    }

    pub(super) fn read(file: &Checkpoint) -> Result<Self> {
        let text = file.metadata().get(METADATA_KEY).and_then(Value::as_str).unwrap_or_default();
        serde_json::from_str(text).map(Self).map_err(|error| {
            let cause = printable(&error.to_string());
            let message = format!("its list of frozen weights is missing or damaged: {cause}");
            Error::new(ErrorKind::InvalidFile, message)
        })
    }

    /// The arrays of `state` that stand in for those left out, which they must equal.
    pub(super) fn find_in(&self, state: &dyn Tree) -> Result<Weights> {
        let mut own = frozen_weights(state);
        own.retain(|name, _| self.contains(name));
        let absent = Vec::from_iter(self.0.keys().filter(|&name| !own.contains_key(name)));
        ensure!(
            absent.is_empty(),
            "it was saved without {}, which this state lacks or has not frozen",
            Few(&absent)
        );
        let mut different = Vec::new();
        for (name, array) in &own {
            if Fingerprint::of(array)? != self.0[name] {
                different.push(name);
            }
        }
        ensure!(
            different.is_empty(),
            "it was saved without its frozen weights, and this state has other values, shapes or \
             dtypes for {}; first load the weights that the run had",
            Few(&different)
        );
        Ok(own)
    }
}

/// Freezing a layer marks its buffers too, but they go on changing.
fn frozen_weights(state: &dyn Tree) -> Weights {
    let mut weights = Weights::new();
    tree::for_each(state, |leaf| {
        if leaf.is_frozen() && !leaf.is_buffer() {
            weights.insert(leaf.path().to_owned(), leaf.array().clone());
        }
    });
    weights
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_has_the_same_checksum_in_another_buffer() -> Result<()> {
        let floats = Array::from_slice(&[f32::NAN, -0.0, 1e-40, 2.0, 3.0, 4.0], [2, 3])?;
        for array in [floats.t()?, floats.get((0, 1))?, floats.greater(1)?, floats.clone()] {
            assert_eq!(checksum(&copy_of(&array)?)?, checksum(&array)?);
        }
        let address = |array: &Array| array.with_bytes(|bytes| Ok(bytes.as_ptr().addr()));
        assert_ne!(address(&copy_of(&floats)?)?, address(&floats)?);
        Ok(())
    }
}
