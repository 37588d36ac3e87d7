//! The header of a gpt-oss message: `<|start|>assistant<|channel|>NAME to=TOOL<|message|>`, in which
//! the recipient may also come before the channel.

use super::call::ToolCall;

pub(super) const START: &str = "<|start|>";
pub(super) const CHANNEL: &str = "<|channel|>";
pub(super) const CONSTRAIN: &str = "<|constrain|>";
pub(super) const MESSAGE: &str = "<|message|>";
pub(super) const END: &str = "<|end|>";
pub(super) const MARKERS: &[&str] = &[START, CHANNEL, CONSTRAIN, MESSAGE, END];

pub(super) const ANALYSIS: &str = "<|channel|>analysis<|message|>";
pub(super) const FINAL: &str = "<|channel|>final<|message|>";
pub(super) const NEXT_FINAL: &str = "<|end|><|start|>assistant<|channel|>final<|message|>";

/// Anything longer is an answer from a model that wrote no header.
pub(super) const MAX_HEADER_BYTES: usize = 256;

fn words(header: &str) -> impl Iterator<Item = &str> {
    let parts = header.split_whitespace().flat_map(|word| word.split("<|"));
    parts.map(|part| part.split_once("|>").map_or(part, |(_, word)| word))
}

pub(super) fn recipient(header: &str) -> Option<&str> {
    words(header).find_map(|word| word.strip_prefix("to="))
}

pub(super) fn is_reasoning(header: &str) -> bool {
    words(header).any(|word| word == "analysis")
}

/// Whether a header, which may be cut short, says nothing that a reader would miss.
pub(super) fn is_routine(header: &str) -> bool {
    let known = ["assistant", "analysis", "commentary", "final", "json"];
    (header.contains("<|") || header.trim().is_empty())
        && words(header).all(|word| known.iter().any(|known| known.starts_with(word)))
}

/// The user's tools are in the namespace `functions`. Built-in ones keep their whole name.
pub(super) fn read(header: &str, body: &str) -> Option<ToolCall> {
    let name = recipient(header)?;
    let name = name.strip_prefix("functions.").unwrap_or(name);
    ToolCall::new(name, serde_json::from_str(body).ok()?, None)
}
