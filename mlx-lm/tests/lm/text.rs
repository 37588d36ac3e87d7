//! Streamed text: whole characters and stop strings.

use mlx_lm::{Chat, Config, FinishReason, GenerateOptions, Message, Model, Tokenizer};
use mlx_rs::prelude::*;
use proptest::prelude::{any, prop_assert, prop_assert_eq};
use proptest::test_runner::{Config as Cases, RngAlgorithm, TestRng, TestRunner};

use crate::fixtures::{exactly, generate, model, tokenizer};
use crate::support::assert_error;

/// A model that follows each of `script`'s tokens with the next.
pub fn reciter(script: &[u32]) -> Result<Model> {
    let config = Config::from_json(
        r#"{"model_type": "llama", "vocab_size": 384, "hidden_size": 384, "intermediate_size": 2,
            "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 2}"#,
    )?;
    let mut successors = vec![0.0f32; 384 * 384];
    for (index, pair) in script.windows(2).enumerate() {
        assert!(!script[..index].contains(&pair[0]), "the script repeats token {}", pair[0]);
        successors[(pair[1] * 384 + pair[0]) as usize] = 1.0;
    }
    Model::from_fn(&config, |name, shape| match name {
        "model.embed_tokens.weight" => ops::identity(384, Dtype::Float32),
        "lm_head.weight" => Array::from_slice(&successors, shape),
        "model.norm.weight" => ops::ones(shape, Dtype::Float32),
        _ => ops::zeros(shape, Dtype::Float32),
    })
}

/// The pieces that come after `prompt` from a model that knows only `prompt` and then `rest`.
fn recite(
    tokenizer: &Tokenizer,
    [prompt, rest]: [&str; 2],
    options: GenerateOptions,
) -> Result<(Vec<String>, FinishReason)> {
    let mut script = tokenizer.encode(&format!("{prompt}{rest}"))?;
    script.extend(tokenizer.eos_token());
    let model = reciter(&script)?;
    let mut text = model.generate(&tokenizer.encode(prompt)?, options)?.text(tokenizer);
    let pieces = text.by_ref().collect::<Result<_>>()?;
    Ok((pieces, text.summary().finish_reason().unwrap()))
}

#[test]
fn a_character_of_several_tokens_comes_whole() -> Result<()> {
    for name in ["llama3", "llama2", "llama2.gguf"] {
        let (tokenizer, script) = (tokenizer(name), ["Q", " theé日🦀"]);
        let (pieces, reason) = recite(&tokenizer, script, GenerateOptions::new())?;
        assert_eq!((&*pieces.concat(), reason), (script[1], FinishReason::EndOfText), "{name}");
        assert_eq!(pieces[pieces.len() - 3..], ["é", "日", "🦀"], "{name}");

        let (cut, reason) = recite(&tokenizer, ["Q", "é日"], exactly(4))?;
        assert_eq!((cut, reason), (vec!["é".to_owned()], FinishReason::MaxTokens), "{name}");
    }
    Ok(())
}

#[test]
fn text_ends_before_the_first_stop_string() -> Result<()> {
    let tokenizer = tokenizer("llama3");
    let until = |stops: &[&str]| {
        let options = stops.iter().copied().fold(GenerateOptions::new(), GenerateOptions::stop);
        recite(&tokenizer, ["Q:", " the XYé日Z"], options).map(|(text, end)| (text.concat(), end))
    };
    let stopped = |text: &str| (text.to_owned(), FinishReason::StopString);
    assert_eq!(until(&["Yé日"])?, stopped(" the X"));
    assert_eq!(until(&["h"])?, stopped(" t"));
    assert_eq!(until(&["Y", "XY"])?, stopped(" the "));
    assert_eq!(until(&[" the"])?, stopped(""));
    // Text that only began like a stop string, or that is in the prompt, is not lost.
    let whole = (" the XYé日Z".to_owned(), FinishReason::EndOfText);
    assert_eq!(until(&["XYé!", "日Z!", "Q", ": "])?, whole);
    Ok(())
}

