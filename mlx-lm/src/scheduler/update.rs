//! What a scheduler reports.

use mlx_rs::{Error, Result};

use super::RequestId;
use crate::generate::Summary;
use crate::reply::Piece;

/// What one step did for one request.
#[derive(Debug)]
pub struct Update {
    pub(super) id: RequestId,
    pub(super) tokens: Vec<Token>,
    pub(super) pieces: Vec<Piece>,
    pub(super) outcome: Option<Result<Summary>>,
}

impl Update {
    pub(super) fn new(id: RequestId) -> Self {
        Self { id, tokens: Vec::new(), pieces: Vec::new(), outcome: None }
    }

    /// Which request it is for.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The new tokens, without one that ends the text. Only speculation gives more than one.
    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// The new parts of the reply. They can trail the tokens, since text is held back while it may
    /// be part of a character, a stop string or a tool call.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// How the request ended, if this is its last update.
    pub fn outcome(&self) -> Option<Result<&Summary, &Error>> {
        self.outcome.as_ref().map(Result::as_ref)
    }
}

/// One token of a reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub(super) id: u32,
    pub(super) logprob: Option<f32>,
    pub(super) top_logprobs: Vec<(u32, f32)>,
}

impl Token {
    /// Its place in the vocabulary.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The natural logarithm of its chance, if the request [asked](super::Request::logprobs).
    pub fn logprob(&self) -> Option<f32> {
        self.logprob
    }

    /// The likeliest tokens in its place with their log-probabilities, the likeliest first.
    pub fn top_logprobs(&self) -> &[(u32, f32)] {
        &self.top_logprobs
    }
}

/// A scheduler's load now, and its counts since it was made.
#[derive(Clone, Debug, Default)]
pub struct SchedulerStats {
    pub(super) waiting: usize,
    pub(super) running: usize,
    pub(super) memory: usize,
    pub(super) prefix_memory: usize,
    pub(super) memory_budget: usize,
    pub(super) preemptions: u64,
    pub(super) failed_passes: u64,
    pub(super) drafted_tokens: u64,
    pub(super) accepted_tokens: u64,
}

impl SchedulerStats {
    /// The requests that wait for a row or for memory.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// The requests whose prompts are being read, or whose replies are being written.
    pub fn running(&self) -> usize {
        self.running
    }

    /// The bytes of all caches, including the kept prefixes.
    pub fn memory(&self) -> usize {
        self.memory
    }

    /// The bytes of the prefixes that are kept for later requests.
    pub fn prefix_memory(&self) -> usize {
        self.prefix_memory
    }

    /// The limit on [`memory`](Self::memory).
    pub fn memory_budget(&self) -> usize {
        self.memory_budget
    }

    /// How many times a running request was made to wait, because the others needed its memory.
    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    /// How many times a whole batch failed. That costs only time: each of its requests is read again
    /// alone, and then goes on or gets an error of its own.
    pub fn failed_passes(&self) -> u64 {
        self.failed_passes
    }

    /// How many tokens speculation has guessed.
    pub fn drafted_tokens(&self) -> u64 {
        self.drafted_tokens
    }

    /// How many of the guesses were right.
    pub fn accepted_tokens(&self) -> u64 {
        self.accepted_tokens
    }
}
