//! Matrix products: ours for few tokens and for experts, and cuBLAS's for many tokens.

use super::{
    Buffer, CHUNK, Grid, Matrix, Program, Routes, Source, Sources, arguments, multiprocessors,
    parts,
};
use crate::error::Result;
use crate::ffi::cuda::Gemm;

/// For more tokens cuBLAS is quicker, even with the time that it takes to expand the weight.
const MAX_DENSE_TOKENS: i32 = 32;
const MAX_QUANTIZED_TOKENS: i32 = 96;

/// The most of a quantized weight that is expanded for cuBLAS at a time.
const MAX_EXPANDED_BYTES: usize = 128 << 20;

const GATE_THREADS: i32 = 256;

static PRODUCT: Source = Source {
    name: "product",
    text: concat!(include_str!("unpack.cuh"), include_str!("product.cuh")),
};
static GATE: Source = Source { name: "gate", text: include_str!("gate.cuh") };

/// The activation of a gated feed-forward layer.
#[derive(Clone, Copy)]
pub enum Gate {
    Silu = 1,
    GeluApprox = 2,
}

/// What a matrix multiplies: a row of `x` for each token.
#[derive(Clone, Copy)]
pub struct Input {
    pub x: Buffer,
    pub tokens: i32,
    /// It is there if, and only if, the matrix has experts.
    pub routes: Option<(Routes, Sources)>,
    /// It is only for a [lone token](Program::is_lone).
    pub norm: Option<Norm>,
}

/// An RMS norm, whose gain is `offset` plus what is stored.
#[derive(Clone, Copy)]
pub struct Norm {
    pub gain: Buffer,
    pub offset: f32,
    pub eps: f32,
}

impl Input {
    pub fn new(x: Buffer, tokens: i32) -> Self {
        Self { x, tokens, routes: None, norm: None }
    }

    fn suits_cublas(&self, matrix: &Matrix<'_>) -> bool {
        let most = if matrix.bits == 0 { MAX_DENSE_TOKENS } else { MAX_QUANTIZED_TOKENS };
        self.routes.is_none() && self.tokens > most
    }
}

/// How the work of our kernel is divided. These were the quickest on an H100.
struct Tiling {
    row_tiles: i32,
    token_tiles: i32,
    max_warps: i32,
}

impl Tiling {
    /// `rows` counts those of a gate too, and `runs` is the second axis of the grid.
    fn new(matrix: &Matrix<'_>, rows: i32, run_length: i32, runs: i32) -> Self {
        let token_tiles = (parts(run_length, 8) as u32).next_power_of_two() as i32;
        let tiles = parts(rows, 16).saturating_mul(runs);
        // Each block reads all of its tokens. Where they outweigh its weights, more rows share them.
        let has_much_input = run_length > if matrix.bits == 0 { 8 } else { 2 };
        let row_tiles =
            if has_much_input && tiles / 2 >= multiprocessors() * 9 / 10 { 2 } else { 1 };
        let is_alone = token_tiles == 1 && tiles / row_tiles <= multiprocessors();
        Self { row_tiles, token_tiles, max_warps: if is_alone { 16 } else { 8 } }
    }
}

impl Program {
    /// Writes the product for each token, `out_stride` elements apart.
    pub fn product(
        &mut self,
        matrix: &Matrix<'_>,
        input: Input,
        out: Buffer,
        out_stride: i32,
    ) -> Result<()> {
        if self.suits_matvec(matrix, &input) {
            self.matvec(matrix, None, input, out, false)
        } else if input.suits_cublas(matrix) {
            self.scope(|program| program.cublas_product(matrix, input, out, out_stride))
        } else {
            self.own_product(matrix, None, input, out, out_stride)
        }
    }

    /// The product in new working memory.
    pub fn project(&mut self, matrix: &Matrix<'_>, input: Input) -> Result<Buffer> {
        let out = self.scratch(&[input.tokens, matrix.rows()]);
        self.product(matrix, input, out, matrix.rows()).map(|()| out)
    }

