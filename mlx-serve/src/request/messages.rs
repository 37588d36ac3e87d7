//! OpenAI's messages, rewritten as chat templates expect them.

use mlx_lm::{Message, Role};
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::error::{ApiError, Result, require};

pub fn read(fields: &mut Fields) -> Result<Vec<Message>> {
    let messages = fields.objects("messages")?;
    require!(!messages.is_empty(), "messages", "at least one message is required");
    messages.into_iter().map(message).collect()
}

fn message(mut fields: Fields) -> Result<Message> {
    let role = match fields.required("role")? {
        // It is OpenAI's newer name for the same thing, and few templates know it.
        Role::Developer => Role::System,
        role => role,
    };
    let calls = fields.objects("tool_calls")?.into_iter().map(call).collect::<Result<Vec<_>>>()?;
    let content = match content(&mut fields)?.or(fields.take("refusal")?) {
        Some(text) => text,
        None if !calls.is_empty() => String::new(),
        None => return Err(fields.missing("content")),
    };
    fields.only("audio", Value::Null)?;
    fields.only("function_call", Value::Null)?;
    let mut rest = Map::new();
    if role == Role::Tool {
        rest.insert("tool_call_id".into(), fields.required::<String>("tool_call_id")?.into());
    }
    if !calls.is_empty() {
        rest.insert("tool_calls".into(), calls.into());
    }
    let mut rest = rest.into_iter().chain(fields.into_rest());
    rest.try_fold(Message::new(role, content), |message, (name, it)| message.with_field(name, it))
        .map_err(|error| ApiError::from_library("messages", &error))
}

fn content(fields: &mut Fields) -> Result<Option<String>> {
    if !fields.peek("content").is_some_and(Value::is_array) {
        return fields.take("content");
    }
    let text = |mut part: Fields| match &*part.required::<String>("type")? {
        kind @ ("text" | "refusal") => part.required::<String>(kind),
        kind => {
            let message = format!("this server reads only text, not {kind:?}");
            Err(ApiError::invalid(part.path("type"), message).code("unsupported_value"))
        }
    };
    fields.objects("content")?.into_iter().map(text).collect::<Result<_>>().map(Some)
}

/// A client sends the arguments as a string of JSON, and a template wants the object.
fn call(mut fields: Fields) -> Result<Value> {
    fields.only("type", "function")?;
    let mut function = fields.required_object("function")?;
    let name: String = function.required("name")?;
    let arguments: Map<String, Value> = match function.peek("arguments") {
        Some(Value::String(text)) if text.trim().is_empty() => Map::new(),
        Some(Value::String(text)) => serde_json::from_str(text).map_err(|error| {
            let message = format!("it is not a JSON object: {error}");
            ApiError::invalid(function.path("arguments"), message)
        })?,
        _ => function.required("arguments")?,
    };
    let (id, function) =
        (fields.required::<String>("id")?, json!({ "name": name, "arguments": arguments }));
    Ok(json!({ "id": id, "type": "function", "function": function }))
}
