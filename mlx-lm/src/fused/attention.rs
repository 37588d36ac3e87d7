//! Attention for one new position, with its norms, RoPE and cache update, in one kernel.

use mlx_rs::fast::{CustomKernel, Launch};
use mlx_rs::{Array, Dtype, Result};

use super::heads::{Bound, Layout, Settings};
use super::past::Past;
use crate::cuda::{Float, SOFTMAX, is, literal, numbers};
use crate::error::ensure;

const THREADS: i32 = 512;

/// Up to this many elements of past keys, one block reads all of a head's. Beyond it, sharing them
/// among several blocks saves more than a second kernel costs to join the results.
const MAX_UNSPLIT: i32 = 1 << 17;

/// A split attention has about this many blocks, which is one wave on a large GPU.
const SPLIT_BLOCKS: i32 = 128;

/// These keep the kernel's indices inside an `int`.
const MAX_RECENT: i32 = 1 << 10;
const MAX_CAPACITY: i32 = 1 << 30;

pub(super) struct Attention(Bound<Kernels>);

struct Kernels {
    attend: CustomKernel,
    join: CustomKernel,
    no_recent: Array,
}

impl Attention {
    /// As [`Bound::new`].
    pub(super) fn new(
        float: Float,
        settings: Settings,
        previous: Option<&Self>,
    ) -> Result<Option<Self>> {
        Ok(Bound::new(float, settings, previous.map(|it| &it.0), Kernels::new)?.map(Self))
    }

    /// Takes the query, key and value heads end to end, as one row. Gives the output heads as one
    /// row, and `past.recent` with the new position added.
    ///
    /// # Safety
    /// The arrays of `past` must not be views that start part of the way through a position.
    pub(super) unsafe fn apply(&self, qkv: &Array, past: &Past) -> Result<(Array, Array)> {
        let Kernels { attend, join, no_recent } = &*self.0.kernels;
        let Layout { float: Float { dtype, .. }, heads, kv_heads, head_dim, .. } = self.0.layout;
        let recent = past.recent.unwrap_or(no_recent);
        let (capacity, count) = (past.keys.dim(2)?, recent.dim(2)?);
        let fits = is(qkv, &[1, (heads + 2 * kv_heads) * head_dim], dtype)
            && is(past.keys, &[1, kv_heads, capacity, head_dim], dtype)
            && is(past.values, past.keys.shape(), dtype)
            && is(recent, &[2, kv_heads, count, head_dim], dtype)
            && capacity <= MAX_CAPACITY
            && count <= MAX_RECENT
            && (0..=capacity).contains(&past.stored)
            && (0..=past.stored + count).contains(&past.hidden);
        ensure!(
            fits,
            InvalidArgument,
            "the cache does not fit {kv_heads} heads of {head_dim} in {dtype}"
        );

        let is_split = past.stored + count - past.hidden > MAX_UNSPLIT / head_dim;
        let (row, splits) = ([1, heads * head_dim], if is_split { splits(heads) } else { 1 });
        let (out, partials) =
            if is_split { ([0, 0], [heads * splits, head_dim + 2]) } else { (row, [0, 0]) };
        let launch = Launch::new([(heads + kv_heads) * THREADS, splits, 1], [THREADS, 1, 1])
            .output(out, dtype)?
            .output(partials, Dtype::Float32)?
            .output([2, kv_heads, count + 1, head_dim], dtype)?;
        let places = numbers(&[past.stored, past.hidden, past.position])?;
        let inputs =
            [qkv, past.keys, past.values, recent, &places].into_iter().chain(&self.0.constants);
        // SAFETY: `Layout::of` and the check above hold every array to the shape and type that the
        // kernel indexes. A position is a whole number of packets, so by the caller's promise the
        // past is aligned. The kernel writes no input, and all of each output that is not empty.
        let outputs = unsafe { attend.apply(inputs, &launch) }?;
        let [out, partials, recent] = outputs.try_into().expect("the launch has three outputs");
        if !is_split {
            return Ok((out, recent));
        }
        let launch = Launch::new([heads * THREADS, 1, 1], [THREADS, 1, 1]).output(row, dtype)?;
        // SAFETY: `partials` has the splits of each head, and a block writes each head of `row`.
        Ok((unsafe { join.apply([partials], &launch) }?.remove(0), recent))
    }
}

fn splits(heads: i32) -> i32 {
    (SPLIT_BLOCKS / heads).clamp(2, 16)
}

impl Kernels {
    fn new(layout: &Layout) -> Result<Self> {
        let Layout { float, heads, kv_heads, head_dim, .. } = *layout;
        let constants = [("THREADS", THREADS), ("SPLITS", splits(heads))];
        let header = layout.header(&constants, &[SOFTMAX, include_str!("cuda/attention.cuh")]);
        let (rotation, scale) = (&layout.rotation, literal(layout.scale));
        let inputs =
            ["qkv", "keys", "values", "recent", "places", "query_gain", "key_gain", "periods"];
        let body = format!(
            "fused::attend({{qkv, {rotation}, {scale}, keys, values, keys_shape[2], \
             places_shape[1], recent, recent_shape[2], places_shape[2], places_shape[3]}}, out, \
             partials, new_recent);"
        );
        Ok(Self {
            attend: header.kernel("attend", &inputs, &["out", "partials", "new_recent"], &body)?,
            join: header.join_kernel()?,
            no_recent: Array::from_bytes(&[], [2, kv_heads, 0, head_dim], float.dtype)?,
        })
    }
}
