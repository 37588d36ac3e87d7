//! One request while it is being served: its text so far, and what decides its next token.

use std::borrow::Cow;
use std::time::Instant;

use mlx_rs::prelude::*;

use super::penalties::Penalties;
use super::sampler::Draw;
use super::{Constraint, Request, Token, Update};
use crate::cache::Cache;
use crate::generate::{FinishReason, GenerateOptions, Summary};
use crate::reply::{Piece, ReplyParser, ToolCall};
use crate::tokenizer::{TextStream, Tokenizer};

pub(super) struct Sequence<'a> {
    /// The prompt, and the tokens that have been chosen after it.
    pub text: Vec<u32>,
    pub summary: Summary,
    /// What the draft model has read.
    pub draft_cache: Option<Cache>,
    /// Until the batch has read its prompt: how many of the tokens it came to its row with.
    pub boarded_with: Option<usize>,
    /// Whether it was part of a pass that failed, and so has to be read alone.
    pub is_suspect: bool,
    options: GenerateOptions,
    penalties: Penalties,
    constraint: Option<Constraint>,
    logprobs: Option<usize>,
    seed: u64,
    /// The most tokens of the reply, and why.
    limit: (usize, FinishReason),
    stream: TextStream<'a>,
    splitter: Splitter,
    submitted: Instant,
}

/// What becomes of the reply's text.
enum Splitter {
    Plain,
    Parser(ReplyParser),
    /// It is the JSON of one call.
    Call(String),
}

impl<'a> Sequence<'a> {
    pub fn new(request: Request, tokenizer: &'a Tokenizer, context_length: usize) -> Result<Self> {
        let penalties = Penalties::new(&request);
        let Request { prompt, chat, options, logprobs, constraint, .. } = request;
        // A tokenizer may drop a space at the start of a text, which a constraint has counted.
        let before = match (&constraint, &chat) {
            (Some(_), _) => Cow::Owned(tokenizer.encode_text(".", false)?),
            (None, Some(_)) => Cow::default(),
            (None, None) => Cow::Borrowed(&prompt[..]),
        };
        let stream =
            TextStream::new(tokenizer, &before, &options.stops, options.show_special_tokens);
        let (stream, splitter) = match (&constraint, chat) {
            (Some(held), _) if held.is_tool_call => (stream, Splitter::Call(String::new())),
            (None, Some((parser, _))) => {
                (stream.showing(parser.markers()), Splitter::Parser(parser))
            }
            _ => (stream, Splitter::Plain),
        };
        let seed = match options.seed {
            Some(seed) => seed,
            None if options.effective_temperature() == 0.0 => 0,
            None => random::bits(2, ())?.view(Dtype::Uint64)?.item()?,
        };
        let limit = options.limit(prompt.len(), context_length);
        let mut summary = Summary { prompt_tokens: prompt.len(), ..Summary::default() };
        if constraint.as_ref().is_some_and(Constraint::is_complete) {
            summary.finish_reason = Some(FinishReason::EndOfText);
        } else if limit.0 == 0 {
            summary.finish_reason = Some(limit.1);
        }
        Ok(Self {
            text: prompt,
            summary,
            draft_cache: None,
            boarded_with: None,
            is_suspect: false,
            options,
            penalties,
            constraint,
            logprobs,
            seed,
            limit,
            stream,
            splitter,
            submitted: Instant::now(),
        })
    }

    /// How many more tokens the reply may have.
    pub fn room(&self) -> usize {
        self.limit.0 - self.summary.generated_tokens
    }

    /// How many tokens of its prompt are still to go into a row of `len` positions.
    pub fn unread_prompt(&self, len: i32) -> usize {
        self.boarded_with.map_or(0, |_| self.text.len().saturating_sub(len as usize))
    }

    pub fn is_finished(&self) -> bool {
        self.summary.finish_reason.is_some()
    }

