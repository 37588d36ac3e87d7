//! Chat templates, rendered as transformers renders them.

mod json;
mod python;

use std::fmt::Write;

use minijinja::Environment;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use mlx_rs::Result;
use serde_json::{Value, json};

use super::Message;
use crate::error::{ensure, error};
use crate::files::Object;
use crate::reply::ReplyFormat;

/// Options of [`Tokenizer::render_chat`](crate::Tokenizer::render_chat).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TemplateOptions {
    variables: Object,
}

impl TemplateOptions {
    /// The defaults, for which `()` also stands.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the text ends by opening the assistant's turn. By default it does.
    pub fn generation_prompt(self, add: bool) -> Self {
        self.variable("add_generation_prompt", add)
    }

    /// Sets the tools that the model may call: a list with the JSON schema of each.
    pub fn tools(self, tools: impl Into<Value>) -> Self {
        self.variable("tools", tools)
    }

    /// Sets a variable that the template reads, such as Qwen3's `enable_thinking`.
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    pub(crate) fn tool_list(&self) -> &Value {
        self.variables.get("tools").unwrap_or(&Value::Null)
    }
}

impl From<()> for TemplateOptions {
    fn from((): ()) -> Self {
        Self::new()
    }
}

/// A model's chat templates.
#[derive(Default)]
pub(super) struct Templates {
    pub default: Option<String>,
    /// A few models have a second one, for conversations with tools.
    pub tool_use: Option<String>,
}

impl Templates {
    pub fn reply_format(&self) -> ReplyFormat {
        let both: String = self.default.iter().chain(&self.tool_use).map(String::as_str).collect();
        ReplyFormat::of_template(&both)
    }

    pub fn render(
        &self,
        messages: &[Message],
        special_tokens: &Object,
        options: &TemplateOptions,
    ) -> Result<String> {
        let mut variables = special_tokens.clone();
        variables.extend([
            ("messages".into(), messages.iter().map(Message::for_template).collect()),
            ("add_generation_prompt".into(), json!(true)),
            ("tools".into(), Value::Null),
            ("documents".into(), Value::Null),
        ]);
        variables.extend(options.variables.clone());
        let for_tools = self.tool_use.as_ref().filter(|_| !variables["tools"].is_null());
        let source = for_tools.or(self.default.as_ref());
        let source =
            source.ok_or_else(|| error!(Unsupported, "this model has no chat template"))?;
        ensure!(!source.trim().is_empty(), InvalidFile, "the chat template is empty");
        let variables = Value::Object(variables);
        environment(variables.to_string().len())
            .and_then(|environment| environment.render_str(&portable(source), Serde(&variables)))
            .map_err(|cause| error!(InvalidArgument, "the chat template failed: {cause}"))
    }
}

fn environment(input_bytes: usize) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    // A template comes with the model, and must not be able to run for ever.
    environment.set_fuel(Some(1_000_000 + 400 * input_bytes as u64));
    python::install(&mut environment);
    environment.add_filter("tojson", json::tojson);
    environment.add_function("raise_exception", |message: String| -> Result<(), _> {
        Err(python::invalid(message))
    });
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format))
            .map(|()| text)
            .map_err(|_| python::invalid("bad date format"))
    });
    Ok(environment)
}

/// Python's Jinja reads every line ending as `\n`, and transformers adds a `generation` block
/// that marks text for training without changing it.
fn portable(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rename = |rest: &str| {
        let name = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match name {
            Some("generation" | "endgeneration") => rest.replacen("generation", "with", 1),
            _ => rest.to_owned(),
        }
    };
    source.split("{%").map(rename).collect::<Vec<_>>().join("{%")
}
