//! The tokens that end generation. A GGUF file often names only one of them, so llama.cpp knows
//! the others by their text.

use mlx_rs::io::Metadata;

/// The number of a control token in `tokenizer.ggml.token_type`.
pub(super) const CONTROL: i64 = 3;

pub(super) const TURN_ENDS: &[&str] = &[
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|tool_response>",
    "<turn|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "</s>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<｜end▁of▁sentence｜>",
];

/// The keys that state an id, and the texts that stand in for a key that is missing. The last
/// three come after a completion of code.
const STATED: &[(&str, &[&str])] = &[
    ("eos", &[]),
    ("eot", &[]),
    ("eom", &[]),
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>", "<|plamo:file_separator|>"]),
];

/// The ids of the tokens that end generation, in order.
pub(crate) fn turn_ends(metadata: &Metadata) -> Vec<u32> {
    let get = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}"));
    let list = |key| get(key).and_then(|list| list.as_list()).unwrap_or_default();
    let (tokens, kinds) = (list("tokens"), list("token_type"));
    let find = |text: &str| tokens.iter().position(|token| token.as_str() == Some(text));
    let has = |text| find(text).is_some();

    // Where a call ends a turn, as in gpt-oss, `<|end|>` ends only one message of it.
    let has_channels =
        (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"));
    let known = TURN_ENDS.iter().filter_map(|&text| {
        find(text).filter(|&id| match text {
            "<|end|>" => !has_channels,
            // For Qwen and Gemma this is an HTML tag, at which their own libraries do not stop.
            "</s>" => kinds.get(id).and_then(|kind| kind.as_i64()) == Some(CONTROL),
            _ => true,
        })
    });
    let stated = STATED.iter().filter_map(|(name, texts)| match get(&format!("{name}_token_id")) {
        Some(id) => id.as_i64()?.try_into().ok(),
        None => texts.iter().find_map(|text| find(text)),
    });
    let mut ids: Vec<u32> = known.chain(stated).filter_map(|id| id.try_into().ok()).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}
