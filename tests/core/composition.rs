//! Transforms inside transforms. `tests/programs` searches further, with random stacks.

use mlx_rs::nn::{MaxPool1d, PoolOptions};
use mlx_rs::ops::ConvOptions;
use mlx_rs::prelude::*;
use mlx_rs::transforms::{
    CustomFunction, VmapOptions, checkpoint, export_function, import_function, jvp, vjp,
};

use crate::reference::floats;
use crate::support::{assert_error, has_mlx};

fn scalar(value: f32) -> Array {
    Array::scalar(value).unwrap()
}

#[test]
fn printing_an_inner_gradient_leaves_the_outer_one() -> Result<()> {
    let printed = |x: &Array| {
        let slope = grad(|x| x.power(3), x)?;
        assert!(slope.to_string().contains("12"));
        Ok(slope)
    };
    assert_eq!(grad(printed, &scalar(2.0))?.item::<f32>()?, 12.0);
    Ok(())
}

#[test]
fn inner_gradients_may_capture_each_other_s_arguments() -> Result<()> {
    let u = |x: &Array, t: &Array| (x * t)?.square();
    let residual = |(x, t): &(Array, Array)| grad(|x| u(x, t), x)? + grad(|t| u(x, t), t)?;
    let (by_x, by_t) = grad(residual, &(scalar(2.0), scalar(3.0)))?;
    assert_eq!((by_x.item::<f32>()?, by_t.item::<f32>()?), (42.0, 32.0));
    Ok(())
}

#[test]
fn mapped_weights_keep_their_groups_in_a_gradient() -> Result<()> {
    let (x, cotangent) =
        (ops::ones([1, 1, 2], Dtype::Float32)?, floats(&[1.0, 10.0]).reshape([1, 1, 2])?);
    let by_input =
        |w: &Array| Ok(vjp(|x| ops::conv1d(x, w, ConvOptions::new().groups(2)), &x, &cotangent)?.1);
    let each = vmap(by_input, &floats(&[1.0, 2.0, 3.0, 4.0]).reshape([2, 2, 1, 1])?, ())?;
    assert_eq!(each.to_vec::<f32>()?, [1.0, 20.0, 3.0, 40.0]);
    Ok(())
}

#[test]
fn a_transposed_convolution_has_a_mixed_second_derivative() -> Result<()> {
    if !has_mlx("0.32.4") {
        return Ok(());
    }
    let w = ops::ones([1, 1, 1, 1], Dtype::Float32)?;
    let by_weight =
        |x: &Array| grad(|w| ops::conv_transpose2d(x, w, ())?.square()?.sum(..), &w)?.sum(..);
    let mixed = grad(by_weight, &floats(&[1.0, 2.0, 3.0, 4.0]).reshape([1, 2, 2, 1])?)?;
    assert_eq!(mixed.to_vec::<f32>()?, [4.0, 8.0, 12.0, 16.0]);
    Ok(())
}

#[test]
fn derivatives_hold_at_zeros_and_far_out() -> Result<()> {
    let slope =
        |function: &dyn Fn(&Array) -> Result<Array>, x: &Array| grad(|x| function(x)?.sum(..), x);
    let x = floats(&[2.0, 0.0, 3.0]);
    // The running products are a, ab and abc.
    let products = |x: &Array| x.cumprod(0, ());
    assert_eq!(slope(&products, &x)?.to_vec::<f32>()?, [1.0, 8.0, 0.0]);
    assert_eq!(slope(&|x| slope(&products, x), &x)?.to_vec::<f32>()?, [4.0, 6.0, 2.0]);
    assert_eq!(slope(&|x| x.power(0), &x)?.to_vec::<f32>()?, [0.0; 3]);
    assert_eq!(slope(&|x| ops::full([2, 3], x, x.dtype()), &x)?.to_vec::<f32>()?, [2.0; 3]);
    assert_eq!(
        slope(&|x| x.astype(Dtype::Int32)?.astype(x.dtype()), &x)?.to_vec::<f32>()?,
        [0.0; 3]
    );
    let guarded = |x: &Array| ops::select(&x.greater(0)?, x.log(), 0);
    assert_eq!(jvp(guarded, &x, &x.ones_like()?)?.1.to_vec::<f32>()?, [0.5, 0.0, 1.0 / 3.0]);
    assert_eq!(slope(&|x| slope(&Array::tanh, x), &scalar(100.0))?.item::<f32>()?, 0.0);
    let large = scalar(512.0).astype(Dtype::Float16)?;
    assert_eq!(slope(&|x| 512.0 / x, &large)?.item::<f16>()?.to_f32(), -1.0 / 512.0);
    Ok(())
}

