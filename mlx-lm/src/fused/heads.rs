//! What a layer does to its queries and keys, as the kernels take it.

use std::sync::Arc;

use mlx_rs::nn::{RmsNorm, Rope};
use mlx_rs::{Array, Dtype, Result};

use crate::cuda::{Float, Header, absent, is, literal};

/// This keeps the kernels' indices inside an `int`.
const MAX_HEADS: i32 = 1 << 10;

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

/// All of the [`Settings`] that a kernel's code depends on.
#[derive(PartialEq)]
pub(super) struct Layout {
    pub(super) float: Float,
    pub(super) heads: i32,
    pub(super) kv_heads: i32,
    pub(super) head_dim: i32,
    pub(super) scale: f32,
    /// The two `Norm`s and the `Rope`, as CUDA source that names the [`Bound::constants`].
    pub(super) rotation: String,
    interleaved: bool,
}

/// Some kernels, ready for one layer.
pub(super) struct Bound<K> {
    pub(super) layout: Layout,
    pub(super) kernels: Arc<K>,
    /// The kernels' inputs `query_gain`, `key_gain` and `periods`, each empty if it is unused.
    pub(super) constants: [Array; 3],
}

impl<K> Bound<K> {
    /// `None` if the kernels lack these settings. It shares the kernels of a like `previous` layer.
    pub(super) fn new(
        float: Float,
        settings: Settings,
        previous: Option<&Self>,
        build: impl FnOnce(&Layout) -> Result<K>,
    ) -> Result<Option<Self>> {
        let Some(layout) = Layout::of(float, settings) else { return Ok(None) };
        let kernels = match previous.filter(|previous| previous.layout == layout) {
            Some(previous) => Arc::clone(&previous.kernels),
            None => Arc::new(build(&layout)?),
        };
        let or_absent =
            |array: Option<&Array>, dtype| array.cloned().map_or_else(|| absent(dtype), Ok);
        let constants = [
            or_absent(settings.query_norm.map(RmsNorm::weight), float.dtype)?,
            or_absent(settings.key_norm.map(RmsNorm::weight), float.dtype)?,
            or_absent(settings.rope.freqs(), Dtype::Float32)?,
        ];
        Ok(Some(Self { layout, kernels, constants }))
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
        ];
        let (interleaved, rotation) = (rope.is_traditional(), fields.join(", "));
        fits.then_some(Self { float, heads, kv_heads, head_dim, scale, rotation, interleaved })
    }

    /// A header with these heads' constants and `rotate`, before a kernel's own.
    pub(super) fn header(&self, constants: &[(&str, i32)], files: &[&str]) -> Header {
        let own = [
            ("HEADS", self.heads),
            ("KV_HEADS", self.kv_heads),
            ("HEAD_DIM", self.head_dim),
            ("INTERLEAVED", self.interleaved.into()),
        ];
        let files = [&[include_str!("cuda/rope.cuh")], files].concat();
        Header::new(self.float, &[&own, constants].concat(), &files)
    }
}
