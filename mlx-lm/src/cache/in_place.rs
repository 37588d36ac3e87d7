//! A cache's buffers, when our CUDA kernels write to them where they lie.
//!
//! MLX copies a whole buffer to change it while queued work still reads it, so the host could not run
//! a pass ahead of the GPU. MLX knows nothing of these writes. They are sound because nothing else
//! shares the buffers, and each use of them comes after the last.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use mlx_rs::cuda::{Buffer, Program};
use mlx_rs::prelude::*;

use super::{AttentionSlot, Cache, Slot, first_visible};
use crate::cuda::{Columns, Heads, Rows, Span, copy_columns, is};
use crate::error::ensure;

/// As in a `KvCache`, the buffers hold a multiple of this many positions.
const BLOCK: i32 = 256;

/// What a fused pass reads and writes.
pub(crate) struct InPlace<'a> {
    pub parts: Vec<Part<'a>>,
    /// For each block, the recurrent state of every span. The pass replaces them.
    pub states: Vec<Option<&'a mut Vec<Array>>>,
    /// The pass is computed after this.
    pub after: Option<Array>,
}

/// Spans whose rows are in the same buffers.
pub(crate) struct Part<'a> {
    pub spans: Vec<Span>,
    /// One for each block, or `None` where it keeps no keys.
    pub blocks: Vec<Option<Rows<'a>>>,
}

/// What a [`Cache`] knows of the writes to its buffers.
#[derive(Default)]
pub(super) struct Writes {
    /// Whether no other array, computed or not, refers to the buffers.
    is_exclusive: AtomicBool,
    /// It is ready when the last pass has written them.
    pub done: Option<Array>,
}

/// After a clone, each of the two copies the buffers before it writes to them.
impl Clone for Writes {
    fn clone(&self) -> Self {
        self.is_exclusive.store(false, Ordering::Relaxed);
        Self { is_exclusive: AtomicBool::new(false), done: self.done.clone() }
    }
}

impl Cache {
    /// Makes room for `count` more positions of every row, in buffers of its own. `heads` has an
    /// entry for each block. [`finish_in_place`](Self::finish_in_place) must follow.
    pub(crate) fn in_place(
        &mut self,
        count: i32,
        heads: impl Iterator<Item = Option<Heads>>,
        dtype: Dtype,
    ) -> Result<InPlace<'_>> {
        self.make_room(count, heads, dtype)?;
        let padding = |row: i32| self.padding.get(row as usize).copied().unwrap_or(0);
        let span = |row| Span { row, len: self.len, count, padding: padding(row) };
        let spans = (0..self.rows).map(span).collect();
        let (blocks, states) = self.slots.iter_mut().map(Slot::in_place).unzip();
        Ok(InPlace { parts: vec![Part { spans, blocks }], states, after: self.writes.done.clone() })
    }

    /// Counts the positions that a pass has written once `done` is ready.
    pub(crate) fn finish_in_place(&mut self, count: i32, done: Array) {
        (self.len, self.writes.done) = (self.len + count, Some(done));
        for slot in &mut self.slots {
            if let Slot::Attention(AttentionSlot { store, .. }) = slot {
                store.truncate(self.len);
            }
        }
    }

    /// Waits for the writes, so that MLX's operations may use the buffers.
    pub(crate) fn leave_in_place(&mut self) -> Result<()> {
        std::mem::take(&mut self.writes).done.map_or(Ok(()), |done| done.eval())
    }

    /// It leaves each store as long as its buffers.
    fn make_room(
        &mut self,
        count: i32,
        heads: impl Iterator<Item = Option<Heads>>,
        dtype: Dtype,
    ) -> Result<()> {
        let (rows, len, end) = (self.rows, self.len, self.len + count);
        let is_exclusive = *self.writes.is_exclusive.get_mut();
        let (mut program, mut moved) = (Program::new(dtype)?, Vec::new());
        for (slot, heads) in self.slots.iter_mut().zip(heads) {
            let (Slot::Attention(slot), Some(Heads { kv_heads, head_dim, .. })) = (slot, heads)
            else {
                continue;
            };
            slot.settle()?;
            let (store, mut first) = (&mut slot.store, 0);
            let mut from = Columns { buffers: [Buffer::NULL; 2], count: 0, first: 0 };
            let mut has_room = false;
            if let Some((keys, values, start)) = store.buffers() {
                let columns = keys.dim(2)?;
                has_room = end - start <= columns;
                if has_room && is_exclusive {
                    store.set_buffers(keys.clone(), values.clone(), start)?;
                    continue;
                }
                // A window's old positions stay while there is room, so that the cache can go back.
                first = if has_room { start } else { first_visible(len, store.window()) };
                let shape = [rows, kv_heads, columns, head_dim];
                let fits = [keys, values].iter().all(|array| is(array, &shape, dtype))
                    && (start..=len).contains(&first)
                    && len - start <= columns;
                ensure!(fits, InvalidArgument, "the cache {:?} is not this model's", keys.shape());
                let buffers = [program.input(keys)?, program.input(values)?];
                from = Columns { buffers, count: columns, first: first - start };
            } else {
                ensure!(len == 0, InvalidArgument, "the cache has lost its keys");
            }
            let columns = match store.window() {
                _ if has_room => from.count,
                Some(_) => with_spare_room(end - first, 0),
                // Growing by a share of the length keeps the total copying linear.
                None => with_spare_room(end.max(self.final_len), end.max(self.final_len) / 4),
            };
            let buffers =
                [(); 2].map(|()| program.output(&[rows, kv_heads, columns, head_dim], dtype));
            let to = Columns { buffers, count: columns, first: 0 };
            copy_columns(
                &mut program,
                [from, to],
                [rows * kv_heads, head_dim],
                [len - first, columns],
            )?;
            moved.push((store, first));
        }
        if !moved.is_empty() {
            program.input(self.writes.done.as_ref())?;
            // SAFETY: The check above holds the old buffers to the columns that are copied, and every
            // column of the new ones is written.
            let buffers = unsafe { program.finish() }?;
            for ((store, first), [keys, values]) in moved.into_iter().zip(buffers.as_chunks().0) {
                store.set_buffers(keys.clone(), values.clone(), first)?;
            }
        }
        *self.writes.is_exclusive.get_mut() = true;
        Ok(())
    }
}

fn with_spare_room(filled: i32, spare: i32) -> i32 {
    filled.saturating_add(spare.max(BLOCK / 2) + BLOCK - 1) / BLOCK * BLOCK
}

impl Slot {
    fn in_place(&mut self) -> (Option<Rows<'_>>, Option<&mut Vec<Array>>) {
        match self {
            Self::None => (None, None),
            Self::Attention(AttentionSlot { store, .. }) => {
                let rows = |(keys, values, start)| Rows {
                    arrays: [keys, values],
                    start,
                    window: store.window(),
                };
                (store.buffers().map(rows), None)
            }
            Self::Recurrent(state) => (None, Some(state)),
        }
    }
}
