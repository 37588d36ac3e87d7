//! The keys and values of several texts, side by side in one buffer for each block.

use mlx_rs::cuda::{self, Program};
use mlx_rs::ops::ScatterMode;
use mlx_rs::prelude::*;

use super::layout::{Layout, Part, Ring};
use super::{Cache, Slot, first_visible, no_keys};
use crate::cuda::{Columns, Heads, Queries, Rows, Span, Spans, copy_columns, is};
use crate::error::ensure;

/// Rows that each have room for the same number of positions.
pub(super) struct Pool {
    /// How many positions a row can reach.
    pub capacity: i32,
    /// How many rows the buffers have.
    pub height: i32,
    /// One for each block, or `None` where it keeps no keys.
    blocks: Vec<Option<Buffers>>,
    /// Whether it is written [in place](super::in_place).
    is_in_place: bool,
}

struct Buffers {
    /// The keys and the values, each `[height, heads, columns, features]`, from the start of its memory.
    arrays: [Array; 2],
    ring: Ring,
}

/// One row's keys and values for each block: the positions that its next token can see.
pub(super) type Contents = Vec<Option<[Array; 2]>>;

impl Pool {
    /// A pool with no rows, for caches like `cache`. A pass may write `slack` positions too many.
    pub fn new(cache: &Cache, capacity: i32, slack: i32, is_in_place: bool) -> Result<Self> {
        let buffers = |(slot, arrays): (&Slot, Option<[Array; 2]>)| {
            let (Slot::Attention(slot), Some(arrays)) = (slot, arrays) else { return Ok(None) };
            let window = slot.store.window();
            let columns = window.map_or(capacity, |n| capacity.min(n.saturating_add(slack)));
            let arrays = both(&arrays, |array| {
                let [_, heads, _, features] = array.dims()?;
                ops::zeros([0, heads, columns, features], array.dtype())
            })?;
            Ok(Some(Buffers { arrays, ring: Ring { columns, window } }))
        };
        let blocks = cache.slots.iter().zip(contents_of(cache)?).map(buffers);
        let blocks = blocks.collect::<Result<Vec<Option<Buffers>>>>()?;
        Ok(Self { capacity, height: 0, blocks, is_in_place })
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

    /// A copy of a row of `len` positions. Until it is computed, MLX copies the buffers to change them.
    pub fn read(&self, row: i32, len: i32) -> Result<Contents> {
        if self.is_in_place {
            return self.copy_in_place(row, len, None);
        }
        let copy = |block: &Buffers| {
            let runs = block.ring.runs(first_visible(len, block.ring.window)..len);
            let runs = if runs[1].is_empty() { &runs[..1] } else { &runs };
            both(&block.arrays, |array| {
                let parts = runs.iter().map(|run| array.get((row..row + 1, .., run.clone())));
                ops::concatenate(parts.collect::<Result<Vec<_>>>()?, 2)?.contiguous()
            })
        };
        self.blocks.iter().map(|block| block.as_ref().map(copy).transpose()).collect()
    }

    /// Fills a row of `len` positions.
    pub fn write(&mut self, row: i32, len: i32, contents: &Contents) -> Result<()> {
        if self.is_in_place {
            return self.copy_in_place(row, len, Some(contents)).map(drop);
        }
        for (block, new) in self.blocks.iter_mut().zip(contents) {
            let (Some(block), Some(new)) = (block, new) else { continue };
            let mut done = 0;
            for run in block.ring.runs(first_visible(len, block.ring.window)..len) {
                let part = done..done + run.len() as i32;
                done = part.end;
                for (array, new) in block.arrays.iter_mut().zip(new).filter(|_| !run.is_empty()) {
                    array.set((row..row + 1, .., run.clone()), new.get((.., .., part.clone()))?)?;
                }
            }
        }
        Ok(())
    }

    /// Starts to copy `contents` into a row, or without them to copy the row out.
    #[allow(unsafe_code)]
    fn copy_in_place(&self, row: i32, len: i32, contents: Option<&Contents>) -> Result<Contents> {
        let Some(first) = self.blocks.iter().flatten().next().filter(|_| len > 0) else {
            return Ok(vec![None; self.blocks.len()]);
        };
        let dtype = first.arrays[0].dtype();
        let mut program = Program::new(dtype)?;
        program.output(&[1], Dtype::Uint8);
        for (index, block) in self.blocks.iter().enumerate() {
            let Some(Buffers { arrays, ring }) = block else { continue };
            let new = contents
                .map(|all| all[index].as_ref().ok_or_else(|| no_keys(index)))
                .transpose()?;
            let size @ [height, heads, columns, features] = arrays[0].dims()?;
            let first = first_visible(len, ring.window);
            let (count, shape) = (len - first, [1, heads, len - first, features]);
            let fits = arrays.iter().all(|array| is(array, &size, dtype))
                && new.into_iter().flatten().all(|array| is(array, &shape, dtype))
                && (0..height).contains(&row)
                && count <= columns;
            ensure!(
                fits,
                InvalidArgument,
                "{len} positions of row {row} do not fit the cache {size:?}"
            );
            let start = arrays[0].nbytes() / height as usize * row as usize;
            let buffers =
                [program.input(&arrays[0])?, program.input(&arrays[1])?].map(|it| it.plus(start));
            let own = Columns { buffers, count: columns, first: first % columns };
            let other = |buffers| Columns { buffers, count, first: 0 };
            let sides = match new {
                Some([keys, values]) => {
                    [other([program.input(keys)?, program.input(values)?]), own]
                }
                None => [own, other([(); 2].map(|()| program.output(&shape, dtype)))],
            };
            copy_columns(&mut program, sides, [heads, features], [count; 2])?;
        }
        // SAFETY: The check above holds the arrays to the columns that are copied. The first output is
        // never read. The pool's buffers are its own, and the copy is started at once.
        let outputs = unsafe { program.finish() }?;
        async_eval(&outputs)?;
        let mut copies = outputs[1..].as_chunks().0.iter().cloned();
        Ok(self.blocks.iter().map(|block| block.as_ref().and_then(|_| copies.next())).collect())
    }

    /// Zeroes a row. A mask hides any finite value from the row's next text, but not NaN.
    pub fn erase(&mut self, row: i32) -> Result<()> {
        // A fused pass reads nothing that its row has not written.
        if self.is_in_place {
            return Ok(());
        }
        for array in self.blocks.iter_mut().flatten().flat_map(|block| &mut block.arrays) {
            array.set(row, 0.0)?;
        }
        Ok(())
    }

    pub fn eval(&self) -> Result<()> {
        eval(&self.blocks.iter().flatten().map(|block| block.arrays.clone()).collect::<Vec<_>>())
    }

    pub fn ring(&self, block: usize) -> Result<Ring> {
        Ok(self.buffers(block)?.ring)
    }

    /// Writes new keys and values, each `[tokens, heads, 1, features]`.
    #[allow(unsafe_code)]
    pub fn append(&mut self, block: usize, layout: &Layout, new: [Array; 2]) -> Result<()> {
        let Some(block) = &mut self.blocks[block] else { return Err(no_keys(block)) };
        for (array, new) in block.arrays.iter_mut().zip(new).filter(|(_, new)| new.size() > 0) {
            let ([height, heads, columns, features], shape) = (array.dims()?, new.shape());
            let fits = shape[1..] == [heads, 1, features] && layout.lies_within(height, columns);
            ensure!(fits, InvalidArgument, "{shape:?} does not fit the cache {:?}", array.shape());
            let (places, windows) = (&layout.indices, new.expand_dims(1)?);
            // A clamp would take more kernels than the write.
            // SAFETY: By the check above, each window is one whole position, and inside the array.
            *array =
                unsafe { array.scatter_unchecked(places, &windows, [0, 2], ScatterMode::Replace) }?;
        }
        Ok(())
    }

    /// Each block's buffers, for a kernel.
    pub fn rows(&self) -> Vec<Option<Rows<'_>>> {
        self.blocks.iter().map(|block| block.as_ref().map(Buffers::rows)).collect()
    }

