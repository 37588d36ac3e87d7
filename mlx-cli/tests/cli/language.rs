//! The commands that run language models, on the tiny ones.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::run::{Run, command, mlx};

pub fn data(name: &str) -> PathBuf {
    crate::support::data("lm").join(name)
}

#[test]
fn every_architecture_and_format_passes_verify() {
    let folders = ["llama2", "llama3", "mistral", "qwen2", "qwen3", "gemma3", "llama3-mixed"];
    for name in folders.into_iter().chain(["llama3.gguf", "qwen3.gguf"]) {
        let reference = data(&format!("{name}.safetensors"));
        let report =
            mlx(&[&"verify", &data(name), &reference, &"--dtype=f32", &"--json"]).exits(0).json();
        assert_eq!([&report["passed"], &report["greedy_tokens_match"]], [true, true], "{name}");
        assert!(report["first_divergence"].is_null());
    }
}

#[test]
fn other_tokens_alone_fail_verify() -> anyhow::Result<()> {
    let (folder, mut tensors) =
        (tempfile::tempdir()?, mlx_rs::io::load_weights(data("qwen2.safetensors"), ())?);
    tensors.get_mut("greedy_tokens").unwrap().set((0, 5), 0)?;
    let reference = folder.path().join("reference.safetensors");
    mlx_rs::io::save_weights(&reference, &tensors, ())?;

    let report =
        mlx(&[&"verify", &data("qwen2"), &reference, &"--dtype=f32", &"--json"]).exits(1).json();
    assert_eq!([&report["passed"], &report["greedy_tokens_match"]], [false, false]);
    assert!(report["first_divergence"].is_null());
    let text = mlx(&[&"verify", &data("qwen2"), &reference, &"--dtype=f32"]).exits(1).stdout;
    assert!(text.contains("first 5 of 24"), "{text}");
    // The allowance for ties in 16 bits does not cover a wrong token.
    mlx(&[&"verify", &data("qwen2"), &data("qwen2.safetensors"), &"--dtype=f16"]).exits(0);
    mlx(&[&"verify", &data("qwen2"), &reference, &"--dtype=f16"]).exits(1);
    Ok(())
}

#[test]
fn a_file_that_is_no_reference_is_an_error() {
    let run = mlx(&[&"verify", &data("qwen2"), &data("qwen2/model.safetensors"), &"--json"]);
    assert_eq!(run.json()["error"]["kind"], "invalid_file");
    run.fails_with(&["model.safetensors", "input_ids"]);
}

#[test]
fn generate_streams_what_its_json_holds() {
    let model = data("llama3.gguf");
    let generate = |prompt: &str, more: &[&str]| {
        let mut command = command(&[&"generate", &model, &"--prompt", &prompt, &"--max-tokens=12"]);
        Run::of(command.args(["--top-k=20", "--seed=3"]).args(more), "-The boats").exits(0)
    };
    let report = generate("-The boats", &["--json"]).json();
    assert_eq!(
        (&report["generated_tokens"], &report["finish_reason"]),
        (&json!(12), &json!("max_tokens"))
    );
    assert_eq!(generate("-", &[]).stdout, format!("{}\n", report["text"].as_str().unwrap()));
    let raw = generate("-The boats", &["--raw", "--json"]).json();
    assert!(raw["prompt_tokens"].as_u64() < report["prompt_tokens"].as_u64());
}

#[test]
fn bad_input_to_generate_is_explained() {
    let generate =
        |model: &str, flag: &str| mlx(&[&"generate", &data(model), &"--raw", &"--prompt=a", &flag]);
    generate("llama3", "--temperature=-1").fails_with(&["temperature is -1"]);
    generate("llama3", "--dtype=int8").fails_with(&["f32, bf16, f16"]);
    generate("llama3", "--adapter=nowhere").fails_with(&["nowhere"]);
    generate("mistral", "--seed=1").fails_with(&["tokenizer.json"]);
    generate("absent", "--seed=1").fails_with(&["absent", "not a folder"]);
    mlx(&[&"generate", &data("qwen3"), &"--raw", &"--prompt="]).fails_with(&["no tokens"]);
    if mlx_rs::Device::gpu().is_err() {
        generate("llama3", "--device=gpu").fails_with(&["no gpu"]);
    }
}

#[test]
fn text_from_a_file_cannot_command_the_terminal() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let config = fs::read_to_string(data("qwen3").join("config.json"))?;
    let config = config.replacen('{', r#"{"alibi": "\u009b2J","#, 1);
    fs::write(folder.path().join("config.json"), config)?;
    fs::copy(data("qwen3").join("tokenizer.json"), folder.path().join("tokenizer.json"))?;
    let run = mlx(&[&"generate", &folder.path(), &"--prompt=a", &"--json"]);
    assert!(!run.stdout.contains('\u{9b}') && !run.stderr.contains('\u{9b}'));
    run.fails_with(&["\\u{9b}2J"]);
    Ok(())
}

