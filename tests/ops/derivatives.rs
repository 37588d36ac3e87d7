//! Gradients and batches of the operations whose rules in MLX crash or give wrong values.

use mlx_rs::ops::{GatherMmOptions, GatherQmmOptions, PadMode, PadOptions, Quantization};
use mlx_rs::prelude::*;
use mlx_rs::transforms::{VmapOptions, checkpoint};

fn reals(values: &[f32]) -> Result<Array> {
    Array::from_slice(values, values.len())
}

/// The gradient of the sum of `function`'s result.
fn slope(function: impl FnOnce(&Array) -> Result<Array>, x: &Array) -> Result<Vec<f32>> {
    grad(|x| function(x)?.sum(..), x)?.to_vec()
}

#[test]
fn gradients_follow_the_clamped_indices() -> Result<()> {
    let x = reals(&[1.0, 5.0, 3.0])?;
    let ids = Array::from_slice(&[i32::MAX, 2, i32::MIN], 3)?;
    assert_eq!(slope(|x| x.take(&ids, 0), &x)?, [1.0, 0.0, 2.0]);
    assert_eq!(slope(|x| x.get(x.argmax(0)?), &x)?, [0.0, 1.0, 0.0]);
    Ok(())
}

#[test]
fn gradients_of_empty_arrays_are_empty() -> Result<()> {
    let (x, ids) = (ops::ones([2, 0], Dtype::Float32)?, ops::zeros(0, Dtype::Int32)?);
    assert_eq!(slope(|x| x.prod(1), &x)?, [0.0; 0]);
    assert_eq!(slope(|x| x.take(&ids, 0), &x)?, [0.0; 0]);
    assert_eq!(slope(|x| x.take(&ids, 0), &reals(&[1.0, 2.0])?)?, [0.0, 0.0]);
    Ok(())
}

#[test]
fn one_element_taken_backwards_has_a_gradient() -> Result<()> {
    let x = reals(&[1.0, 2.0])?;
    assert_eq!(slope(|x| x.get(slice(0, None).step(-1)), &x)?, [1.0, 0.0]);
    assert_eq!(slope(|x| x.expand_dims(0)?.flip(..), &x)?, [1.0, 1.0]);
    assert_eq!(slope(|x| x.pad((1, 0), PadMode::Reflect), &x)?, [1.0, 2.0]);
    Ok(())
}

#[test]
fn padding_has_gradients_by_its_value_and_through_a_batch() -> Result<()> {
    let x = reals(&[1.0, 2.0])?;
    assert_eq!(slope(|v| x.pad((2, 1), PadOptions::new().value(v)), &reals(&[7.0])?)?, [3.0]);
    let weights = reals(&[1.0, 2.0, 3.0])?;
    let padded = |x: &Array| vmap(|row: &Array| row.pad((1, 0), ()), x, ())? * &weights;
    assert_eq!(slope(padded, &x.tile([2, 1])?)?, [2.0, 3.0, 2.0, 3.0]);
    Ok(())
}

#[test]
fn a_fill_value_gets_the_gradient_of_each_copy() -> Result<()> {
    let x = reals(&[7.0, 9.0])?;
    assert_eq!(slope(|x| ops::full([3, 2], x, Dtype::Float32), &x)?, [3.0, 3.0]);
    assert_eq!(slope(|x| x.full_like(x.get(0)), &x)?, [2.0, 0.0]);
    Ok(())
}

#[test]
fn a_running_extreme_has_no_gradient_from_nan_on() -> Result<()> {
    let x = reals(&[2.0, 1.0, f32::NAN, 3.0])?;
    Device::cpu().scope(|| {
        assert_eq!(slope(|x| x.cummax(0, ()), &x)?, [2.0, 0.0, 0.0, 0.0]);
        assert_eq!(slope(|x| x.get(2..)?.cummin(0, ()), &x)?, [0.0; 4]);
        assert!(x.astype(Dtype::Bfloat16)?.cummax(0, ())?.get(-1)?.item::<bf16>()?.is_nan());
        Ok(())
    })
}

#[test]
fn a_masked_scatter_may_use_up_its_values() -> Result<()> {
    let mask = Array::from_slice(&[true, false, true, false], 4)?;
    let (a, values) = (reals(&[1.0, 2.0, 3.0, 4.0])?, reals(&[10.0, 20.0])?);
    let (total, gradient) =
        value_and_grad(|v| (a.masked_scatter(&mask, v)? * &a)?.sum(..), &values)?;
    assert_eq!((total.item::<f32>()?, gradient.to_vec::<f32>()?), (90.0, vec![1.0, 3.0]));
    Ok(())
}

#[test]
fn updates_reach_every_slice_of_a_batch() -> Result<()> {
    type Update = fn(&Array) -> Result<Array>;
    let updates: [(Update, _); 5] = [
        (|x| x.expand_dims([0, 1])?.reshape(-1), [1, 3, 5, 2, 4, 6]),
        (|x| x.at(..1).set(0), [0, 3, 5, 0, 4, 6]),
        (|x| x.at([2]).add(x.get(0)), [1, 3, 6, 2, 4, 8]),
        (|x| x.slice_update_dynamic(&Array::scalar(0)?, &Array::scalar(1)?, 0), [1, 0, 5, 2, 0, 6]),
        (|x| Array::from_slice(&[1, 1, 1], 3)? << x, [2, 8, 32, 4, 16, 64]),
    ];
    let columns = Array::from_slice(&[1, 2, 3, 4, 5, 6], [3, 2])?;
    let by_column = || VmapOptions::new().in_axes([1]);
    for (update, expected) in updates {
        assert_eq!(vmap(update, &columns, by_column())?.to_vec::<i32>()?, expected);
        let nested = vmap(|x| checkpoint(update, x), &columns, by_column())?;
        assert_eq!(nested.to_vec::<i32>()?, expected);
    }
    Ok(())
}

