//! Our x86-64 kernels against the same mathematics in `f64`.

#[path = "../support/mod.rs"]
mod support;

mod attention;
mod check;
mod elementwise;
mod fusion;
mod layers;
mod products;
mod quantized;
mod reductions;
mod sample;
mod summation;
mod threads;
mod tiers;
