//! What a model remembers of the positions that it has read.

mod batch;
mod batch_pass;
mod in_place;
mod layout;
mod pool;

use std::fmt;
use std::sync::Arc;

use mlx_rs::nn::KvCache;
use mlx_rs::prelude::*;

pub(crate) use self::batch::{BatchCache, RowSize};
pub(crate) use self::batch_pass::{Attend, BatchPass};
use self::in_place::Writes;
pub(crate) use self::in_place::{InPlace, Part};
use crate::config::Config;
use crate::error::{ensure, error};

/// Each holds a copy of every recurrent state, which can be tens of megabytes.
const MAX_SNAPSHOTS: usize = 4;

/// What one block of a [`Decoder`](crate::Decoder) keeps from earlier positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// Nothing, as in a block that has only a feed-forward layer.
    None,
    /// The keys and values of every position.
    Attention,
    /// The keys and values of the last this many positions, the newest included.
    Window(i32),
    /// Nothing of its own: it attends to the keys and values of this earlier block.
    Shared(usize),
    /// A state that sums up all earlier positions, as in a state-space or convolution layer.
    Recurrent,
}

/// What a model remembers of the tokens that it has read. [`Model::new_cache`] makes one.
///
/// A clone shares its memory until one of the two is written to.
///
/// [`Model::new_cache`]: crate::Model::new_cache
#[derive(Clone)]
pub struct Cache {
    /// One for each block, once the model has read something.
    pub(crate) slots: Vec<Slot>,
    pub(crate) len: i32,
    pub(crate) rows: i32,
    /// For each row of a batch, how many positions of padding come before its prompt. It is empty
    /// if no row has any.
    pub(crate) padding: Vec<i32>,
    /// The tokens at the first positions of a single row. The newest may not be known yet.
    pub(crate) tokens: Vec<u32>,
    /// All rows' tokens, while some row has yet to reach a length at which they are read again.
    pub(crate) history: Option<Array>,
    /// While a prompt or `history` is read in chunks, the length that the rows will have afterwards.
    pub(crate) final_len: i32,
    /// Whether the model's activations overflowed `f16`, and so are computed in `f32`.
    pub(crate) is_wide: bool,
    /// Which state of the model's weights all this was computed with.
    pub(crate) weights_version: u64,
    /// The slots' recurrent states at some earlier lengths, the shortest first.
    snapshots: Vec<(i32, Vec<Vec<Array>>)>,
    writes: Writes,
    config: Arc<Config>,
}

/// One block's part of a [`Cache`].
#[derive(Clone)]
pub(crate) enum Slot {
    None,
    Attention(AttentionSlot),
    /// It is empty at the start of a text.
    Recurrent(Vec<Array>),
}

impl Cache {
    pub(crate) fn new(config: &Arc<Config>) -> Self {
        Self {
            slots: Vec::new(),
            len: 0,
            rows: 0,
            padding: Vec::new(),
            tokens: Vec::new(),
            history: None,
            final_len: 0,
            is_wide: false,
            weights_version: 0,
            snapshots: Vec::new(),
            writes: Writes::default(),
            config: Arc::clone(config),
        }
    }

    /// The number of positions read, including those that have left a sliding window.
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether nothing has been read.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The memory of the buffers, with their room to grow.
    pub fn nbytes(&self) -> usize {
        let snapshots = self.snapshots.iter().flat_map(|(_, states)| states.iter().flatten());
        self.arrays().iter().chain(snapshots).map(Array::nbytes).sum()
    }

    /// Forgets everything, and frees the buffers.
    pub fn clear(&mut self) {
        *self = Self::new(&self.config);
    }

