//! The keys and values of several texts, side by side in one buffer for each block.

use std::ops::Range;

use mlx_rs::ops::ScatterMode;
use mlx_rs::prelude::*;

use super::{Cache, Slot, first_visible};
use crate::error::error;

/// Rows that each have room for the same number of positions.
///
/// Position `p` of a row is in column `p % columns`, so a sliding window is a ring. The other
/// columns hold whatever was there before, and are masked.
pub(super) struct Pool {
    /// How many positions a row can reach.
    pub capacity: i32,
    /// How many rows the buffers have. Those in use come first.
    pub height: i32,
    /// One for each block, or `None` where it keeps no keys.
    blocks: Vec<Option<Buffers>>,
}

struct Buffers {
    /// The keys and the values, each `[height, heads, columns, features]`.
    arrays: [Array; 2],
    columns: i32,
    window: Option<i32>,
}

/// One row's keys and values for each block: the positions that its next token can see.
pub(super) type Contents = Vec<Option<[Array; 2]>>;

/// Where one pass writes to a block's buffers, and what each of its queries may read.
pub(super) struct Layout {
    /// The row and the column of each token.
    places: [Array; 2],
    /// The rows and columns that are read.
    extent: (i32, i32),
    mask: Option<Array>,
}

impl Pool {
    /// A pool with no rows, for caches like `cache`. A pass may write `slack` positions too many.
    pub fn new(cache: &Cache, capacity: i32, slack: i32) -> Result<Self> {
        let buffers = |(slot, arrays): (&Slot, Option<[Array; 2]>)| {
            let (Slot::Attention(slot), Some(arrays)) = (slot, arrays) else { return Ok(None) };
            let window = slot.store.window();
            let columns = window.map_or(capacity, |n| capacity.min(n.saturating_add(slack)));
            let arrays = both(&arrays, |array| {
                let [_, heads, _, features] = array.dims()?;
                ops::zeros([0, heads, columns, features], array.dtype())
            })?;
            Ok(Some(Buffers { arrays, columns, window }))
        };
        let blocks = cache.slots.iter().zip(contents_of(cache)?).map(buffers);
        Ok(Self { capacity, height: 0, blocks: blocks.collect::<Result<_>>()? })
    }

    pub fn nbytes(&self) -> usize {
        self.blocks.iter().flatten().flat_map(|block| &block.arrays).map(Array::nbytes).sum()
    }

    /// Adds or drops spare rows, a block at a time so that little is held twice.
    pub fn resize(&mut self, height: i32) -> Result<()> {
        let kept = height.min(self.height);
        for block in self.blocks.iter_mut().flatten() {
            block.arrays = both(&block.arrays, |array| {
                let spare = [(0, height - kept), (0, 0), (0, 0), (0, 0)];
                array.get(..kept)?.pad(spare, ())?.contiguous()
            })?;
            eval(&block.arrays)?;
        }
        self.height = height;
        Ok(())
    }

    /// A copy of a row of `len` positions. A view would keep the buffers from being written in place.
    pub fn read(&self, row: i32, len: i32) -> Result<Contents> {
        let copy = |block: &Buffers| {
            let runs = block.runs(first_visible(len, block.window)..len);
            both(&block.arrays, |array| {
                let parts = runs.clone().map(|run| array.get((row..row + 1, .., run)));
                ops::concatenate(parts.into_iter().collect::<Result<Vec<_>>>()?, 2)?.contiguous()
            })
        };
        let contents = self.blocks.iter().map(|block| block.as_ref().map(copy).transpose());
        let contents = contents.collect::<Result<Contents>>()?;
        eval(&contents).map(|()| contents)
    }

    /// Fills a row of `len` positions.
    pub fn write(&mut self, row: i32, len: i32, contents: &Contents) -> Result<()> {
        for (block, new) in self.blocks.iter_mut().zip(contents) {
            let (Some(block), Some(new)) = (block, new) else { continue };
            let mut done = 0;
            for run in block.runs(first_visible(len, block.window)..len) {
                let part = done..done + run.len() as i32;
                done = part.end;
                for (array, new) in block.arrays.iter_mut().zip(new).filter(|_| !run.is_empty()) {
                    array.set((row..row + 1, .., run.clone()), new.get((.., .., part.clone()))?)?;
                }
            }
        }
        self.eval()
    }

