//! What each line of training data teaches. scripts/fixtures/lm_training.py records the losses.

use std::fs;

use mlx_lm::lora::{self, DataOptions, Dataset, TrainOptions};
use mlx_lm::{Source, Tokenizer};
use mlx_rs::Result;
use serde_json::{Value, json};

use crate::fixtures::{self, Copy, model, path, tokenizer};
use crate::support::assert_error;

fn with_template(template: &Value) -> Result<Tokenizer> {
    let folder = Copy::of("llama3");
    fs::write(folder.file("chat_template.jinja"), template.as_str().unwrap())?;
    Tokenizer::load(&Source::open(&folder)?)
}

fn first_loss(data: &Dataset, options: TrainOptions) -> Result<f32> {
    lora::train(&mut model("llama3"), data, options.layers(1))?.next().unwrap()
}

#[test]
fn tools_fields_weights_and_turns_give_pytorchs_loss() -> Result<()> {
    for recorded in fixtures::json("training/conversations.json").as_array().unwrap() {
        let tokenizer = with_template(&recorded["template"])?;
        for case in recorded["cases"].as_array().unwrap() {
            let options = DataOptions::new().all_turns(case["all_turns"] == true);
            let data = Dataset::parse_with(&case["line"].to_string(), &tokenizer, options)?;
            // A conversation that takes several rows is then split among batches.
            for batch_size in [4, 1] {
                let loss = first_loss(&data, TrainOptions::new().batch_size(batch_size))?;
                let error = f64::from(loss) - case["loss"].as_f64().unwrap();
                assert!(error.abs() < 1e-4, "{loss} for {case}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_prompt_and_completion_get_their_tools_too() -> Result<()> {
    let tokenizer = with_template(&fixtures::json("training/conversations.json")[0]["template"])?;
    let loss = |line: Value| {
        first_loss(&Dataset::parse(&line.to_string(), &tokenizer)?, TrainOptions::new())
    };
    let tools = json!([{ "function": { "name": "tide" } }]);
    let messages =
        json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": "b" }]);
    let pair = loss(json!({ "prompt": "a", "completion": "b", "tools": tools }))?;
    assert_eq!(pair, loss(json!({ "messages": messages, "tools": tools }))?);
    assert_ne!(pair, loss(json!({ "messages": messages, "tools": null }))?);
    Ok(())
}

#[test]
fn bad_weights_tools_and_turns_are_named() {
    let tokenizer = tokenizer("llama3");
    let parse = |line: Value| {
        Dataset::parse_with(&line.to_string(), &tokenizer, DataOptions::new().all_turns(true))
    };
    let turn =
        |role: &str, weight: Value| json!({ "role": role, "content": "a", "weight": weight });
    let (user, reply) = (turn("user", Value::Null), turn("assistant", Value::Null));
    for (weight, cause) in [(json!(0.5), "0 or 1"), (json!("0"), "0 or 1"), (json!(0), "not 0")] {
        let line = json!({ "messages": [user, turn("assistant", weight)] });
        assert_error(parse(line), &["line 1", "\"weight\"", cause]);
    }
    let line = json!({ "messages": [turn("user", json!(1)), reply] });
    assert_error(parse(line), &["message 1", "only the assistant's"]);
    assert_error(
        parse(json!({ "messages": [user, reply], "tools": "[]" })),
        &["\"tools\"", "list"],
    );
    assert_error(parse(json!({ "messages": vec![reply; 1026] })), &["1025 replies"]);
}

#[test]
fn a_folder_stands_for_its_training_file() -> Result<()> {
    let tokenizer = tokenizer("llama3");
    assert_eq!(Dataset::load(path("training/data"), &tokenizer)?.example_count(), 3);
    assert_error(Dataset::load(path("llama3"), &tokenizer), &["train.jsonl"]);
    Ok(())
}

#[test]
fn line_endings_and_byte_order_marks_change_nothing() -> Result<()> {
    let (recorded, tokenizer) = (fixtures::json("training.json"), tokenizer("llama3"));
    let examples = recorded["examples"].as_array().unwrap();
    for (start, end) in [("", "\r"), ("\u{feff}", "\r\n")] {
        let lines: String = examples.iter().map(|line| format!("{start}{line}{end}")).collect();
        let loss = first_loss(&Dataset::parse(&lines, &tokenizer)?, TrainOptions::new())?;
        assert!((f64::from(loss) - recorded["loss"].as_f64().unwrap()).abs() < 1e-4, "{loss}");
    }
    assert_error(Dataset::parse(&format!("{:#}", recorded["examples"]), &tokenizer), &["a list"]);
    assert_error(Dataset::parse("\r\n{\"text\": NaN}", &tokenizer), &["line 2", "at column 10"]);
    Ok(())
}
