//! Holds a reply to a JSON schema or a regular expression.

use std::fmt::{self, Write};
use std::panic::AssertUnwindSafe;
use std::thread;

use llguidance::Matcher;
use llguidance::api::TopLevelGrammar;
use mlx_rs::Result;
use serde_json::{Value, json};

use crate::error::{ensure, error};
use crate::tokenizer::Tokenizer;

/// Without a bound, a model can write white space between two JSON tokens for ever.
const JSON_SPACE: &str = r"[\x20\x0A\x09]{1,20}";
/// llguidance bounds its own work, except within one step of an expression such as `a?a?a?`, whose
/// time and memory grow with the square of its length.
const MAX_PATTERN_BYTES: usize = 4096;
/// The compiler recurses through a schema's references. This is enough for any within the limit.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// The texts that a reply may be. At each step, the tokens that lead to none of them are ruled out.
///
/// It is compiled for one tokenizer. Clone it to use it in several [`Request`](super::Request)s.
pub struct Constraint {
    matcher: AssertUnwindSafe<Matcher>,
    pub(super) is_tool_call: bool,
    /// The address of the vocabulary that it was compiled for, which `matcher` keeps alive.
    vocabulary: usize,
}

impl Constraint {
    /// The largest schema or list of tools, as compact JSON. A regular expression, alone or in a
    /// schema, may have 4,096 bytes.
    pub const MAX_BYTES: usize = 64 << 10;

    /// JSON that `schema` accepts, with an object's properties in the schema's order.
    ///
    /// A keyword that cannot be enforced is an error, as is a `$ref` to another document.
    pub fn json_schema(tokenizer: &Tokenizer, schema: &Value) -> Result<Self> {
        check_size("the schema", schema.to_string().len(), Self::MAX_BYTES)?;
        let grammar = TopLevelGrammar::from_json_schema(with_settings(schema)?);
        Self::compile(tokenizer, grammar).map_err(|error| error.context("the schema"))
    }

    /// Text that `pattern` matches from start to end. The syntax is that of the `regex` crate.
    pub fn regex(tokenizer: &Tokenizer, pattern: &str) -> Result<Self> {
        check_size("the regular expression", pattern.len(), MAX_PATTERN_BYTES)?;
        let compiled = Self::compile(tokenizer, TopLevelGrammar::from_regex(pattern));
        compiled.map_err(|error| error.context("the regular expression"))
    }

    /// One call of one of `tools`, with arguments that its `parameters` accept. The reply is a
    /// [`Piece::ToolCall`](crate::Piece::ToolCall), whatever the model's own format is.
    ///
    /// Each tool is `{"type": "function", "function": {"name": …, "parameters": …}}`, or only the
    /// inner object.
    pub fn tool_call(tokenizer: &Tokenizer, tools: &[Value]) -> Result<Self> {
        ensure!(!tools.is_empty(), InvalidArgument, "there are no tools to call");
        let bytes = tools.iter().map(|tool| tool.to_string().len()).sum();
        check_size("the tools", bytes, Self::MAX_BYTES)?;
        let (mut calls, mut rules) = (Vec::new(), String::new());
        for (index, tool) in tools.iter().enumerate() {
            let function = tool.get("function").unwrap_or(tool);
            let name = &function["name"];
            ensure!(name.is_string(), InvalidArgument, "tool {index} has no name");
            let mut schema = match &function["parameters"] {
                Value::Null => with_settings(&json!({ "additionalProperties": false }))?,
                schema => with_settings(schema)?,
            };
            let is_object = schema.get("type").is_none_or(|kind| kind == "object");
            ensure!(is_object, InvalidArgument, "the parameters of {name} are not an object");
            schema["type"] = "object".into();
            let opening = Value::from(format!("{{\"name\": {name}, \"arguments\": "));
            calls.push(format!("{opening} arguments_{index} \"}}\""));
            let _ = writeln!(rules, "arguments_{index}: %json {schema}");
        }
        let grammar = TopLevelGrammar::from_lark(format!("start: {}\n{rules}", calls.join(" | ")));
        let compiled = Self::compile(tokenizer, grammar).map_err(|e| e.context("the tools"))?;
        Ok(Self { is_tool_call: true, ..compiled })
    }

