//! Mistral's calls: a JSON list, or `NAME[CALL_ID]ID[ARGS]{..}`, in which the id is optional.

use super::call::{self, ToolCall};

pub(super) const THINK: &str = "[THINK]";
pub(super) const THINK_END: &str = "[/THINK]";
pub(super) const CALLS: &str = "[TOOL_CALLS]";
pub(super) const ID: &str = "[CALL_ID]";
pub(super) const ARGUMENTS: &str = "[ARGS]";
pub(super) const MARKERS: &[&str] = &[THINK, THINK_END, CALLS, ID, ARGUMENTS];

pub(super) fn read(body: &str) -> Option<Vec<ToolCall>> {
    if body.trim_start().starts_with(['[', '{']) {
        return call::read_json(body);
    }
    let (head, arguments) = body.split_at(body.find('{')?);
    let head = head.trim().strip_suffix(ARGUMENTS).unwrap_or(head);
    let (name, id) = head.split_once(ID).unwrap_or((head, ""));
    if [name, id].iter().any(|word| word.trim().contains([' ', '\n', '['])) {
        return None;
    }
    Some(vec![ToolCall::new(name, serde_json::from_str(arguments).ok()?, Some(id))?])
}
