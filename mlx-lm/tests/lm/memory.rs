//! Freed buffers are given back as a model runs, however large MLX's cache may grow.

use mlx_lm::lora::{self, Dataset, TrainOptions};
use mlx_rs::{Array, Result, backend, memory};

use crate::fixtures::{exactly, model, prompt, tokenizer};
use crate::support::{isolated, skip};

const LITTER_BYTES: usize = 64 << 20;

/// Runs `body` with a cache as large as Metal's.
fn with_large_cache(body: impl FnOnce() -> Result<()>) {
    if backend::has_cuda() {
        return skip("CUDA gives up freed buffers by itself");
    }
    isolated(|| Ok(memory::set_cache_limit(1 << 32).and_then(|_| body())?));
}

/// Whether `work` gives back a buffer that was freed before it.
fn releases<T>(work: impl FnOnce() -> T) -> Result<bool> {
    drop(Array::from_slice(&vec![0u8; LITTER_BYTES], [LITTER_BYTES])?);
    assert!(memory::cached()? >= LITTER_BYTES);
    work();
    Ok(memory::cached()? < LITTER_BYTES)
}

#[test]
fn generation_releases_after_the_prompt_and_then_every_256_tokens() {
    with_large_cache(|| {
        let model = model("llama3");
        let mut tokens = model.generate(&prompt(), exactly(600))?;
        let mut take = |count| tokens.by_ref().take(count).for_each(|token| _ = token.unwrap());
        assert!(releases(|| take(1))?);
        for _ in 0..2 {
            assert!(!releases(|| take(255))?);
            assert!(releases(|| take(1))?);
        }
        Ok(())
    });
}

#[test]
fn training_releases_after_each_step() {
    with_large_cache(|| {
        let mut model = model("llama3");
        let data = Dataset::parse(r#"{"text": "The baker bakes."}"#, &tokenizer("llama3"))?;
        let mut training = lora::train(&mut model, &data, TrainOptions::new().steps(2))?;
        for _ in 0..2 {
            assert!(releases(|| training.next().unwrap().unwrap())?);
        }
        Ok(())
    });
}
