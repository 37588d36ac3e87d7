//! Products with weights in the MXFP4, MXFP8 and NVFP4 formats.

use anyhow::Result;
use fastrand::Rng;
use mlx_rs::ops::{GatherQmmOptions, Quantization, QuantizationMode};
use mlx_rs::prelude::*;

use crate::check::{expect, for_cases};
use crate::products::indices;
use crate::quantized::Weights;
use crate::sample::{Sample, length};

/// A float with a sign, these many bits of exponent and of fraction, and no infinities.
fn decode(code: u8, exponent_bits: i32, fraction_bits: i32) -> f64 {
    let code = i32::from(code);
    let exponent = code >> fraction_bits & ((1 << exponent_bits) - 1);
    let fraction = f64::from(code & ((1 << fraction_bits) - 1)) / 2f64.powi(fraction_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    let size = (fraction + f64::from(exponent > 0)) * 2f64.powi(exponent.max(1) - bias);
    if code >> (exponent_bits + fraction_bits) == 1 { -size } else { size }
}

fn e4m3(code: u8) -> f64 {
    if code & 0x7f == 0x7f { f64::NAN } else { decode(code, 4, 3) }
}

fn weights(rng: &mut Rng, [count, rows, groups]: [usize; 3], dtype: Dtype) -> Result<Weights> {
    use QuantizationMode::{Mxfp4, Mxfp8, Nvfp4};
    let mode = [Mxfp4, Mxfp4, Mxfp8, Nvfp4][rng.usize(..4)];
    let format = Quantization::from(mode);
    let group = format.group_size() as usize;
    let (mut scales, mut bytes, mut terms) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..count * rows * groups {
        let code = if mode == Nvfp4 { rng.u8(..0x40) } else { rng.u8(118..=124) };
        let scale = if mode == Nvfp4 { e4m3(code) } else { 2f64.powi(i32::from(code) - 127) };
        scales.push(code);
        for _ in 0..group * format.bits() as usize / 8 {
            // An MXFP8 NaN would spoil most sums.
            let byte = if mode == Mxfp8 { rng.u8(..0x7f) | rng.u8(..2) << 7 } else { rng.u8(..) };
            bytes.push(byte);
            let elements = match mode {
                Mxfp8 => vec![e4m3(byte)],
                _ => vec![decode(byte & 15, 2, 1), decode(byte >> 4, 2, 1)],
            };
            terms.extend(elements.into_iter().map(|element| [scale * element, 0.0]));
        }
    }
    let packed =
        Array::from_bytes(&bytes, [count, rows, bytes.len() / count / rows / 4], Dtype::Uint32)?;
    let scales = Array::from_slice(&scales, [count, rows, groups])?;
    Ok(Weights {
        format,
        packed,
        scales,
        biases: None,
        terms,
        shape: [count, rows, groups * group],
        dtype,
    })
}

#[test]
fn few_and_many_vectors_in_both_orientations() -> Result<()> {
    for_cases(180, |rng, dtype| {
        let [vectors, rows, groups] = [20, 37, 19].map(|most| length(rng, most));
        let (w, transpose) = (weights(rng, [1, rows, groups], dtype)?, rng.u8(..3) > 0);
        let x = Sample::any(rng, &[vectors, w.depth(transpose)], dtype)?;
        expect(&w.matmul(&x.array, transpose)?, dtype, w.product(&x.values, 0, transpose))
    })
}

#[test]
fn experts() -> Result<()> {
    for_cases(45, |rng, dtype| {
        let [count, rows, groups] = [30, 20, 5].map(|most| length(rng, most));
        let w = weights(rng, [3, rows, groups], dtype)?;
        let x = Sample::any(rng, &[count, 1, w.depth(true)], dtype)?;
        let (rhs, experts) = indices(rng, count, 3)?;
        let pairs = x.values.chunks(w.depth(true)).zip(experts);
        let truths = pairs.flat_map(|(x, expert)| w.product(x, expert, true));
        let options = GatherQmmOptions::from(w.format).rhs_indices(&rhs);
        expect(&ops::gather_qmm(&x.array, &w.packed, &w.scales, None, options)?, dtype, truths)
    })
}