#[test]
fn a_compiled_batch_can_share_an_input() -> Result<()> {
    type Pair = (Array, Array);
    let shifted = |(x, shared): &Pair| x + shared.flip(0);
    let shared_second = || VmapOptions::new().in_axes([Some(0), None]);
    let input = (reals(&[10.0, 20.0])?, reals(&[1.0, 2.0])?);
    let plain = compile(|input: &Pair| vmap(shifted, input, shared_second()));
    let nested = compile(|input: &Pair| vmap(|x| checkpoint(shifted, x), input, shared_second()));
    for batch in [plain.call(&input)?, nested.call(&input)?] {
        assert_eq!(batch.to_vec::<f32>()?, [12.0, 11.0, 22.0, 21.0]);
    }
    Ok(())
}

#[test]
fn the_parts_of_a_reversed_view_keep_their_elements() -> Result<()> {
    let reversed = reals(&[1.0, 2.0, 3.0, 4.0])?.flip(0)?;
    let parts = reversed.split(2, 0)?;
    assert_eq!((&parts[0] * 10 + &parts[1])?.to_vec::<f32>()?, [42.0, 31.0]);
    assert_eq!(reversed.roll(1, 0)?.to_vec::<f32>()?, [1.0, 4.0, 3.0, 2.0]);
    Ok(())
}

/// Checks the gradient of a function that is linear in `x` against its values at unit vectors.
fn assert_linear_gradient(function: impl Fn(&Array) -> Result<Array>, x: &Array) -> Result<()> {
    let total = |x: &Array| {
        let y = function(x)?.reshape(-1)?;
        (&y * ops::arange(0, y.dim(0)?, 1, y.dtype())?.cos())?.sum(..)
    };
    let (units, origin) = (ops::identity(x.size() as i32, x.dtype())?, total(&x.zeros_like()?)?);
    for (at, found) in (0..).zip(grad(total, x)?.to_vec::<f32>()?) {
        let expected: f32 = (total(&units.get(at)?.reshape(x.shape())?)? - &origin)?.item()?;
        assert!((found - expected).abs() < 2e-3, "element {at} is {found}, not {expected}");
    }
    Ok(())
}

fn wave(shape: &[i32]) -> Result<Array> {
    ops::arange(0, shape.iter().product::<i32>(), 1, Dtype::Float32)?.sin()?.reshape(shape)
}

#[test]
fn segmented_products_have_gradients_and_so_sorted_ones_have_second_derivatives() -> Result<()> {
    // Segments that overlap, are empty, and leave a position out.
    let segments = Array::from_slice(&[0, 2, 1, 4, 3, 3, 4, 2], [2, 2, 2])?;
    let (a, b) = (wave(&[2, 5])?, wave(&[5, 3])?);
    assert_linear_gradient(|a| ops::segmented_mm(a, &b, &segments), &a)?;
    assert_linear_gradient(|b| ops::segmented_mm(&a, b, &segments), &b)?;

    let (picks, experts) = (Array::from_slice(&[0, 0, 2], 3)?, wave(&[3, 2, 3])?);
    let options = GatherMmOptions::new().sorted_indices(true).rhs_indices(&picks);
    let by_experts =
        |x: &Array| grad(|experts| ops::gather_mm(x, experts, options.clone())?.sum(..), &experts);
    assert_linear_gradient(by_experts, &wave(&[3, 2, 2])?)
}

#[test]
fn gathered_products_have_gradients_for_any_sorted_indices_and_layout() -> Result<()> {
    let (picks, sorted) =
        (Array::from_slice(&[0, 0, 2], 3)?, GatherMmOptions::new().sorted_indices(true));
    let cases = [
        (wave(&[3, 2, 2])?, sorted.clone().lhs_indices(&picks)),
        (wave(&[3, 2, 2])?, sorted.clone().rhs_indices(&picks)),
        (wave(&[2, 2])?, sorted.rhs_indices(&picks)),
    ];
    let b = wave(&[3, 2, 3])?;
    for (a, options) in cases {
        assert_linear_gradient(|a| ops::gather_mm(a, &b, options.clone()), &a)?;
        assert_linear_gradient(|b| ops::gather_mm(&a, b, options.clone()), &b)?;
    }

    // Square, so that MLX's rule for transposed weights would fit.
    let format = Quantization::affine(32, 4)?;
    let (packed, scales, biases) = ops::quantize(&wave(&[3, 32, 32])?, format)?;
    let (x, options) =
        (wave(&[3, 1, 32])?, GatherQmmOptions::from(format).transpose(false).rhs_indices(&picks));
    assert_linear_gradient(
        |scales| ops::gather_qmm(&x, &packed, scales, biases.as_ref(), options.clone()),
        &scales,
    )
}
