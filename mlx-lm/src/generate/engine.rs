//! The decoding loop, for one prompt or several.

use std::fmt;
use std::time::Instant;

use mlx_rs::prelude::*;
use mlx_rs::{bf16, f16};

use super::sampler::Sampler;
use super::{FinishReason, GenerateOptions, Summary};
use crate::cache::{Cache, Memory};
use crate::error::ensure;
use crate::fused::FusedStep;
use crate::memory::{STEPS_BETWEEN_RELEASES, Wired, release_freed_buffers};
use crate::model::Model;

/// A chat template may change the last few tokens of a prompt when it renders the next turn. So a
/// recurrent model's snapshot is taken this many tokens before the end.
pub(crate) const SNAPSHOT_MARGIN: usize = 8;

/// One token for each row, while it is being computed.
struct Choice {
    tokens: Array,
    /// The greatest of each row's logits, which is not finite if any activation overflowed.
    best_logits: Array,
    /// The sampler as it was before this choice.
    sampler: Sampler,
}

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
    /// The choice for the next step.
    ahead: Option<Choice>,
    /// Each row's prompt, and the tokens that have been chosen after it.
    texts: Vec<Vec<u32>>,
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
        let limit = options.limit(longest(&prompts), model.config.context_length());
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
            texts: prompts.clone(),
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
            Some(choice) => choice,
            None => self.prefill()?,
        };
        if self.steps.is_multiple_of(STEPS_BETWEEN_RELEASES) {
            release_freed_buffers()?;
        }
        if self.steps + 1 < self.limit.0 {
            self.ahead = Some(self.start(&current.tokens, true)?);
        }
        if !are_finite(&current.best_logits)? {
            self.widen(current.sampler)?;
            return self.advance();
        }
        self.steps += 1;
        let tokens = current.tokens.to_vec::<u32>()?;
        self.texts.iter_mut().zip(&tokens).for_each(|(text, &token)| text.push(token));
        if let (Some(_), [token]) = (&self.ahead, &tokens[..]) {
            self.cache.get().tokens.push(*token);
        }
        Ok(tokens)
    }

    /// Prepares to read the texts again with activations in `f32`, if `f16` may have overflowed.
    fn widen(&mut self, sampler: Sampler) -> Result<()> {
        let cache = self.cache.get();
        if cache.is_wide || self.model.dtype() != Dtype::Float16 {
            return Err(self.model.not_finite());
        }
        cache.clear();
        (cache.is_wide, self.ahead, self.sampler) = (true, None, sampler);
        Ok(())
    }

    /// Starts computing the tokens that follow `tokens`, which are a step's or else a prompt's.
    fn start(&mut self, tokens: &Array, is_step: bool) -> Result<Choice> {
        let (logits, is_fused) = self.fused.next_logits(tokens, self.cache.get())?;
        if is_fused && is_step {
            let running = self.summaries.iter_mut().filter(|row| row.finish_reason.is_none());
            running.for_each(|row| row.fused_steps += 1);
        }
        let (best_logits, sampler) = (logits.max(-1)?, self.sampler.clone());
        let tokens = self.sampler.choose(logits, &self.options)?;
        async_eval((&tokens, &best_logits))?;
        Ok(Choice { tokens, best_logits, sampler })
    }

    /// Reads the texts, and starts computing their next tokens. Shorter ones are padded on the left.
    fn prefill(&mut self) -> Result<Choice> {
        self.wired = Wired::on(&self.stream)?;
        let (rows, length) = (self.texts.len(), longest(&self.texts));
        let is_kept = matches!(self.cache, CacheSlot::Lent(_));
        let padding: Vec<_> = self.texts.iter().map(|text| length - text.len()).collect();
        let cache = self.cache.get();
        if let [text] = &self.texts[..] {
            self.model.reuse(cache, text)?;
            cache.tokens.clone_from(text);
            self.summaries[0].cached_tokens = cache.len();
        } else if padding.iter().any(|&count| count > 0) {
            cache.padding = padding.iter().map(|&count| count as i32).collect();
        }
        cache.final_len = length as i32;
        self.summaries.iter_mut().for_each(|row| row.is_widened = cache.is_wide);

        let is_recurrent = self.model.memory.contains(&Memory::Recurrent);
        let snapshot_at = (is_kept && is_recurrent).then(|| length.saturating_sub(SNAPSHOT_MARGIN));
        loop {
            let start = self.cache.get().len();
            let stop = snapshot_at.filter(|&at| at > start).unwrap_or(length);
            let end = stop.min(start.saturating_add(self.options.prefill_chunk));
            let ids = self.texts.iter().zip(&padding).flat_map(|(text, &padding)| {
                (start..end).map(move |at| at.checked_sub(padding).map_or(0, |at| text[at]))
            });
            let chunk = Array::from_slice(&ids.collect::<Vec<_>>(), [rows, end - start])?;
            if end == length {
                return self.start(&chunk, false);
            }
            let cache = self.cache.get();
            self.fused.read(&chunk, cache)?;
            if snapshot_at.is_some_and(|at| end <= at) {
                cache.take_snapshot();
            }
            release_freed_buffers()?;
        }
    }
}

/// It reads their own type, since converting them on the device would wait for the next step.
fn are_finite(logits: &Array) -> Result<bool> {
    Ok(match logits.dtype() {
        Dtype::Float16 => logits.to_vec::<f16>()?.into_iter().all(f16::is_finite),
        Dtype::Bfloat16 => logits.to_vec::<bf16>()?.into_iter().all(bf16::is_finite),
        _ => logits.to_vec::<f32>()?.into_iter().all(f32::is_finite),
    })
}

impl fmt::Debug for Engine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summaries.fmt(f)
    }
}

fn longest(prompts: &[Vec<u32>]) -> usize {
    prompts.iter().map(Vec::len).max().unwrap_or(0)
}
