//! Decides whether the product kernel can read a set of weights, and how it is launched on them.

use mlx_rs::Dtype;
use mlx_rs::nn::Weight;
use mlx_rs::ops::{Quantization, QuantizationMode};

use super::products::{Matrix, Recipe};
use crate::cuda::{Float, PACKET_BYTES, is, literal};

/// Keeps the kernel's indices and thread numbers inside an `int`.
const MAX_SIDE: i32 = 1 << 22;
pub(super) const MAX_MATRICES: usize = 3;

/// How weights are stored.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Format {
    pub(super) float: Float,
    pub(super) quantization: Option<Quantization>,
}

impl Format {
    /// The format, rows and columns of a weight that the kernels can read.
    fn of(weight: &Weight, float: Float) -> Option<(Self, [i32; 2])> {
        let Some(quantized) = weight.quantized() else {
            let dense = weight.dense().filter(|dense| dense.dtype() == float.dtype)?;
            return Some((Self { float, quantization: None }, dense.dims().ok()?));
        };
        let quantization = quantized.quantization();
        let (bits, group_size) = (quantization.bits(), quantization.group_size());
        let [rows, groups] = quantized.scales().dims().ok()?;
        let columns = groups.checked_mul(group_size)?;
        let readable = quantization.mode() == QuantizationMode::Affine
            && matches!((bits, group_size), (4 | 8, 32 | 64 | 128))
            && is(quantized.packed(), &[rows, columns / (32 / bits)], Dtype::Uint32)
            && is(quantized.scales(), &[rows, groups], float.dtype)
            && is(quantized.biases()?, &[rows, groups], float.dtype);
        readable.then_some((Self { float, quantization: Some(quantization) }, [rows, columns]))
    }

    fn weights_per_packet(self) -> i32 {
        PACKET_BYTES * 8 / self.quantization.map_or(self.float.bytes * 8, |packed| packed.bits())
    }

    /// Unpacking the vector costs more beside quantized weights, so more rows share it.
    pub(super) fn rows_per_block(self) -> i32 {
        if self.quantization.is_some() { 8 } else { 4 }
    }
}

/// All that a product's code depends on.
#[derive(Clone, PartialEq)]
pub(super) struct Layout {
    pub(super) format: Format,
    pub(super) columns: i32,
    /// For each matrix, its rows and whether it has a bias.
    matrices: Vec<(i32, bool)>,
    /// The norm's epsilon, as CUDA source.
    eps: Option<String>,
    gated: bool,
}

impl Layout {
    pub(super) fn of(recipe: &Recipe, float: Float) -> Option<Self> {
        let (norm, given) = recipe.parts();
        let (format, [first_rows, columns]) = Format::of(given.first()?.weight, float)?;
        let gated = matches!(recipe, Recipe::Swiglu(..));
        let matrix = |matrix: &Matrix| {
            let (own_format, [rows, own_columns]) = Format::of(matrix.weight, float)?;
            let fits = (own_format, own_columns) == (format, columns)
                && (format.rows_per_block()..=MAX_SIDE).contains(&rows)
                && (!gated || rows == first_rows)
                && matrix.bias.is_none_or(|bias| is(bias, &[rows], float.dtype));
            fits.then_some((rows, matrix.bias.is_some()))
        };
        let matrices = given.iter().map(matrix).collect::<Option<Vec<_>>>()?;
        let fits = matrices.len() <= MAX_MATRICES
            && (1..=MAX_SIDE).contains(&columns)
            && columns % format.weights_per_packet() == 0
            && norm.is_none_or(|norm| is(norm.weight(), &[columns], float.dtype));
        let eps = norm.map(|norm| literal(norm.eps()));
        fits.then_some(Self { format, columns, matrices, eps, gated })
    }

    /// The block sizes that were fastest on an H100, over the matrices of 1b and 8b models.
    pub(super) fn threads(&self) -> i32 {
        let packets = self.columns / self.format.weights_per_packet();
        let most = match self.format.quantization {
            None => 256,
            Some(_) if packets <= 128 => 64,
            Some(_) => 128,
        };
        most.min((packets + 31) / 32 * 32)
    }

    pub(super) fn blocks(&self) -> i32 {
        let height = self.format.rows_per_block();
        let blocks = |rows: i32| (rows + height - 1) / height;
        let rows = self.matrices.iter().map(|&(rows, _)| rows);
        if self.gated { blocks(rows.sum()) } else { rows.map(blocks).sum() }
    }

    pub(super) fn output_len(&self) -> i32 {
        let rows: i32 = self.matrices.iter().map(|&(rows, _)| rows).sum();
        if self.gated { rows / 2 } else { rows }
    }

    pub(super) fn has_bias(&self) -> bool {
        self.matrices.iter().any(|&(_, has_bias)| has_bias)
    }

    /// The statements that compute this product from the kernel's inputs.
    pub(super) fn code(&self) -> String {
        let matrices = self.matrices.iter().enumerate().map(|(i, &(rows, has_bias))| {
            let input = |name, used| if used { format!("{name}{i}") } else { "nullptr".into() };
            let packed = self.format.quantization.is_some();
            let (scales, biases) = (input("scales", packed), input("biases", packed));
            format!("{{{rows}, weight{i}, {scales}, {biases}, {}}},", input("bias", has_bias))
        });
        let (columns, threads) = (self.columns, self.threads());
        let vector = match &self.eps {
            Some(eps) => format!("fused::Vector<{columns}, {threads}, true>{{x, side, {eps}}}"),
            None => format!("fused::Vector<{columns}, {threads}, false>{{x}}"),
        };
        let call = match (self.gated, &self.eps) {
            (true, _) => format!("swiglu(m, {vector}, out)"),
            (false, Some(_)) => format!("stacked(m, {vector}, nullptr, out)"),
            (false, None) => format!("stacked(m, {vector}, side, out)"),
        };
        format!("const fused::Matrix m[] = {{{}}}; fused::{call};", String::from_iter(matrices))
    }
}
