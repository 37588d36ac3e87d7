use mlx_rs::ops::{
    DequantizeOptions, GatherQmmOptions, GatherQqmmOptions, QqmmOptions, Quantization,
    QuantizationMode, QuantizeOptions, QuantizedMatmulOptions,
};
use mlx_rs::prelude::*;

use crate::harness::{Cases, family};
use crate::support::assert_error;

const TOLERANCE: f64 = 1e-4;

#[test]
fn every_format_equals_its_dense_product() {
    family("quantized", |c| {
        let affine = [(32, 2), (32, 3), (32, 5), (32, 6), (32, 8), (128, 4)];
        let affine =
            affine.map(|(group_size, bits)| Quantization::affine(group_size, bits).unwrap());
        for format in QuantizationMode::ALL.iter().map(|&mode| mode.into()).chain(affine) {
            check_format(c, format);
        }
        check_global_scales(c);
        let [floats, codes] = &c.inputs(["floats", "codes"]);
        c.check("to_fp8", || ops::to_fp8(floats));
        c.check("from_fp8", || ops::from_fp8(codes, Dtype::Float16));
    });
}

fn check_format(c: &mut Cases, format: Quantization) {
    let [w, x, xs, short, lhs, rhs] = &c.inputs(["w", "x", "xs", "short", "lhs", "rhs"]);
    let [packed, scales] = &[0, 1].map(|part| c.input(&format!("{format} {part}")));
    let is_affine = format.mode() == QuantizationMode::Affine;
    let biases = is_affine.then(|| c.input(&format!("{format} 2")));
    let biases = biases.as_ref();
    let second = |array: &Array| array.get(1).unwrap();

    c.check(&format!("quantize {format}"), || {
        let (packed, scales, biases) = ops::quantize(w, format)?;
        let is_fp4 = !is_affine && format.bits() == 4;
        Ok((if is_fp4 { without_negative_zeros(&packed)? } else { packed }, scales, biases))
    });
    let mut check = |case: &str, result: Result<Array>| {
        c.check_within(&format!("{case} {format}"), TOLERANCE, || result);
    };
    let as_f32 = DequantizeOptions::from(format).dtype(Dtype::Float32);
    check("dequantize", ops::dequantize(packed, scales, biases, as_f32));
    check("matmul", ops::quantized_matmul(x, packed, scales, biases, format));
    check("vector", ops::quantized_matmul(&x.get(0).unwrap(), packed, scales, biases, format));
    let (one, its_scales, its_biases) = (&second(packed), &second(scales), biases.map(second));
    let plain = QuantizedMatmulOptions::from(format).transpose(false);
    check(
        "untransposed",
        ops::quantized_matmul(short, one, its_scales, its_biases.as_ref(), plain),
    );
    let chosen = GatherQmmOptions::from(format).lhs_indices(lhs).rhs_indices(rhs);
    check("gather", ops::gather_qmm(xs, packed, scales, biases, chosen));
    if is_affine {
        return;
    }
    let chosen = GatherQqmmOptions::new().mode(format.mode()).lhs_indices(lhs).rhs_indices(rhs);
    check("gather_qqmm", ops::gather_qqmm(xs, packed, scales, chosen));
    c.check_within(&format!("qqmm {format}"), TOLERANCE, || {
        let from_packed = ops::qqmm(x, one, its_scales, format.mode())?;
        Ok((from_packed, ops::qqmm(x, &second(w), None, format.mode())?))
    });
}

/// CUDA keeps the sign of a 4-bit float that rounds to zero, and the CPU does not.
fn without_negative_zeros(packed: &Array) -> Result<Array> {
    let shifted = |by: i32| packed.left_shift(by);
    let has_magnitude = shifted(1)?.bitwise_or(shifted(2))?.bitwise_or(shifted(3))?;
    packed.bitwise_and(has_magnitude.bitwise_or(0x7777_7777)?)
}

