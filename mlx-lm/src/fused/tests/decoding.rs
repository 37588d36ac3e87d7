//! Whole fused passes against the plain decoder, which runs on the CPU in `f32`.

use anyhow::{Context, Result, ensure};
use mlx_rs::nn::lora;
use mlx_rs::prelude::*;
use mlx_rs::{cpu, tree};
use serde_json::{Value, json};

use super::models::{VOCABULARY, for_each_model, model, model_in};
use super::{check, has_kernels};
use crate::fused::{CudaPlan, FusedStep};
use crate::{Cache, GenerateOptions, Model};

fn has_cpu_kernels() -> bool {
    cpu::kernels() != cpu::Kernels::Stock
}

/// Each row's next `count` tokens. Another `seed` gives others.
fn tokens(cache: &Cache, rows: usize, count: usize, seed: u32) -> mlx_rs::Result<Array> {
    let token = |at: usize| ((cache.len() + at % count) * 37 + at / count * 101) as u32;
    let tokens = Vec::from_iter((0..rows * count).map(|at| (token(at) + seed) % VOCABULARY));
    Array::from_slice(&tokens, [rows, count])
}

/// Takes passes of `counts` tokens in rows with this much padding.
fn follows(model: &Model, padding: &[i32], counts: &[usize], roundings: f32) -> Result<()> {
    let start = |model: &Model| {
        let mut cache = model.new_cache();
        cache.padding = if padding == [0] { Vec::new() } else { padding.to_vec() };
        cache
    };
    let (rows, mut expected) = (padding.len(), Vec::new());
    Device::cpu().scope(|| {
        let widen = |leaf: &Array| {
            leaf.astype(if leaf.dtype().is_float() { Dtype::Float32 } else { leaf.dtype() })
        };
        let wide = tree::map(model, widen)?;
        let mut cache = start(&wide);
        for &count in counts.iter().chain(&[1]) {
            expected.push(wide.next_logits(&tokens(&cache, rows, count, 0)?, &mut cache)?);
            eval(&expected.last().cloned())?;
        }
        Ok::<_, Error>(())
    })?;

    let (mut step, mut cache) = (FusedStep::new(model), start(model));
    for (index, (&count, expected)) in counts.iter().zip(&expected).enumerate() {
        // A step that is taken on a clone, with other tokens, must leave no trace.
        let branch = (index % 7 == 3).then(|| cache.clone());
        let (actual, is_fused) = step.next_logits(&tokens(&cache, rows, count, 0)?, &mut cache)?;
        ensure!(is_fused || (count > 1 && !mlx_rs::cuda::is_enabled()), "the model is refused");
        actual.eval()?;
        if let Some(mut branch) = branch {
            step.next_logits(&tokens(&branch, rows, 1, 1)?, &mut branch)?.0.eval()?;
        }
        check(
            &format!("the logits of {rows} rows at {}", cache.len()),
            &actual,
            expected,
            roundings,
        )?;
    }
    // The plain decoder takes over from the fused one.
    let actual = model.next_logits(&tokens(&cache, rows, 1, 0)?, &mut cache)?;
    check("the logits afterwards", &actual, &expected[counts.len()], roundings)
}

/// One row goes on until its buffers have been replaced, and it is split among blocks.
fn matches_on_cuda(settings: Value) -> Result<()> {
    if !has_kernels() {
        return Ok(());
    }
    for (dtype, roundings) in
        [(Dtype::Float32, 20.0), (Dtype::Bfloat16, 24.0), (Dtype::Float16, 24.0)]
    {
        let mut settings = settings.clone();
        // In 16 bits, rounding would make a router choose other experts, unless it takes them all.
        if dtype != Dtype::Float32 && settings.get("num_experts").is_some() {
            settings["num_experts"] = settings["num_experts_per_tok"].clone();
        }
        let model = model_in(dtype, settings)?;
        let counts = [&[1, 1, 70, 5, 20, 154][..], &[1; 12], &[300, 1, 1, 1, 3]].concat();
        follows(&model, &[0], &counts, roundings).context(dtype)?;
        follows(&model, &[0, 21, 1], &[30, 1, 1, 1, 2], roundings).context(dtype)?;
    }
    Ok(())
}

mod on_cuda {
    use super::*;

    for_each_model!(matches_on_cuda);
}

/// It runs until the recent positions have been stored several times and the buffers replaced.
fn matches_on_the_cpu(settings: Value) -> Result<()> {
    if !has_cpu_kernels() {
        super::support::skip("it needs our CPU kernels");
        return Ok(());
    }
    Device::cpu()
        .scope(|| follows(&model(settings)?, &[0], &[&[120][..], &[1; 210]].concat(), 20.0))
}

mod on_the_cpu {
    use super::*;

    for_each_model!(matches_on_the_cpu: llama mistral qwen2 qwen3);
}

#[test]
fn generation_counts_its_fused_steps() -> Result<()> {
    let model = model(json!({"model_type": "llama"}))?;
    let fused_steps = |prompts: &[[u32; 3]]| -> Result<usize> {
        let options = GenerateOptions::new().max_tokens(5).ignore_eos(true);
        let mut batch = model.generate_batch(prompts, options)?;
        batch.try_for_each(|step| step.map(drop))?;
        Ok(batch.summaries()[0].fused_steps())
    };
    let on_cpu = if has_cpu_kernels() { 4 } else { 0 };
    assert_eq!(Device::cpu().scope(|| fused_steps(&[[1, 2, 3]]))?, on_cpu);
    assert_eq!(Device::cpu().scope(|| fused_steps(&[[1, 2, 3], [4, 5, 6]]))?, 0);
    if has_kernels() {
        assert_eq!(fused_steps(&[[1, 2, 3]])?, 4);
        assert_eq!(fused_steps(&[[1, 2, 3], [4, 5, 6]])?, 4);
    }
    Ok(())
}

#[test]
fn an_adapter_or_a_weight_of_another_type_or_shape_needs_the_plain_decoder() -> Result<()> {
    let llama = model(json!({"model_type": "llama"}))?;
    assert!(CudaPlan::for_any_device(&llama).is_some());
    let mut adapted = llama.clone();
    lora::attach(&mut adapted, |path| path.ends_with("layers.1.self_attn.v_proj"), ())?;
    assert!(CudaPlan::for_any_device(&adapted).is_none());

    let changes: [fn(&Array) -> mlx_rs::Result<Array>; 2] =
        [|leaf| leaf.astype(Dtype::Bfloat16), |leaf| leaf.get(8..)];
    for (path, _) in tree::flatten(&llama) {
        for change in changes {
            let mut changed = llama.clone();
            tree::for_each_mut(&mut changed, |mut leaf| {
                if leaf.path() == path {
                    leaf.set(change(leaf.array())?);
                }
                Ok(())
            })?;
            assert!(CudaPlan::for_any_device(&changed).is_none(), "{path}");
        }
    }
    Ok(())
}
