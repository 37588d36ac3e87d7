//! Chooses tokens from logits, on the device.

use mlx_rs::prelude::*;

use super::GenerateOptions;

/// Below this temperature, sampling cannot be told from taking the likeliest token.
pub(crate) const COLDEST: f64 = 1e-6;

#[derive(Clone)]
pub(super) struct Sampler {
    key: Option<Array>,
    /// `[rows, vocabulary]`: whether each token has occurred. Kept only for a penalty.
    seen: Option<Array>,
}

impl Sampler {
    pub fn new(options: &GenerateOptions, prompts: &[Vec<u32>], vocab_size: usize) -> Result<Self> {
        let seen = (options.repetition_penalty != 1.0).then(|| {
            let mut seen = vec![false; prompts.len() * vocab_size];
            for (row, prompt) in seen.chunks_mut(vocab_size).zip(prompts) {
                prompt.iter().for_each(|&token| row[token as usize] = true);
            }
            Array::from_slice(&seen, [prompts.len(), vocab_size])
        });
        Ok(Self { key: options.seed.map(random::key).transpose()?, seen: seen.transpose()? })
    }

    /// The `[rows, 1]` tokens for `[rows, vocabulary]` logits.
    pub fn choose(&mut self, logits: Array, options: &GenerateOptions) -> Result<Array> {
        let Some(seen) = self.seen.take() else { return self.draw(logits, options) };
        let logits = logits.astype(Dtype::Float32)?;
        let lowered = lower(&logits, &Array::scalar(options.repetition_penalty as f32)?);
        let tokens = self.draw(ops::select(&seen, lowered, logits)?, options)?;
        let every_token = ops::arange(0, seen.dim(1)?, 1, tokens.dtype())?;
        self.seen = Some((seen | every_token.equal(&tokens))?);
        Ok(tokens)
    }

    fn draw(&mut self, logits: Array, options: &GenerateOptions) -> Result<Array> {
        let temperature = options.effective_temperature();
        if temperature < COLDEST {
            return logits.argmax(keepdims(-1));
        }
        let logits = filter((logits.astype(Dtype::Float32)? / temperature)?, options)?;
        let tokens = match &mut self.key {
            None => random::categorical(&logits, ())?,
            Some(key) => {
                let (kept, used) = random::split(key)?;
                *key = kept;
                random::categorical(&logits, &used)?
            }
        };
        tokens.expand_dims(-1)
    }
}

/// Applies a repetition penalty.
pub(crate) fn lower(logits: &Array, penalty: &Array) -> Result<Array> {
    ops::select(&logits.less(0.0)?, logits * penalty, logits / penalty)
}

/// Each filter is a floor on the logits, so tokens that tie are kept or dropped together.
pub(crate) fn filter(mut logits: Array, options: &GenerateOptions) -> Result<Array> {
    let above = |logits: Array, floor: Result<Array>| {
        ops::select(&logits.less(floor)?, f64::NEG_INFINITY, logits)
    };
    let best = logits.max(keepdims(-1))?;
    let mut candidates = logits.clone();
    if let Some(k) = options.top_k.filter(|&k| k < logits.shape()[1] as usize) {
        candidates = logits.topk(k as i32, -1)?;
        logits = above(logits, candidates.min(keepdims(-1)))?;
    }
    if let Some(p) = options.top_p.filter(|&p| p < 1.0) {
        let rising = candidates.sort(-1)?;
        let is_needed = rising.softmax(-1)?.cumsum(-1, ())?.greater(1.0 - p)?;
        logits = above(logits, ops::select(&is_needed, rising, &best)?.min(keepdims(-1)))?;
    }
    match options.min_p.filter(|&p| p > 0.0) {
        Some(p) => above(logits, best + p.ln()),
        None => Ok(logits),
    }
}
