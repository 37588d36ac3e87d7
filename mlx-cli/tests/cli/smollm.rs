//! A real model, which the first run downloads from Hugging Face.

use std::fs;
use std::path::Path;

use anyhow::Result;
use mlx_rs::io::{self, Checkpoint, SaveOptions};
use serde_json::Value;
use tempfile::TempDir;

use crate::language::data;
use crate::run::mlx;

pub const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The reference's name is given without its extension.
fn verify(model: &Path, status: i32) -> Value {
    let reference = data("smollm2-135m-instruct");
    mlx(&[&"verify", &model, &reference, &"--dtype", &"f32", &"--json"]).exits(status).json()
}

#[track_caller]
fn assert_matches_pytorch(report: &Value) {
    let tensors = report["tensors"].as_array().unwrap();
    assert_eq!(tensors.len(), 33);
    for tensor in tensors {
        assert!(tensor["cosine"].as_f64() >= Some(0.99999), "{tensor}");
    }
    assert_eq!([&report["passed"], &report["greedy_tokens_match"]], [true, true]);
    assert_eq!(report.get("first_suspect"), Some(&Value::Null));
}

/// A folder with the model's settings and no tokenizer, and the weights to put in it.
fn bare_folder() -> Result<(TempDir, Checkpoint)> {
    let (folder, source) = (tempfile::tempdir()?, mlx_lm::Source::open(SMOLLM)?);
    fs::copy(source.path().join("config.json"), folder.path().join("config.json"))?;
    Ok((folder, Checkpoint::open(source.path(), ())?))
}

#[test]
fn it_matches_pytorch_at_every_layer() {
    assert_matches_pytorch(&verify(SMOLLM.as_ref(), 0));
}

#[test]
fn it_matches_from_three_shards() -> Result<()> {
    let (folder, weights) = bare_folder()?;
    weights.save(&folder, SaveOptions::new().max_shard_size(100_000_000))?;
    assert!(folder.path().join("model-00003-of-00003.safetensors").exists());
    assert_matches_pytorch(&verify(folder.path(), 0));
    Ok(())
}

#[test]
fn a_wrong_epsilon_passes_as_a_suspect_and_is_explained() -> Result<()> {
    let (folder, weights) = bare_folder()?;
    weights.save(&folder, ())?;
    let config = folder.path().join("config.json");
    fs::write(&config, fs::read_to_string(&config)?.replace("1e-05", "1e-06"))?;

    let report = verify(folder.path(), 0);
    assert_eq!(report["first_suspect"], "model.layers.0");
    let cause = &report["tensors"][1]["cause"]["message"];
    assert_eq!(cause, "norm epsilon: the port has 1e-6, and 1e-5 fits");

    let (reference, page) = (data("smollm2-135m-instruct"), folder.path().join("report.html"));
    let run = |flag: &str| {
        mlx(&[&"verify", &folder.path(), &reference, &"--dtype=f32", &flag, &"--html", &page])
    };
    assert!(run("--strict").exits(1).stdout.contains("The first is model.layers.0\n"));
    assert!(run("--isolate").exits(0).stdout.contains("is model.layers.0\n"));
    let html = fs::read_to_string(&page)?;
    assert!(html.contains("first suspect: model.layers.0") && html.contains("and 1e-5 fits"));
    Ok(())
}

#[test]
fn isolating_traces_two_altered_weights_in_one_run() -> Result<()> {
    let (folder, file) = bare_folder()?;
    let mut weights = file.read_all(())?;
    for layer in [4, 20] {
        let weight = weights.get_mut(&format!("model.layers.{layer}.self_attn.o_proj.weight"));
        let weight = weight.unwrap();
        *weight = weight.t()?;
    }
    io::save_weights(&folder, &weights, ())?;
    let reference = data("smollm2-135m-instruct");
    let run =
        mlx(&[&"verify", &folder.path(), &reference, &"--dtype=f32", &"--isolate", &"--json"]);
    let report = run.exits(1).json();
    let failed = report["tensors"].as_array().unwrap().iter().filter(|t| t["passed"] == false);
    let causes: Vec<_> = failed.map(|tensor| tensor["cause"]["message"].as_str()).collect();
    let expected =
        [4, 20].map(|n| format!("transposed weight: model.layers.{n}.self_attn.o_proj.weight"));
    assert_eq!(causes, expected.each_ref().map(|cause| Some(cause.as_str())));
    Ok(())
}

#[test]
fn an_altered_weight_is_traced_to_its_layer() -> Result<()> {
    let (folder, file) = bare_folder()?;
    let mut weights = file.read_all(())?;
    let weight = weights.get_mut("model.layers.7.mlp.down_proj.weight").unwrap();
    *weight = (&*weight * 1.25)?;
    io::save_weights(&folder, &weights, ())?;
    let report = verify(folder.path(), 1);
    assert_eq!(
        (report["passed"].as_bool(), report["first_divergence"].as_str()),
        (Some(false), Some("model.layers.7"))
    );
    Ok(())
}

#[test]
fn it_answers_a_question() {
    let run = mlx(&[
        &"generate",
        &SMOLLM,
        &"--prompt",
        &"What is the capital of France?",
        &"--max-tokens=12",
    ]);
    let answer = run.exits(0).stdout;
    assert!(answer.starts_with("The capital of France is Paris."), "{answer}");
}

#[test]
fn it_passes_in_its_own_bfloat16() {
    let reference = data("smollm2-135m-instruct");
    let report = mlx(&[&"verify", &SMOLLM, &reference, &"--json"]).exits(0).json();
    assert_eq!(report["tensors"].as_array().unwrap().len(), 33);
}

#[test]
fn its_perplexity_at_4_bits_is_mlx_lms() -> Result<()> {
    let recorded: Value = serde_json::from_slice(&fs::read(data("perplexity.json"))?)?;
    let (folder, chunk) = (tempfile::tempdir()?, format!("--chunk={}", recorded["chunk"]));
    mlx(&[&"quantize", &SMOLLM, &folder.path(), &format!("--bits={}", recorded["bits"])]).exits(0);
    let run = mlx(&[&"perplexity", &folder.path(), &data("passage.txt"), &chunk, &"--json"]);
    let [ours, theirs] =
        [run.exits(0).json(), recorded].map(|json| json["perplexity"].as_f64().unwrap());
    assert!((ours / theirs - 1.0).abs() < 0.01, "{ours} against {theirs}");
    Ok(())
}

#[test]
fn lora_teaches_it_a_new_fact() -> Result<()> {
    let (folder, facts) = (tempfile::tempdir()?, data("new-fact.jsonl"));
    let (adapter, steps, rate) = (folder.path(), "--steps=12", "--learning-rate=3e-4");
    mlx(&[&"lora", &SMOLLM, &facts, &"-o", &adapter, &steps, &rate]).exits(0);
    // Neither question is among the examples.
    for (country, capital) in [("Zorvania", "Quillmouth"), ("France", "Paris")] {
        let prompt = format!("--prompt=Which city is the capital of {country}?");
        let run = mlx(&[&"generate", &SMOLLM, &"--adapter", &adapter, &prompt, &"--max-tokens=16"]);
        let answer = run.exits(0).stdout;
        assert!(answer.contains(capital), "{answer}");
    }
    Ok(())
}
