//! Loads the checkpoint at the given path, and prints the seconds that took.
//!
//! `scripts/bench/loading.py` runs it beside its peers.

mod support;

use std::env;
use std::time::Instant;

use anyhow::Context;
use mlx_rs::io::load_weights;
use mlx_rs::{Array, eval};

fn main() -> anyhow::Result<()> {
    support::require_release_build()?;
    let path = env::args().skip(1).find(|word| word != "--bench");
    let path = path.context("usage: cargo bench --bench loading -- PATH")?;
    // Starting MLX is left out, as importing it is for Python.
    Array::scalar(0)?.eval()?;

    let start = Instant::now();
    let weights = load_weights(path, ())?;
    eval(&weights)?;
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}