    fn compile(tokenizer: &Tokenizer, grammar: TopLevelGrammar) -> Result<Self> {
        let factory = tokenizer.grammars()?;
        let compile = || {
            let mut matcher = Matcher::new(factory.create_parser(grammar));
            // This finds a grammar that no text fits.
            matcher.compute_mask_or_eos().map_err(failure)?;
            Ok(matcher)
        };
        let matcher = thread::scope(|scope| -> Result<_> {
            let builder = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let compiled = builder.spawn_scoped(scope, compile)?.join();
            compiled.unwrap_or_else(|_| Err(error!(InvalidArgument, "it cannot be compiled")))
        })?;
        let (matcher, vocabulary) = (AssertUnwindSafe(matcher), vocabulary_of(tokenizer)?);
        Ok(Self { matcher, is_tool_call: false, vocabulary })
    }

    pub(super) fn check(&self, tokenizer: &Tokenizer) -> Result<()> {
        let is_ours = self.vocabulary == vocabulary_of(tokenizer)?;
        ensure!(is_ours, InvalidArgument, "the constraint was compiled for another tokenizer");
        Ok(())
    }

    /// Whether the text is whole, and nothing can follow it.
    pub(super) fn is_complete(&self) -> bool {
        self.matcher.is_stopped() && !self.matcher.is_error()
    }

    /// Adds a token that [`allowed`](Self::allowed) allows.
    pub(super) fn push(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(|cause| failure(cause).context("the constraint"))
    }

    /// Whether each of `count` tokens may come next. Those in `ends` may if the text is whole.
    pub(super) fn allowed(&mut self, count: usize, ends: &[u32]) -> Result<Vec<bool>> {
        let mask = self.matcher.compute_mask_or_eos();
        let mask = mask.map_err(|cause| failure(cause).context("the constraint"))?;
        let known = self.matcher.tok_env().map_err(failure)?.tok_trie().eos_token();
        let mut allowed = vec![false; count];
        mask.iter_set_entries(|token| {
            if token < count.min(known as usize) {
                allowed[token] = true;
            }
        });
        for &end in ends.iter().filter(|&&end| (end as usize) < count) {
            allowed[end as usize] = mask.is_allowed(known);
        }
        ensure!(allowed.contains(&true), InvalidArgument, "the constraint allows no token here");
        Ok(allowed)
    }

    /// A copy to try guessed tokens on. It is cheaper than a clone, since it shares the lexer.
    pub(super) fn fork(&self) -> Self {
        Self { matcher: AssertUnwindSafe(self.matcher.0.clone()), ..*self }
    }
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        Self { matcher: AssertUnwindSafe(self.matcher.deep_clone()), ..*self }
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constraint").finish_non_exhaustive()
    }
}

fn vocabulary_of(tokenizer: &Tokenizer) -> Result<usize> {
    Ok(std::sync::Arc::as_ptr(tokenizer.grammars()?.tok_env()).addr())
}

/// Replaces any settings of llguidance's in `schema`, some of which would loosen it.
fn with_settings(schema: &Value) -> Result<Value> {
    let mut schema = if *schema == true { json!({}) } else { schema.clone() };
    ensure!(schema.is_object(), InvalidArgument, "a schema must be an object");
    check_size("a pattern in the schema", longest_pattern(&schema), MAX_PATTERN_BYTES)?;
    schema["x-guidance"] = json!({ "whitespace_pattern": JSON_SPACE });
    Ok(schema)
}

fn longest_pattern(schema: &Value) -> usize {
    let of_field = |(key, value): (&String, &Value)| match (key.as_str(), value) {
        ("pattern", Value::String(pattern)) => pattern.len(),
        ("patternProperties", Value::Object(patterns)) => {
            patterns.keys().map(String::len).fold(longest_pattern(value), usize::max)
        }
        _ => longest_pattern(value),
    };
    match schema {
        Value::Object(fields) => fields.iter().map(of_field).fold(0, usize::max),
        Value::Array(items) => items.iter().map(longest_pattern).fold(0, usize::max),
        _ => 0,
    }
}

fn check_size(what: &str, bytes: usize, most: usize) -> Result<()> {
    ensure!(bytes <= most, InvalidArgument, "{what}: {bytes} bytes are over the limit of {most}");
    Ok(())
}

fn failure(cause: impl fmt::Display) -> mlx_rs::Error {
    error!(InvalidArgument, "{}", cause.to_string().trim_end())
}
