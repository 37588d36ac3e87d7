use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use mlx_rs::ErrorKind;
use mlx_rs::prelude::*;
use mlx_rs::transforms::{CompileMode, VmapOptions, graph_to_text, jvp, set_compile_mode, vjp};

use crate::reference::{Inputs, assert_recorded, floats, inputs, layer, loss};
use crate::support::assert_error;

#[test]
fn gradients_match_python() -> Result<()> {
    let inputs = inputs()?;
    let ((value, extra), gradient) = value_and_grad(|i| Ok((loss(i)?, layer(i)?)), &inputs)?;
    assert_recorded(&value, "loss");
    assert_recorded(&extra, "layer");
    assert_recorded(&gradient.w, "grad_w");
    assert_recorded(&grad(loss, &inputs)?.x, "grad_x");
    Ok(())
}

#[test]
fn jacobian_products_match_python() -> Result<()> {
    let inputs = inputs()?;
    let cotangent = Array::from_slice(&(0..12u8).map(f32::from).collect::<Vec<_>>(), [4, 3])?;
    assert_recorded(&vjp(layer, &inputs, &cotangent)?.1.w, "vjp_w");
    let tangent = Inputs { w: inputs.w.square()?, x: (&inputs.x + 1.0)? };
    assert_recorded(&jvp(layer, &inputs, &tangent)?.1, "jvp");
    assert_error(vjp(layer, &inputs, &inputs.w), &["cotangent", "[2, 3]", "[4, 3]"]);
    assert_error(jvp(Array::exp, &inputs.w, &inputs.x), &["tangent", "[4, 2]", "[2, 3]"]);
    Ok(())
}

#[test]
fn transforms_nest_in_any_order() -> Result<()> {
    let Inputs { w, x } = inputs()?;
    let by_w = |w: &Array, x: &Array| grad(|w| loss(&Inputs { w: w.clone(), x: x.clone() }), w);
    assert_recorded(&jvp(|w| by_w(w, &x), &w, &w.square()?)?.1, "hessian_w");

    let options = VmapOptions::new().in_axes([None, Some(-2)]).out_axes([-1]);
    let per_row = |pair: &(Array, Array)| vmap(|(w, row)| by_w(w, row), pair, options.clone());
    let pair = (w.clone(), x.clone());
    assert_recorded(&per_row(&pair)?, "per_row_grad");
    assert_recorded(&compile(per_row).call(&pair)?, "per_row_grad");

    let compiled = compile(loss);
    let mapped =
        |w: &Array| vmap(|row| compiled.call(&Inputs { w: w.clone(), x: row.clone() }), &x, ());
    assert_recorded(&grad(|w| mapped(w)?.sum(..), &w)?, "grad_w");
    Ok(())
}

#[test]
fn integer_inputs_get_zeros() -> Result<()> {
    let input = (floats(&[5.0, 6.0]), Array::from_slice(&[1, 1], 2)?);
    let (by_values, by_ids) = grad(|(values, ids)| values.get(ids)?.sum(..), &input)?;
    assert_eq!((by_values.to_vec::<f32>()?, by_ids.to_vec::<i32>()?), (vec![0.0, 2.0], vec![0, 0]));
    let alone = grad(|ids| ids.astype(Dtype::Float32)?.sum(..), &input.1)?;
    assert_eq!(alone.to_vec::<i32>()?, [0, 0]);
    Ok(())
}

#[test]
fn each_output_keeps_its_own_cotangent() -> Result<()> {
    let outputs = |x: &Array| Ok([x.stop_gradient()?, x.clone(), x.clone()]);
    let cotangents = [floats(&[100.0]), floats(&[10.0]), floats(&[1.0])];
    assert_eq!(vjp(outputs, &floats(&[0.0]), &cotangents)?.1.item::<f32>()?, 11.0);
    Ok(())
}

#[test]
fn values_can_be_read_under_grad_but_not_under_vmap() -> Result<()> {
    let branch = |x: &Array| if x.exp()?.item::<f32>()? > 1.0 { x.square() } else { -x };
    assert_eq!(grad(branch, &Array::scalar(3.0f32)?)?.item::<f32>()?, 6.0);
    assert_error(vmap(branch, &floats(&[3.0]), ()), &["vmap"]);
    Ok(())
}

#[test]
fn misuse_is_named() {
    let x = floats(&[1.0, 2.0]);
    assert_error(grad(Array::exp, &x), &["float32[2]", "scalar"]);
    assert_error(value_and_grad(|_| Ok(()), &x), &["no array"]);
    assert_error(vmap(Array::exp, &x, VmapOptions::new().in_axes([1])), &["in_axes", "axis 1"]);
    assert_error(vmap(Array::exp, &x, VmapOptions::new().out_axes([0, 0])), &["2 out_axes"]);
    assert_error(vmap(Array::exp, &x, VmapOptions::new().in_axes([None])), &["no input"]);
    assert_error(vmap(Array::exp, &floats(&[]), ()), &["empty"]);
    assert_error(vmap(|(a, b)| a + b, &(x, floats(&[1.0])), ()), &["2", "1"]);
}

#[test]
fn a_closure_s_error_or_panic_comes_out_unchanged() -> Result<()> {
    let x = Array::scalar(1.0f32)?;
    let error = grad(|x| grad(|_| Err(Error::other("100% mine %s")), x), &x).unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Other, "100% mine %s"));

    let panicking = || grad(|x| grad(|_| std::panic::panic_any(17u8), x), &x);
    let payload = catch_unwind(AssertUnwindSafe(panicking)).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&17u8));
    let after = thread::spawn(move || grad(Array::square, &x)?.item::<f32>());
    assert_eq!(after.join().unwrap()?, 2.0);
    Ok(())
}

fn chain(x: &Array, length: usize) -> Result<Array> {
    (0..length).try_fold(x.clone(), |x, _| -&x)
}

#[test]
fn deep_graphs_work_on_a_small_stack() -> Result<()> {
    let deep = || {
        let (one, deep) = (Array::scalar(1.0f32)?, |x: &Array| chain(x, 50_001));
        assert_eq!(grad(deep, &one)?.item::<f32>()?, -1.0);
        assert_eq!(jvp(deep, &one, &one)?.1.item::<f32>()?, -1.0);
        assert_eq!(vmap(deep, &floats(&[1.0, 2.0]), ())?.to_vec::<f32>()?, [-1.0, -2.0]);
        assert_eq!(compile(deep).call(&one)?.item::<f32>()?, -1.0);
        assert!(graph_to_text(&deep(&one)?, &[])?.lines().count() > 50_000);
        // The deepest that is allowed, in the transform with the largest frames.
        assert!(compile(|x| chain(x, 400_000)).call(&one)?.shape().is_empty());
        assert_error(compile(|x| chain(x, 400_001)).call(&one), &["400001", "too deep"]);
        assert_eq!(grad(|x| chain(x, 400_001), &one)?.item::<f32>()?, -1.0);
        Ok(())
    };
    // A process of its own, because it holds the lock for seconds.
    crate::support::isolated(|| {
        // Fusing does not recurse, and takes MLX a minute on a chain this long.
        set_compile_mode(CompileMode::NoFuse);
        thread::Builder::new().stack_size(2 << 20).spawn(deep)?.join().unwrap()
    });
    Ok(())
}
