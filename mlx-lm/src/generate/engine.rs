//! The decoding loop, for one prompt or several.

use std::fmt;
use std::time::Instant;

use mlx_rs::prelude::*;

use super::sampler::Sampler;
use super::{FinishReason, GenerateOptions, Summary};
use crate::cache::Cache;
use crate::error::ensure;
use crate::fused::FusedStep;
use crate::memory::{STEPS_BETWEEN_RELEASES, Wired, release_freed_buffers};
use crate::model::Model;

pub(super) enum CacheSlot<'a> {
    Own(Cache),
    Lent(&'a mut Cache),
}

impl CacheSlot<'_> {
    fn get(&mut self) -> &mut Cache {
        match self {
            Self::Own(cache) => cache,
            Self::Lent(cache) => cache,
        }
    }
}

pub(super) struct Engine<'a> {
    model: &'a Model,
    fused: FusedStep<'a>,
    cache: CacheSlot<'a>,
    stream: Stream,
    wired: Option<Wired>,
    sampler: Sampler,
    /// The tokens that are being computed for the next step.
    ahead: Option<Array>,
    steps: usize,
    /// The last step, and why it is.
    limit: (usize, FinishReason),
    has_failed: bool,
    pub options: GenerateOptions,
    pub prompts: Vec<Vec<u32>>,
    pub eos_tokens: Vec<u32>,
    pub summaries: Vec<Summary>,
}

impl<'a> Engine<'a> {
    pub fn new(
        model: &'a Model,
        prompts: Vec<Vec<u32>>,
        mut cache: CacheSlot<'a>,
        options: GenerateOptions,
    ) -> Result<Self> {
        options.check()?;
        cache.get().check(&model.config, None)?;
        ensure!(!prompts.is_empty(), InvalidArgument, "there are no prompts");
        for (row, prompt) in prompts.iter().enumerate() {
            let name =
                || if prompts.len() == 1 { "the prompt".into() } else { format!("prompt {row}") };
            let checked = model.check_length(prompt.len()).and_then(|()| model.check_ids(prompt));
            checked.map_err(|error| error.context(name()))?;
        }
        // The last token is produced but never read, so it needs no place in the context.
        let room = model.config.context_length() + 1 - longest(&prompts);
        let limit = match options.max_tokens {
            most if most <= room => (most, FinishReason::MaxTokens),
            _ => (room, FinishReason::ContextFull),
        };
        let finish_reason = (limit.0 == 0).then_some(limit.1);
        let summary = |prompt: &Vec<u32>| Summary {
            prompt_tokens: prompt.len(),
            finish_reason,
            ..Summary::default()
        };
        Ok(Self {
            model,
            fused: FusedStep::new(model),
            cache,
            stream: Stream::current()?,
            wired: None,
            sampler: Sampler::new(&options, &prompts, model.config.vocab_size())?,
            ahead: None,
            steps: 0,
            limit,
            has_failed: false,
            summaries: prompts.iter().map(summary).collect(),
            eos_tokens: model.config.eos_tokens.clone(),
            options,
            prompts,
        })
    }

    /// The next token of each row that has one, or `None` once every row has finished.
    pub fn step(&mut self) -> Option<Result<Vec<Option<u32>>>> {
        if self.has_failed || self.summaries.iter().all(|row| row.finish_reason.is_some()) {
            self.wired = None;
            return None;
        }
        let started = Instant::now();
        let tokens = match self.stream.clone().scope(|| self.advance()) {
            Ok(tokens) => tokens,
            Err(error) => return Some(Err(self.fail(error))),
        };
        let (elapsed, (last_step, reason)) = (started.elapsed(), self.limit);
        let account = |(row, token): (&mut Summary, u32)| {
            if row.finish_reason.is_some() {
                return None;
            }
            row.elapsed += elapsed;
            row.time_to_first_token.get_or_insert(elapsed);
            if !self.options.ignore_eos && self.eos_tokens.contains(&token) {
                row.finish_reason = Some(FinishReason::EndOfText);
                return None;
            }
            row.generated_tokens += 1;
            row.finish_reason = (self.steps == last_step).then_some(reason);
            Some(token)
        };
        Some(Ok(self.summaries.iter_mut().zip(tokens).map(account).collect()))
    }

    /// Ends the generation. What the cache holds may be incomplete, or may itself have failed.
    pub fn fail(&mut self, error: Error) -> Error {
        (self.has_failed, self.ahead) = (true, None);
        self.cache.get().clear();
        error
    }

    /// Starts the step after this one before waiting, so that the device never runs dry.
    fn advance(&mut self) -> Result<Vec<u32>> {
        let current = match self.ahead.take() {
            Some(tokens) => tokens,
            None => self.prefill()?,
        };
        if self.steps.is_multiple_of(STEPS_BETWEEN_RELEASES) {
            release_freed_buffers()?;
        }
        self.steps += 1;
        if self.steps < self.limit.0 {
            self.ahead = Some(self.start(&current)?);
        }
        let tokens = current.to_vec::<u32>()?;
        if let (Some(_), [token]) = (&self.ahead, &tokens[..]) {
            self.cache.get().tokens.push(*token);
        }
        Ok(tokens)
    }

    /// Starts computing the tokens that follow `tokens`.
    fn start(&mut self, tokens: &Array) -> Result<Array> {
        let logits = match self.fused.next_logits(tokens, self.cache.get())? {
            Some(logits) => {
                self.summaries[0].fused_steps += 1;
                logits
            }
            None => self.model.next_logits(tokens, self.cache.get())?,
        };
        let next = self.sampler.choose(logits, &self.options)?;
        async_eval(&next)?;
        Ok(next)
    }

    /// Reads the prompts, and starts computing their first tokens.
    ///
    /// Shorter prompts get masked filler on the left. That shifts their positions, which changes
    /// nothing because rotary attention depends only on differences between positions.
    fn prefill(&mut self) -> Result<Array> {
        self.wired = Wired::on(&self.stream)?;
        let (rows, length, cache) = (self.prompts.len(), longest(&self.prompts), self.cache.get());
        let padding: Vec<i32> =
            self.prompts.iter().map(|row| (length - row.len()) as i32).collect();
        let mut start = 0;
        if let [prompt] = &self.prompts[..] {
            start = cache.rewind_to(prompt)?;
            cache.tokens.clone_from(prompt);
            self.summaries[0].cached_tokens = start;
        } else if padding.iter().any(|&count| count > 0) {
            cache.padding = Some(Array::from_slice(&padding, [rows, 1, 1, 1])?);
        }
        loop {
            let end = length.min(start.saturating_add(self.options.prefill_chunk));
            let ids = self.prompts.iter().zip(&padding).flat_map(|(prompt, &padding)| {
                (start..end)
                    .map(move |at| at.checked_sub(padding as usize).map_or(0, |at| prompt[at]))
            });
            let chunk = Array::from_slice(&ids.collect::<Vec<_>>(), [rows, end - start])?;
            if end == length {
                return self.start(&chunk);
            }
            // Only the keys and values are needed, so the last block's output is never computed.
            self.model.read(&chunk, self.cache.get())?;
            eval(&self.cache.get().arrays())?;
            release_freed_buffers()?;
            start = end;
        }
    }
}

impl fmt::Debug for Engine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summaries.fmt(f)
    }
}

fn longest(prompts: &[Vec<u32>]) -> usize {
    prompts.iter().map(Vec::len).max().unwrap_or(0)
}
