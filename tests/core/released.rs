//! The exported functions and references that the first release wrote.
//!
//! scripts/fixtures/released has the functions, and the NumPy and PyTorch that say what they give.

use anyhow::Result;
use mlx_rs::assert_close;
use mlx_rs::compare::{CompareOptions, compare};
use mlx_rs::io::{self, Weights};
use mlx_rs::prelude::*;
use mlx_rs::transforms::{ImportedFunction, import_function};

use crate::support::data;

fn import(name: &str) -> mlx_rs::Result<ImportedFunction> {
    // SAFETY: the samples are whole, and the one that is shapeless takes any matrix.
    unsafe { import_function(data(&format!("released/{name}.mlxfn"))) }
}

fn recorded(case: &str, role: &str) -> Result<Weights> {
    let all = io::load_weights(data("released/values.safetensors"), ())?.into_iter();
    let prefix = format!("{case}/{role}.");
    Ok(all.filter_map(|(name, x)| Some((name.strip_prefix(&prefix)?.to_owned(), x))).collect())
}

fn within(error: f64) -> CompareOptions<'static> {
    CompareOptions::new().max_relative_l2(error)
}

/// The inputs and the outputs are each in the order of their names.
fn check(case: &str, error: f64) -> Result<()> {
    let (outputs, expected) = (import(case)?.call(&recorded(case, "in")?)?, recorded(case, "out")?);
    assert_eq!(outputs.len(), expected.len());
    let outputs = Weights::from_iter(expected.keys().cloned().zip(outputs));
    for (name, output) in &outputs {
        assert_eq!(output.dtype(), expected[name].dtype(), "{name}");
    }
    assert_close!(outputs, expected, within(error));
    Ok(())
}

macro_rules! functions {
    ($($case:ident within $error:literal;)+) => {$(
        #[test]
        fn $case() -> Result<()> {
            check(stringify!($case), $error)
        }
    )+};
}

functions! {
    experts within 1e-5;
    quantized within 1e-5;
    layers within 1e-5;
    half within 1e-2;
    fourier within 1e-5;
    elementwise within 1e-5;
    integers within 0.0;
    indexing within 0.0;
    shapes within 0.0;
    reductions within 1e-5;
    products within 1e-5;
    factorizations within 1e-5;
}

#[test]
fn each_example_shape_runs_with_the_captured_arrays() -> Result<()> {
    let (function, x) = (import("examples")?, &recorded("signatures", "in")?["x"]);
    let expected = &recorded("signatures", "out")?["layer"];
    assert_close!(function.call(x)?[0], expected, within(1e-5));
    assert_close!(function.call(&x.get(2..3)?)?[0], expected.get(2..3)?, within(1e-5));
    assert_close!(function.call(&x.get(3)?)?[0], expected.get(3)?, within(1e-5));
    assert!(function.call(&x.get(..2)?).is_err());
    Ok(())
}

#[test]
fn keywords_keep_their_names() -> Result<()> {
    let inputs = recorded("signatures", "in")?;
    let keywords = ["x", "bias", "w"].map(|name| (name, &inputs[name]));
    let outputs = import("keywords")?.call_with_keywords(&(), &keywords)?;
    assert_close!(outputs[0], recorded("signatures", "out")?["layer"], within(1e-5));
    Ok(())
}

#[test]
fn a_shapeless_function_takes_another_shape() -> Result<()> {
    let outputs = import("shapeless")?.call(&recorded("signatures", "in")?["x"])?;
    assert_close!(outputs[0], recorded("signatures", "out")?["centered"], within(1e-5));
    Ok(())
}

#[test]
fn saved_activations_keep_their_values_types_and_order() -> Result<()> {
    let halves = [0.0, 0.5, 1.0, 1.5, 2.0, 2.5].map(bf16::from_f32);
    let expected = [
        ("stem", Array::from_slice(&[0f32, 1.0, 2.0, 3.0, 4.0, 5.0], [2, 3])?),
        ("block.mlp", Array::from_slice(&[0f32, 3.0, 1.0, 4.0, 2.0, 5.0], [3, 2])?),
        ("block.mlp#2", Array::from_slice(&halves, [2, 3])?),
        ("head", Array::from_slice(&[3, 12], 2)?),
    ];
    // A map is in alphabetical order, so the report's can only come from the file.
    let sorted = Weights::from(expected.clone().map(|(name, array)| (name.to_owned(), array)));
    for format in ["safetensors", "gguf"] {
        let path = data(&format!("released/activations.{format}"));
        let report = compare(&path, &sorted, within(0.0))?;
        assert!(report.passed() && report.unchecked().is_empty(), "{report}");
        let order = report.tensors().iter().map(|tensor| tensor.name());
        assert!(order.eq(expected.iter().map(|(name, _)| *name)), "{report}");
        for (name, array) in io::load_weights(&path, ())? {
            assert_eq!(array.dtype(), sorted[&name].dtype(), "{name}");
        }
    }
    Ok(())
}
