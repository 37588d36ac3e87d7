//! Turns the scheduler's updates into a response, whole or as server-sent events.

mod choice;
mod logprobs;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use self::choice::{Choice, ChoiceBody};
use crate::engine::Updates;
use crate::error::{ApiError, Result};
use crate::request::Context;

/// What a request says about its response.
pub struct Format {
    pub endpoint: Endpoint,
    pub delivery: Delivery,
    /// The choices for each prompt.
    pub n: usize,
    pub has_logprobs: bool,
}

pub enum Endpoint {
    Chat {
        max_calls: usize,
    },
    Completion {
        /// The text that starts each prompt's choices, if any does.
        echoes: Vec<String>,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Whole,
    Stream { has_usage: bool },
}

/// A whole response, or one event of a stream.
#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<ChoiceBody>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

pub struct Reply {
    id: String,
    created: u64,
    format: Format,
    choices: Vec<Choice>,
    context: Arc<Context>,
}

impl Reply {
    pub fn new(format: Format, count: usize, context: Arc<Context>) -> Self {
        let (prefix, echoes) = match &format.endpoint {
            Endpoint::Chat { .. } => ("chatcmpl", &[][..]),
            Endpoint::Completion { echoes } => ("cmpl", &echoes[..]),
        };
        let echo = |index| echoes.get(index / format.n).cloned().unwrap_or_default();
        let choices = (0..count).map(|index| Choice::new(index, echo(index))).collect();
        Self { id: format!("{prefix}-{}", random_id(24)), created: now(), format, choices, context }
    }

    pub async fn respond(mut self, mut updates: Updates) -> Result<Response> {
        if self.format.delivery != Delivery::Whole {
            let events = self.events(updates).map(Ok::<_, Infallible>);
            return Ok(Sse::new(events).keep_alive(KeepAlive::new()).into_response());
        }
        while !self.is_finished() {
            self.receive(&mut updates).await?;
        }
        // With logprobs the JSON can be megabytes long, and other streams would wait for it.
        let has_logprobs = self.format.has_logprobs;
        let mut write = move || {
            let choices = (0..self.choices.len()).map(|index| self.take(index)).collect();
            Json(self.envelope(choices, Some(self.usage()))).into_response()
        };
        if has_logprobs {
            spawn_blocking(write).await.map_err(ApiError::internal)
        } else {
            Ok(write())
        }
    }

    /// A stream that fails ends with an error in place of `[DONE]`.
    fn events(self, updates: Updates) -> impl Stream<Item = Event> {
        let batches = stream::unfold(Some((self, updates)), async |state| {
            let (mut reply, mut updates) = state?;
            Some(match reply.receive(&mut updates).await {
                Ok(index) => {
                    (reply.events_for(index), (!reply.is_finished()).then_some((reply, updates)))
                }
                Err(error) => (vec![event(&error.json())], None),
            })
        });
        batches.flat_map(stream::iter)
    }

    fn events_for(&mut self, index: usize) -> Vec<Event> {
        let has_usage = self.format.delivery == Delivery::Stream { has_usage: true };
        let mut events = Vec::new();
        if self.choices[index].has_news() {
            let choice = self.take(index);
            events.push(event(&self.envelope(vec![choice], has_usage.then_some(Value::Null))));
        }
        if self.is_finished() {
            events.extend(has_usage.then(|| event(&self.envelope(Vec::new(), Some(self.usage())))));
            events.push(Event::default().data("[DONE]"));
        }
        events
    }

    /// Waits for an update, and returns the index of the choice that it was for.
    async fn receive(&mut self, updates: &mut Updates) -> Result<usize> {
        let (index, update) = updates.next().await?;
        self.choices[index].absorb(&update, &self.format)?;
        Ok(index)
    }

    fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.summary().is_some())
    }

    fn take(&mut self, index: usize) -> ChoiceBody {
        self.choices[index].take(&self.format, &self.context.tokenizer)
    }

    fn envelope(&self, choices: Vec<ChoiceBody>, usage: Option<Value>) -> Envelope<'_> {
        let object = match (&self.format.endpoint, self.format.delivery) {
            (Endpoint::Chat { .. }, Delivery::Whole) => "chat.completion",
            (Endpoint::Chat { .. }, Delivery::Stream { .. }) => "chat.completion.chunk",
            (Endpoint::Completion { .. }, _) => "text_completion",
        };
        let model = &self.context.model_name;
        Envelope { id: &self.id, object, created: self.created, model, choices, usage }
    }

    fn usage(&self) -> Value {
        let (mut prompt, mut cached, mut new) = (0, 0, 0);
        for choices in self.choices.chunks(self.format.n) {
            // A prompt counts once, and what its choices share with each other is not "cached".
            let summaries = || choices.iter().filter_map(Choice::summary);
            prompt += summaries().next().map_or(0, |it| it.prompt_tokens());
            cached += summaries().map(|it| it.cached_tokens()).min().unwrap_or(0);
            new += summaries().map(|it| it.generated_tokens()).sum::<usize>();
        }
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": { "cached_tokens": cached },
        })
    }
}

fn event(data: &impl Serialize) -> Event {
    Event::default().json_data(data).expect("every key is a string")
}

fn random_id(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}

/// Seconds since 1970.
pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
