//! The norms, RoPE, attention and dequantization are single nodes here, which MLX's CPU back end
//! never sees otherwise. Every transform has to cope with them.

use anyhow::Result;
use fastrand::Rng;
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;
use mlx_rs::transforms::{export_function, graph_to_text};

use crate::check::{Truth, expect, values_of, with_our_kernels};
use crate::sample::Sample;

const FUSED: [&str; 4] = ["RMSNorm", "LayerNorm", "RoPE", "ScaledDotProductAttention"];

fn block(x: &Array) -> mlx_rs::Result<Array> {
    let q = fast::rope(&fast::rms_norm(x, None, 1e-5)?, 8, 3, ())?;
    let k = fast::layer_norm(x, None, None, 1e-5)?;
    let mask = ops::tri(5, ())?.astype(Dtype::Bool)?;
    fast::scaled_dot_product_attention(&q, &k, x, 0.3, &mask)
}

fn input(shape: &[usize]) -> Result<Array> {
    Ok(Sample::plain(&mut Rng::with_seed(1), shape, Dtype::Float32)?.array)
}

fn expect_near(found: &Array, expected: &Array, slack: f64) -> Result<()> {
    let truths = values_of(expected)?.into_iter().map(|value| Truth { value, slack });
    expect(found, Dtype::Float32, truths)
}

#[test]
fn each_layer_is_one_node() -> Result<()> {
    with_our_kernels(|| {
        let graph = graph_to_text(&block(&input(&[1, 2, 5, 8])?)?, &[])?;
        assert!(FUSED.iter().all(|name| graph.contains(name)), "{graph}");
        Ok(())
    })
}

#[test]
fn gradients_match_finite_differences_even_after_compiling() -> Result<()> {
    with_our_kernels(|| {
        let x = input(&[1, 2, 5, 8])?;
        let direction = x.flip(..)?;
        let loss = compile(|x: &Array| block(x)?.sum(..));
        let at = |step: f64| loss.call(&(&x + (&direction * step)?)?);
        let slope = ((at(0.005)? - at(-0.005)?)? / 0.01)?;
        let gradient = grad(|x| loss.call(x), &x)?;
        expect_near(&(gradient * direction)?.sum(..)?, &slope, 0.01)
    })
}

#[test]
fn vmap_matches_a_loop() -> Result<()> {
    with_our_kernels(|| {
        let x = input(&[3, 1, 2, 5, 8])?;
        let looped: mlx_rs::Result<Vec<_>> = x.unstack(0)?.iter().map(block).collect();
        expect_near(&vmap(block, &x, ())?, &ops::stack(looped?, 0)?, 1e-5)?;

        let format = Quantization::affine(32, 4)?;
        let (packed, scales, biases) = ops::quantize(&input(&[3, 2, 64])?, format)?;
        let parts = (packed, scales, biases);
        let decode = |(w, s, b): &(Array, Array, Option<Array>)| ops::dequantize(w, s, b, format);
        expect_near(&vmap(decode, &parts, ())?, &decode(&parts)?, 1e-5)
    })
}

#[test]
fn an_exported_graph_needs_none_of_our_kernels() -> Result<()> {
    with_our_kernels(|| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("block.mlxfn");
        export_function(&path, block, &[input(&[1, 2, 5, 8])?], ())?;
        let text = String::from_utf8_lossy(&std::fs::read(path)?).into_owned();
        assert!(text.contains("Softmax") && !FUSED.iter().any(|name| text.contains(name)));
        Ok(())
    })
}

#[test]
fn f64_and_empty_arrays_keep_the_simple_graph() -> Result<()> {
    with_our_kernels(|| {
        let x = input(&[1, 2, 5, 8])?;
        let double = block(&x.astype(Dtype::Float64)?)?;
        expect_near(&block(&x)?, &double.astype(Dtype::Float32)?, 1e-5)?;
        assert!(block(&input(&[0, 2, 5, 8])?)?.to_vec::<f32>()?.is_empty());
        Ok(())
    })
}