#[test]
fn a_stop_string_matches_a_special_token_whole() -> Result<()> {
    let tokenizer = tokenizer("qwen3");
    for (stop, hidden, shown) in [
        ("<|start|>", "R", "R"),
        ("R<|start|>S", "", ""),
        ("<|bos|>é", "RS", "R<|start|>S"),
        // A token that the stop string does not name cannot hide it.
        ("Sé", "R", "R<|start|>"),
        ("|", "RSéZ", "R<|start|>S<|bos|>éZ"),
        ("<|start|>Z", "RSéZ", "R<|start|>S<|bos|>éZ"),
    ] {
        for (shows, expected) in [(false, hidden), (true, shown)] {
            let options = GenerateOptions::new().stop(stop).show_special_tokens(shows);
            let (pieces, reason) = recite(&tokenizer, ["Q", "R<|start|>S<|bos|>éZ"], options)?;
            assert_eq!(pieces.concat(), expected, "{stop}");
            assert_eq!(reason == FinishReason::StopString, !expected.ends_with('Z'), "{stop}");
        }
    }
    Ok(())
}

#[test]
fn a_chat_shows_special_tokens_and_does_not_keep_them() -> Result<()> {
    let (tokenizer, reply) = (tokenizer("qwen3"), "R<|bos|>S");
    let prompt = tokenizer.encode_chat(&[Message::user("Q")], ())?;
    let script = [&prompt[prompt.len() - 1..], &tokenizer.encode(&format!("{reply}<|end|>"))?];
    let model = reciter(&script.concat())?;
    let mut chat = Chat::new(&model, &tokenizer);
    let pieces = chat.send("Q", GenerateOptions::new().show_special_tokens(true))?;
    assert_eq!(pieces.collect::<Result<String>>()?, reply);
    assert_eq!(chat.messages()[1], Message::assistant("RS"));
    Ok(())
}

#[test]
fn each_row_of_a_batch_stops_on_its_own() -> Result<()> {
    let tokenizer = tokenizer("qwen3");
    let script = tokenizer.encode("QRS!UVWXYZ")?;
    let (model, prompts) = (reciter(&script)?, [&script[..1], &script[..5]]);
    let mut texts = model.generate_batch(&prompts, exactly(4).stop("!"))?.text(&tokenizer);
    assert_eq!(texts.finish()?, ["RS", "VWXY"]);
    let reasons: Vec<_> = texts.summaries().iter().filter_map(|row| row.finish_reason()).collect();
    assert_eq!(reasons, [FinishReason::StopString, FinishReason::MaxTokens]);
    Ok(())
}

#[test]
fn stop_strings_are_not_ignored_without_a_tokenizer() -> Result<()> {
    let model = model("llama3");
    let mut tokens = model.generate(&[1], exactly(4).stop("a"))?;
    assert_error(tokens.next().unwrap(), &["stop strings"]);
    assert!(tokens.next().is_none());
    Ok(())
}

#[test]
fn pieces_of_arbitrary_tokens_add_up_to_their_text() {
    let (model, tokenizer) = (model("llama3"), tokenizer("llama3"));
    let cases = Cases { cases: 16, failure_persistence: None, ..Cases::default() };
    let mut runner =
        TestRunner::new_with_rng(cases, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let check = |seed: u64| {
        let options = exactly(24).temperature(100.0).seed(seed);
        let whole = tokenizer.decode(&generate(&model, &[1], options.clone()))?;
        let pieces = model.generate(&[1], options)?.text(&tokenizer).collect::<Result<Vec<_>>>()?;
        prop_assert_eq!(pieces.concat(), whole.trim_end_matches('\u{fffd}'));
        prop_assert!(!pieces.iter().any(String::is_empty));
        Ok(())
    };
    runner.run(&any::<u64>(), check).unwrap();
}
