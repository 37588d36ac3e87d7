//! Training, saving and loading adapters.

use std::path::Path;

use mlx_lm::lora::{self, Dataset, TrainOptions};
use mlx_lm::{Chat, GenerateOptions, Model, Source};
use mlx_rs::compare::CompareOptions;
use mlx_rs::io::{self, Weights};
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;
use mlx_rs::{assert_close, tree};
use serde_json::json;

use crate::fixtures::{self, Copy, assert_verifies, model, path, tokenizer};
use crate::support::assert_error;

#[test]
fn an_adapter_from_mlx_lm_gives_its_output() -> Result<()> {
    let mut model = model("llama3");
    let mut earlier = model.new_cache();
    assert_eq!(lora::load(&mut model, path("llama3-adapter"))?, 2);
    assert_verifies(&model, "llama3-adapter");
    assert_error(model.generate_cached(&[1], &mut earlier, ()), &["another model's"]);
    Ok(())
}

#[test]
fn an_adapter_that_does_not_fit_changes_nothing() {
    let mut model = model("qwen3");
    assert_error(lora::load(&mut model, path("llama3-adapter")), &["q_proj"]);
    let dora = Copy::of("llama3-adapter").edit_json("adapter_config.json", |settings| {
        settings["fine_tune_type"] = "dora".into();
    });
    assert_error(lora::load(&mut model, dora), &["dora"]);
    assert_verifies(&model, "qwen3");
}

#[test]
fn the_loss_is_pytorchs_over_the_tokens_to_learn() -> Result<()> {
    let recorded = fixtures::json("training.json");
    let lines: String =
        recorded["examples"].as_array().unwrap().iter().map(|e| format!("{e}\r\n\n")).collect();
    let (mut model, data) = (model("llama3"), Dataset::parse(&lines, &tokenizer("llama3"))?);
    let loss = lora::train(&mut model, &data, ())?.next().unwrap()?;
    assert!((f64::from(loss) - recorded["loss"].as_f64().unwrap()).abs() < 1e-4, "{loss}");
    Ok(())
}

#[test]
fn training_teaches_a_reply_and_leaves_the_base_alone() -> Result<()> {
    let line = json!({ "prompt": "Who?", "completion": "the baker" }).to_string();
    // The second is quantized, and stores its queries and keys in another order.
    for name in ["llama3", "llama3.gguf"] {
        let (mut tuned, tokenizer, folder) = (model(name), tokenizer(name), tempfile::tempdir()?);
        let data = Dataset::parse(&line, &tokenizer)?;
        let mut training =
            lora::train(&mut tuned, &data, TrainOptions::new().steps(40).learning_rate(1e-3))?;
        let losses = training.by_ref().collect::<Result<Vec<_>>>()?;
        assert!(losses.len() == 40 && losses[39] < losses[0] / 10.0, "{name}: {losses:?}");
        training.save(&folder)?;

        let mut loaded = model(name);
        assert_close!(
            tree::flatten(&tuned),
            tree::flatten(&loaded),
            CompareOptions::new().max_abs_diff(0.0)
        );
        let answer = |model: &Model| {
            let mut chat = Chat::new(model, &tokenizer);
            chat.send("Who?", GenerateOptions::new().max_tokens(20))?.collect::<Result<String>>()
        };
        assert!(!answer(&loaded)?.contains("baker"));
        assert_eq!(lora::load(&mut loaded, &folder)?, 14);
        assert_eq!(answer(&loaded)?.trim(), "the baker", "{name}");
    }
    Ok(())
}

#[test]
fn a_bad_example_is_named_by_its_line() -> Result<()> {
    let tokenizer = tokenizer("llama3");
    let parse =
        |second: &str| Dataset::parse(&format!("{{\"text\": \"a\"}}\n\n{second}"), &tokenizer);
    assert_error(parse("{\"text\": "), &["line 3", "not a JSON object"]);
    assert_error(parse(r#"{"question": "a"}"#), &["line 3", "\"completion\""]);
    assert_error(parse(r#"{"text": 7}"#), &["line 3", "must be a string"]);
    assert_error(
        parse(r#"{"messages": [{"role": "user", "content": "a"}]}"#),
        &["line 3", "assistant"],
    );
    assert_error(
        parse(r#"{"messages": [{"role": "human", "content": "a"}]}"#),
        &["line 3", "human"],
    );
    let misspelt = json!({ "messages": [{ "role": "assistant", "contents": "" }] });
    assert_error(parse(&misspelt.to_string()), &["line 3", "`content`"]);
    assert_error(Dataset::parse("\n", &tokenizer), &["no examples"]);

    let (mut model, long) =
        (model("llama3"), parse(&json!({ "text": "🦀".repeat(300) }).to_string())?);
    assert_error(lora::train(&mut model, &long, ()), &["line 3", "context of 1024"]);
    assert_error(lora::train(&mut model, &parse("")?, TrainOptions::new().rank(0)), &["rank is 0"]);
    Ok(())
}

#[test]
fn training_that_overflows_ends_with_an_error() -> Result<()> {
    let (mut model, data) =
        (model("llama3"), Dataset::parse(r#"{"text": "a boat"}"#, &tokenizer("llama3"))?);
    let mut training = lora::train(&mut model, &data, TrainOptions::new().learning_rate(1e36))?;
    assert_error(training.by_ref().collect::<Result<Vec<_>>>(), &["learning rate"]);
    assert!(training.next().is_none());
    Ok(())
}

#[test]
fn an_adapter_loads_with_or_without_the_prefix_of_a_multimodal_model() -> Result<()> {
    let name = "training/wrapped-adapter";
    let (bare, text_only) = (Copy::of(name), tempfile::tempdir()?);
    let weights = io::load_weights(path(name), ())?.into_iter();
    let weights = weights.map(|(name, array)| (name.replace("language_model.", ""), array));
    io::save_weights(bare.file("adapters.safetensors"), &Weights::from_iter(weights), ())?;
    let source = Source::open(path("gemma3-vision"))?;
    mlx_lm::quantize(&source, &text_only, Quantization::affine(32, 8)?, ())?;
    for adapter in [&path(name), bare.as_ref()] {
        let mut model = model("gemma3-vision");
        assert_eq!(lora::load(&mut model, adapter)?, 7);
        assert_verifies(&model, name);
        assert_eq!(lora::load(&mut fixtures::load(&text_only)?, adapter)?, 7);
    }
    let mut other = model("llama3");
    assert_error(lora::load(&mut other, path(name)), &["language_model.model.layers.0"]);
    assert_verifies(&other, "llama3");
    Ok(())
}

#[test]
fn an_adapter_is_saved_under_the_names_that_mlx_lm_has_for_the_folder() -> Result<()> {
    let data = Dataset::parse(r#"{"text": "a boat"}"#, &tokenizer("llama3"))?;
    let names =
        |folder: &Path| Ok::<_, Error>(Vec::from_iter(io::load_weights(folder, ())?.into_keys()));
    let saved = |name| {
        let (mut model, folder) = (model(name), tempfile::tempdir()?);
        lora::train(&mut model, &data, ())?.save_state(&folder)?;
        names(folder.path())
    };
    assert_eq!(saved("gemma3-vision")?, names(&path("training/wrapped-adapter"))?);
    assert_eq!(saved("llama3")?, names(&path("../released/adapter"))?);
    for name in ["families/qwen3_5", "families/qwen3_5-published"] {
        assert!(saved(name)?.iter().all(|name| name.starts_with("language_model.model.layers.")));
    }
    Ok(())
}
