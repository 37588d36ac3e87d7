//! GGUF vocabularies, against llama.cpp. scripts/fixtures/lm_vocabularies.py records them.

use mlx_lm::{FinishReason, GenerateOptions, Source, Tokenizer};
use mlx_rs::Result;
use mlx_rs::io::{self, Checkpoint, SaveOptions, Weights};
use serde_json::Value;

use crate::fixtures::{self, ids, path};
use crate::support::assert_error;
use crate::text::reciter;

/// That of [`reciter`].
const VOCABULARY: u32 = 384;

fn recorded() -> Value {
    fixtures::json("vocabularies/recorded.json")
}

fn tokenizer(file: &str) -> Tokenizer {
    fixtures::tokenizer(&format!("vocabularies/{file}"))
}

fn with_pre_tokenizer(name: &str) -> Result<Tokenizer> {
    let (folder, mut options) = (tempfile::tempdir()?, SaveOptions::new());
    for (key, value) in Checkpoint::open(path("vocabularies/words.gguf"), ())?.metadata() {
        options = options.metadata(key, value.clone());
    }
    let file = folder.path().join("words.gguf");
    let options = options.metadata("tokenizer.ggml.pre", name.to_owned());
    io::save_weights(&file, &Weights::new(), options)?;
    Tokenizer::load(&Source::open(&file)?)
}

/// The tokens at which a model's text ends, among all but the first.
fn end_tokens(tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let script: Vec<u32> = (0..VOCABULARY).collect();
    let (model, prompts) = (reciter(&script)?, script.chunks(1).collect::<Vec<_>>());
    let mut texts =
        model.generate_batch(&prompts, GenerateOptions::new().max_tokens(1))?.text(tokenizer);
    texts.finish()?;
    let reason = |token: u32| texts.summaries()[token as usize - 1].finish_reason();
    Ok((1..VOCABULARY).filter(|&token| reason(token) == Some(FinishReason::EndOfText)).collect())
}

#[test]
fn each_pre_tokenizer_splits_words_as_in_llama_cpp() -> Result<()> {
    for (name, words) in recorded()["splits"].as_object().unwrap() {
        let tokenizer = with_pre_tokenizer(name)?;
        for (word, expected) in words.as_object().unwrap() {
            let tokens = tokenizer.encode(word)?;
            assert_eq!(tokens, ids(expected), "{name}: {word}");
            assert_eq!(tokenizer.decode(&tokens)?, *word, "{name}");
        }
    }
    assert_error(with_pre_tokenizer("unheard-of"), &["tokenizer.ggml.pre", "unheard-of"]);
    Ok(())
}

#[test]
fn text_ends_at_the_tokens_at_which_llama_cpp_stops() -> Result<()> {
    for (file, case) in recorded()["ends"].as_object().unwrap() {
        let tokenizer = tokenizer(file);
        assert_eq!(tokenizer.encode(case["text"].as_str().unwrap())?, ids(&case["ids"]), "{file}");
        assert_eq!(end_tokens(&tokenizer)?, ids(&case["ends"]), "{file}");
    }
    Ok(())
}

#[test]
fn gemma_has_no_space_prefix_and_goes_on_after_an_html_tag() -> Result<()> {
    let tokenizer = tokenizer("gemma.gguf");
    for case in recorded()["gemma"].as_array().unwrap() {
        let text = case["text"].as_str().unwrap();
        assert_eq!(tokenizer.encode(text)?, ids(&case["ids"]), "{text:?}");
        if let Some(decoded) = case["decoded"].as_str() {
            assert_eq!(tokenizer.decode(&ids(&case["ids"]))?, decoded);
        }
    }
    let ends = ["<eos>", "<end_of_turn>"].map(|text| tokenizer.token_id(text).unwrap());
    assert_eq!(end_tokens(&tokenizer)?, ends);
    Ok(())
}