    /// For the next token and for the one after each of `drafts`, which tokens the constraint
    /// allows. It cuts the drafts at the first that cannot be right.
    pub fn masks(
        &mut self,
        drafts: &mut Vec<u32>,
        vocab_size: usize,
        ends: &[u32],
    ) -> Result<Vec<Vec<bool>>> {
        let Some(constraint) = &mut self.constraint else { return Ok(Vec::new()) };
        let mut masks = vec![constraint.allowed(vocab_size, ends)?];
        let mut ahead = None;
        for (index, &draft) in drafts.iter().enumerate() {
            let ahead = ahead.get_or_insert_with(|| constraint.fork());
            let goes_on = masks[index][draft as usize] && !ends.contains(&draft);
            let next =
                goes_on.then(|| ahead.push(draft).and_then(|()| ahead.allowed(vocab_size, ends)));
            let Some(Ok(mask)) = next else { break };
            masks.push(mask);
        }
        drafts.truncate(masks.len() - 1);
        Ok(masks)
    }

    /// How to choose the token after `drafts`, supposing that they are right.
    pub fn draw(&self, drafts: &[u32], allowed: Option<Vec<bool>>) -> Draw<'_> {
        let mut penalties = Cow::Borrowed(&self.penalties);
        drafts.iter().for_each(|&draft| penalties.to_mut().push(draft));
        let (options, position) = (&self.options, self.summary.generated_tokens + drafts.len());
        Draw { options, penalties, allowed, logprobs: self.logprobs, seed: self.seed, position }
    }

    /// Takes the next token. One of `ends` ends the reply instead.
    pub fn push(&mut self, token: Token, ends: &[u32], update: &mut Update) -> Result<()> {
        let id = token.id;
        self.text.push(id);
        (self.boarded_with, self.is_suspect) = (None, false);
        self.summary.time_to_first_token.get_or_insert(self.submitted.elapsed());
        if ends.contains(&id) && (!self.options.ignore_eos || self.constraint.is_some()) {
            self.summary.finish_reason = Some(FinishReason::EndOfText);
            return Ok(());
        }
        update.tokens.push(token);
        self.summary.generated_tokens += 1;
        self.penalties.push(id);
        self.constraint.as_mut().map(|constraint| constraint.push(id)).transpose()?;
        update.pieces.extend(self.splitter.push(self.stream.push(id)?));
        self.summary.finish_reason = if self.stream.is_stopped() {
            Some(FinishReason::StopString)
        } else if self.constraint.as_ref().is_some_and(Constraint::is_complete) {
            Some(FinishReason::EndOfText)
        } else {
            (self.room() == 0).then_some(self.limit.1)
        };
        Ok(())
    }

    /// Gives out the text that was held back.
    pub fn finish(&mut self, update: &mut Update) -> Result<Summary> {
        if !self.stream.is_stopped() {
            update.pieces.extend(self.splitter.push(self.stream.finish()?));
        }
        if self.stream.is_stopped() {
            self.summary.finish_reason = Some(FinishReason::StopString);
        }
        update.pieces.extend(self.splitter.finish());
        Ok(Summary { elapsed: self.submitted.elapsed(), ..self.summary.clone() })
    }
}

impl Splitter {
    fn push(&mut self, text: String) -> Vec<Piece> {
        match self {
            _ if text.is_empty() => Vec::new(),
            Self::Plain => vec![Piece::Text(text)],
            Self::Parser(parser) => parser.push(&text),
            Self::Call(json) => {
                json.push_str(&text);
                Vec::new()
            }
        }
    }

    fn finish(&mut self) -> Vec<Piece> {
        match std::mem::replace(self, Self::Plain) {
            Self::Plain => Vec::new(),
            Self::Parser(mut parser) => parser.finish(),
            Self::Call(json) => {
                match serde_json::from_str(&json).ok().and_then(ToolCall::from_json) {
                    Some(call) => vec![Piece::ToolCall(call)],
                    None => self.push(json),
                }
            }
        }
    }
}
