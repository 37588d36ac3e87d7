//! Where the tokens of one pass go in a pool, and what each of them may read there.

use std::iter;
use std::ops::Range;

use mlx_rs::prelude::*;

use super::first_visible;
use crate::cuda::Span;

/// The columns of one block's buffers.
///
/// Position `p` of a row is in column `p % columns`, so a sliding window is a ring. The other
/// columns hold whatever was there before.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    pub columns: i32,
    pub window: Option<i32>,
}

/// It suits all of a pool's blocks that have the same window.
pub(super) struct Layout {
    /// Each token's row, and its column.
    pub indices: [Array; 2],
    ring: Ring,
    spans: Vec<Span>,
    /// They are made when they are first needed.
    parts: Vec<Part>,
}

/// Neighbouring rows with equally many tokens, which one attention call can take together.
pub(super) struct Part {
    pub rows: Range<i32>,
    /// How many tokens each row has, and how many columns are read.
    pub count: i32,
    pub width: i32,
    /// Without one, each token sees itself and all that is before it.
    mask: Option<Array>,
}

impl Ring {
    /// The columns of some positions, in order. The second run is empty unless they wrap around.
    pub fn runs(self, positions: Range<i32>) -> [Range<i32>; 2] {
        let start = positions.start % self.columns;
        let end = start + positions.len() as i32;
        [start..end.min(self.columns), 0..(end - self.columns).max(0)]
    }

    fn seen_from(self, position: i32) -> Range<i32> {
        first_visible(position, self.window)..position + 1
    }
}

impl Layout {
    /// For the tokens of `spans`, with the last repeated `padding` more times.
    pub fn new(ring: Ring, spans: &[Span], padding: i32) -> Result<Self> {
        let own = || spans.iter().flat_map(|span| span.positions().map(|at| (span.row, at)));
        let tokens = || own().chain(iter::repeat_n(own().next_back(), padding as usize).flatten());
        let (rows, columns) = (tokens().map(|at| at.0), tokens().map(|at| at.1 % ring.columns));
        let numbers: Vec<_> = rows.chain(columns).map(|n| n as u32).collect();
        let places = Array::from_slice(&numbers, [2, numbers.len() / 2])?;
        let indices = [places.get(0)?, places.get(1)?];
        Ok(Self { indices, ring, spans: spans.to_vec(), parts: Vec::new() })
    }

    /// Whether every token's place is inside buffers of this size.
    pub fn lies_within(&self, height: i32, columns: i32) -> bool {
        self.ring.columns <= columns
            && self.spans.iter().all(|span| (0..height).contains(&span.row) && span.len >= 0)
    }

    pub fn parts(&mut self) -> Result<&[Part]> {
        if self.parts.is_empty() {
            let parts = self.spans.chunk_by(|a, b| a.row + 1 == b.row && a.count == b.count);
            self.parts = parts.map(|spans| Part::new(self.ring, spans)).collect::<Result<_>>()?;
        }
        Ok(&self.parts)
    }
}

impl Part {
    fn new(ring: Ring, spans: &[Span]) -> Result<Self> {
        let (Span { row, len, count, .. }, height) = (spans[0], spans.len() as i32);
        let end = spans.iter().map(|span| span.len + count).max().unwrap_or(0);
        let (rows, width) = (row..row + height, ring.columns.min(end));
        if spans.iter().all(|span| span.len == len) && ring.seen_from(end - 1).start == 0 {
            return Ok(Self { rows, count, width, mask: None });
        }
        let mut visible = vec![false; spans.len() * count as usize * width as usize];
        let positions = spans.iter().flat_map(Span::positions);
        for (line, position) in visible.chunks_mut(width as usize).zip(positions) {
            for run in ring.runs(ring.seen_from(position)) {
                line[run.start as usize..run.end as usize].fill(true);
            }
        }
        let mask = Some(Array::from_slice(&visible, [height, 1, count, width])?);
        Ok(Self { rows, count, width, mask })
    }

    pub fn mask(&self) -> Mask<'_> {
        match &self.mask {
            Some(mask) => Mask::Array(mask),
            None if self.count == 1 => Mask::None,
            None => Mask::Causal,
        }
    }
}