    /// The keys and values that one part of a pass reads.
    pub fn visible(&self, block: usize, part: &Part) -> Result<[Array; 2]> {
        both(&self.buffers(block)?.arrays, |all| all.get((part.rows.clone(), .., ..part.width)))
    }

    /// The attention of the spans' `queries`, `[tokens, heads, 1, features]`, if a kernel has it.
    #[allow(unsafe_code)]
    pub fn attend(
        &self,
        block: usize,
        spans: &[Span],
        queries: &Array,
        scale: f32,
    ) -> Result<Option<Array>> {
        let (rows, dtype) = (self.buffers(block)?.rows(), queries.dtype());
        let size @ [_, kv_heads, _, head_dim] = rows.arrays[0].dims()?;
        let tokens = spans.iter().map(|span| span.count).sum();
        let heads = Heads { heads: queries.dim(1)?, kv_heads, head_dim, scale, softcap: None };
        let fits = cuda::serves(dtype)
            && heads.are_served()
            && queries.shape() == [tokens, heads.heads, 1, head_dim]
            && rows.arrays.iter().all(|array| is(array, &size, dtype));
        if !fits {
            return Ok(None);
        }
        let mut program = Program::new(dtype)?;
        let out = program.output(queries.shape(), dtype);
        let queries = Queries { queries: program.input(queries)?, out, gates: None };
        for spans in Spans::sort(&mut program, spans, 0) {
            let rows = rows.bind(&mut program, &heads, &spans)?;
            heads.attend(&mut program, &rows, queries)?;
        }
        // SAFETY: The queries are those of the spans, which `bind` found to lie in the buffers.
        Ok(unsafe { program.finish() }?.pop())
    }

    fn buffers(&self, block: usize) -> Result<&Buffers> {
        self.blocks[block].as_ref().ok_or_else(|| no_keys(block))
    }
}

impl Buffers {
    fn rows(&self) -> Rows<'_> {
        Rows { arrays: self.arrays.each_ref(), start: 0, window: self.ring.window }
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
