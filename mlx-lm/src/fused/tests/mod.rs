//! The kernels against MLX's own operations. Where it can, the reference runs on the CPU in `f32`.

#[path = "../../../../tests/support/mod.rs"]
mod support;

mod attention;
mod decoding;
mod interpreter;
mod joined;
mod models;
mod products;

use anyhow::{Result, ensure};
use mlx_rs::prelude::*;
use mlx_rs::random::NormalOptions;

/// Whether the kernels can run. If not, it says so.
fn has_kernels() -> bool {
    let enabled = mlx_rs::cuda::is_enabled();
    if !enabled {
        support::skip_without_gpu("it needs a CUDA GPU");
    }
    enabled
}

/// Seeded random arrays of one type.
struct Samples {
    dtype: Dtype,
    seed: u64,
}

impl Samples {
    fn new(dtype: Dtype) -> Self {
        Self { dtype, seed: 0 }
    }

    fn normal(&mut self, shape: &[i32], deviation: f64) -> mlx_rs::Result<Array> {
        self.seed += 1;
        let key = random::key(self.seed)?;
        (random::normal(shape, NormalOptions::new().key(&key))? * deviation)?.astype(self.dtype)
    }
}

fn wide(array: &Array) -> mlx_rs::Result<Array> {
    array.astype(Dtype::Float32)
}

/// Checks that no element is further from `expected` than `roundings` roundings of the largest.
fn check(what: &str, actual: &Array, expected: &Array, roundings: f32) -> Result<()> {
    ensure!(actual.shape() == expected.shape(), "{what}: the shape is {:?}", actual.shape());
    let rounding = match actual.dtype() {
        Dtype::Bfloat16 => 2f32.powi(-8),
        Dtype::Float16 => 2f32.powi(-11),
        // Here the order of a sum matters more than the rounding of its result.
        _ => 1e-5,
    };
    let (actual, expected) = (wide(actual)?.to_vec::<f32>()?, wide(expected)?.to_vec::<f32>()?);
    let largest = expected.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    ensure!(largest > 0.0, "{what}: the reference is all zeros");
    for (i, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        let is_close = (actual - expected).abs() <= roundings * rounding * largest;
        ensure!(
            is_close,
            "{what}: element {i} is {actual}, not {expected}; the largest is {largest}"
        );
    }
    Ok(())
}
