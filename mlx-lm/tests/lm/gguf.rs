//! What llama.cpp infers from a GGUF header. scripts/fixtures/families/gguf_files.py records these.

use mlx_lm::{Config, Model, Source};
use mlx_rs::compare::CompareOptions;
use mlx_rs::io::{Checkpoint, SaveOptions, Value, Weights};
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, tree};
use tempfile::NamedTempFile;

use crate::fixtures::{assert_verifies, load, model, path, reference};
use crate::support::assert_error;

const QWEN: &str = "families/qwen3_moe.gguf";
const GEMMA: &str = "families/gemma3.gguf";

fn altered(name: &str, changes: &[(&str, Value)]) -> Result<NamedTempFile> {
    let (file, mut options) = (NamedTempFile::with_suffix(".gguf")?, SaveOptions::new());
    for (key, value) in changes {
        options = options.metadata(*key, value.clone());
    }
    Checkpoint::open(path(name), ())?.save(file.path(), options)?;
    Ok(file)
}

/// Checks the altered file against the reference whose name ends in `case`.
#[track_caller]
fn assert_matches(name: &str, changes: &[(&str, Value)], case: &str) {
    let model = altered(name, changes).and_then(load).unwrap();
    assert_verifies(&model, &format!("{name}{case}"));
}

#[test]
fn qwen3_with_experts_matches_pytorch_and_stays_packed() {
    let model = model(QWEN);
    assert_verifies(&model, QWEN);
    let weights = Weights::from_iter(tree::flatten(&model));
    let shape = |name| weights[&format!("model.layers.0.mlp.switch_mlp.{name}.weight")].shape();
    // Rows of 32 in Q5_0 and Q4_1, and of 64 in Q8_0.
    let shapes = ["gate_proj", "up_proj", "down_proj"].map(shape);
    assert_eq!(shapes, [[5, 64, 5], [5, 64, 4], [5, 32, 16]]);
}

#[test]
fn attn_factor_scales_queries_and_keys_and_yarn_attn_factor_does_not() {
    let unread = ("qwen3moe.rope.scaling.yarn_attn_factor", Value::from(0.75f32));
    let gain = ("qwen3moe.rope.scaling.attn_factor", Value::from(1.25f32));
    assert_matches(QWEN, std::slice::from_ref(&unread), "");
    assert_matches(QWEN, std::slice::from_ref(&gain), "-gain");
    assert_matches(QWEN, &[gain, unread], "-gain");
    let gain = ("gemma3.rope.scaling.attn_factor", Value::from(0.5f32.sqrt()));
    assert_matches(GEMMA, &[gain], "-gain");
}

#[test]
fn gemma3_matches_pytorch() {
    assert_verifies(&model(GEMMA), GEMMA);
    assert_matches(GEMMA, &[("gemma3.attention.sliding_window", 0u32.into())], "-full");
    let stated = [
        ("gemma3.attention.sliding_window_pattern", 2u32.into()),
        ("gemma3.rope.freq_base_swa", 100f32.into()),
        ("gemma3.final_logit_softcapping", 0.5f32.into()),
    ];
    assert_matches(GEMMA, &stated, "-stated");
}

#[test]
fn at_the_depth_of_gemma3_27b_queries_are_scaled_by_a_heads_share_of_the_width() -> Result<()> {
    let file = altered(GEMMA, &[("gemma3.block_count", 62u32.into())])?;
    let settings: serde_json::Value = Config::load(&Source::open(&file)?)?.settings()?;
    assert_eq!(settings["query_pre_attn_scalar"], 32 / 4);
    Ok(())
}

#[test]
fn gemma3_computes_in_bf16_since_it_would_overflow_f16() -> Result<()> {
    for (name, dtype) in [(GEMMA, Dtype::Bfloat16), (QWEN, Dtype::Float16)] {
        let model = Model::load(&Source::open(path(name))?, ())?;
        let logits = model.forward(&reference(name, "input_ids"), None)?.get((.., -1))?;
        assert_eq!(logits.dtype(), dtype);
        let loose = CompareOptions::new().min_cosine(0.995).max_relative_l2(0.1);
        assert_close!(logits, reference(name, "last_logits"), loose);
    }
    Ok(())
}

#[test]
fn the_config_has_every_token_that_ends_a_turn() -> Result<()> {
    let (key, original) = ("tokenizer.ggml.tokens", Checkpoint::open(path(GEMMA), ())?);
    let mut tokens = original.metadata()[key].as_list().unwrap().to_vec();
    tokens[300] = "<end_of_turn>".into();
    let file = altered(GEMMA, &[(key, Value::List(tokens))])?;
    assert_eq!(Config::load(&Source::open(&file)?)?.eos_tokens(), [2, 300]);
    Ok(())
}

#[test]
fn a_setting_that_is_wrong_or_not_implemented_is_named() -> Result<()> {
    let flags = Value::List(vec![true.into(); 7]);
    for (name, key, value, named) in [
        (QWEN, "qwen3moe.expert_used_count", Value::from(6u32), "num_experts_per_tok"),
        (QWEN, "qwen3moe.expert_shared_count", 1u32.into(), "expert_shared_count"),
        (QWEN, "qwen3moe.rope.scaling.attn_factor", 0f32.into(), "attn_factor"),
        (QWEN, "qwen3moe.rope.scaling.yarn_beta_fast", 8f32.into(), "yarn_beta_fast"),
        (GEMMA, "gemma3.attn_logit_softcapping", 50f32.into(), "attn_logit_softcapping"),
        (GEMMA, "gemma3.attention.sliding_window_pattern", flags, "sliding_window_pattern"),
    ] {
        assert_error(load(altered(name, &[(key, value)])?), &[named]);
    }
    Ok(())
}
