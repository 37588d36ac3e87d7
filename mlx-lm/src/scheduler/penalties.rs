//! The changes that one request makes to single logits.

use std::collections::BTreeMap;

use super::Request;

/// A request's penalties and biases, with the tokens that they apply to so far.
#[derive(Clone)]
pub(super) struct Penalties {
    repetition: f32,
    presence: f32,
    frequency: f32,
    tokens: BTreeMap<u32, Entry>,
}

#[derive(Clone, Default)]
struct Entry {
    is_in_prompt: bool,
    /// How many times the reply has it.
    count: u32,
    bias: f32,
}

impl Penalties {
    pub fn new(request: &Request) -> Self {
        let repetition = request.options.repetition_penalty as f32;
        let mut tokens = BTreeMap::<_, Entry>::new();
        for (&token, &bias) in &request.logit_bias {
            tokens.entry(token).or_default().bias = bias as f32;
        }
        for &token in request.prompt.iter().filter(|_| repetition != 1.0) {
            tokens.entry(token).or_default().is_in_prompt = true;
        }
        let (presence, frequency) = (request.presence_penalty, request.frequency_penalty);
        Self { repetition, presence: presence as f32, frequency: frequency as f32, tokens }
    }

    /// Counts a token of the reply.
    pub fn push(&mut self, token: u32) {
        if (self.repetition, self.presence, self.frequency) != (1.0, 0.0, 0.0) {
            self.tokens.entry(token).or_default().count += 1;
        }
    }

    /// Each changed token, with its repetition penalty and what is then added to its logit.
    pub fn changes(&self) -> impl Iterator<Item = (u32, f32, f32)> {
        self.tokens.iter().map(|(&token, &Entry { is_in_prompt, count, bias })| {
            let repetition = if is_in_prompt || count > 0 { self.repetition } else { 1.0 };
            let presence = if count > 0 { self.presence } else { 0.0 };
            (token, repetition, bias - presence - self.frequency * count as f32)
        })
    }
}