#[test]
fn a_custom_rule_holds_after_vmap() -> Result<()> {
    let scaled = CustomFunction::new(|(x, w): &(Array, Array)| (x * w)?.floor())
        .vjp(|(x, w), cotangent, _| Ok(((cotangent * w)?, (cotangent * x)?)))
        .jvp(|(x, w), (dx, dw)| (dx * w)? + (x * dw));
    let options = VmapOptions::new().in_axes([Some(0), None]);
    let mapped = |both: &(Array, Array)| vmap(|both| scaled.call(both), both, options.clone());
    let both = (floats(&[1.5, 2.5]), scalar(3.0));
    let (by_x, by_w) = grad(|both| mapped(both)?.sum(..), &both)?;
    assert_eq!((by_x.to_vec::<f32>()?, by_w.item::<f32>()?), (vec![3.0, 3.0], 4.0));
    assert_eq!(jvp(mapped, &both, &both)?.1.to_vec::<f32>()?, [9.0, 15.0]);
    Ok(())
}

#[test]
fn a_checkpoint_that_captures_a_mapped_array_has_a_value_but_no_gradient() -> Result<()> {
    let scaled = |x: &Array| {
        let captured = x.clone();
        checkpoint(move |x| x * &captured, x)
    };
    let x = floats(&[2.0, 3.0]);
    assert_eq!(vmap(scaled, &x, ())?.to_vec::<f32>()?, [4.0, 9.0]);
    let gradient = grad(|x| vmap(scaled, x, ())?.sum(..), &x);
    assert_error(gradient.and_then(|gradient| eval(&gradient)), &["placeholder", "captured"]);
    Ok(())
}

#[test]
fn comparisons_and_quotients_are_mapped_on_either_side() -> Result<()> {
    let (shared, mapped) =
        (floats(&[1.0, f32::NAN]), floats(&[1.0, f32::NAN, 2.0, 4.0]).reshape([2, 2])?);
    let differs = vmap(|row| shared.not_equal(row), &mapped, ())?;
    assert_eq!(differs.to_vec::<bool>()?, [false, true, true, true]);
    let same = vmap(
        |row| row.array_equal(&shared, ops::EqualOptions::new().equal_nan(true)),
        &mapped,
        (),
    )?;
    assert_eq!(same.to_vec::<bool>()?, [true, false]);
    let (quotients, rests) = vmap(|x| x.divmod(4), &Array::from_slice(&[7, 9], 2)?, ())?;
    assert_eq!((quotients.to_vec::<i32>()?, rests.to_vec::<i32>()?), (vec![1, 2], vec![3, 1]));
    Ok(())
}

#[test]
fn pooling_and_checkpoints_are_exported_and_the_import_can_be_mapped() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("pool.mlxfn");
    let pool = MaxPool1d::new(3, PoolOptions::new().stride(1))?;
    let function =
        |x: &Array| checkpoint(Array::square, &pool.forward(&x.flip(0)?.reshape([1, 4, 1])?)?);
    let x = floats(&[1.0, 2.0, 0.0, 5.0]);
    export_function(&path, function, std::slice::from_ref(&x), ())?;
    // SAFETY: the file has just been written, and is not shapeless.
    let imported = unsafe { import_function(&path) }?;
    let call = |x: &Array| Ok(imported.call(x)?.remove(0));
    // Twice, since MLX's own rules would change the imported function.
    for _ in 0..2 {
        let each = vmap(call, &ops::stack([&x, &x.flip(0)?], 0)?, ())?;
        assert_eq!(each.to_vec::<f32>()?, [25.0, 4.0, 4.0, 25.0]);
    }
    assert_eq!(grad(|x| call(x)?.sum(..), &x)?.to_vec::<f32>()?, [0.0, 4.0, 0.0, 10.0]);
    Ok(())
}

#[test]
fn compiled_functions_keep_their_constants_apart() -> Result<()> {
    let line = |slope: f32, start: f32| {
        compile(|x: &Array| (x * slope)? + start).call(&floats(&[1.0, 2.0]))
    };
    assert_eq!(line(2.0, 10.0)?.to_vec::<f32>()?, [12.0, 14.0]);
    assert_eq!(line(21.0, 0.0)?.to_vec::<f32>()?, [21.0, 42.0]);

    let twice = compile(|x: &Array| (x.unstack(0)?[1].exp()? * 0)? + &x.unstack(0)?[0]);
    assert_eq!(twice.call(&floats(&[1.0, 2.0]))?.item::<f32>()?, 1.0);
    if !has_mlx("0.32.4") {
        return Ok(());
    }
    let distance = compile(|x: &Array| (x - 16_777_215.0)?.abs());
    assert_eq!(distance.call(&floats(&[16_777_215.0]))?.to_vec::<f32>()?, [0.0]);
    let (value, slope) = compile(|x: &Array| value_and_grad(|x| x + 1, x)).call(&scalar(2.0))?;
    assert_eq!((value.item::<f32>()?, slope.item::<f32>()?), (3.0, 1.0));

    let inverse = |spectrum: &Array, n| fft::irfft(spectrum, fft::FftOptions::new().n(n));
    let both = compile(|spectrum: &Array| {
        Ok(((inverse(spectrum, 4)? * 4)?, (inverse(spectrum, 5)? * 5)?))
    });
    let (even, odd) = both.call(&floats(&[1.0, 0.0, 0.0]))?;
    assert_eq!(
        (even.round(4)?.to_vec::<f32>()?, odd.round(4)?.to_vec::<f32>()?),
        (vec![1.0; 4], vec![1.0; 5])
    );
    Ok(())
}
