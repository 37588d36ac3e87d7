//! `tools` and `tool_choice`.

use std::collections::HashSet;

use mlx_lm::{Constraint, ReplyFormat, Tokenizer};
use serde_json::{Map, Value};

use super::fields::Fields;
use crate::error::{ApiError, Result, require};

const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 64;

pub struct Tools {
    /// The tools that the prompt shows, as the client wrote them.
    offered: Vec<Value>,
    /// The reply is a call of one of these, unless there are none.
    required: Vec<Value>,
}

impl Tools {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let all = fields.peek("tools").and_then(Value::as_array).cloned().unwrap_or_default();
        require!(all.len() <= MAX_TOOLS, "tools", "it has more than {MAX_TOOLS} tools");
        let mut names = HashSet::new();
        for tool in fields.objects("tools")? {
            let (name, mut function) = function(tool)?;
            let path = function.path("name");
            let is_plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b));
            let is_valid = is_plain && (1..=MAX_NAME_BYTES).contains(&name.len());
            require!(is_valid, path, "it needs 1 to {MAX_NAME_BYTES} letters, digits, _, - or .");
            require!(names.insert(name), path, "another tool has this name");
            function.take::<String>("description")?;
            function.take::<Map<String, Value>>("parameters")?;
        }

        let find = |reference: Fields| {
            let (name, function) = function(reference)?;
            let tool = all.iter().find(|tool| tool["function"]["name"] == name).cloned();
            let message = format_args!("{name:?} is not among the tools");
            tool.ok_or_else(|| ApiError::invalid(function.path("name"), message))
        };
        if !fields.peek("tool_choice").is_some_and(Value::is_object) {
            let mode = fields.take::<String>("tool_choice")?;
            return Self::with_mode(all, mode.as_deref().unwrap_or("auto"), "tool_choice");
        }
        let mut choice = fields.required_object("tool_choice")?;
        let Some(mut allowed) = choice.object("allowed_tools")? else {
            return Ok(Self { required: vec![find(choice)?], offered: all });
        };
        let references = allowed.objects("tools")?;
        require!(references.len() <= all.len(), allowed.path("tools"), "it is longer than tools");
        let subset = references.into_iter().map(find).collect::<Result<_>>()?;
        Self::with_mode(subset, &allowed.required::<String>("mode")?, &allowed.path("mode"))
    }

    fn with_mode(tools: Vec<Value>, mode: &str, path: &str) -> Result<Self> {
        match mode {
            "none" => Ok(Self { offered: Vec::new(), required: Vec::new() }),
            "auto" => Ok(Self { offered: tools, required: Vec::new() }),
            "required" if tools.is_empty() => Err(ApiError::invalid(path, "there are no tools")),
            "required" => Ok(Self { offered: tools.clone(), required: tools }),
            _ => {
                Err(ApiError::invalid(path, format!("it is {mode:?}, not none, auto or required")))
            }
        }
    }

    /// Whether the model decides between text and a call.
    pub fn are_optional(&self) -> bool {
        !self.offered.is_empty() && self.required.is_empty()
    }

    pub fn for_template(&self, format: ReplyFormat) -> Value {
        let mut tools = self.offered.clone();
        // A description is optional, but the template of gpt-oss fails without one.
        for tool in tools.iter_mut().filter(|_| format == ReplyFormat::GptOss) {
            let description = &mut tool["function"]["description"];
            *description = description.as_str().unwrap_or_default().into();
        }
        if tools.is_empty() { Value::Null } else { tools.into() }
    }

    /// What forces a call, if one is required.
    pub fn constraint(&self, tokenizer: &Tokenizer) -> Option<Result<Constraint>> {
        let blame = |error| ApiError::from_library("tools", &error);
        let compile = || Constraint::tool_call(tokenizer, &self.required).map_err(blame);
        (!self.required.is_empty()).then(compile)
    }
}

/// The name and the other fields of a tool, or of a reference to one.
fn function(mut tool: Fields) -> Result<(String, Fields)> {
    tool.only("type", "function")?;
    let mut function = tool.required_object("function")?;
    Ok((function.required("name")?, function))
}
