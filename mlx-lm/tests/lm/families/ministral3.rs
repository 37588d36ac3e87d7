use std::fs;

use mlx_lm::{Architecture, LoadOptions, Model, Source, quantize};
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, io};
use serde_json::{Value, json};

use super::checks::{matches_pytorch, model, reference};
use super::edits::load_with;
use crate::fixtures::{self, Copy, assert_verifies, load, path, tight};
use crate::support::assert_error;

super::family_tests!("ministral3", "vision", "fp8", "mlx");

fn rope_with(key: &str, value: Value) -> Value {
    let mut rope = fixtures::json("families/ministral3/config.json")["rope_parameters"].take();
    rope[key] = value;
    rope
}

fn logits(model: &Model) -> Result<Array> {
    model.forward(&reference("ministral3", "input_ids"), None)
}

#[test]
fn a_folder_that_mlx_lm_quantized_matches_pytorch() -> Result<()> {
    matches_pytorch("ministral3-4bit", "ministral3-4bit")
}

#[test]
fn the_wrapper_may_hold_a_plain_mistral() -> Result<()> {
    let name = "families/ministral3-mistral";
    assert_eq!(model("ministral3-mistral").config().architecture(), Architecture::Mistral);
    matches_pytorch("ministral3-mistral", "ministral3-mistral")?;
    let published = Copy::of(name).edit_json("config.json", |file| {
        assert_eq!(file["tie_word_embeddings"].take(), true);
    });
    assert_verifies(&load(published)?, name);
    Ok(())
}

#[test]
fn a_stored_head_is_used_although_the_wrapper_says_it_is_tied() -> Result<()> {
    let folder = Copy::of("families/ministral3-vision").edit_weights(|weights| {
        let table = &weights["language_model.model.embed_tokens.weight"];
        weights.insert("language_model.lm_head.weight".into(), (table * 2.0).unwrap());
    });
    let expected = (reference("ministral3", "last_logits") * 2.0)?;
    assert_close!(logits(&load(folder)?)?.get((.., -1))?, expected, tight());
    Ok(())
}

#[test]
fn fp8_weights_compute_in_bfloat16_and_can_be_quantized() -> Result<()> {
    let source = Source::open(path("families/ministral3-fp8"))?;
    assert_eq!(Model::load(&source, ())?.dtype(), Dtype::Bfloat16);
    let (format, folder) = (Quantization::affine(32, 8)?, tempfile::tempdir()?);
    let wide = || LoadOptions::new().dtype(Dtype::Float32);
    quantize(&source, &folder, format, wide())?;
    let dense = Source::open(path("families/ministral3"))?;
    let expected = logits(&Model::load(&dense, wide().quantize(format))?)?;
    assert_close!(logits(&load(&folder)?)?, expected, tight());
    Ok(())
}

/// Mistral publishes each model in its own library's format too, in the same repository.
#[test]
fn a_consolidated_copy_of_the_weights_is_passed_over() -> Result<()> {
    let folder = Copy::of("families/ministral3-fp8");
    let table = ops::zeros([384, 32], Dtype::Bfloat16)?;
    let weights = io::Weights::from([("tok_embeddings.weight".to_owned(), table)]);
    io::save_weights(folder.file("consolidated.safetensors"), &weights, ())?;
    fs::write(folder.file("params.json"), "{}")?;
    assert_verifies(&load(folder)?, "families/ministral3");
    Ok(())
}

#[test]
fn older_and_redundant_rope_settings_are_read() -> Result<()> {
    let scaling = rope_with("rope_theta", Value::Null);
    for changes in [
        json!({ "rope_parameters": null, "rope_scaling": scaling, "rope_theta": 1000 }),
        json!({ "rope_parameters": rope_with("max_position_embeddings", json!(160)) }),
    ] {
        assert_verifies(&load_with("ministral3", changes)?, "families/ministral3");
    }
    let default = load_with("ministral3", json!({ "rope_parameters": null }))?;
    assert_eq!(default.config().context_length(), 16 * 16384);
    Ok(())
}

#[test]
fn a_beta_of_zero_changes_only_what_follows_the_first_period() -> Result<()> {
    let rope = rope_with("llama_4_scaling_beta", json!(0));
    let plain = logits(&load_with("ministral3", json!({ "rope_parameters": rope }))?)?;
    let gaps = (plain - logits(&model("ministral3")))?.abs()?.max(-1)?.to_vec::<f32>()?;
    assert_eq!(gaps.iter().position(|&gap| gap > 1e-4), Some(10));
    Ok(())
}

#[test]
fn an_impossible_or_unsupported_setting_is_named() {
    for (key, value) in [
        ("llama_4_scaling_beta", json!(-1)),
        ("mscale", json!("1")),
        ("original_max_position_embeddings", json!(0.5)),
        ("mrope_section", json!([2, 3, 3])),
    ] {
        let changes = json!({ "rope_parameters": rope_with(key, value) });
        assert_error(load_with("ministral3", changes), &[key]);
    }
    let other = json!({ "text_config": { "model_type": "mistral4" } });
    assert_error(load_with("ministral3-vision", other), &["mistral4"]);
}
