//! How much memory a model's cache needs, known before any is allocated.

use mlx_rs::prelude::*;

use crate::cache::{Cache, Slot};
use crate::decoder::Purpose;
use crate::model::Model;

/// Besides a quarter of its length, a `KvCache` has spare room for fewer positions than this.
const SPARE_POSITIONS: usize = 384;

#[derive(Default)]
pub(super) struct Footprint {
    /// For each block with keys, the bytes of one position, and its window.
    blocks: Vec<(usize, Option<i32>)>,
    state_bytes: usize,
}

impl Footprint {
    /// That of the model whose [`blank_cache`] this is.
    pub fn of(blank: &Cache) -> Result<Self> {
        let mut this = Self::default();
        for slot in &blank.slots {
            match slot {
                Slot::None => {}
                Slot::Recurrent(state) => {
                    this.state_bytes += state.iter().map(Array::nbytes).sum::<usize>()
                }
                Slot::Attention(slot) => {
                    let Some((keys, values, _)) = slot.store.buffers() else { continue };
                    let bytes = (keys.nbytes() + values.nbytes()) / keys.dim(2)? as usize;
                    this.blocks.push((bytes, slot.store.window()));
                }
            }
        }
        Ok(this)
    }

    /// The bytes of a row of a batch, whose windows are `slack` positions wider than the model's.
    pub fn row(&self, capacity: usize, slack: usize) -> usize {
        let of_block = |&(bytes, window): &(usize, Option<i32>)| {
            let most = window.map_or(usize::MAX, |window| slack.saturating_add(window as usize));
            bytes.saturating_mul(capacity.min(most))
        };
        self.blocks.iter().map(of_block).fold(self.state_bytes, usize::saturating_add)
    }

    /// The most bytes of a cache of its own, while it reads `len` tokens in chunks.
    pub fn cache(&self, len: usize, chunk: usize) -> usize {
        self.row(len + len / 4 + SPARE_POSITIONS, chunk.saturating_add(SPARE_POSITIONS))
    }
}

/// An empty cache whose arrays have the model's shapes and types. They are the graph of one token,
/// which is never computed.
pub(super) fn blank_cache(model: &Model) -> Result<Cache> {
    let mut cache = model.new_cache();
    model.hidden(&Array::from_slice(&[0u32], [1, 1])?, Some(&mut cache), Purpose::Graph)?;
    cache.len = 0;
    Ok(cache)
}
