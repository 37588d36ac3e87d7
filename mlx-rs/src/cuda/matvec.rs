//! The product of a lone token, which can take in the norm before it and the residual sum after it.

use super::{
    Buffer, Gate, Grid, Input, Matrix, Norm, Program, Source, Sources, arguments, multiprocessors,
    parts,
};
use crate::Dtype;
use crate::error::{Result, ensure};

/// A longer token would not fit the registers of a block.
const MAX_COLUMNS: i32 = 1 << 15;

/// Each block has a thread and some shared memory for each of its rows.
const MAX_BLOCK_ROWS: i32 = 256;
const MAX_THREADS: i32 = 512;

/// For each thread. That keeps the memory of an H100 busy.
const PACKETS_IN_FLIGHT: i32 = 8;

static MATVEC: Source = Source {
    name: "matvec",
    text: concat!(include_str!("unpack.cuh"), include_str!("matvec.cuh")),
};

impl Program {
    /// Whether the products of so many tokens of this width take a [`Norm`], and can be added to
    /// their output.
    pub fn is_lone(&self, tokens: i32, columns: i32) -> bool {
        tokens == 1 && columns <= MAX_COLUMNS && self.dtype() != Dtype::Float32
    }

    /// Adds a [lone](Self::is_lone) token's product to `out`.
    pub fn add_product(&mut self, matrix: &Matrix<'_>, input: Input, out: Buffer) -> Result<()> {
        ensure!(
            self.is_lone(input.tokens, matrix.columns()),
            "only a lone token's product is added"
        );
        self.matvec(matrix, None, input, out, true)
    }

    /// Unsorted tokens each have an expert to themselves.
    pub(super) fn suits_matvec(&self, matrix: &Matrix<'_>, input: &Input) -> bool {
        let together = input.routes.map_or(input.tokens, |(routes, _)| routes.run_length);
        self.is_lone(together, matrix.columns())
    }

    pub(super) fn matvec(
        &mut self,
        matrix: &Matrix<'_>,
        gated: Option<(Gate, &Matrix<'_>)>,
        Input { x, tokens, routes, norm }: Input,
        out: Buffer,
        accumulates: bool,
    ) -> Result<()> {
        let upper = matrix.bind(self)?;
        let lower = gated.map_or(Ok(upper), |(_, up)| up.bind(self))?;
        let (rows, (packets, shift)) = (matrix.rows(), matrix.packets());
        let (own, matrices) = (parts(packets, MAX_THREADS), 1 + i32::from(gated.is_some()));
        let team_warps = parts(packets, 32 * own);
        let threads = MAX_THREADS - MAX_THREADS % (32 * team_warps);
        let batch = matrices.max(PACKETS_IN_FLIGHT / (own as u32).next_power_of_two() as i32);
        // Each multiprocessor takes the same number of blocks, and most often one.
        let wave = (multiprocessors() / tokens).max(1);
        let blocks = rows.min(wave * parts(rows, wave * MAX_BLOCK_ROWS));
        let lines = parts(rows, blocks) * matrices;
        let constants = [
            ("BITS", matrix.bits),
            ("GATE", gated.map_or(0, |(activation, _)| activation as i32)),
            ("ROUTED", routes.is_some().into()),
            ("NORMED", norm.is_some().into()),
            ("OWN", own),
            ("ROWS", batch),
            ("MAX_THREADS", MAX_THREADS),
        ];
        let Norm { gain, offset, eps } =
            norm.unwrap_or(Norm { gain: Buffer::NULL, offset: 0.0, eps: 0.0 });
        let experts = routes.map_or(Buffer::NULL, |(routes, _)| routes.buffers[0]);
        let (sources, copies) = Sources::arguments(routes.map(|(_, sources)| sources));
        let own = arguments![
            rows,
            packets,
            shift,
            team_warps,
            x,
            gain,
            offset,
            eps,
            out,
            i32::from(accumulates),
            experts,
            sources,
            copies
        ];
        let shared = ((1 + lines) * team_warps) as usize * size_of::<f32>();
        let all = [&upper.map(Into::into)[..], &lower.map(Into::into), &own].concat();
        self.launch(&MATVEC, &constants, Grid([blocks, tokens, 1], threads, shared), &all)
    }
}
