//! The residual stream, and the norms that lead into and out of it.

use mlx_rs::cuda::{Argument, Buffer, CHUNK, Grid, Program, Source, arguments, parts};
use mlx_rs::{Array, Dtype, Result};

use crate::cuda::is;
use crate::layers;

const MAX_THREADS: i32 = 512;

static NORM: Source = Source { name: "add_and_norm", text: include_str!("norm.cuh") };

pub(super) struct Norm<'a> {
    gain: &'a Array,
    offset: f32,
    eps: f32,
}

impl<'a> Norm<'a> {
    pub fn new(norm: &'a layers::Norm, width: i32, dtype: Dtype) -> Option<Self> {
        let layers::Norm { rms, is_zero_centered } = norm;
        let (gain, offset) = (rms.weight(), u8::from(*is_zero_centered).into());
        is(gain, &[width], dtype).then(|| Self { gain, offset, eps: rms.eps() })
    }

    /// The fields of a kernel's `Norm`.
    pub fn bind(norm: Option<&Self>, program: &mut Program) -> Result<[Argument; 3]> {
        let (offset, eps) = norm.map_or((0.0, 0.0), |norm| (norm.offset, norm.eps));
        Ok(arguments![program.input(norm.map(|norm| norm.gain))?, offset, eps])
    }
}

/// What a layer adds to each token's stream.
#[derive(Clone, Copy)]
pub(super) struct Output {
    /// `[tokens, copies, hidden]`
    pub values: Buffer,
    pub copies: i32,
    /// An `f32` for each copy, or null if there is at most one.
    pub weights: Buffer,
    /// One more output, and the number for each token whose sigmoid is its weight. They may be null.
    pub shared: [Buffer; 2],
}

impl Output {
    pub const NONE: Self =
        Self { values: Buffer::NULL, copies: 0, weights: Buffer::NULL, shared: [Buffer::NULL; 2] };

    pub fn of(values: Buffer) -> Self {
        Self { values, copies: 1, ..Self::NONE }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub values: Buffer,
    /// The input of the next layer.
    pub normed: Buffer,
    pub tokens: i32,
}

impl Stream {
    /// Adds `output`, after its own norm if it has one. With `picks`, only the tokens that those
    /// number are normed, and the stream is of no more use.
    pub fn add(
        &self,
        program: &mut Program,
        Output { values, copies, weights, shared: [shared, gates] }: Output,
        output_norm: Option<&Norm<'_>>,
        next_norm: &Norm<'_>,
        picks: Option<(Buffer, i32)>,
    ) -> Result<()> {
        let chunks = next_norm.gain.size() as i32 / CHUNK;
        let threads = MAX_THREADS.min(parts(chunks, 32) * 32);
        let (picks, blocks) = picks.unwrap_or((Buffer::NULL, self.tokens));
        let all = [
            &arguments![self.values, values, copies, weights, shared, gates][..],
            &Norm::bind(output_norm, program)?,
            &Norm::bind(Some(next_norm), program)?,
            &arguments![picks, self.normed],
        ];
        let constants = [("CHUNKS", chunks), ("THREADS", threads)];
        program.launch(&NORM, &constants, Grid([blocks, 1, 1], threads, 0), &all.concat())
    }
}
