//! Every quantized format at small and odd shapes, against weights that the test decodes itself.
//!
//! Each format is a test of its own, because a GPU takes minutes to compile its kernels.

use fastrand::Rng;
use mlx_rs::ops::{GatherQmmOptions, Quantization, QuantizationMode, QuantizedMatmulOptions};
use mlx_rs::prelude::*;

use crate::support::{isolated_with, this_test};

/// A small float with these many bits of exponent and of fraction.
fn minifloat(code: u32, exponent_bits: u32, fraction_bits: u32) -> f64 {
    let exponent = (code >> fraction_bits & ((1 << exponent_bits) - 1)) as i32;
    let fraction = f64::from(code & ((1 << fraction_bits) - 1)) / f64::from(1 << fraction_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    let size = (fraction + f64::from(exponent > 0)) * 2f64.powi(exponent.max(1) - bias);
    if code >> (exponent_bits + fraction_bits) == 0 { size } else { -size }
}

/// Two random matrices, packed and decoded.
struct Weights {
    parts: (Array, Array, Option<Array>),
    values: Vec<f64>,
}

impl Weights {
    fn new(rng: &mut Rng, format: Quantization, shape: [usize; 2], dtype: Dtype) -> Result<Self> {
        let (mode, bits, group) =
            (format.mode(), format.bits() as usize, format.group_size() as usize);
        let count = 2 * shape[0] * shape[1];
        // An 8-bit float stays below 4, and so is never NaN.
        let mask = if mode == QuantizationMode::Mxfp8 { 0xc7 } else { u32::MAX };
        let codes = Vec::from_iter((0..count).map(|_| rng.u32(..1 << bits) & mask));
        let mut words = vec![0u32; count * bits / 32];
        for bit in 0..count * bits {
            words[bit / 32] |= (codes[bit / bits] >> (bit % bits) & 1) << (bit % 32);
        }
        let powers = Vec::from_iter((0..count / group).map(|_| rng.i32(-2..=0)));
        let decode = |code: u32| match mode {
            QuantizationMode::Affine => f64::from(code) / f64::from(1 << bits) - 0.5,
            QuantizationMode::Mxfp8 => minifloat(code, 4, 3),
            _ => minifloat(code, 2, 1),
        };
        let values =
            (0..count).map(|at| decode(codes[at]) * 2f64.powi(powers[at / group])).collect();

        let by_group = |value: &dyn Fn(i32) -> f32, dtype| {
            let values = Vec::from_iter(powers.iter().copied().map(value));
            Array::from_slice(&values, [2, shape[0], shape[1] / group])?.astype(dtype)
        };
        let (scales, biases) = match mode {
            QuantizationMode::Affine => (
                by_group(&|power| 2f32.powi(power - bits as i32), dtype)?,
                Some(by_group(&|power| -2f32.powi(power - 1), dtype)?),
            ),
            QuantizationMode::Nvfp4 => {
                (by_group(&|power| ((power + 7) << 3) as f32, Dtype::Uint8)?, None)
            }
            _ => (by_group(&|power| (power + 127) as f32, Dtype::Uint8)?, None),
        };
        let packed = Array::from_slice(&words, [2, shape[0], shape[1] * bits / 32])?;
        Ok(Self { parts: (packed, scales, biases), values })
    }
}

/// The second matrix, as a view whose rows do not adjoin.
fn with_gaps(matrices: &Array) -> Result<Array> {
    matrices.swapaxes(0, 1)?.contiguous()?.get((.., 1))
}

fn check_shape(
    rng: &mut Rng,
    format: Quantization,
    dtype: Dtype,
    shape @ [lines, length]: [usize; 2],
    transpose: bool,
) -> Result<()> {
    let Weights { parts: (packed, scales, biases), values } =
        Weights::new(rng, format, shape, dtype)?;
    let (depth, outputs) = if transpose { (length, lines) } else { (lines, length) };
    // A GPU has one kernel for fewer than 8 rows, and another for more.
    for rows in [1, 3, 9] {
        let inputs = Vec::from_iter((0..rows * depth).map(|_| rng.i32(-2..=2)));
        let x = Array::from_slice(&inputs, [rows, depth])?.astype(dtype)?;
        let options = QuantizedMatmulOptions::from(format).transpose(transpose);
        let last_biases = biases.as_ref().map(with_gaps).transpose()?;
        let plain = ops::quantized_matmul(
            &x,
            &packed.get(1)?,
            &scales.get(1)?,
            last_biases.as_ref(),
            options,
        )?;
        let last = Array::from_slice(&[1u32], 1)?;
        let options = GatherQmmOptions::from(format).transpose(transpose).rhs_indices(&last);
        let gathered = ops::gather_qmm(&x, &packed, &scales, biases.as_ref(), options)?;

        for (name, found) in [("quantized_matmul", plain), ("gather_qmm", gathered)] {
            let found = found.astype(Dtype::Float32)?.to_vec::<f32>()?;
            assert_eq!(found.len(), rows * outputs);
            for (at, found) in found.into_iter().enumerate() {
                let (row, output) = (at / outputs, at % outputs);
                let terms = (0..depth).map(|step| {
                    let within =
                        if transpose { output * length + step } else { step * length + output };
                    f64::from(inputs[row * depth + step]) * values[lines * length + within]
                });
                let size = terms.clone().map(|term| term * term).sum::<f64>().sqrt();
                let expected: f64 = terms.sum();
                let limit = match dtype {
                    Dtype::Float32 => size * 1e-5,
                    _ if Device::current() == Device::cpu() => size * 1e-3 + expected.abs() / 256.0,
                    // Some GPU kernels add up in the type of their input.
                    _ => size * 0.15,
                };
                assert!(
                    (f64::from(found) - expected).abs() <= limit,
                    "{name} of {rows} {dtype} rows by {shape:?}, transpose {transpose}: \
                     element {at} is {found}, not {expected}"
                );
            }
        }
    }
    Ok(())
}

fn check(format: Quantization) -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    for groups in 1..=3 {
        for lines in [1, 5, 32, 128] {
            let shape = [lines, groups * format.group_size() as usize];
            check_shape(rng, format, Dtype::Float32, shape, true)?;
            check_shape(rng, format, Dtype::Bfloat16, shape, true)?;
            check_shape(rng, format, Dtype::Float32, shape, false)?;
        }
    }
    Ok(())
}

#[test]
fn stock_kernels_add_up_in_f32() {
    isolated_with(this_test().env("MLX_RS_CPU_KERNELS", "stock"), || {
        Device::cpu().set_default();
        [4, 6].into_iter().try_for_each(|bits| Ok(check(Quantization::affine(128, bits)?)?))
    });
}

macro_rules! formats {
    ($($name:ident = $format:expr;)+) => {$(
        #[test]
        fn $name() -> Result<()> {
            check($format.into())
        }
    )+};
    ($($group:ident $size:literal),+) => {$(
        mod $group {
            use super::*;

            formats! {
                bits_2 = Quantization::affine($size, 2)?;
                bits_3 = Quantization::affine($size, 3)?;
                bits_4 = Quantization::affine($size, 4)?;
                bits_5 = Quantization::affine($size, 5)?;
                bits_6 = Quantization::affine($size, 6)?;
                bits_8 = Quantization::affine($size, 8)?;
            }
        }
    )+};
}

formats!(groups_of_32 32, groups_of_64 64, groups_of_128 128);
formats! {
    mxfp4 = QuantizationMode::Mxfp4;
    mxfp8 = QuantizationMode::Mxfp8;
    nvfp4 = QuantizationMode::Nvfp4;
}
