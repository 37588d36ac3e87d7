//! Bounds the memory that reading a prompt takes on CUDA.
//!
//! There MLX holds every intermediate array until the graph that uses it has finished. Left alone,
//! it queues many blocks at a time, and so holds the intermediates of all of them.

use std::collections::VecDeque;

use mlx_rs::{Array, Event, Result, Tree};

use crate::device::is_on_cuda;

/// With two blocks queued, the GPU has work while the host prepares a third.
const QUEUED_BLOCKS: usize = 2;

/// Fewer tokens take too little memory to be worth a graph for each block.
const MIN_TOKENS: usize = 128;

/// The blocks that may still be running, or `None` if there is no need to wait for any.
#[derive(Default)]
pub(super) struct Pace(Option<VecDeque<Event>>);

impl Pace {
    pub(super) fn of(tokens: &Array) -> Self {
        Self((tokens.size() >= MIN_TOKENS && is_on_cuda()).then(VecDeque::new))
    }

    /// Starts computing a block's input, and waits for the blocks well before it.
    pub(super) fn admit(&mut self, input: &impl Tree) -> Result<()> {
        let Some(queue) = &mut self.0 else { return Ok(()) };
        queue.push_back(Event::schedule(input)?);
        let excess = queue.len().saturating_sub(QUEUED_BLOCKS);
        queue.drain(..excess).try_for_each(|event| event.wait())
    }
}