    /// Gives each block its slot, unless it has one.
    pub(crate) fn make_slots(&mut self, memory: &[Memory]) -> Result<()> {
        if self.slots.is_empty() {
            self.slots = memory.iter().map(|&kind| Slot::new(kind)).collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// The length of the padded text that the keys were computed for.
    pub(crate) fn text_len(&self) -> i32 {
        self.len.max(self.final_len)
    }

    /// Forgets the positions, and keeps what is known about the text.
    pub(crate) fn restart(&mut self) {
        (self.slots, self.len, self.history, self.snapshots) = (Vec::new(), 0, None, Vec::new());
        self.writes = Writes::default();
    }

    /// Keeps the recurrent states as they are now, since unlike keys they cannot be trimmed later.
    pub(crate) fn take_snapshot(&mut self) {
        let is_recurrent = self.slots.iter().any(|slot| matches!(slot, Slot::Recurrent(_)));
        if is_recurrent && self.snapshots.last().is_none_or(|(len, _)| *len < self.len) {
            let state = |slot: &Slot| match slot {
                Slot::Recurrent(state) => state.clone(),
                _ => Vec::new(),
            };
            self.snapshots.push((self.len, self.slots.iter().map(state).collect()));
            self.snapshots.drain(..self.snapshots.len().saturating_sub(MAX_SNAPSHOTS));
        }
    }

    /// How many tokens at the start of `prompt` it holds. That leaves out the last, whose logits
    /// are needed.
    pub(crate) fn shared_with(&self, prompt: &[u32]) -> usize {
        let start = &prompt[..prompt.len().saturating_sub(1)];
        self.tokens.iter().zip(start).take_while(|(held, new)| held == new).count().min(self.len())
    }

    /// Whether it can go back to exactly `length` positions, without a snapshot.
    pub(crate) fn can_roll_back(&self, length: i32) -> bool {
        self.slots.iter().all(|slot| match slot {
            Slot::None => true,
            Slot::Attention(slot) => slot.store.can_truncate(length),
            Slot::Recurrent(_) => length == self.len,
        })
    }

    /// Narrows the buffers to their positions. Writing to a buffer that a clone shares copies it,
    /// and after a long way back, most of that copy would be wasted.
    pub(crate) fn drop_spare_room(&mut self) -> Result<()> {
        self.leave_in_place()?;
        for slot in &mut self.slots {
            let Slot::Attention(AttentionSlot { store, .. }) = slot else { continue };
            if let Some((keys, values, start)) = store.buffers() {
                let used = || (.., .., ..store.len() - start);
                store.set_buffers(keys.get(used())?, values.get(used())?, start)?;
            }
        }
        Ok(())
    }

    /// Goes back to `length` positions or, if it cannot, to as many fewer as it must.
    pub(crate) fn roll_back(&mut self, length: usize) -> Result<()> {
        let mut length = length as i32;
        self.snapshots.retain(|(len, _)| *len <= length);
        let is_recurrent = self.slots.iter().any(|slot| matches!(slot, Slot::Recurrent(_)));
        if is_recurrent && length < self.len {
            let (len, states) = self.snapshots.last().cloned().unwrap_or_default();
            for (slot, saved) in self.slots.iter_mut().zip(states) {
                if let Slot::Recurrent(state) = slot {
                    *state = saved;
                }
            }
            length = len;
        }
        for slot in &mut self.slots {
            if let Slot::Attention(slot) = slot {
                slot.settle()?;
                length = if slot.store.can_truncate(length) { length } else { 0 };
                slot.store.truncate(length);
            }
        }
        (self.len, self.final_len) = (length, 0);
        self.tokens.truncate(length as usize);
        self.history = self.history.take().map(|all| all.get((.., ..length))).transpose()?;
        if length == 0 {
            self.restart();
        }
        Ok(())
    }

    pub(crate) fn check(&self, config: &Arc<Config>, rows: Option<i32>) -> Result<()> {
        ensure!(Arc::ptr_eq(&self.config, config), InvalidArgument, "the cache is another model's");
        if let Some(rows) = rows.filter(|_| !self.is_empty()) {
            let held = self.rows;
            ensure!(
                held == rows,
                InvalidArgument,
                "the cache has {held} rows, and the tokens {rows}"
            );
        }
        Ok(())
    }

    /// Computes all that it holds.
    pub(crate) fn eval(&self) -> Result<()> {
        eval(&(self.arrays(), self.writes.done.clone()))
    }

    pub(crate) fn arrays(&self) -> Vec<Array> {
        let of_slot = |slot: &Slot| match slot {
            Slot::None => Vec::new(),
            Slot::Attention(slot) => mlx_rs::tree::leaves(slot),
            Slot::Recurrent(state) => state.clone(),
        };
        self.slots.iter().flat_map(of_slot).chain(self.history.clone()).collect()
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl Slot {
    pub fn new(memory: Memory) -> Result<Self> {
        let attention = |store| Self::Attention(AttentionSlot { store, recent: None });
        Ok(match memory {
            Memory::None | Memory::Shared(_) => Self::None,
            Memory::Attention => attention(KvCache::new()),
            Memory::Window(window) => attention(KvCache::with_window(window)?),
            Memory::Recurrent => Self::Recurrent(Vec::new()),
        })
    }
}

#[derive(Clone, Tree)]
pub(crate) struct AttentionSlot {
    pub store: KvCache,
    /// Positions after those of `store` that a fused kernel has produced, as
    /// `[2, kv_heads, count, head_dim]`.
    pub recent: Option<Array>,
}

impl AttentionSlot {
    /// Moves `recent` into `store`.
    pub fn settle(&mut self) -> Result<()> {
        if let Some(recent) = self.recent.take() {
            self.store.append(recent.get(0..1)?, recent.get(1..2)?)?;
        }
        Ok(())
    }
}

/// The earliest position that `position` attends to.
pub(crate) fn first_visible(position: i32, window: Option<i32>) -> i32 {
    window.map_or(0, |window| (position + 1 - window).max(0))
}

pub(crate) fn no_keys(block: usize) -> Error {
    error!(InvalidArgument, "block {block} kept no keys while it read the prompt")
}
