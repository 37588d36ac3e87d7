//! A batch's cache during one pass.
//!
//! The model takes such a pass as `[tokens, 1]`, so a text can bring any number of tokens. Only
//! attention needs to know which of them belong together. Tokens past those of the last text are
//! padding. They repeat its last token, and so write the same keys to the same place.

use std::ops::Range;

use mlx_rs::prelude::*;

use super::layout::Layout;
use super::pool::{Pool, both};
use crate::cuda::Span;
use crate::list::find_or_add;

/// One attention call: from the queries to the keys and values, under a mask.
pub(crate) trait Attend: Fn(&Array, &[Array; 2], Mask<'_>) -> Result<Array> {}

impl<F: Fn(&Array, &[Array; 2], Mask<'_>) -> Result<Array>> Attend for F {}

pub(crate) struct BatchPass<'a> {
    shares: Vec<Share<'a>>,
    states: &'a mut [Vec<Array>],
    has_kernels: bool,
    /// Each token's position.
    pub offsets: Array,
}

/// One pool's share of a pass.
struct Share<'a> {
    pool: &'a mut Pool,
    spans: Vec<Span>,
    /// The last `padding` of them belong to no span.
    tokens: Range<i32>,
    padding: i32,
    /// One for each window that has been used.
    layouts: Vec<(Option<i32>, Layout)>,
}

impl<'a> BatchPass<'a> {
    pub(super) fn new(
        pools: Vec<(&'a mut Pool, Vec<Span>)>,
        states: &'a mut [Vec<Array>],
        tokens: usize,
    ) -> Result<Self> {
        let (mut shares, mut offsets) = (Vec::new(), Vec::new());
        for (pool, spans) in pools {
            let start = offsets.len() as i32;
            offsets.extend(spans.iter().flat_map(Span::positions));
            let tokens = start..offsets.len() as i32;
            shares.push(Share { pool, spans, tokens, padding: 0, layouts: Vec::new() });
        }
        if let Some((share, &last)) = shares.last_mut().zip(offsets.last()) {
            (share.padding, share.tokens.end) = ((tokens - offsets.len()) as i32, tokens as i32);
            offsets.resize(tokens, last);
        }
        let offsets = Array::from_slice(&offsets, tokens)?;
        Ok(Self { shares, states, has_kernels: mlx_rs::cuda::is_enabled(), offsets })
    }

    pub fn state(&mut self, block: usize) -> &mut Vec<Array> {
        &mut self.states[block]
    }

    /// Adds every token's keys and values to a block.
    pub fn append(&mut self, block: usize, new: [Array; 2]) -> Result<()> {
        for share in &mut self.shares {
            let own = both(&new, |all| tokens_of(all, share.tokens.clone()))?;
            let (pool, layout) = share.layout(block)?;
            pool.append(block, layout, own)?;
        }
        Ok(())
    }

    /// Attends from every token to what it may see in a block. If `attend` does no more than scale
    /// its scores by `plain_scale`, a kernel may take its place.
    pub fn attend(
        &mut self,
        block: usize,
        queries: &Array,
        plain_scale: Option<f32>,
        attend: impl Attend,
    ) -> Result<Array> {
        let mut results = Vec::new();
        for share in &mut self.shares {
            let mut tokens = share.tokens.clone();
            let by_kernel = match plain_scale.filter(|_| self.has_kernels) {
                Some(scale) => {
                    let own = tokens_of(queries, tokens.start..tokens.end - share.padding)?;
                    share.pool.attend(block, &share.spans, &own, scale)?
                }
                None => None,
            };
            let (pool, layout) = share.layout(block)?;
            let parts = if by_kernel.is_some() { &[] } else { layout.parts()? };
            results.extend(by_kernel);
            for part in parts {
                let (rows, count) = (part.rows.len() as i32, part.count);
                let own = tokens_of(queries, tokens.start..tokens.start + rows * count)?;
                tokens.start += rows * count;
                let visible = pool.visible(block, part)?;
                results.push(if count == 1 {
                    attend(&own, &visible, part.mask())?
                } else {
                    let by_row = own.squeeze(2)?.unflatten(0, [rows, count])?.swapaxes(1, 2)?;
                    let result = attend(&by_row, &visible, part.mask())?;
                    result.swapaxes(1, 2)?.flatten(0, 1)?.expand_dims(2)?
                });
            }
            if let Some(last) = results.last().filter(|_| share.padding > 0) {
                let [_, heads, _, features] = last.dims()?;
                results.push(last.get(-1..)?.broadcast_to([share.padding, heads, 1, features])?);
            }
        }
        ops::concatenate(results, 0)
    }
}

impl Share<'_> {
    fn layout(&mut self, block: usize) -> Result<(&mut Pool, &mut Layout)> {
        let ring = self.pool.ring(block)?;
        let make = || Ok((ring.window, Layout::new(ring, &self.spans, self.padding)?));
        let (_, layout) =
            find_or_add(&mut self.layouts, |(window, _)| *window == ring.window, make)?;
        Ok((self.pool, layout))
    }
}

fn tokens_of(all: &Array, tokens: Range<i32>) -> Result<Array> {
    if tokens.len() == all.dim(0)? as usize { Ok(all.clone()) } else { all.get(tokens) }
}
