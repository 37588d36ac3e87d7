//! What is asked of a scheduler.

use std::collections::BTreeMap;

use mlx_rs::Result;

use super::Constraint;
use crate::error::ensure;
use crate::generate::GenerateOptions;
use crate::reply::ReplyParser;
use crate::tokenizer::{Message, TemplateOptions, Tokenizer};

const MAX_TOP_LOGPROBS: usize = 20;

/// Names a request that a [`Scheduler`](super::Scheduler) has accepted. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(super) u64);

/// A prompt, and how to continue it.
///
/// Logits go through the repetition penalty, then the other penalties and the bias, then the
/// constraint, and then the temperature and filters of the [`options`](Self::options).
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(super) prompt: Vec<u32>,
    /// For a conversation, what splits the reply, and the tokens that would skip its reasoning.
    pub(super) chat: Option<(ReplyParser, Vec<u32>)>,
    pub(super) options: GenerateOptions,
    pub(super) logprobs: Option<usize>,
    pub(super) presence_penalty: f64,
    pub(super) frequency_penalty: f64,
    pub(super) logit_bias: BTreeMap<u32, f64>,
    pub(super) constraint: Option<Constraint>,
}

impl Request {
    /// Continues a text. All of the reply is [`Piece::Text`](crate::Piece::Text).
    pub fn new(prompt: Vec<u32>) -> Self {
        Self {
            prompt,
            chat: None,
            options: GenerateOptions::new(),
            logprobs: None,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: BTreeMap::new(),
            constraint: None,
        }
    }

    /// Asks for the next turn of a conversation. The reply is split into reasoning, text and calls
    /// of the template's [`tools`](TemplateOptions::tools).
    pub fn chat(
        tokenizer: &Tokenizer,
        messages: &[Message],
        template: impl Into<TemplateOptions>,
    ) -> Result<Self> {
        let template = template.into();
        let text = tokenizer.render_chat(messages, template.clone())?;
        let parser = ReplyParser::new(tokenizer.reply_format(), &text, template.tool_list());
        let opening = tokenizer.encode_text(parser.answer_opening(), false)?;
        let prompt = tokenizer.encode_text(&text, false)?;
        Ok(Self { chat: Some((parser, opening)), ..Self::new(prompt) })
    }

    /// The tokens of the prompt.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// Sets the sampling, the seed, the stop strings and the limit. The scheduler's own
    /// [`prefill_chunk`](super::SchedulerOptions::prefill_chunk) replaces theirs.
    pub fn options(self, options: GenerateOptions) -> Self {
        Self { options, ..self }
    }

    /// Reports each token's log-probability, and those of the `top` likeliest tokens, up to 20.
    /// They are the model's own, before any penalty, constraint or temperature.
    pub fn logprobs(self, top: usize) -> Self {
        Self { logprobs: Some(top), ..self }
    }

    /// Subtracts this from the logit of each token that the reply already has. It is from -2 to 2.
    pub fn presence_penalty(self, presence_penalty: f64) -> Self {
        Self { presence_penalty, ..self }
    }

    /// Subtracts this from a token's logit for each time that the reply has it. It is from -2 to 2.
    pub fn frequency_penalty(self, frequency_penalty: f64) -> Self {
        Self { frequency_penalty, ..self }
    }

    /// Adds `bias`, from -100 to 100, to the logit of `token`.
    pub fn logit_bias(mut self, token: u32, bias: f64) -> Self {
        self.logit_bias.insert(token, bias);
        self
    }

    /// Holds the whole reply to `constraint`, so a model that reasons is made to answer at once.
    /// A stop string or a limit can still cut the reply short.
    pub fn constraint(self, constraint: Constraint) -> Self {
        Self { constraint: Some(constraint), ..self }
    }

    pub(super) fn check(&self, vocab_size: usize) -> Result<()> {
        self.options.check()?;
        for (name, value) in
            [("presence", self.presence_penalty), ("frequency", self.frequency_penalty)]
        {
            let is_valid = value.abs() <= 2.0;
            ensure!(is_valid, InvalidArgument, "the {name} penalty is {value}, not from -2 to 2");
        }
        for (&token, &bias) in &self.logit_bias {
            ensure!(
                (token as usize) < vocab_size,
                InvalidArgument,
                "the logit bias: token {token} is outside the vocabulary of {vocab_size}"
            );
            let is_valid = bias.abs() <= 100.0;
            ensure!(is_valid, InvalidArgument, "the logit bias is {bias}, not from -100 to 100");
        }
        let (top, most) = (self.logprobs.unwrap_or(0), MAX_TOP_LOGPROBS);
        ensure!(top <= most, InvalidArgument, "{top} top log-probabilities are more than {most}");
        Ok(())
    }
}
