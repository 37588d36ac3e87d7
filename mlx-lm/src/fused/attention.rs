//! Attention for one new position, with its norms, RoPE and cache update, in one kernel.

use std::sync::Arc;

use mlx_rs::fast::{CustomKernel, Launch};
use mlx_rs::nn::{RmsNorm, Rope};
use mlx_rs::{Array, Dtype, Result};

use crate::cuda::{Float, Header, SOFTMAX, absent, is, literal, numbers};
use crate::error::ensure;

const THREADS: i32 = 512;

/// Up to this many elements of past keys, one block reads all of a head's. Beyond it, sharing them
/// among several blocks saves more than a second kernel costs to join the results.
const MAX_UNSPLIT: i32 = 1 << 17;

/// A split attention has about this many blocks, which is one wave on a large GPU.
const SPLIT_BLOCKS: i32 = 128;

/// These keep the kernel's indices inside an `int`.
const MAX_HEADS: i32 = 1 << 10;
const MAX_RECENT: i32 = 1 << 10;
const MAX_CAPACITY: i32 = 1 << 30;

/// What a layer's attention is made of.
#[derive(Clone, Copy)]
pub(super) struct Settings<'a> {
    pub(super) heads: i32,
    pub(super) kv_heads: i32,
    pub(super) head_dim: i32,
    pub(super) scale: f32,
    pub(super) rope: &'a Rope,
    pub(super) query_norm: Option<&'a RmsNorm>,
    pub(super) key_norm: Option<&'a RmsNorm>,
}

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

pub(super) struct Attention {
    kernels: Arc<Kernels>,
    /// The two norms' gains and RoPE's periods, each empty if unused.
    constants: [Array; 3],
}

struct Kernels {
    layout: Layout,
    attend: CustomKernel,
    join: CustomKernel,
    no_recent: Array,
}

/// All that the kernels' code depends on.
#[derive(PartialEq)]
struct Layout {
    float: Float,
    heads: i32,
    kv_heads: i32,
    head_dim: i32,
    interleaved: bool,
    /// The `Step`'s fields from `query_norm` to `score_scale`, as CUDA source.
    fields: String,
}

impl Attention {
    /// `None` if the kernel lacks these settings. It shares the kernels of a like `previous` layer.
    pub(super) fn new(
        float: Float,
        settings: Settings,
        previous: Option<&Self>,
    ) -> Result<Option<Self>> {
        let Some(layout) = Layout::of(float, settings) else { return Ok(None) };
        let kernels = match previous.filter(|previous| previous.kernels.layout == layout) {
            Some(previous) => Arc::clone(&previous.kernels),
            None => Arc::new(Kernels::new(layout)?),
        };
        let or_absent =
            |array: Option<&Array>, dtype| array.cloned().map_or_else(|| absent(dtype), Ok);
        let constants = [
            or_absent(settings.query_norm.map(RmsNorm::weight), float.dtype)?,
            or_absent(settings.key_norm.map(RmsNorm::weight), float.dtype)?,
            or_absent(settings.rope.freqs(), Dtype::Float32)?,
        ];
        Ok(Some(Self { kernels, constants }))
    }

    /// Takes the query, key and value heads end to end, as one row. Gives the output heads as one
    /// row, and `past.recent` with the new position added.
    ///
    /// # Safety
    /// The arrays of `past` must not be views that start part of the way through a position.
    pub(super) unsafe fn apply(&self, qkv: &Array, past: &Past) -> Result<(Array, Array)> {
        let Kernels { layout, attend, join, no_recent } = &*self.kernels;
        let Layout { float: Float { dtype, .. }, heads, kv_heads, head_dim, .. } = *layout;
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
        let (row, splits) = ([1, heads * head_dim], if is_split { layout.splits() } else { 1 });
        let (out, partials) =
            if is_split { ([0, 0], [heads * splits, head_dim + 2]) } else { (row, [0, 0]) };
        let launch = Launch::new([(heads + kv_heads) * THREADS, splits, 1], [THREADS, 1, 1])
            .output(out, dtype)?
            .output(partials, Dtype::Float32)?
            .output([2, kv_heads, count + 1, head_dim], dtype)?;
        let places = numbers(&[past.stored, past.hidden, past.position])?;
        let inputs =
            [qkv, past.keys, past.values, recent, &places].into_iter().chain(&self.constants);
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

impl Layout {
    fn of(float: Float, settings: Settings) -> Option<Self> {
        let Settings { heads, kv_heads, head_dim, scale, rope, query_norm, key_norm } = settings;
        let mut norms = query_norm.into_iter().chain(key_norm);
        let fits = (1..=MAX_HEADS).contains(&heads)
            && kv_heads > 0
            && heads % kv_heads == 0
            && float.suits_head(head_dim)
            && rope.dims() == head_dim
            && rope.freqs().is_none_or(|periods| is(periods, &[head_dim / 2], Dtype::Float32))
            && norms.all(|norm| is(norm.weight(), &[head_dim], float.dtype));
        let norm = |norm: Option<&RmsNorm>, input| {
            norm.map_or("{}".into(), |norm| format!("{{{input}, {}}}", literal(norm.eps())))
        };
        let periods = if rope.freqs().is_some() { "periods" } else { "nullptr" };
        let fields = [
            norm(query_norm, "query_gain"),
            norm(key_norm, "key_gain"),
            format!("{{{periods}, {}, {}}}", literal(rope.base()), literal(rope.scale())),
            literal(scale),
        ];
        let (interleaved, fields) = (rope.is_traditional(), fields.join(", "));
        fits.then_some(Self { float, heads, kv_heads, head_dim, interleaved, fields })
    }

    fn splits(&self) -> i32 {
        (SPLIT_BLOCKS / self.heads).clamp(2, 16)
    }
}

impl Kernels {
    fn new(layout: Layout) -> Result<Self> {
        let Layout { float, heads, kv_heads, head_dim, interleaved, ref fields } = layout;
        let constants = [
            ("THREADS", THREADS),
            ("HEADS", heads),
            ("KV_HEADS", kv_heads),
            ("HEAD_DIM", head_dim),
            ("INTERLEAVED", interleaved.into()),
            ("SPLITS", layout.splits()),
        ];
        let header = Header::new(float, &constants, &[SOFTMAX, include_str!("cuda/attention.cuh")]);
        let inputs =
            ["qkv", "keys", "values", "recent", "places", "query_gain", "key_gain", "periods"];
        let body = format!(
            "fused::attend({{qkv, {fields}, keys, values, keys_shape[2], places_shape[1], recent, \
             recent_shape[2], places_shape[2], places_shape[3]}}, out, partials, new_recent);"
        );
        Ok(Self {
            attend: header.kernel("attend", &inputs, &["out", "partials", "new_recent"], &body)?,
            join: header.join_kernel()?,
            no_recent: Array::from_bytes(&[], [2, kv_heads, 0, head_dim], float.dtype)?,
            layout,
        })
    }
}
