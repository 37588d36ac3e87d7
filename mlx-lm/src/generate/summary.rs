//! Counts and times of a generation.

use std::time::Duration;

use serde::Serialize;

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model produced an end-of-text token.
    EndOfText,
    /// The text reached a stop string.
    StopString,
    /// It produced as many tokens as were allowed.
    MaxTokens,
    /// The model cannot read any more. In a batch, the longest prompt decides.
    ContextFull,
}

/// What has been done for one prompt.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub(crate) prompt_tokens: usize,
    pub(crate) cached_tokens: usize,
    pub(crate) generated_tokens: usize,
    pub(crate) fused_steps: usize,
    pub(crate) is_widened: bool,
    pub(crate) finish_reason: Option<FinishReason>,
    pub(crate) time_to_first_token: Option<Duration>,
    pub(crate) elapsed: Duration,
}

impl Summary {
    /// The length of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// How many of the prompt's tokens were found in the cache.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// The new tokens, without one that ended the text.
    pub fn generated_tokens(&self) -> usize {
        self.generated_tokens
    }

    /// How many steps ran in our own fused kernels, and not in MLX's plain operations.
    pub fn fused_steps(&self) -> usize {
        self.fused_steps
    }

    /// Whether the activations overflowed `f16`, so that the text was computed again in `f32`. The
    /// text is right, but loading the model in another type would be faster.
    pub fn is_widened(&self) -> bool {
        self.is_widened
    }

    /// Why it ended. It is `None` until then, and after an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish_reason
    }

    /// The wait for the first token, which includes reading the prompt.
    pub fn time_to_first_token(&self) -> Option<Duration> {
        self.time_to_first_token
    }

    /// The wait for all the tokens so far. The caller's time between them does not count.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }
}
