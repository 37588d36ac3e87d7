//! Tokenizers and chat templates, against transformers and SentencePiece.

use std::fs;

use mlx_lm::{Message, Source, TemplateOptions, Tokenizer};
use mlx_rs::Result;
use serde_json::{Value, json};

use crate::fixtures::{self, Copy, SMOLLM, ids, path, tokenizer};
use crate::support::assert_error;

fn load(folder: &Copy) -> Result<Tokenizer> {
    Tokenizer::load(&Source::open(folder)?)
}

fn assert_matches(tokenizer: &Tokenizer, name: &str) -> Result<()> {
    let recorded = &fixtures::json("tokenizers.json")[name];
    for case in recorded["texts"].as_array().unwrap() {
        let text = case["text"].as_str().unwrap();
        assert_eq!(tokenizer.encode(text)?, ids(&case["ids"]), "{name}: {text:?}");
        assert_eq!(tokenizer.decode(&ids(&case["ids"]))?, case["decoded"], "{name}");
    }
    let messages: Vec<Message> = serde_json::from_value(recorded["messages"].clone()).unwrap();
    for (key, options) in [
        ("chat", TemplateOptions::new()),
        ("finished_chat", TemplateOptions::new().generation_prompt(false)),
        ("chat_without_thinking", TemplateOptions::new().variable("enable_thinking", false)),
    ] {
        assert_eq!(tokenizer.render_chat(&messages, options)?, recorded[key], "{name}: {key}");
    }
    if !recorded["chat_ids"].is_null() {
        assert_eq!(tokenizer.encode_chat(&messages, ())?, ids(&recorded["chat_ids"]), "{name}");
    }
    Ok(())
}

#[test]
fn folders_and_gguf_files_match_their_own_libraries() -> Result<()> {
    for family in ["llama2", "llama3", "qwen2", "qwen3"] {
        for name in [family, &format!("{family}.gguf")] {
            assert_matches(&tokenizer(name), name)?;
        }
    }
    Ok(())
}

#[test]
fn smollm_matches_transformers() -> Result<()> {
    assert_matches(&Tokenizer::load(&Source::open(SMOLLM)?)?, SMOLLM)
}

#[test]
fn files_saved_on_windows_give_the_same_tokens() -> Result<()> {
    let folder = Copy::of("llama3");
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        let text = fs::read_to_string(folder.file(name))?.replace('\n', "\r\n");
        fs::write(folder.file(name), format!("\u{feff}{text}"))?;
    }
    assert_matches(&load(&folder)?, "llama3")
}

#[test]
fn older_layouts_of_the_settings_are_read() -> Result<()> {
    let folder = Copy::of("llama2").edit_json("tokenizer_config.json", |settings| {
        let default = json!({ "name": "default", "template": settings["chat_template"] });
        settings["chat_template"] = json!([{ "name": "tool_use", "template": "" }, default]);
        settings["bos_token"] = json!({ "__type": "AddedToken", "content": "<s>" });
        settings["eos_token"] = Value::Null;
    });
    fs::write(folder.file("special_tokens_map.json"), r#"{"eos_token": {"content": "</s>"}}"#)?;
    assert_matches(&load(&folder)?, "llama2")
}

#[test]
fn the_files_beside_the_tokenizer_add_to_it_as_in_transformers() -> Result<()> {
    let recorded = fixtures::json("tokenizer-settings.json");
    for (name, case) in recorded["cases"].as_object().unwrap() {
        let folder = Copy::of("qwen3");
        fs::remove_file(folder.file("chat_template.jinja"))?;
        for (file, text) in case["files"].as_object().unwrap() {
            fs::create_dir_all(folder.file(file).parent().unwrap())?;
            fs::write(folder.file(file), text.as_str().unwrap())?;
        }
        let (tokenizer, messages) = (load(&folder)?, [Message::user("a")]);
        let tokens = tokenizer.encode(recorded["text"].as_str().unwrap())?;
        assert_eq!(tokens, ids(&case["ids"]), "{name}");
        assert_eq!(tokenizer.decode(&tokens)?, case["decoded"], "{name}");
        assert_eq!(tokenizer.render_chat(&messages, ())?, case["chat"], "{name}");
        let tools = TemplateOptions::new().tools(recorded["tools"].clone());
        assert_eq!(tokenizer.render_chat(&messages, tools)?, case["chat_with_tools"], "{name}");
    }
    let folder = Copy::of("qwen3").edit_json("tokenizer_config.json", |settings| {
        settings["added_tokens_decoder"] = json!({ "384": {} });
    });
    assert_error(load(&folder), &["tokenizer_config.json", "added_tokens_decoder", "384"]);
    Ok(())
}

#[test]
fn truncation_left_over_from_training_is_ignored() -> Result<()> {
    let folder = Copy::of("qwen3").edit_json("tokenizer.json", |file| {
        file["truncation"] = json!({ "direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0 });
    });
    assert_matches(&load(&folder)?, "qwen3")
}

#[test]
fn a_template_that_fails_is_an_error() -> Result<()> {
    let twice = [Message::user("a"), Message::user("b")];
    assert_error(tokenizer("llama2").render_chat(&twice, ()), &["must take turns"]);

    let render = |template: &str| {
        let folder = Copy::of("qwen3");
        fs::write(folder.file("chat_template.jinja"), template)?;
        load(&folder)?.render_chat(&twice, ())
    };
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    assert_error(render(endless), &["chat template", "fuel"]);
    assert_eq!(render("{{ 1 if tools is iterable }}{{ 2 if messages is iterable }}")?, "2");
    assert_error(render("\n"), &["chat template is empty"]);
    assert_error(render("{% if %}"), &["chat template", "syntax"]);
    assert_error(render("{{ strftime_now('%Q') }}"), &["date format"]);
    assert!(render("{{ strftime_now('%Y') }}")?.parse::<u32>().unwrap() > 2000);
    Ok(())
}

#[test]
fn a_missing_or_damaged_tokenizer_is_named() -> Result<()> {
    assert_error(
        Tokenizer::load(&Source::open(path("mistral"))?),
        &["mistral", "no tokenizer.json"],
    );
    let folder = Copy::of("llama3");
    fs::write(folder.file("tokenizer.json"), "version https://git-lfs.github.com/spec/v1\n")?;
    assert_error(load(&folder), &["tokenizer.json", "Git LFS"]);
    fs::write(folder.file("tokenizer.json"), r#"{"model": {"#)?;
    assert_error(load(&folder), &["tokenizer.json", "line 1"]);

    let folder = Copy::of("llama3").edit_json("tokenizer.json", |file| {
        file["post_processor"]["special_tokens"] = json!({});
    });
    assert_error(load(&folder).and_then(|tokenizer| tokenizer.encode("a")), &["tokenizer"]);
    Ok(())
}
