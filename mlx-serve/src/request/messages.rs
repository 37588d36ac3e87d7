//! OpenAI's messages, rewritten as chat templates expect them.

use std::collections::HashMap;

use mlx_lm::{Message, ReplyFormat, Role};
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::error::{ApiError, Result, require};

pub fn read(fields: &mut Fields, format: ReplyFormat) -> Result<Vec<Message>> {
    let messages = fields.objects("messages")?;
    require!(!messages.is_empty(), "messages", "at least one message is required");
    let messages = messages.into_iter().map(|it| message(it, format)).collect::<Result<_>>()?;
    match format {
        ReplyFormat::Llama3 | ReplyFormat::GptOss => one_call_a_turn(messages).map_err(blame),
        _ => Ok(messages),
    }
}

/// Gives each call a turn of its own, followed by its result. Llama's template refuses a turn with
/// several calls, and that of gpt-oss silently drops all but the first.
fn one_call_a_turn(messages: Vec<Message>) -> mlx_rs::Result<Vec<Message>> {
    let (mut turns, mut rest) = (Vec::new(), messages.into_iter().peekable());
    while let Some(message) = rest.next() {
        let calls = message.field("tool_calls").and_then(Value::as_array).cloned();
        let Some(calls) = calls.filter(|calls| calls.len() > 1) else {
            turns.push(message);
            continue;
        };
        let place = |id: &Value| id.as_str().unwrap_or_default().to_owned();
        let places: HashMap<_, _> = calls.iter().map(|call| place(&call["id"])).zip(0..).collect();
        let (mut first, mut group) = (Some(message), Vec::new());
        for (index, call) in calls.into_iter().enumerate() {
            let turn = first.take().unwrap_or_else(|| Message::assistant(""));
            group.push((index, turn.with_field("tool_calls", vec![call])?));
        }
        while let Some(result) = rest.next_if(|next| next.role() == Role::Tool) {
            let index = result.field("tool_call_id").and_then(|id| places.get(&place(id)));
            group.push((index.copied().unwrap_or(usize::MAX), result));
        }
        group.sort_by_key(|&(index, _)| index);
        turns.extend(group.into_iter().map(|(_, turn)| turn));
    }
    Ok(turns)
}

fn blame(error: mlx_rs::Error) -> ApiError {
    ApiError::from_library("messages", &error)
}

fn message(mut fields: Fields, format: ReplyFormat) -> Result<Message> {
    let role = match fields.required("role")? {
        // It is OpenAI's newer name for the same thing, and few templates know it.
        Role::Developer => Role::System,
        role => role,
    };
    let calls = fields.objects("tool_calls")?.into_iter().map(call).collect::<Result<Vec<_>>>()?;
    let mut content = match content(&mut fields)?.or(fields.take("refusal")?) {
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
        // The template of gpt-oss writes either of these as reasoning, and refuses to have both.
        if format == ReplyFormat::GptOss
            && !content.is_empty()
            && let Some(reasoning) = fields.take::<String>("reasoning_content")?
        {
            content = format!("{reasoning}\n{content}");
        }
        rest.insert("tool_calls".into(), calls.into());
    }
    let mut rest = rest.into_iter().chain(fields.into_rest());
    rest.try_fold(Message::new(role, content), |message, (name, it)| message.with_field(name, it))
        .map_err(blame)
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
