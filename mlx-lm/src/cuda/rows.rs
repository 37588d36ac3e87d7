//! Where a pass's tokens are in a cache's buffers.

use std::ops::Range;

use mlx_rs::cuda::{Argument, Buffer, CHUNK, Grid, Program, Source, arguments, parts};
use mlx_rs::{Array, Result};

use super::{Heads, is};
use crate::error::{ensure, error};

/// A span of more tokens is a prompt, whose queries are enough to fill the tensor cores.
const MAX_SHORT_SPAN: i32 = 16;

/// This keeps the kernels' indices inside an `int`.
const MAX_COLUMNS: i32 = 1 << 25;

const COPY_THREADS: i32 = 256;

static COPY: Source = Source { name: "copy", text: include_str!("copy.cuh") };

/// One row's part in a pass: `count` tokens that follow `len` positions.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub row: i32,
    pub len: i32,
    pub count: i32,
    /// How many of the row's first positions no token sees.
    pub padding: i32,
}

impl Span {
    pub fn positions(&self) -> Range<i32> {
        self.len..self.len + self.count
    }
}

/// Spans that one launch takes: all short, or all prompts.
pub(crate) struct Spans {
    list: Vec<Span>,
    table: Buffer,
    pub are_prompts: bool,
    /// The most tokens that one has.
    pub longest: i32,
}

impl Spans {
    /// Sorts out spans whose tokens follow each other in a pass, from `first_token` on.
    pub fn sort(program: &mut Program, spans: &[Span], first_token: i32) -> Vec<Self> {
        let of_kind = |are_prompts: bool| {
            let (mut list, mut numbers, mut token) = (Vec::new(), Vec::new(), first_token);
            for &span @ Span { row, len, count, padding } in spans {
                if (count > MAX_SHORT_SPAN) == are_prompts {
                    list.push(span);
                    numbers.extend([token, count, row, len, padding]);
                }
                token += count;
            }
            let longest = list.iter().map(|span| span.count).max()?;
            Some(Self { list, table: program.table(numbers), are_prompts, longest })
        };
        [false, true].into_iter().filter_map(of_kind).collect()
    }

    pub fn count(&self) -> i32 {
        self.list.len() as i32
    }
}

/// One block's keys and values, each `[height, kv_heads, columns, head_dim]`. Position `p` of a row
/// is in column `(p - start) % columns`.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub arrays: [&'a Array; 2],
    pub start: i32,
    pub window: Option<i32>,
}

/// [`Rows`] that are known to hold all that some spans write and see.
pub(crate) struct Bound<'a> {
    pub spans: &'a Spans,
    /// The fields of the kernels' `Rows`.
    pub arguments: [Argument; 6],
    /// The most positions that a span sees.
    pub most_seen: i32,
}

impl Rows<'_> {
    pub fn bind<'s>(
        &self,
        program: &mut Program,
        heads: &Heads,
        spans: &'s Spans,
    ) -> Result<Bound<'s>> {
        let Self { arrays: [keys, values], start, window } = *self;
        let ([height, _, columns, _], window) = (keys.dims()?, window.unwrap_or(i32::MAX));
        let first = |span: &Span| span.len.min(span.padding.max(span.len + 1 - window));
        let seen = |span: &Span| span.len + span.count - first(span);
        let lies_within = |span: &Span| {
            (0..height).contains(&span.row) && first(span) >= start && seen(span) <= columns
        };
        let shape = [height, heads.kv_heads, columns, heads.head_dim];
        let fits = self.arrays.iter().all(|array| is(array, &shape, program.dtype()))
            && columns <= MAX_COLUMNS
            && spans.list.iter().all(lies_within);
        ensure!(fits, InvalidArgument, "the pass does not fit the cache {:?}", keys.shape());
        let (keys, values) = (program.input(keys)?, program.input(values)?);
        Ok(Bound {
            spans,
            arguments: arguments![spans.table, keys, values, columns, start, window],
            most_seen: spans.list.iter().map(seen).max().unwrap_or(0),
        })
    }
}

/// Keys and values with so many columns to a head, from one of those on. They may wrap around.
pub(crate) struct Columns {
    pub buffers: [Buffer; 2],
    pub count: i32,
    pub first: i32,
}

/// Writes `written` columns of each of `heads` heads: `copied` of them from `from`, and then zeros.
pub(crate) fn copy_columns(
    program: &mut Program,
    [from, to]: [Columns; 2],
    [heads, features]: [i32; 2],
    [copied, written]: [i32; 2],
) -> Result<()> {
    let chunks = features / CHUNK;
    let all = written.checked_mul(chunks).filter(|&all| features % CHUNK == 0 && all < 1 << 30);
    let all = all.ok_or_else(|| error!(Unsupported, "{written} columns of {features} features"))?;
    if all == 0 {
        return Ok(());
    }
    let side =
        |Columns { buffers: [keys, values], count, first }| arguments![keys, values, count, first];
    program.launch(
        &COPY,
        &[("THREADS", COPY_THREADS)],
        Grid([heads, parts(all, 4 * COPY_THREADS).min(1024), 2], COPY_THREADS, 0),
        &[&side(from)[..], &side(to), &arguments![chunks, copied * chunks, all]].concat(),
    )
}
