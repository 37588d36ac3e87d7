//! The matrix products alone, at sizes that leave part of every tile empty.

use anyhow::{Context, Result};
use mlx_rs::cuda::{Gate, Input, Matrix, Program};
use mlx_rs::nn::{Linear, SwitchLinear, Weight};
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;

use super::{Samples, check, has_kernels, wide};

/// A weight, and its values in `f32`.
fn weight(
    samples: &mut Samples,
    shape: &[i32],
    format: Option<[i32; 2]>,
) -> Result<(Weight, Array)> {
    let dense = Weight::from(samples.normal(shape, 0.05)?);
    let Some([group_size, bits]) = format else {
        return Ok((dense.clone(), wide(&dense.to_dense()?)?));
    };
    let weight = dense.to_quantized(Quantization::affine(group_size, bits)?)?;
    let it = weight.quantized().context("it is quantized")?;
    let (scales, biases) = (wide(it.scales())?, it.biases().map(wide).transpose()?);
    let values = ops::dequantize(it.packed(), &scales, biases.as_ref(), it.quantization())?;
    Ok((weight, values))
}

fn matrix<'a>(weight: &'a Weight, bias: &'a Array) -> Option<Matrix<'a>> {
    let (dtype, columns) = (bias.dtype(), weight.shape()[1]);
    match weight.quantized() {
        Some(it) => {
            Matrix::new(dtype, columns, it.packed(), Some([it.scales(), it.biases()?]), Some(bias))
        }
        None => Matrix::new(dtype, columns, weight.dense()?, None, Some(bias)),
    }
}

fn matches_plain_operations(dtype: Dtype, format: Option<[i32; 2]>) -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let (mut samples, unit) = (Samples::new(dtype), format.map_or(8, |[group_size, _]| group_size));
    for (rows, columns) in [(8, unit), (104, 67 * unit), (4424, 5 * unit), (24, 32_768 - unit)] {
        let (gate, gate_values) = weight(&mut samples, &[rows, columns], format)?;
        let (up, up_values) = weight(&mut samples, &[rows, columns], format)?;
        let biases = [samples.normal(&[rows], 1.0)?, samples.normal(&[rows], 1.0)?];
        let both = [matrix(&gate, &biases[0]), matrix(&up, &biases[1])]
            .map(|it| it.expect("it is served"));
        for tokens in [1, 2, 7, 13, 45, 131] {
            let x = samples.normal(&[tokens, columns], 1.0)?;
            // The gated product is read through a third, with the identity.
            let (identity, zeros) =
                (Weight::from(ops::eye(rows, ())?.astype(dtype)?), ops::zeros([rows], dtype)?);
            let mut program = Program::new(dtype)?;
            let [plain, gated] = [(); 2].map(|()| program.output(&[tokens, rows], dtype));
            let input = Input::new(program.input(&x)?, tokens);
            program.product(&both[0], input, plain, rows)?;
            let hidden = Input::new(program.gated_product(&both, Gate::Silu, input)?, tokens);
            program.product(
                &matrix(&identity, &zeros).context("it is served")?,
                hidden,
                gated,
                rows,
            )?;
            // SAFETY: The buffers have the sizes of the products.
            let actual = unsafe { program.finish() }?;
            eval((&actual, &gate_values, &up_values))?;
            Device::cpu().scope(|| {
                let product = |values: &Array, bias| wide(&x)?.matmul(&values.t()?)? + wide(bias);
                let (gates, ups) =
                    (product(&gate_values, &biases[0])?, product(&up_values, &biases[1])?);
                let what = format!("{tokens} × {columns} × {rows}");
                check(&what, &actual[0], &gates, 2.0)?;
                check(&format!("gated {what}"), &actual[1], &nn::swiglu(&gates, &ups)?, 4.0)
            })?;
        }
    }
    Ok(())
}

/// These go through MLX's own nodes, which the kernels take over.
fn serves_the_layers(dtype: Dtype, format: [i32; 2]) -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let (mut samples, [experts, rows, columns]) = (Samples::new(dtype), [11, 37, 3 * format[0]]);
    let (one, one_values) = weight(&mut samples, &[rows, columns], Some(format))?;
    let (stack, stack_values) = weight(&mut samples, &[experts, rows, columns], Some(format))?;
    let (linear, switch) = (Linear::from_parts(one, None)?, SwitchLinear::from_parts(stack, None)?);
    for tokens in [1, 10, 21, 150] {
        // It starts part of the way through a chunk.
        let x = samples
            .normal(&[tokens * columns + 1], 1.0)?
            .get(1..)?
            .reshape([tokens, 1, columns])?;
        let chosen = Vec::from_iter((0..3 * tokens).map(|at| at * at / 7 % experts));
        let chosen = Array::from_slice(&chosen, [tokens, 3])?;
        let slope = grad(|x| linear.forward(x)?.sum(..), &x)?;
        let routed = matches!(format[1], 4 | 8).then(|| switch.forward(&x, &chosen)).transpose()?;
        let plain = linear.forward(&x)?;
        eval(((&plain, &routed, &slope), &one_values, &stack_values))?;
        Device::cpu().scope(|| {
            check(&format!("{tokens} tokens"), &plain, &wide(&x)?.matmul(&one_values.t()?)?, 3.0)?;
            check("the gradient", &slope, &one_values.sum(0)?.broadcast_to(x.shape())?, 3.0)?;
            let each =
                stack_values.take(&chosen, 0)?.matmul(&wide(&x)?.expand_dims(-1)?)?.squeeze(-1)?;
            routed
                .iter()
                .try_for_each(|routed| check(&format!("{tokens} routed"), routed, &each, 3.0))
        })?;
    }
    Ok(())
}

macro_rules! cases {
    ($($name:ident: $test:ident($dtype:ident, $format:expr);)+) => {$(
        #[test]
        fn $name() -> Result<()> {
            $test(Dtype::$dtype, $format)
        }
    )+};
}

cases! {
    bf16: matches_plain_operations(Bfloat16, None);
    f16: matches_plain_operations(Float16, None);
    f32: matches_plain_operations(Float32, None);
    bf16_at_4_bits: matches_plain_operations(Bfloat16, Some([64, 4]));
    f16_at_4_bits: matches_plain_operations(Float16, Some([32, 4]));
    f32_at_4_bits: matches_plain_operations(Float32, Some([128, 4]));
    bf16_at_8_bits: matches_plain_operations(Bfloat16, Some([32, 8]));
    f16_at_8_bits: matches_plain_operations(Float16, Some([128, 8]));
    layers_at_4_bits: serves_the_layers(Bfloat16, [64, 4]);
    layers_at_8_bits: serves_the_layers(Float32, [32, 8]);
    layers_at_6_bits: serves_the_layers(Float16, [64, 6]);
}

#[test]
fn a_weight_that_is_expanded_in_pieces() -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    let mut samples = Samples::new(Dtype::Bfloat16);
    let (weight, values) = weight(&mut samples, &[33_003, 2048], Some([64, 4]))?;
    let x = samples.normal(&[100, 2048], 1.0)?;
    check("the product", &weight.project(&x)?, &wide(&x)?.matmul(&values.t()?)?, 2.0)
}