fn check_global_scales(c: &mut Cases) {
    let [w, x, peak_w, peak_x] = &c.inputs(["w", "x", "peak w", "peak x"]);
    let (w, mode) = (&w.get(0).unwrap(), QuantizationMode::Nvfp4);
    c.check("global scale", || {
        let (packed, scales, _) =
            ops::quantize(w, QuantizeOptions::from(mode).global_scale(peak_w))?;
        let options = DequantizeOptions::from(mode).global_scale(peak_w).dtype(Dtype::Float32);
        ops::dequantize(&packed, &scales, None, options)
    });
    let options = QqmmOptions::new().global_scales((peak_x, peak_w));
    c.check_within("qqmm global scales", TOLERANCE, || ops::qqmm(x, w, None, options));
}

#[test]
fn unsupported_formats_cannot_be_named() {
    assert_error(Quantization::affine(0, 4), &["group size", "not 0"]);
    assert_error(Quantization::affine(64, 0), &["bits, not 0"]);
    assert_error(Quantization::affine(64, 7), &["bits, not 7"]);
    assert_error(Quantization::new(QuantizationMode::Mxfp4, 64, 4), &["only 4-bit mxfp4"]);
    assert_error("q4_k".parse::<QuantizationMode>(), &["q4_k", "nvfp4"]);
    for &mode in QuantizationMode::ALL {
        assert_eq!(mode.to_string().parse::<QuantizationMode>().unwrap(), mode);
    }
}

#[test]
fn parts_that_do_not_belong_together_are_refused() -> Result<()> {
    let x = ops::ones([2, 64], Dtype::Float32)?;
    let (packed, scales, biases) = ops::quantize(&ops::ones([8, 64], Dtype::Float32)?, ())?;
    for unfit in [scales.get(..2)?, scales.reshape([8])?, scales.reshape([1, 8, 1])?] {
        let fragments = ["uint32[8, 8]", "shape [8, 1]"];
        assert_error(ops::quantized_matmul(&x, &packed, &unfit, &unfit, ()), &fragments);
        assert_error(ops::dequantize(&packed, &unfit, &unfit, ()), &fragments);
    }
    let multiply = |x, biases, format| ops::quantized_matmul(x, &packed, &scales, biases, format);
    let (usual, biases) = (Quantization::default(), biases.as_ref());
    assert_error(multiply(&x, None, usual), &["biases"]);
    assert_error(multiply(&x, biases, Quantization::affine(32, 8)?), &["Last dimension"]);
    assert_error(multiply(&x, biases, QuantizationMode::Mxfp8.into()), &["uint8"]);
    let double = Device::cpu().scope(|| x.astype(Dtype::Float64))?;
    assert_error(multiply(&double, biases, usual), &["float64[2, 64]"]);
    assert_error(ops::quantize(&x.get((.., ..48))?, ()), &["[2, 48]", "groups of 64"]);
    Ok(())
}

#[test]
fn empty_products_have_values_and_gradients() -> Result<()> {
    for [rows, depth, columns] in [[0, 64, 8], [2, 0, 8], [2, 64, 0]] {
        let x = ops::ones([rows, depth], Dtype::Float32)?;
        let (packed, scales, biases) = ops::quantize(&ops::ones([columns, depth], x.dtype())?, ())?;
        let multiply = |x: &Array| ops::quantized_matmul(x, &packed, &scales, biases.as_ref(), ());
        assert_eq!(multiply(&x)?.shape(), [rows, columns]);
        assert_eq!(multiply(&x)?.to_vec::<f32>()?, vec![0.0; (rows * columns) as usize]);
        assert_eq!(grad(|x| multiply(x)?.sum(..), &x)?.to_vec::<f32>()?, vec![0.0; x.size()]);
    }
    Ok(())
}

#[test]
fn an_expert_out_of_range_is_the_nearest_one() -> Result<()> {
    let experts = Array::from_slice(&[1.0f32, 2.0, 3.0], [3, 1, 1])?.broadcast_to([3, 8, 64])?;
    let (packed, scales, biases) = ops::quantize(&experts, ())?;
    let chosen = Array::from_slice(&[-1, 1, 3, i64::MAX], 4)?;
    let (x, options) = (ops::ones([1, 64], Dtype::Float32)?, GatherQmmOptions::new());
    let y = ops::gather_qmm(&x, &packed, &scales, biases.as_ref(), options.rhs_indices(&chosen))?;
    assert_eq!(y.get((.., 0, 0))?.round(2)?.to_vec::<f32>()?, [64.0, 128.0, 192.0, 192.0]);
    Ok(())
}
