//! One choice of a reply.

use std::mem::{replace, take};

use mlx_lm::{FinishReason, Piece, Summary, Token, Tokenizer, ToolCall, Update};
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::Logprobs;
use super::{Delivery, Endpoint, Format, random_id};
use crate::error::{ApiError, Result};

/// Mistral's templates refuse an id of any other length when the call comes back in a prompt.
const CALL_ID_LENGTH: usize = 9;

/// Holds what has come from the scheduler and has not been sent yet.
#[derive(Default)]
pub struct Choice {
    index: usize,
    text: String,
    reasoning: String,
    calls: Vec<Value>,
    tokens: Vec<Token>,
    summary: Option<Summary>,
    has_begun: bool,
    call_count: usize,
    /// The characters in the tokens that have been sent.
    offset: usize,
}

#[derive(Serialize)]
pub struct ChoiceBody {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Text(String),
    Message(Value),
    Delta(Value),
}

impl Choice {
    pub fn new(index: usize, text: String) -> Self {
        Self { index, text, ..Self::default() }
    }

    /// It is there once the choice has finished.
    pub fn summary(&self) -> Option<&Summary> {
        self.summary.as_ref()
    }

    pub fn absorb(&mut self, update: &Update, format: &Format) -> Result<()> {
        self.summary = update.outcome().transpose().map_err(ApiError::internal)?.cloned();
        if format.has_logprobs {
            self.tokens.extend_from_slice(update.tokens());
        }
        for piece in update.pieces() {
            match piece {
                Piece::Text(text) => self.text += text,
                Piece::Reasoning(text) => self.reasoning += text,
                Piece::ToolCall(call) => self.add_call(call, format),
                _ => return Err(ApiError::internal("the reply has a piece of an unknown kind")),
            }
        }
        Ok(())
    }

    fn add_call(&mut self, call: &ToolCall, format: &Format) {
        if matches!(format.endpoint, Endpoint::Chat { max_calls } if self.call_count == max_calls) {
            return;
        }
        let function = json!({ "name": call.name(), "arguments": call.arguments().to_string() });
        let mut call =
            json!({ "id": random_id(CALL_ID_LENGTH), "type": "function", "function": function });
        if format.delivery != Delivery::Whole {
            call["index"] = self.call_count.into();
        }
        self.calls.push(call);
        self.call_count += 1;
    }

    pub fn has_news(&self) -> bool {
        let has_text = !self.text.is_empty() || !self.reasoning.is_empty();
        has_text || !self.calls.is_empty() || !self.tokens.is_empty() || self.summary.is_some()
    }

    /// Hands over what has not been sent.
    pub fn take(&mut self, format: &Format, tokenizer: &Tokenizer) -> ChoiceBody {
        let tokens = take(&mut self.tokens);
        let logprobs = format.has_logprobs.then(|| match format.endpoint {
            Endpoint::Chat { .. } => Logprobs::chat(tokenizer, &tokens),
            Endpoint::Completion { .. } => {
                Logprobs::completion(tokenizer, &tokens, &mut self.offset)
            }
        });
        let content = match (&format.endpoint, format.delivery) {
            (Endpoint::Chat { .. }, Delivery::Whole) => Content::Message(self.take_message()),
            (Endpoint::Chat { .. }, Delivery::Stream { .. }) => Content::Delta(self.take_delta()),
            (Endpoint::Completion { .. }, _) => Content::Text(take(&mut self.text)),
        };
        let finish_reason = self.summary.as_ref().map(|summary| match summary.finish_reason() {
            Some(FinishReason::MaxTokens | FinishReason::ContextFull) => "length",
            _ if self.call_count > 0 => "tool_calls",
            _ => "stop",
        });
        ChoiceBody { index: self.index, content, logprobs, finish_reason }
    }

    fn take_message(&mut self) -> Value {
        let mut message = self.take_delta();
        if message["content"] == "" && self.call_count > 0 {
            message["content"] = Value::Null;
        }
        message["refusal"] = Value::Null;
        message
    }

    fn take_delta(&mut self) -> Value {
        let is_first = !replace(&mut self.has_begun, true);
        let mut delta =
            if is_first { json!({ "role": "assistant", "content": "" }) } else { json!({}) };
        for (name, text) in
            [("content", &mut self.text), ("reasoning_content", &mut self.reasoning)]
        {
            if !text.is_empty() {
                delta[name] = take(text).into();
            }
        }
        if !self.calls.is_empty() {
            delta["tool_calls"] = take(&mut self.calls).into();
        }
        delta
    }
}
