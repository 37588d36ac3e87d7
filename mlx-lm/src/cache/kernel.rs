//! Attention over a pool on CUDA, where every token has a row and a length of its own.
//!
//! MLX would need a mask. With one it runs a token's attention as a dozen plain operations, and for a
//! prompt it has cuDNN compile a plan for each new length.

#![allow(unsafe_code)]

use mlx_rs::fast::{CustomKernel, Launch};
use mlx_rs::{Array, Dtype, Result};

use crate::cuda::{Float, Header, SOFTMAX, is, literal};
use crate::list::find_or_add;

const THREADS: i32 = 128;

/// The most query heads in a block. More would not fit its registers.
const MAX_SHARE: i32 = 4;

/// Fewer blocks than this leave much of a large GPU idle, so long rows are then split among more.
const FULL_GRID: i32 = 512;
const MAX_UNSPLIT: i32 = 1024;
const SPLITS: i32 = 16;

/// This keeps the kernel's indices inside an `int`.
const MAX_SIZE: usize = 1 << 30;

/// The kernels that a batch has needed so far.
#[derive(Default)]
pub(crate) struct Kernels(Vec<(Settings, [CustomKernel; 2])>);

/// All that the kernels' code depends on.
#[derive(Clone, Copy, PartialEq)]
struct Settings {
    float: Float,
    heads: i32,
    kv_heads: i32,
    head_dim: i32,
    scale_bits: u32,
}

impl Kernels {
    /// Attends from `queries`, `[tokens, heads, 1, head_dim]` or `[tokens, heads · head_dim]`, to a
    /// pool's keys and values. It is `None` if the kernel cannot take these arrays.
    ///
    /// `places` is `[3, tokens]`: each token's row, its column, and how many columns it sees, which
    /// is at most `longest`.
    ///
    /// # Safety
    /// The keys and values must not be views that start part of the way through a position.
    pub unsafe fn attend(
        &mut self,
        queries: &Array,
        [keys, values]: &[Array; 2],
        (places, longest): (&Array, i32),
        scale: f32,
    ) -> Result<Option<Array>> {
        let ([_, kv_heads, columns, head_dim], dtype) = (keys.dims()?, queries.dtype());
        let (tokens, heads) = match *queries.shape() {
            [tokens, heads, 1, features] if features == head_dim => (tokens, heads),
            [tokens, width] if width.checked_rem(head_dim) == Some(0) => (tokens, width / head_dim),
            _ => return Ok(None),
        };
        let fits = keys.dtype() == dtype
            && is(values, keys.shape(), dtype)
            && is(places, &[3, tokens], Dtype::Uint32)
            && keys.size() > 0
            && queries.size() > 0
            && heads % kv_heads == 0
            && (columns as usize) < MAX_SIZE
            && tokens as usize * heads as usize <= MAX_SIZE / head_dim.max(THREADS) as usize;
        let Some(float) = Float::of(dtype).filter(|float| fits && float.suits_head(head_dim))
        else {
            return Ok(None);
        };
        let settings = Settings { float, heads, kv_heads, head_dim, scale_bits: scale.to_bits() };
        let [attend, join] = self.get(settings)?;

        let (blocks, shape) = (tokens * heads / settings.share(), queries.shape());
        let is_split = blocks < FULL_GRID && longest > MAX_UNSPLIT;
        let (splits, out) = if is_split { (SPLITS, &[0][..]) } else { (1, shape) };
        let partials = if is_split { tokens * heads * SPLITS } else { 0 };
        let launch = Launch::new([blocks * THREADS, splits, 1], [THREADS, 1, 1])
            .output(out, dtype)?
            .output([partials, head_dim + 2], Dtype::Float32)?;
        // SAFETY: The check above holds every array to the shape and type that the kernel indexes,
        // and the kernel clamps the places. A position is a whole number of packets, so by the
        // caller's promise the pool is aligned. It writes no input, and all of the output that is
        // not empty.
        let outputs = unsafe { attend.apply([queries, keys, values, places], &launch) }?;
        let [out, partials] = outputs.try_into().expect("the launch has two outputs");
        if !is_split {
            return Ok(Some(out));
        }
        let grid = [tokens * heads * THREADS, 1, 1];
        let launch = Launch::new(grid, [THREADS, 1, 1]).output(shape, dtype)?;
        // SAFETY: `partials` has the splits of each head, and a block writes each head of the output.
        Ok(unsafe { join.apply([partials], &launch) }?.pop())
    }

    fn get(&mut self, settings: Settings) -> Result<&[CustomKernel; 2]> {
        let make = || Ok((settings, settings.kernels()?));
        Ok(&find_or_add(&mut self.0, |(other, _)| *other == settings, make)?.1)
    }
}

impl Settings {
    fn share(&self) -> i32 {
        (1..=MAX_SHARE).rfind(|share| self.heads / self.kv_heads % share == 0).unwrap_or(1)
    }

    fn kernels(&self) -> Result<[CustomKernel; 2]> {
        let constants = [
            ("THREADS", THREADS),
            ("HEADS", self.heads),
            ("KV_HEADS", self.kv_heads),
            ("HEAD_DIM", self.head_dim),
            ("SHARE", self.share()),
            ("SPLITS", SPLITS),
        ];
        let header = Header::new(self.float, &constants, &[SOFTMAX, include_str!("kernel.cuh")]);
        let body = format!(
            "fused::attend_in_pool(queries, {}, {{keys, values, keys_shape[0], keys_shape[2]}}, \
             places, out, partials);",
            literal(f32::from_bits(self.scale_bits))
        );
        let inputs = ["queries", "keys", "values", "places"];
        Ok([
            header.kernel("attend_in_pool", &inputs, &["out", "partials"], &body)?,
            header.join_kernel()?,
        ])
    }
}
