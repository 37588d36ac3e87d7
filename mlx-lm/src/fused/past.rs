//! The cache, as the CPU's kernel for one row reads and extends it.
//!
//! That kernel writes to no input. The newest keys and values are kept in a short array that each
//! step copies and extends, and MLX's own operations move them into the cache when it is full.

use mlx_rs::{Array, Result};

use crate::cache::{Memory, Slot, first_visible, no_keys};

/// How many positions gather before they are moved into the cache's buffers.
const RECENT_POSITIONS: i32 = 64;

/// The positions before the new one.
pub(super) struct Past<'a> {
    /// `[1, kv_heads, capacity, head_dim]`, of which the first `stored` positions are filled.
    pub(super) keys: &'a Array,
    pub(super) values: &'a Array,
    pub(super) stored: i32,
    /// `[2, kv_heads, count, head_dim]`: the keys and values of the positions after those.
    pub(super) recent: Option<&'a Array>,
    /// How many of all these, from the first, are outside the window.
    pub(super) hidden: i32,
    /// The new position's place in the whole text.
    pub(super) position: i32,
}

/// Takes a layer's `step` at `position`. That gives the result, and the next [`Past::recent`].
pub(super) fn extend(
    (block, slot): (usize, &mut Slot),
    memory: Memory,
    position: i32,
    step: impl FnOnce(&Past) -> Result<(Array, Array)>,
) -> Result<Array> {
    let Slot::Attention(slot) = slot else { return Err(no_keys(block)) };
    if slot.recent.as_ref().is_some_and(|recent| recent.shape()[2] >= RECENT_POSITIONS) {
        slot.settle()?;
    }
    let window = if let Memory::Window(window) = memory { Some(window) } else { None };
    let (keys, values, first) = slot.store.buffers().ok_or_else(|| no_keys(block))?;
    let (stored, hidden) = (slot.store.len() - first, first_visible(position, window) - first);
    let (result, recent) =
        step(&Past { keys, values, stored, recent: slot.recent.as_ref(), hidden, position })?;
    slot.recent = Some(recent);
    Ok(result)
}