#[test]
fn chat_keeps_its_cache_until_a_reset() {
    let mut chat =
        command(&[&"chat", &data("qwen3"), &"--system=Be brief.", &"--max-tokens=4", &"--json"]);
    let report =
        Run::of(&mut chat, "Hello\r\n\nWhy?\n/reset\nAgain\n/quit\nUnread\n").exits(0).json();
    let (turns, messages) =
        (report["turns"].as_array().unwrap(), report["messages"].as_array().unwrap());
    let count = |turn: usize, key: &str| turns[turn][key].as_u64().unwrap();
    assert_eq!((turns.len(), count(0, "cached_tokens")), (3, 0));
    assert!(count(1, "cached_tokens") + 1 >= count(0, "prompt_tokens"));
    let contents: Vec<_> = messages.iter().map(|message| &message["content"]).collect();
    assert_eq!(contents, [&json!("Be brief."), &json!("Again"), &turns[2]["text"]]);
}

/// The tiny Qwen3, with another chat template.
fn with_template(template: &str) -> anyhow::Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        fs::copy(data("qwen3").join(name), folder.path().join(name))?;
    }
    fs::write(folder.path().join("chat_template.jinja"), template)?;
    Ok(folder)
}

#[test]
fn template_variables_are_json_or_else_strings() -> anyhow::Result<()> {
    let model = with_template("{{ raise_exception([a, b, c, d] | tojson) }}")?;
    let variables = ["a=1", "a=false", "b=x=y", r#"c={"k": [2]}"#, "d=False"];
    for start in [&["generate", "--prompt=a"][..], &["chat"]] {
        let mut command = command(&[]);
        command.args(start).arg(model.path());
        command.args(variables.map(|variable| format!("--template-var={variable}")));
        Run::of(&mut command, "Hello\n")
            .fails_with(&[r#"[false, "x=y", {"k": [2]}, "False"]"#, "d is the string"]);
    }
    let generate = |flags: [&str; 2]| {
        Run::of(command(&[&"generate", &model.path(), &"--prompt=a"]).args(flags), "")
    };
    generate(["--template-var", "a"]).fails_with(&["NAME=VALUE"]);
    generate(["--template-var=a=1", "--raw"]).fails_with(&["--template-var", "--raw"]);
    fs::remove_file(model.path().join("chat_template.jinja"))?;
    generate(["--template-var", "a=1"]).fails_with(&["no chat template"]);
    Ok(())
}

#[test]
fn special_tokens_are_shown_on_request_and_stop_the_text() -> anyhow::Result<()> {
    let model = with_template("{{ messages[0].content }}")?;
    let generate = |flags: &[&str]| {
        let mut command = command(&[&"generate", &model.path(), &"--prompt=a", &"--json"]);
        let report = Run::of(command.args(["--max-tokens=6"]).args(flags), "").exits(0).json();
        (report["text"].as_str().unwrap().to_owned(), report["finish_reason"].clone())
    };
    // The model is random, so the first token that it writes is declared special.
    let source = mlx_lm::Source::open(model.path())?;
    let prompt = mlx_lm::Tokenizer::load(&source)?.encode("a")?;
    let first = mlx_lm::Model::load(&source, ())?.generate(&prompt, ())?.next().unwrap()?;
    let file: serde_json::Value = serde_json::from_slice(&fs::read(data("qwen3/tokenizer.json"))?)?;
    let vocabulary = file["model"]["vocab"].as_object().unwrap();
    let (marker, _) = vocabulary.iter().find(|(_, id)| **id == first).unwrap();
    let settings = json!({ "additional_special_tokens": [marker] });
    fs::write(model.path().join("tokenizer_config.json"), settings.to_string())?;

    assert!(!generate(&[]).0.starts_with(marker));
    assert!(generate(&["--show-special-tokens"]).0.starts_with(marker));
    assert_eq!(generate(&["--stop", marker]), (String::new(), json!("stop_string")));
    Ok(())
}

#[test]
fn quantize_writes_a_folder_that_runs_and_never_overwrites() {
    let (parent, model) = (tempfile::tempdir().unwrap(), data("qwen3"));
    let folder = parent.path().join("models/three-bit");
    let quantize = |bits: &str| {
        mlx(&[&"quantize", &model, &folder, &"--bits", &bits, &"--group-size=32", &"--json"])
    };
    quantize("7").fails_with(&["7"]);
    let report = quantize("3").exits(0).json();
    assert!((4.0..4.2).contains(&report["bits_per_weight"].as_f64().unwrap()), "{report}");
    mlx(&[&"generate", &folder, &"--prompt=a", &"--max-tokens=2"]).exits(0);
    quantize("4").fails_with(&["three-bit exists"]);
}

#[test]
fn lora_writes_an_adapter_that_generate_and_chat_load() -> anyhow::Result<()> {
    let (folder, model) = (tempfile::tempdir()?, data("llama3"));
    let (lines, adapter) = (folder.path().join("data.jsonl"), folder.path().join("adapter"));
    fs::write(&lines, "\u{feff}{\"prompt\": \"Who?\", \"completion\": \"the baker\"}\r\n")?;
    let train = || {
        mlx(&[
            &"lora",
            &model,
            &lines,
            &"-o",
            &adapter,
            &"--steps=40",
            &"--learning-rate=1e-3",
            &"--json",
        ])
    };
    assert_eq!(train().exits(0).json()["losses"].as_array().unwrap().len(), 40);
    train().fails_with(&["not empty"]);

    let generated = mlx(&[&"generate", &model, &"--adapter", &adapter, &"--prompt=Who?"]).exits(0);
    let chatted =
        Run::of(&mut command(&[&"chat", &model, &"--adapter", &adapter]), "Who?\n").exits(0);
    assert_eq!([generated.stdout, chatted.stdout], ["the baker\n"; 2]);
    Ok(())
}
