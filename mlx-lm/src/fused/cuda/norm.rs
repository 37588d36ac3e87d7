//! The residual stream, and the norms that lead into and out of it.

use mlx_rs::cuda::{
    self, Argument, Buffer, CHUNK, Grid, Input, Matrix, Program, Source, arguments, parts,
};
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
pub(super) enum Output<'a> {
    None,
    /// The layer's last product, which is yet to be computed.
    Product(&'a Matrix<'a>, Input),
    Mixture(Sum),
}

/// A weighted sum of outputs.
pub(super) struct Sum {
    /// `[tokens, copies, hidden]`
    pub values: Buffer,
    pub copies: i32,
    /// An `f32` for each copy, or null if there is at most one.
    pub weights: Buffer,
    /// One more output, and the number for each token whose sigmoid is its weight. They may be null.
    pub shared: [Buffer; 2],
}

impl Sum {
    fn of(values: Option<Buffer>) -> Self {
        let (copies, null) = (values.is_some().into(), Buffer::NULL);
        Self { values: values.unwrap_or(null), copies, weights: null, shared: [null; 2] }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub values: Buffer,
    /// The place for the input of the next layer.
    pub normed: Buffer,
    pub tokens: i32,
}

impl Stream {
    /// Adds `output`, after its own norm if it has one, and gives the next layer's input. With `picks`
    /// that has only the tokens which those number, and the stream is of no more use.
    pub fn add(
        &self,
        program: &mut Program,
        output: Output<'_>,
        output_norm: Option<&Norm<'_>>,
        next_norm: &Norm<'_>,
        picks: Option<(Buffer, i32)>,
    ) -> Result<Input> {
        // A lone token's products add to the stream and take its norm, which saves a launch.
        let is_lone = |program: &Program, columns| {
            program.is_lone(self.tokens, columns) && picks.is_none_or(|(_, count)| count == 1)
        };
        let sum = match output {
            Output::None => Sum::of(None),
            Output::Product(matrix, input)
                if output_norm.is_none() && is_lone(program, matrix.columns()) =>
            {
                program.add_product(matrix, input, self.values)?;
                Sum::of(None)
            }
            Output::Product(matrix, input) => Sum::of(Some(program.project(matrix, input)?)),
            Output::Mixture(sum) => sum,
        };
        let Sum { values, copies, weights, shared: [shared, gates] } = sum;
        if copies == 0 && is_lone(program, next_norm.gain.size() as i32) {
            let Norm { gain, offset, eps } = *next_norm;
            let norm = Some(cuda::Norm { gain: program.input(gain)?, offset, eps });
            return Ok(Input { norm, ..Input::new(self.values, 1) });
        }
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
        program.launch(&NORM, &constants, Grid([blocks, 1, 1], threads, 0), &all.concat())?;
        Ok(Input::new(self.normed, blocks))
    }
}
