//! Qwen's calls: JSON, or `<function=NAME>` with a `<parameter=KEY>` for each argument.

use serde_json::Value;

use super::call::{self, ToolCall};
use super::literal;
use crate::files::Object;

pub(super) const THINK: &str = "<think>";
pub(super) const THINK_END: &str = "</think>";
pub(super) const CALL: &str = "<tool_call>";
pub(super) const CALL_END: &str = "</tool_call>";
pub(super) const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
pub(super) const MARKERS: &[&str] =
    &[THINK, THINK_END, CALL, CALL_END, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END];

/// How many schemas are searched for one parameter's types. References can form a circle.
const MAX_SCHEMAS: usize = 256;

/// Values are not quoted, so `</tool_call>` counts only straight after another closing tag.
pub(super) fn is_outside_value(draft: &str) -> bool {
    [FUNCTION_END, PARAMETER_END].iter().any(|tag| draft.trim_end().ends_with(tag))
}

pub(super) fn read(body: &str, tools: &[Value]) -> Option<Vec<ToolCall>> {
    let body = body.strip_suffix(CALL_END)?.trim();
    let Some(function) = body.strip_prefix(FUNCTION) else { return call::read_json(body) };
    let (name, mut rest) = function.strip_suffix(FUNCTION_END)?.split_once('>')?;
    let schema = call::find_tool(tools, name.trim()).map_or(&Value::Null, |t| &t["parameters"]);
    let mut arguments = Object::new();
    while !rest.trim_start().is_empty() {
        let (key, after) = rest.trim_start().strip_prefix(PARAMETER)?.split_once('>')?;
        let (end, _) = after.match_indices(PARAMETER_END).find(|(at, tag)| {
            let next = after[at + tag.len()..].trim_start();
            next.is_empty() || next.starts_with(PARAMETER)
        })?;
        let (key, text) = (key.trim(), &after[..end]);
        // Most likely a closing tag is missing, and two values would become one.
        if text.lines().any(|line| line.starts_with(PARAMETER)) {
            return None;
        }
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        arguments.insert(key.into(), typed(text, &types(schema, key)));
        rest = &after[end + PARAMETER_END.len()..];
    }
    Some(vec![ToolCall::new(name, arguments, None)?])
}

/// Only the schema tells the string `12` from the number.
fn typed(text: &str, types: &[&str]) -> Value {
    let fits = |value: &Value| {
        !types.contains(&"string")
            || types.contains(&type_of(value))
            || (types.contains(&"integer") && (value.is_i64() || value.is_u64()))
    };
    literal::read(text).filter(|value| !value.is_string() && fits(value)).unwrap_or(text.into())
}

/// The types that the parameter `key` may have.
fn types<'a>(root: &'a Value, key: &str) -> Vec<&'a str> {
    let schema = root["properties"].get(key).unwrap_or(&root["additionalProperties"]);
    let (mut types, mut schemas) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_SCHEMAS {
        let Some(schema) = schemas.pop() else { break };
        types.extend(
            list(&schema["type"]).iter().chain([&schema["type"]]).filter_map(Value::as_str),
        );
        types.extend(list(&schema["enum"]).iter().chain(schema.get("const")).map(type_of));
        schemas.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|key| list(&schema[key])));
        let pointer = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#'));
        schemas.extend(pointer.and_then(|pointer| root.pointer(pointer)));
    }
    types
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
