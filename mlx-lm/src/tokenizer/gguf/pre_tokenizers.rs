//! The rules that split text into words before byte-level BPE. A GGUF file only names its rule.

use mlx_rs::Result;
use serde_json::{Value, json};

use crate::error::error;

const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// The one space or sign that may lead a word.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";

/// What a value of `tokenizer.ggml.pre` stands for.
#[derive(Default)]
pub(super) struct PreTokenizer {
    pub steps: Vec<Value>,
    pub normalizer: Option<Value>,
    /// Whether a word that is in the vocabulary is one token, even if no merges lead to it.
    pub ignore_merges: bool,
    /// Whether a text starts with a token, unless the file says otherwise.
    pub adds_bos: bool,
}

impl PreTokenizer {
    pub fn named(name: &str) -> Result<Self> {
        let plain = |steps| Self { steps, ..Self::default() };
        let whole_words = |steps| Self { ignore_merges: true, adds_bos: true, ..plain(steps) };
        let composed = |steps| Self { normalizer: Some(json!({ "type": "NFC" })), ..plain(steps) };
        Ok(match name {
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "lfm2" => {
                whole_words(words(r"\p{L}", THREE_DIGITS))
            }
            "dbrx" | "smaug-bpe" => plain(words(r"\p{L}", THREE_DIGITS)),
            "qwen2" | "deepseek-r1-qwen" => composed(words(r"\p{L}", DIGIT)),
            "qwen35" => composed(words(r"\p{L}\p{M}", DIGIT)),
            "megrez" | "stablelm2" => plain(words(r"\p{L}", DIGIT)),
            "tekken" | "pixtral" => whole_words(cased_words("", DIGIT)),
            "gpt-4o" | "llama4" => plain(cased_words(&format!("{CONTRACTION}?"), THREE_DIGITS)),
            "smollm" | "starcoder" | "refact" | "command-r" | "minerva-7b" => {
                plain(vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)])
            }
            "gpt-2" | "phi-2" | "mellum" => plain(vec![bytes(true)]),
            _ => return Err(error!(Unsupported, "tokenizer.ggml.pre {name:?} is not supported")),
        })
    }
}

/// The step between text and bytes, which can also split words as GPT-2 does.
pub(super) fn bytes(splits_words: bool) -> Value {
    json!({
        "type": "ByteLevel", "use_regex": splits_words,
        "add_prefix_space": false, "trim_offsets": false,
    })
}

fn words(letters: &str, digits: &str) -> Vec<Value> {
    let signs = format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*");
    split(format!("{CONTRACTION}|{LEAD}[{letters}]+|{digits}|{signs}|{SPACES}"))
}

/// A capital after a small letter starts a new word.
fn cased_words(suffix: &str, digits: &str) -> Vec<Value> {
    let words = format!("{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}");
    let signs = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
    split(format!("{words}|{digits}|{signs}|{SPACES}"))
}

fn split(pattern: String) -> Vec<Value> {
    let pattern = json!({ "Regex": pattern });
    let step =
        json!({ "type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false });
    vec![step, bytes(false)]
}
