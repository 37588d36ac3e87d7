//! What published checkpoints do that their architecture does not promise.

use mlx_lm::{GenerateOptions, LoadOptions, Model, PerplexityOptions, Source, perplexity};
use mlx_rs::io::{self, Weights};
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, tree};
use serde_json::json;

use crate::fixtures::{
    Copy, assert_verifies, exactly, generate, ids, json, load, model, path, prompt, reference,
    reference_tokens, tight, tokenizer,
};
use crate::support::assert_error;

/// A copy of a model that computes the same in `f32`, but whose feed-forward layers overflow `f16`.
pub fn overflowing(name: &str) -> Copy {
    Copy::of(name).edit_weights(|weights| {
        for (layer, factor) in [("up_proj", 32768.0), ("down_proj", 1.0 / 32768.0)] {
            let weight = weights.get_mut(&format!("model.layers.1.mlp.{layer}.weight")).unwrap();
            *weight = (&*weight * factor).unwrap();
        }
    })
}

pub fn in_f16(folder: &Copy) -> Result<Model> {
    Model::load(&Source::open(folder)?, LoadOptions::new().dtype(Dtype::Float16))
}

#[test]
fn an_overflow_in_f16_is_computed_again_in_f32() -> Result<()> {
    for name in ["llama3", "gemma3"] {
        let model = in_f16(&overflowing(name))?;
        let logits = model.forward(&reference(name, "input_ids"), None)?;
        assert!(!logits.isfinite()?.all(..)?.item::<bool>()?, "{name} does not overflow");

        let mut cache = model.new_cache();
        let mut tokens = model.generate_cached(&prompt(), &mut cache, exactly(8))?;
        let taken = tokens.by_ref().collect::<Result<Vec<_>>>()?;
        assert_eq!(taken, reference_tokens(name, "greedy_tokens")[..8], "{name}");
        assert!(tokens.summary().is_widened());
        drop(tokens);
        // The next turn goes on from the wide cache.
        let mut tokens = model.generate_cached(&prompt(), &mut cache, exactly(1))?;
        assert_eq!(tokens.next().unwrap()?, taken[0]);
        assert_eq!(tokens.summary().cached_tokens(), 23);

        let prompts = [1, 9].map(|length| prompt()[..length].to_vec());
        let steps = model.generate_batch(&prompts, exactly(6))?.collect::<Result<Vec<_>>>()?;
        for row in 0..2 {
            let expected = ids(&json("continuations.json")[name]["of_prefixes"][row]);
            assert_eq!(Vec::from_iter(steps.iter().filter_map(|step| step[row])), expected[..6]);
        }
    }
    Ok(())
}

#[test]
fn quantized_weights_with_f16_scales_are_widened_too() -> Result<()> {
    let (folder, half) = (tempfile::tempdir()?, LoadOptions::new().dtype(Dtype::Float16));
    let (original, format) = (overflowing("llama3"), ops::Quantization::affine(32, 8)?);
    mlx_lm::quantize(&Source::open(&original)?, &folder, format, half)?;
    let model = Model::load(&Source::open(&folder)?, ())?;
    let mut tokens = model.generate(&prompt(), exactly(8))?;
    let taken = tokens.by_ref().collect::<Result<Vec<_>>>()?;
    assert!(tokens.summary().is_widened());
    assert_eq!(taken, generate(&load(&folder)?, &prompt(), exactly(8)));
    Ok(())
}

#[test]
fn an_overflow_changes_neither_a_seeded_sample_nor_the_perplexity() -> Result<()> {
    let (plain, widened) = (model("llama3"), in_f16(&overflowing("llama3"))?);
    let sample = |model| generate(model, &prompt()[..1], exactly(12).temperature(0.5).seed(1));
    assert_eq!(sample(&widened), sample(&plain));

    let text = std::fs::read_to_string(path("passage.txt"))?;
    let score =
        |model| perplexity(model, &tokenizer("llama3"), &text, PerplexityOptions::new().chunk(64));
    assert!((score(&widened)?.value() / score(&plain)?.value() - 1.0).abs() < 0.02);
    Ok(())
}

#[test]
fn logits_that_are_not_finite_are_an_error() -> Result<()> {
    let damaged = Copy::of("llama3").edit_weights(|weights| {
        weights.get_mut("model.norm.weight").unwrap().set(3, f32::NAN).unwrap();
    });
    for model in [load(&damaged)?, in_f16(&damaged)?] {
        for options in [exactly(4), GenerateOptions::new().top_k(5)] {
            let mut tokens = model.generate(&prompt(), options)?;
            assert_error(tokens.next().unwrap(), &["not finite"]);
            assert!(tokens.next().is_none());
        }
        let (text, options) = ("The ships arrived. ".repeat(9), PerplexityOptions::new().chunk(8));
        assert_error(perplexity(&model, &tokenizer("llama3"), &text, options), &["not finite"]);
    }
    Ok(())
}

#[test]
fn keys_that_transformers_ignores_are_accepted() -> Result<()> {
    let folder = Copy::of("qwen3").edit_json("config.json", |config| {
        config["rope_parameters"]["attn_factor"] = json!(0.878);
        config["dual_chunk_attention_config"] = json!({ "chunk_size": 262144, "local_size": 8192 });
    });
    assert_verifies(&load(folder)?, "qwen3");
    Ok(())
}

#[test]
fn a_gemmas_own_head_is_used_although_it_is_tied() -> Result<()> {
    let with_head = |order: fn(&Array) -> Result<Array>| {
        Copy::of("gemma3").edit_weights(|weights| {
            let head = order(&weights["model.embed_tokens.weight"]).unwrap();
            weights.insert("lm_head.weight".into(), head);
        })
    };
    let has_head =
        |model: &Model| Weights::from_iter(tree::flatten(model)).contains_key("lm_head.weight");
    assert!(!has_head(&load(with_head(|table| Ok(table.clone())))?));

    // With the head's rows reversed, so are the logits, also after quantizing.
    let (reversed, quantized) = (with_head(|table| table.flip(0)), tempfile::tempdir()?);
    let last = |model: Model| model.forward(&reference("gemma3", "input_ids"), None)?.get((.., -1));
    let expected = reference("gemma3", "last_logits").flip(1)?;
    assert_close!(last(load(&reversed)?)?, expected, tight());
    mlx_lm::quantize(&Source::open(&reversed)?, &quantized, ops::Quantization::affine(32, 8)?, ())?;
    assert_close!(
        last(load(&quantized)?)?,
        expected,
        tight().min_cosine(0.998).max_relative_l2(0.06)
    );
    Ok(())
}

#[test]
fn a_cache_is_read_again_after_the_weights_change() -> Result<()> {
    let mut weights =
        io::load_weights(path("llama3"), io::LoadOptions::new().dtype(Dtype::Float32))?;
    let (mut model, right) = (model("llama3"), weights.clone());
    let keys = weights.get_mut("model.layers.0.self_attn.v_proj.weight").unwrap();
    *keys = (-&*keys)?;
    nn::load(&mut model, weights, ())?;
    let mut cache = model.new_cache();
    model
        .generate_cached(&prompt(), &mut cache, exactly(2))?
        .try_for_each(|token| token.map(drop))?;

    nn::load(&mut model, right, ())?;
    for cached in [0, 23] {
        let mut tokens = model.generate_cached(&prompt(), &mut cache, exactly(24))?;
        let taken = tokens.by_ref().collect::<Result<Vec<_>>>()?;
        assert_eq!(taken, reference_tokens("llama3", "greedy_tokens"));
        assert_eq!(tokens.summary().cached_tokens(), cached);
    }
    Ok(())
}
