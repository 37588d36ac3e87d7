//! What the benchmarks share.

#![allow(dead_code, reason = "no benchmark uses all of it")]

pub fn require_release_build() -> anyhow::Result<()> {
    anyhow::ensure!(!cfg!(debug_assertions), "this is a debug build; run it with `cargo bench`");
    Ok(())
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
