//! What the benchmarks share.

pub fn require_release_build() -> anyhow::Result<()> {
    anyhow::ensure!(!cfg!(debug_assertions), "this is a debug build; run it with `cargo bench`");
    Ok(())
}