    /// Zeroes a row. A mask hides any finite value from the row's next text, but not NaN.
    pub fn erase(&mut self, row: i32) -> Result<()> {
        for array in self.blocks.iter_mut().flatten().flat_map(|block| &mut block.arrays) {
            array.set(row, 0.0)?;
        }
        self.eval()
    }

    fn eval(&self) -> Result<()> {
        eval(&self.blocks.iter().flatten().map(|block| block.arrays.clone()).collect::<Vec<_>>())
    }

    /// The layout of `count` new tokens in rows of `lens` positions. It also suits the other
    /// blocks with the same window.
    pub fn layout(&self, block: usize, lens: &[i32], count: i32) -> Result<Layout> {
        let block = self.buffers(block)?;
        let (rows, longest) = (lens.len() as i32, lens.iter().copied().max().unwrap_or(0));
        let width = block.columns.min(longest + count);
        let positions = || lens.iter().flat_map(|&len| len..len + count);
        let mut visible = vec![false; lens.len() * count as usize * width as usize];
        for (line, position) in visible.chunks_mut(width as usize).zip(positions()) {
            for run in block.runs(first_visible(position, block.window)..position + 1) {
                line[run.start as usize..run.end as usize].fill(true);
            }
        }
        let mask = || Array::from_slice(&visible, [rows, 1, count, width]);
        let columns: Vec<_> = positions().map(|at| (at % block.columns) as u32).collect();
        let row_numbers: Vec<_> = (0..columns.len() as u32).map(|at| at / count as u32).collect();
        Ok(Layout {
            places: both(&[row_numbers, columns], |at| Array::from_slice(at, [rows, count]))?,
            extent: (rows, width),
            mask: visible.contains(&false).then(mask).transpose()?,
        })
    }

    /// Writes new keys and values, each `[rows, heads, count, features]`.
    pub fn append(&mut self, block: usize, layout: &Layout, new: [Array; 2]) -> Result<()> {
        let Some(block) = &mut self.blocks[block] else { return Err(no_keys(block)) };
        for (array, new) in block.arrays.iter_mut().zip(new).filter(|(_, new)| new.size() > 0) {
            let [rows, heads, count, features] = new.dims()?;
            let by_token = if count == 1 { new } else { new.swapaxes(1, 2)? };
            let windows = by_token.reshape([rows, count, 1, heads, 1, features])?;
            *array = array.scatter(&layout.places, &windows, [0, 2], ScatterMode::Replace)?;
        }
        Ok(())
    }

    /// The keys and values that a pass reads, and its mask.
    pub fn visible<'a>(&self, block: usize, layout: &'a Layout) -> Result<([Array; 2], Mask<'a>)> {
        let (rows, width) = layout.extent;
        let arrays = both(&self.buffers(block)?.arrays, |all| all.get((..rows, .., ..width)))?;
        Ok((arrays, layout.mask.as_ref().map_or(Mask::None, Mask::Array)))
    }

    fn buffers(&self, block: usize) -> Result<&Buffers> {
        self.blocks[block].as_ref().ok_or_else(|| no_keys(block))
    }
}

impl Buffers {
    /// The columns of some positions, in order. The second run is empty unless they wrap around.
    fn runs(&self, positions: Range<i32>) -> [Range<i32>; 2] {
        let start = positions.start % self.columns;
        let end = start + positions.len() as i32;
        [start..end.min(self.columns), 0..(end - self.columns).max(0)]
    }
}

/// What a pool needs of a cache of one row.
pub(super) fn contents_of(cache: &Cache) -> Result<Contents> {
    let of_slot = |slot: &Slot| {
        let Slot::Attention(slot) = slot else { return Ok(None) };
        let Some((keys, values, start)) = slot.store.buffers() else { return Ok(None) };
        let seen = first_visible(cache.len, slot.store.window()) - start..cache.len - start;
        both(&[keys, values], |array| array.get((.., .., seen.clone()))).map(Some)
    };
    cache.slots.iter().map(of_slot).collect()
}

pub(super) fn both<T>(pair: &[T; 2], map: impl Fn(&T) -> Result<Array>) -> Result<[Array; 2]> {
    Ok([map(&pair[0])?, map(&pair[1])?])
}

fn no_keys(block: usize) -> Error {
    error!(InvalidArgument, "block {block} kept no keys while it read the prompt")
}
