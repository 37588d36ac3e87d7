use anyhow::Result;
use fastrand::Rng;
use mlx_rs::ops::{GatherQmmOptions, Quantization, QuantizationMode, QuantizedMatmulOptions};
use mlx_rs::prelude::*;

use crate::check::{Truth, expect, for_cases, largest};
use crate::products::{indices, product};
use crate::sample::{Sample, length};

/// A stack of quantized matrices, packed here bit by bit.
pub struct Weights {
    pub format: Quantization,
    pub packed: Array,
    pub scales: Array,
    pub biases: Option<Array>,
    /// Each element's `scale * code` and its bias.
    pub terms: Vec<[f64; 2]>,
    pub shape: [usize; 3],
    /// That of the activations.
    pub dtype: Dtype,
}

impl Weights {
    pub fn new(
        rng: &mut Rng,
        format: Quantization,
        shape: [usize; 3],
        dtype: Dtype,
    ) -> Result<Self> {
        let (bits, group) = (format.bits() as usize, format.group_size() as usize);
        let [count, rows, columns] = shape;
        let step = |rng: &mut Rng| (rng.f64() - 0.5) * 4.0 / f64::from(1 << bits);
        let scales = Sample::drawn(rng, &[count, rows, columns / group], dtype, step)?;
        let biases = Sample::finite(rng, &[count, rows, columns / group], dtype)?;
        let mut words = vec![0u32; count * rows * columns * bits / 32];
        let mut terms = Vec::new();
        for at in 0..count * rows * columns {
            let code = rng.u32(..1 << bits);
            let (word, shift) = (at * bits / 32, at * bits % 32);
            words[word] |= code << shift;
            if shift + bits > 32 {
                words[word + 1] |= code >> (32 - shift);
            }
            terms.push([scales.values[at / group] * f64::from(code), biases.values[at / group]]);
        }
        let packed = Array::from_slice(&words, [count, rows, columns * bits / 32])?;
        let (scales, biases) = (scales.array, Some(biases.array));
        Ok(Self { format, packed, scales, biases, terms, shape, dtype })
    }

    fn random(
        rng: &mut Rng,
        count: usize,
        rows: usize,
        groups: usize,
        dtype: Dtype,
    ) -> Result<Self> {
        let bits = [2, 3, 4, 4, 5, 6, 8, 8][rng.usize(..8)];
        let format = Quantization::affine(32 << rng.u8(..3), bits)?;
        Self::new(rng, format, [count, rows, groups * format.group_size() as usize], dtype)
    }

    pub fn depth(&self, transpose: bool) -> usize {
        self.shape[if transpose { 2 } else { 1 }]
    }

    pub fn matmul(&self, x: &Array, transpose: bool) -> Result<Array> {
        let options = QuantizedMatmulOptions::from(self.format).transpose(transpose);
        Ok(ops::quantized_matmul(x, &self.packed, &self.scales, &self.biases, options)?)
    }

    /// The product of `x` with one matrix, with the slack that docs/cpu.md states.
    pub fn product(&self, x: &[f64], matrix: usize, transpose: bool) -> Vec<Truth> {
        let [_, rows, columns] = self.shape;
        let terms = &self.terms[matrix * rows * columns..][..rows * columns];
        let by_depth = |element: fn([f64; 2]) -> f64| {
            let place = |at| if transpose { at % rows * columns + at / rows } else { at };
            Vec::from_iter((0..terms.len()).map(|at| element(terms[place(at)])))
        };
        let depth = self.depth(transpose);
        let exact = product(x, &by_depth(|[scaled, bias]| scaled + bias), depth);
        let x_sizes = Vec::from_iter(x.iter().map(|x| x.abs()));
        let sizes = product(&x_sizes, &by_depth(|[scaled, bias]| scaled.abs() + bias.abs()), depth);
        let truths =
            exact.iter().zip(sizes).map(|(exact, size)| Truth { slack: size.slack, ..*exact });

        let may_be_fixed_point = transpose
            && self.dtype != Dtype::Float32
            && matches!(self.format.mode(), QuantizationMode::Affine | QuantizationMode::Mxfp4);
        if !may_be_fixed_point {
            return truths.collect();
        }
        let groups = x_sizes.chunks(self.format.group_size() as usize);
        let moves = groups.flat_map(|sizes| vec![largest(sizes.to_vec()) / 65000.0; sizes.len()]);
        let weight_sizes = by_depth(|[scaled, bias]| (scaled + bias).abs());
        let drifts = product(&Vec::from_iter(moves), &weight_sizes, depth);
        truths.zip(drifts).map(|(truth, drift)| truth.plus_slack(drift.value)).collect()
    }
}