    /// The activation of the gate's product times that of `up`, in new working memory. The two have
    /// the same shape, and whole chunks of rows.
    pub fn gated_product(
        &mut self,
        [gate, up]: &[Matrix<'_>; 2],
        activation: Gate,
        input: Input,
    ) -> Result<Buffer> {
        let (rows, is_alike) =
            (gate.rows(), (gate.bits, gate.group_size) == (up.bits, up.group_size));
        if is_alike && !input.suits_cublas(gate) {
            let out = self.scratch(&[input.tokens, rows]);
            let gated = Some((activation, up));
            match self.suits_matvec(gate, &input) {
                true => self.matvec(gate, gated, input, out, false)?,
                false => self.own_product(gate, gated, input, out, rows)?,
            }
            return Ok(out);
        }
        let gates = self.project(gate, input)?;
        self.scope(|program| {
            let (ups, chunks) = (program.project(up, input)?, rows / CHUNK);
            program.launch(
                &GATE,
                &[("GATE", activation as i32), ("THREADS", GATE_THREADS)],
                Grid([input.tokens, parts(chunks, GATE_THREADS), 1], GATE_THREADS, 0),
                &arguments![gates, ups, chunks],
            )
        })?;
        Ok(gates)
    }

    fn own_product(
        &mut self,
        matrix: &Matrix<'_>,
        gated: Option<(Gate, &Matrix<'_>)>,
        Input { x, tokens, routes, .. }: Input,
        out: Buffer,
        out_stride: i32,
    ) -> Result<()> {
        let upper = matrix.bind(self)?;
        let lower = gated.map_or(Ok(upper), |(_, up)| up.bind(self))?;
        let (run_length, runs, [experts, run_list, order]) = match routes {
            Some((routes, _)) => (routes.run_length, routes.run_count, routes.buffers),
            None => (tokens.min(32), parts(tokens, 32), [Buffer::NULL; 3]),
        };
        let (sources, copies) = Sources::arguments(routes.map(|(_, sources)| sources));
        let (rows, all_rows) = (matrix.rows(), matrix.rows() << i32::from(gated.is_some()));
        let Tiling { row_tiles, token_tiles, max_warps } =
            Tiling::new(matrix, all_rows, run_length, runs);

        let ((packets, shift), depth) = (matrix.packets(), 4 / row_tiles);
        // Every warp gets about as many turns.
        let turns = parts(packets, 4 * depth);
        let warps = parts(turns, parts(turns, max_warps));
        let shared = warps * 8 * token_tiles * (16 * row_tiles + 4);
        let constants = [
            ("BITS", matrix.bits),
            ("GATE", gated.map_or(0, |(activation, _)| activation as i32)),
            ("ROUTED", routes.is_some().into()),
            ("ROW_TILES", row_tiles),
            ("TOKEN_TILES", token_tiles),
            ("DEPTH", depth),
            ("MAX_THREADS", 32 * max_warps),
            ("MIN_BLOCKS", if row_tiles * token_tiles == 1 { 16 / max_warps } else { 1 }),
        ];
        let blocks = [parts(all_rows, 16 * row_tiles), runs, 1];
        let ([a, b, c, d], [e, f, g, h]) = (upper, lower);
        self.launch(
            &PRODUCT,
            &constants,
            Grid(blocks, 32 * warps, shared as usize * size_of::<f32>()),
            &arguments![
                a, b, c, d, e, f, g, h, rows, packets, shift, x, tokens, out, out_stride, experts,
                run_list, order, sources, copies
            ],
        )
    }

    fn cublas_product(
        &mut self,
        matrix: &Matrix<'_>,
        Input { x, tokens, .. }: Input,
        out: Buffer,
        out_stride: i32,
    ) -> Result<()> {
        let (buffers @ [weight, _, _, bias], dtype) = (matrix.bind(self)?, self.dtype());
        let (rows, columns) = (matrix.rows(), matrix.columns());
        let gemm = Gemm { dtype, tokens, rows, columns, out_stride };
        if matrix.bits == 0 {
            self.gemm(gemm, [x, weight, bias, out]);
            return Ok(());
        }
        let pieces = (rows as usize * columns as usize * dtype.size()).div_ceil(MAX_EXPANDED_BYTES);
        let height = rows.min(parts(rows, 256 * pieces as i32) * 256);
        let expanded = self.scratch(&[height, columns]);
        for first in (0..rows).step_by(height as usize) {
            let (piece, done) = (first..rows.min(first + height), first as usize * dtype.size());
            let bias = if matrix.has_bias() { bias.plus(done) } else { bias };
            self.expand((matrix, buffers), Buffer::NULL, piece.clone(), 1.0, expanded)?;
            self.gemm(
                Gemm { rows: piece.len() as i32, ..gemm },
                [x, expanded, bias, out.plus(done)],
            );
        }
        Ok(())
    }
}
