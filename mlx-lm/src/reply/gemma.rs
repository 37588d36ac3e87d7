//! Gemma 4's calls: `call:NAME{key:<|"|>text<|"|>,other:[1,true]}`.

use serde_json::Value;

use super::call::ToolCall;
use super::literal;

pub(super) const CHANNEL: &str = "<|channel>";
pub(super) const THOUGHT: &str = "<|channel>thought";
pub(super) const CHANNEL_END: &str = "<channel|>";
pub(super) const CALL: &str = "<|tool_call>";
pub(super) const CALL_END: &str = "<tool_call|>";
pub(super) const QUOTE: &str = "<|\"|>";
pub(super) const MARKERS: &[&str] = &[CHANNEL, THOUGHT, CHANNEL_END, CALL, CALL_END, QUOTE];

const PUNCTUATION: [char; 6] = ['{', '}', '[', ']', ',', ':'];

pub(super) fn read(body: &str) -> Option<ToolCall> {
    let body = body.strip_suffix(CALL_END)?.trim().strip_prefix("call:")?;
    let (name, arguments) = body.split_at(body.find('{')?);
    // Some templates write arguments that were given as a string just as they are, in JSON.
    let json = to_json(arguments);
    ToolCall::new(name, serde_json::from_str(json.as_deref().unwrap_or(arguments)).ok()?, None)
}

/// Quotes the keys and the strings as JSON does, which leaves the nesting to serde_json.
fn to_json(arguments: &str) -> Option<String> {
    let mut json = String::new();
    for (index, part) in arguments.split(QUOTE).enumerate() {
        if index % 2 == 1 {
            json += &Value::from(part).to_string();
            continue;
        }
        // A string in ordinary quotes may hold punctuation, and must not be taken apart.
        if part.split(PUNCTUATION).any(|word| word.trim_start().starts_with(['"', '\''])) {
            return None;
        }
        for item in part.split_inclusive(PUNCTUATION) {
            let word = item.strip_suffix(PUNCTUATION).unwrap_or(item);
            match (word.trim(), &item[word.len()..]) {
                ("", mark) => json += mark,
                (key, ":") => json += &format!("{}:", Value::from(key)),
                (scalar, mark) => json += &format!("{}{mark}", literal::read(scalar)?),
            }
        }
    }
    Some(json)
}
