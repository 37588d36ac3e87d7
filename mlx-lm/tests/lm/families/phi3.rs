use mlx_rs::assert_close;
use mlx_rs::prelude::*;
use serde_json::{Value, json};

use super::checks::{self, matches_pytorch, model, prompt, reference};
use super::edits::load_with;
use crate::fixtures::{self, assert_verifies, exactly, generate, tight};
use crate::support::assert_error;

super::family_tests!("phi3", "published", "mlx");

fn scaling_with(key: &str, value: Value) -> Value {
    let mut scaling = fixtures::json("families/phi3-published/config.json")["rope_scaling"].take();
    scaling[key] = value;
    json!({ "rope_scaling": scaling })
}

#[test]
fn a_folder_that_mlx_lm_quantized_matches_pytorch() -> Result<()> {
    matches_pytorch("phi3-4bit", "phi3-4bit")
}

#[test]
fn a_model_without_longrope_matches_pytorch() -> Result<()> {
    matches_pytorch("phi3-4k", "phi3-4k")?;
    checks::a_padded_batch_matches_each_row_alone("phi3-4k")?;
    checks::a_cache_rolls_back_to_a_shared_prefix("phi3-4k")
}

#[test]
fn longrope_has_three_names() -> Result<()> {
    for name in ["longrope", "su", "yarn"] {
        let model = load_with("phi3-published", scaling_with("type", json!(name)))?;
        assert_verifies(&model, "families/phi3");
    }
    Ok(())
}

#[test]
fn the_sixteenth_token_changes_the_rotation_of_all() -> Result<()> {
    let (model, tokens) = (model("phi3"), reference("phi3", "input_ids"));
    let expected = fixtures::reference("families/phi3-threshold", "logits");
    let mut cache = model.new_cache();
    model.forward(&tokens.get((.., ..13))?, Some(&mut cache))?;
    for (row, end) in (0..).zip(14..18) {
        let whole = model.forward(&tokens.get((.., ..end))?, None)?;
        assert_close!(whole.get((0, -1))?, expected.get(row)?, tight());
        let step = model.forward(&tokens.get((.., end - 1..end))?, Some(&mut cache))?;
        assert_close!(step.get((0, 0))?, expected.get(row)?, tight());
    }
    Ok(())
}

#[test]
fn rows_pass_the_threshold_at_different_steps() -> Result<()> {
    let (model, prompt) = (model("phi3"), prompt("phi3"));
    let prompts = [7, 12, 14, 15, 16].map(|length| prompt[..length].to_vec());
    let batch = model.generate_batch(&prompts, exactly(12).prefill_chunk(4))?;
    let steps = batch.collect::<Result<Vec<_>>>()?;
    for (row, prompt) in prompts.iter().enumerate() {
        let tokens: Vec<_> = steps.iter().filter_map(|step| step[row]).collect();
        assert_eq!(tokens, generate(&model, prompt, exactly(12)), "row {row}");
    }
    Ok(())
}

#[test]
fn a_prefix_is_reused_only_on_the_same_side_of_the_threshold() -> Result<()> {
    let (model, prompt) = (model("phi3"), prompt("phi3"));
    let forked = [&prompt[..5], &prompt[30..45]].concat();
    let mut cache = model.new_cache();
    for (text, count, reused) in [
        (&prompt[..10], 1, 0),
        // It is rolled back, and then read again while it decodes.
        (&prompt[..8], 12, 7),
        (&prompt[..20], 1, 8),
        // The shared part is short, but its keys are those of a long text.
        (&forked[..], 6, 5),
        (&forked[..15], 1, 0),
        (&forked[..16], 6, 0),
    ] {
        let mut tokens = model.generate_cached(text, &mut cache, exactly(count))?;
        let taken = tokens.by_ref().collect::<Result<Vec<_>>>()?;
        assert_eq!(taken, generate(&model, text, exactly(count)), "{text:?}");
        assert_eq!(tokens.summary().cached_tokens(), reused, "{text:?}");
    }
    Ok(())
}

#[test]
fn an_impossible_or_unsupported_setting_is_named() {
    let threshold = "original_max_position_embeddings";
    for (changes, name) in [
        (json!({ "lm_head_bias": true }), "lm_head_bias"),
        (json!({ "partial_rotary_factor": 1.5 }), "partial_rotary_factor"),
        (json!({ threshold: 15.5 }), threshold),
        (json!({ "rope_scaling": { "type": "linear", "factor": 2 } }), "linear"),
        (scaling_with("long_factor", json!([1, 2])), "long_factor"),
        (scaling_with("short_factor", json!([1, 0, 2])), "short_factor"),
        (scaling_with("long_mscale", json!(1.2)), "long_mscale"),
    ] {
        assert_error(load_with("phi3-published", changes), &[name]);
    }
}
