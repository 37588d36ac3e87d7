//! Chat templates, rendered as transformers renders them.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use mlx_rs::Result;
use serde_json::{Value, json};

use super::Message;
use crate::error::error;
use crate::files::Object;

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
}

impl From<()> for TemplateOptions {
    fn from((): ()) -> Self {
        Self::new()
    }
}

pub(super) fn render(
    source: &str,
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
    environment(json!(variables).to_string().len())
        .and_then(|environment| environment.render_str(&portable(source), Serde(&variables)))
        .map_err(|cause| error!(InvalidArgument, "the chat template failed: {cause}"))
}

fn environment(input_bytes: usize) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // A template comes with the model, and must not be able to run for ever.
    environment.set_fuel(Some(1_000_000 + 400 * input_bytes as u64));
    // Python cannot iterate over `None`, and templates test `tools` that way.
    environment.add_test("iterable", |value: &minijinja::Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    environment.add_function("raise_exception", |message: String| -> Result<(), _> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format))
            .map(|()| text)
            .map_err(|_| minijinja::Error::new(ErrorKind::InvalidOperation, "bad date format"))
    });
    Ok(environment)
}

/// Python's Jinja reads every line ending as `\n`, and transformers adds a `generation` block
/// that marks text for training without changing it.
fn portable(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n");
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            let spell = |word| format!("{open} {word} {close}");
            source = source.replace(&spell(tag), &spell(plain));
        }
    }
    source
}
