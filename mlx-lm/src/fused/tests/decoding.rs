use anyhow::{Context, Result};
use mlx_rs::cpu;
use mlx_rs::nn::lora;
use mlx_rs::prelude::*;
use serde_json::{Value, json};

use super::{Samples, check, has_kernels};
use crate::fused::{FusedStep, steps};
use crate::{Config, GenerateOptions, Model};

const VOCABULARY: u32 = 301;

pub(super) fn model(mut settings: Value) -> Result<Model> {
    let sizes = json!({
        "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 192, "head_dim": 64,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
    });
    for (key, value) in sizes.as_object().into_iter().flatten() {
        settings[key] = value.clone();
    }
    let mut samples = Samples::new(Dtype::Float32);
    let weight =
        |_: &str, shape: &[i32]| samples.normal(shape, if shape.len() == 2 { 0.08 } else { 1.0 });
    Ok(Model::from_fn(&Config::from_json(&settings.to_string())?, weight)?)
}

fn token(position: u32) -> mlx_rs::Result<Array> {
    Array::from_slice(&[position * 37 % VOCABULARY], [1, 1])
}

/// It runs until the recent positions have been stored several times and the buffers replaced.
fn matches_the_plain_decoder(settings: Value) -> Result<()> {
    if has_cpu_kernels() {
        Device::cpu().scope(|| follows(&model(settings.clone())?))?;
    }
    if has_kernels() { follows(&model(settings)?) } else { Ok(()) }
}

fn has_cpu_kernels() -> bool {
    cpu::kernels() != cpu::Kernels::Stock
}

fn follows(model: &Model) -> Result<()> {
    let (mut step, mut cache) = (FusedStep::new(model), model.new_cache());
    // For several tokens at once, MLX would spend a minute compiling a quantized product.
    for position in 0..120 {
        model.next_logits(&token(position)?, &mut cache)?.eval()?;
    }
    let mut plain_cache = cache.clone();
    for position in 120..330 {
        // A step that is taken on a clone, with another token, must leave no trace.
        let mut branch = cache.clone();
        let actual =
            step.next_logits(&token(position)?, &mut cache)?.context("the model is refused")?;
        actual.eval()?;
        eval(&step.next_logits(&token(position + 1)?, &mut branch)?)?;
        let expected = model.next_logits(&token(position)?, &mut plain_cache)?;
        check(&format!("the logits at {position}"), &actual, &expected, 20.0)?;
    }
    // The plain decoder takes over from the fused one, as it does for a chat's next message.
    let token = token(330)?;
    let actual = model.next_logits(&token, &mut cache)?;
    check("the logits afterwards", &actual, &model.next_logits(&token, &mut plain_cache)?, 20.0)
}

#[test]
fn llama_with_scaled_rope_and_a_tied_head() -> Result<()> {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    });
    matches_the_plain_decoder(
        json!({"model_type": "llama", "rope_scaling": scaling, "tie_word_embeddings": true}),
    )
}

#[test]
fn mistral_with_a_short_window() -> Result<()> {
    matches_the_plain_decoder(json!({"model_type": "mistral", "sliding_window": 40}))
}

#[test]
fn qwen2_with_biases() -> Result<()> {
    matches_the_plain_decoder(json!({"model_type": "qwen2"}))
}

#[test]
fn qwen3_with_mixed_quantization() -> Result<()> {
    let quantization = json!({
        "group_size": 64, "bits": 4, "model.layers.1.mlp.down_proj": {"group_size": 32, "bits": 8},
        "lm_head": false,
    });
    matches_the_plain_decoder(json!({"model_type": "qwen3", "quantization": quantization}))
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
fn gemma_and_adapters_have_no_recipes() -> Result<()> {
    assert!(steps(&model(json!({"model_type": "gemma3_text"}))?).is_none());
    let mut llama = model(json!({"model_type": "llama"}))?;
    assert_eq!(steps(&llama).map(|steps| steps.products.len()), Some(9));
    lora::attach(&mut llama, |path| path.ends_with("layers.1.self_attn.v_proj"), ())?;
    assert!(steps(&llama).is_none());
    Ok(())
}
