//! The weights that the kernels can read.

use std::ops::Range;

use super::{Buffer, CHUNK, Grid, MAX_EXPERTS, Program, Source, arguments};
use crate::error::Result;
use crate::{Array, Dtype};

const THREADS: i32 = 128;

static EXPAND: Source = Source {
    name: "expand",
    text: concat!(include_str!("unpack.cuh"), include_str!("expand.cuh")),
};

/// A layer's weight and bias, or those of each of its experts.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// The weight, its scales and biases, and the layer's bias.
    arrays: [Option<&'a Array>; 4],
    experts: Option<i32>,
    rows: i32,
    columns: i32,
    /// 0 if it is not quantized.
    pub(super) bits: i32,
    pub(super) group_size: i32,
}

impl<'a> Matrix<'a> {
    /// `groups` are the scales and biases of an affine quantization. It is `None` for a type, format
    /// or size that the kernels lack.
    pub fn new(
        dtype: Dtype,
        columns: i32,
        weight: &'a Array,
        groups: Option<[&'a Array; 2]>,
        bias: Option<&'a Array>,
    ) -> Option<Self> {
        let (&width, lines) = weight.shape().split_last()?;
        let (experts, rows) = match *lines {
            [rows] => (None, rows),
            [experts @ 1..=MAX_EXPERTS, rows] => (Some(experts), rows),
            _ => return None,
        };
        let (bits, group_size) = match groups {
            None => (weight.dtype() == dtype && width == columns).then_some((0, CHUNK))?,
            Some([scales, biases]) => {
                let bits =
                    [4, 8].into_iter().find(|bits| width.checked_mul(32 / bits) == Some(columns));
                let is_size = |size: &i32| {
                    columns % size == 0
                        && scales.shape().split_last() == Some((&(columns / size), lines))
                };
                let fits = [weight, scales, biases].map(Array::dtype)
                    == [Dtype::Uint32, dtype, dtype]
                    && scales.shape() == biases.shape();
                bits.zip([32, 64, 128].into_iter().find(is_size)).filter(|_| fits)?
            }
        };
        // The kernels number a matrix's chunks with an `int`.
        let chunks = i64::from(experts.unwrap_or(1)) * i64::from(rows) * i64::from(columns / CHUNK);
        let fits = super::serves(dtype)
            && columns % CHUNK == 0
            && (1..1 << 30).contains(&chunks)
            && bias.is_none_or(|bias| bias.dtype() == dtype && bias.shape() == lines);
        let [scales, biases] = groups.map_or([None; 2], |groups| groups.map(Some));
        let arrays = [Some(weight), scales, biases, bias];
        fits.then_some(Self { arrays, experts, rows, columns, bits, group_size })
    }

    pub fn experts(&self) -> Option<i32> {
        self.experts
    }

    pub fn rows(&self) -> i32 {
        self.rows
    }

    pub fn columns(&self) -> i32 {
        self.columns
    }

    /// The packets of a row, and the logarithm of those of a group.
    pub(super) fn packets(&self) -> (i32, i32) {
        let each = if self.bits == 0 { CHUNK } else { 128 / self.bits };
        (self.columns / each, (self.group_size / each).ilog2() as i32)
    }

    pub(super) fn has_bias(&self) -> bool {
        self.arrays[3].is_some()
    }

    /// The fields of the kernels' `Matrix`.
    pub(super) fn bind(&self, program: &mut Program) -> Result<[Buffer; 4]> {
        let [weight, scales, biases, bias] = self.arrays.map(|array| program.input(array));
        Ok([weight?, scales?, biases?, bias?])
    }
}

impl Program {
    /// Writes `factor` times the row that each of `count` `u32` names, or else the last row.
    pub fn take_rows(
        &mut self,
        matrix: &Matrix<'_>,
        (indices, count): (Buffer, i32),
        factor: f32,
        out: Buffer,
    ) -> Result<()> {
        let buffers = matrix.bind(self)?;
        self.expand((matrix, buffers), indices, 0..count, factor, out)
    }

    /// Writes some rows in the program's type. With `indices`, it writes those that they name.
    pub(super) fn expand(
        &mut self,
        (matrix, [weight, scales, biases, bias]): (&Matrix<'_>, [Buffer; 4]),
        indices: Buffer,
        rows: Range<i32>,
        factor: f32,
        out: Buffer,
    ) -> Result<()> {
        let (chunks, shift) = (matrix.columns / CHUNK, (matrix.group_size / CHUNK).ilog2() as i32);
        self.launch(
            &EXPAND,
            &[("BITS", matrix.bits), ("THREADS", THREADS)],
            Grid([rows.len() as i32, 1, 1], THREADS, 0),
            &arguments![
                weight,
                scales,
                biases,
                bias,
                matrix.rows,
                chunks,
                shift,
                indices,
                rows.start,
                factor,
                out
            ],
        )
    }
}
