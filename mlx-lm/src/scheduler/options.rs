//! A scheduler's limits, and its speculation.

use mlx_rs::Result;

use crate::cache::Memory;
use crate::error::ensure;
use crate::model::Model;

const MAX_DRAFT_TOKENS: usize = 32;

/// Options of [`Scheduler::new`](super::Scheduler::new).
#[derive(Clone, Debug)]
#[must_use]
pub struct SchedulerOptions<'a> {
    pub(super) max_rows: usize,
    pub(super) memory_budget: Option<usize>,
    pub(super) prefill_chunk: Option<usize>,
    pub(super) context_length: usize,
    pub(super) look_ahead: Option<bool>,
    pub(super) draft_model: Option<&'a Model>,
    pub(super) prompt_lookup: bool,
    draft_tokens: usize,
}

impl<'a> SchedulerOptions<'a> {
    /// The defaults, for which `()` also stands.
    pub fn new() -> Self {
        Self {
            max_rows: 32,
            memory_budget: None,
            prefill_chunk: None,
            context_length: usize::MAX,
            look_ahead: None,
            draft_model: None,
            prompt_lookup: false,
            draft_tokens: 3,
        }
    }

    /// How many requests run at once. The default is 32.
    pub fn max_rows(self, max_rows: usize) -> Self {
        Self { max_rows, ..self }
    }

    /// The most memory that caches and kept prefixes hold between steps. The default is half of
    /// what [MLX's limit](mlx_rs::memory::limit) leaves when the scheduler is made.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }

    /// How many tokens of prompts a step reads. Fewer keep running replies smooth, and more start
    /// new ones sooner. The default is 128 on the CPU, and 1,024 on a GPU.
    pub fn prefill_chunk(self, tokens: usize) -> Self {
        Self { prefill_chunk: Some(tokens), ..self }
    }

    /// Lowers the limit on the tokens of a prompt and its reply together.
    pub fn context_length(self, context_length: usize) -> Self {
        Self { context_length, ..self }
    }

    /// Starts each pass before the tokens of the last have been read, so that the device does not
    /// wait for the host. A token then arrives up to one step later. The default is on for a GPU, and
    /// off for the CPU. It has no effect on a model with recurrent layers.
    pub fn look_ahead(self, look_ahead: bool) -> Self {
        Self { look_ahead: Some(look_ahead), ..self }
    }

    /// Lets a smaller model with the same tokenizer guess tokens, which one step then checks.
    pub fn draft_model(self, model: &'a Model) -> Self {
        Self { draft_model: Some(model), ..self }
    }

    /// Guesses that a text goes on as it did the last time that it had the same few tokens. Where
    /// it never had them, the draft model guesses, if there is one.
    pub fn prompt_lookup(self, prompt_lookup: bool) -> Self {
        Self { prompt_lookup, ..self }
    }

    /// How many tokens are guessed at a time, up to 32. The default is 3.
    pub fn draft_tokens(self, draft_tokens: usize) -> Self {
        Self { draft_tokens, ..self }
    }

    /// The most guesses in a step, which is 0 without speculation.
    pub(super) fn max_drafts(&self) -> usize {
        if self.prompt_lookup || self.draft_model.is_some() { self.draft_tokens } else { 0 }
    }

    pub(super) fn check(&self, model: &Model) -> Result<()> {
        let counts = [
            ("the number of rows", self.max_rows),
            ("the prefill chunk", self.prefill_chunk.unwrap_or(1)),
            ("the context length", self.context_length),
            ("the number of draft tokens", self.draft_tokens),
        ];
        for (name, count) in counts {
            ensure!(count > 0, InvalidArgument, "{name} must be at least 1");
        }
        let (count, most) = (self.draft_tokens, MAX_DRAFT_TOKENS);
        ensure!(count <= most, InvalidArgument, "{count} draft tokens are more than {most}");
        let mut models = self.draft_model.into_iter().chain([model]);
        ensure!(
            self.max_drafts() == 0 || models.all(|one| !one.memory.contains(&Memory::Recurrent)),
            Unsupported,
            "speculation cannot take a wrong guess back out of a model's recurrent state"
        );
        Ok(())
    }
}

impl Default for SchedulerOptions<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl From<()> for SchedulerOptions<'_> {
    fn from((): ()) -> Self {
        Self::new()
    }
}
