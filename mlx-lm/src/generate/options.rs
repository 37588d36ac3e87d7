//! How tokens are chosen, and when to stop.

use mlx_rs::Result;

use super::FinishReason;
use crate::error::ensure;

/// Options of [`Model::generate`](crate::Model::generate).
///
/// By default it takes the likeliest token until the text ends or the context is full. Logits go
/// through the repetition penalty, the temperature, top-k, top-p and min-p, in that order.
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    pub(crate) max_tokens: usize,
    temperature: Option<f64>,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: Option<f64>,
    pub(crate) min_p: Option<f64>,
    pub(crate) repetition_penalty: f64,
    pub(crate) seed: Option<u64>,
    pub(crate) stops: Vec<String>,
    pub(crate) show_special_tokens: bool,
    pub(crate) ignore_eos: bool,
    pub(crate) prefill_chunk: usize,
}

impl GenerateOptions {
    /// The defaults, for which `()` also stands.
    pub fn new() -> Self {
        Self {
            max_tokens: usize::MAX,
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            repetition_penalty: 1.0,
            seed: None,
            stops: Vec::new(),
            show_special_tokens: false,
            ignore_eos: false,
            prefill_chunk: 1024,
        }
    }

    /// Stops after this many new tokens.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Samples with the logits divided by this. Zero takes the likeliest token.
    ///
    /// The default is 0, or 1 if top-k, top-p or min-p is set.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Samples among the `k` likeliest tokens.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: Some(k), ..self }
    }

    /// Samples among the fewest tokens whose chances add up to `p`.
    pub fn top_p(self, p: f64) -> Self {
        Self { top_p: Some(p), ..self }
    }

    /// Samples among the tokens that are at least `p` times as likely as the likeliest.
    pub fn min_p(self, p: f64) -> Self {
        Self { min_p: Some(p), ..self }
    }

    /// For each token in the prompt or the output so far, divides a positive logit by this and
    /// multiplies a negative one. The default is 1.
    pub fn repetition_penalty(self, repetition_penalty: f64) -> Self {
        Self { repetition_penalty, ..self }
    }

    /// Makes the draws repeatable, whatever other threads draw. Without it they come from
    /// [`mlx_rs::random`]'s process-wide key.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Adds a string that ends the text, and is left out of it. It needs
    /// [`text`](crate::Tokens::text) or a [`Chat`](crate::Chat).
    ///
    /// It may contain special tokens, such as `[/THINK]`. A part of one matches nothing.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Writes special tokens, such as `[THINK]`, into the text. By default they are left out. The
    /// token that ends the text is never written, and a [`Chat`](crate::Chat) keeps none of them.
    pub fn show_special_tokens(self, show_special_tokens: bool) -> Self {
        Self { show_special_tokens, ..self }
    }

    /// Treats end-of-text tokens like any others.
    pub fn ignore_eos(self, ignore_eos: bool) -> Self {
        Self { ignore_eos, ..self }
    }

    /// Reads the prompt this many tokens at a time, which bounds the memory that it takes. The
    /// default is 1,024.
    pub fn prefill_chunk(self, prefill_chunk: usize) -> Self {
        Self { prefill_chunk, ..self }
    }

    /// Returns the error that generation would give for an option out of range.
    pub fn check(&self) -> Result<()> {
        let (temperature, penalty) = (self.effective_temperature(), self.repetition_penalty);
        let (top_p, min_p) = (self.top_p.unwrap_or(1.0), self.min_p.unwrap_or(0.0));
        let ranges = [
            ("the temperature", temperature, 0.0..=1e6),
            ("top-p", top_p, 0.0..=1.0),
            ("min-p", min_p, 0.0..=1.0),
            ("the repetition penalty", penalty, 1e-3..=1e3),
        ];
        for (name, value, range) in ranges {
            let (least, most) = (range.start(), range.end());
            ensure!(
                range.contains(&value),
                InvalidArgument,
                "{name} is {value}, not from {least} to {most}"
            );
        }
        ensure!(self.top_k != Some(0), InvalidArgument, "top-k must be at least 1");
        ensure!(self.prefill_chunk > 0, InvalidArgument, "the prefill chunk must be at least 1");
        ensure!(
            !self.stops.iter().any(String::is_empty),
            InvalidArgument,
            "a stop string is empty"
        );
        Ok(())
    }

    /// The most tokens that may follow a prompt, and why no more may.
    pub(crate) fn limit(
        &self,
        prompt_tokens: usize,
        context_length: usize,
    ) -> (usize, FinishReason) {
        // The last token is produced but never read, so it needs no place in the context.
        match context_length + 1 - prompt_tokens {
            room if room < self.max_tokens => (room, FinishReason::ContextFull),
            _ => (self.max_tokens, FinishReason::MaxTokens),
        }
    }

    pub(crate) fn effective_temperature(&self) -> f64 {
        let has_filter = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        self.temperature.unwrap_or(if has_filter { 1.0 } else { 0.0 })
    }
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl From<()> for GenerateOptions {
    fn from((): ()) -> Self {
        Self::new()
    }
}