#[test]
fn dequantizing_rounds_once() -> Result<()> {
    for_cases(60, |rng, dtype| {
        let [count, rows, groups] = [3, 40, 5].map(|most| length(rng, most));
        let w = Weights::random(rng, count, rows, groups, dtype)?;
        let truths = w.terms.iter().map(|[scaled, bias]| Truth::within(0.0, scaled + bias));
        expect(&ops::dequantize(&w.packed, &w.scales, &w.biases, w.format)?, dtype, truths)
    })
}

#[test]
fn a_few_vectors_times_transposed_weights() -> Result<()> {
    for_cases(120, |rng, dtype| {
        let [vectors, rows, groups] = [8, 37, 19].map(|most| rng.usize(1..=most));
        let w = Weights::random(rng, 1, rows, groups, dtype)?;
        let x = Sample::any(rng, &[vectors.pow(2).div_ceil(8), w.depth(true)], dtype)?;
        expect(&w.matmul(&x.array, true)?, dtype, w.product(&x.values, 0, true))
    })
}

#[test]
fn many_vectors_in_fixed_point() -> Result<()> {
    for_cases(36, |rng, _| {
        let dtype = [Dtype::Float16, Dtype::Bfloat16][rng.usize(..2)];
        // Some are deeper than a step, and some have more vectors than are rounded at once.
        let most = [[40, 30, 19], [140, 13, 5], [1100, 3, 1]][rng.usize(..3)];
        let [vectors, rows, groups] = most.map(|most| rng.usize(1..=most));
        let w = Weights::random(rng, 1, rows, groups, dtype)?;
        let x = Sample::any(rng, &[8 + vectors, w.depth(true)], dtype)?;
        expect(&w.matmul(&x.array, true)?, dtype, w.product(&x.values, 0, true))
    })
}

#[test]
fn activations_of_any_size_keep_their_precision() -> Result<()> {
    for_cases(45, |rng, dtype| {
        let w = Weights::random(rng, 1, 5, 3, dtype)?;
        let sizes: &[f64] = match dtype {
            Dtype::Float16 => &[0.0, 1e-6, 100.0],
            _ => &[0.0, 1e-30, 1e-20, 1e20, 1e30],
        };
        let size = sizes[rng.usize(..sizes.len())];
        let outlier = |rng: &mut Rng| size * (rng.f64() - 0.5) * 10f64.powi(-rng.i32(0..4));
        let vectors = [1, 9][rng.usize(..2)];
        let x = Sample::drawn(rng, &[vectors, w.depth(true)], dtype, outlier)?;
        expect(&w.matmul(&x.array, true)?, dtype, w.product(&x.values, 0, true))
    })
}

#[test]
fn batches_in_both_orientations() -> Result<()> {
    for_cases(72, |rng, dtype| {
        let [batch, m, rows, groups] = [2, 35, 35, 3].map(|most| length(rng, most));
        let (count, transpose) = (if rng.bool() { batch } else { 1 }, rng.bool());
        let w = Weights::random(rng, count, rows, groups, dtype)?;
        let x = Sample::any(rng, &[batch, m, w.depth(transpose)], dtype)?;
        let matrices = x.values.chunks(m * w.depth(transpose)).enumerate();
        let truths = matrices.flat_map(|(i, x)| w.product(x, i % count, transpose));
        expect(&w.matmul(&x.array, transpose)?, dtype, truths)
    })
}

#[test]
fn weights_that_several_threads_share() -> Result<()> {
    for_cases(12, |rng, dtype| {
        let (m, transpose) = ([1, 9][rng.usize(..2)], rng.bool());
        let w = Weights::random(rng, 1, 301, 5, dtype)?;
        let x = Sample::finite(rng, &[m, w.depth(transpose)], dtype)?;
        expect(&w.matmul(&x.array, transpose)?, dtype, w.product(&x.values, 0, transpose))
    })
}

#[test]
fn gathered_weights() -> Result<()> {
    for_cases(45, |rng, dtype| {
        let [count, m, rows, groups] = [12, 3, 20, 2].map(|most| length(rng, most));
        let (w, transpose) = (Weights::random(rng, 3, rows, groups, dtype)?, rng.bool());
        let size = m * w.depth(transpose);
        let x = Sample::any(rng, &[count, m, w.depth(transpose)], dtype)?;
        let (rhs, experts) = indices(rng, count, 3)?;
        let pairs = x.values.chunks(size).zip(experts);
        let truths = pairs.flat_map(|(x, expert)| w.product(x, expert, transpose));
        let options = GatherQmmOptions::from(w.format).rhs_indices(&rhs).transpose(transpose);
        expect(&ops::gather_qmm(&x.array, &w.packed, &w.scales, &w.biases, options)?, dtype, truths)
    })
}
