//! Our x86-64 kernels against the same mathematics in `f64`.

#[path = "../support/mod.rs"]
mod support;

mod attention;
mod chains;
mod check;
mod convolution;
mod decoder_block;
mod delta_rule;
mod elementwise;
mod fusion;
mod layers;
mod movement;
mod products;
mod quantized;
mod reductions;
mod sample;
mod small_floats;
mod summation;
mod threads;
mod tiers;
