//! A tool call, and the tools that it may name.

use serde_json::Value;

use crate::files::Object;

/// A model's request to run a tool.
///
/// Like all that a model writes, it may be wrong: nothing checks that the tool exists, or that the
/// arguments fit its schema.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    name: String,
    arguments: Value,
    id: Option<String>,
}

impl ToolCall {
    /// The tool's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The arguments, which are always a JSON object.
    pub fn arguments(&self) -> &Value {
        &self.arguments
    }

    /// The call's id, if the model wrote one, as some of Mistral's do.
    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    pub(super) fn new(name: &str, arguments: Object, id: Option<&str>) -> Option<Self> {
        let (name, id) = (name.trim(), id.map(str::trim).filter(|id| !id.is_empty()));
        (!name.is_empty()).then(|| Self {
            name: name.into(),
            arguments: arguments.into(),
            id: id.map(Into::into),
        })
    }

    /// Reads `{"name": .., "arguments": {..}}`, in which Llama says "parameters". Any other key
    /// that may hold an argument makes it no call, because that argument would be lost.
    pub(crate) fn from_json(value: Value) -> Option<Self> {
        let Value::Object(mut fields) = value else { return None };
        let arguments = match fields.remove("arguments").or_else(|| fields.remove("parameters")) {
            None | Some(Value::Null) => Object::new(),
            Some(Value::Object(arguments)) => arguments,
            // As in OpenAI's API, which models have seen.
            Some(Value::String(text)) => serde_json::from_str(&text).ok()?,
            Some(_) => return None,
        };
        let is_known = |(key, value): (&String, &Value)| match key.as_str() {
            "name" | "id" => value.is_string(),
            "type" => value == "function",
            _ => false,
        };
        let text = |key| fields.get(key).and_then(Value::as_str);
        Self::new(text("name")?, arguments, text("id")).filter(|_| fields.iter().all(is_known))
    }
}

/// Reads the JSON of one call, or of a list of at least one.
pub(super) fn read_json(text: &str) -> Option<Vec<ToolCall>> {
    match serde_json::from_str(text).ok()? {
        Value::Array(calls) if !calls.is_empty() => {
            calls.into_iter().map(ToolCall::from_json).collect()
        }
        call => Some(vec![ToolCall::from_json(call)?]),
    }
}

/// The description of the tool with this name. Templates take it with or without OpenAI's wrapper.
pub(super) fn find_tool<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().map(|tool| tool.get("function").unwrap_or(tool)).find(|tool| tool["name"] == name)
}
