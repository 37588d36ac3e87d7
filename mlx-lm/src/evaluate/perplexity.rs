//! How well a model predicts a text.

use std::fmt;

use mlx_rs::fast;
use mlx_rs::prelude::*;

use crate::decoder::Purpose;
use crate::error::ensure;
use crate::model::Model;
use crate::tokenizer::Tokenizer;

/// Options of [`perplexity`].
#[must_use]
pub struct PerplexityOptions<'a> {
    chunk: usize,
    progress: Box<dyn FnMut(u64, u64) + 'a>,
}

/// The result of [`perplexity`].
#[derive(Clone, Copy, Debug)]
pub struct Perplexity {
    total_loss: f64,
    scored_tokens: usize,
}

/// The perplexity of `text`, by the method of llama.cpp's `llama-perplexity`.
///
/// The tokens are cut into chunks, and a shorter remainder is dropped. Each chunk is read on its
/// own, and only what the second half of it predicts is scored. If the model starts a text with a
/// token, that replaces the first of each chunk.
pub fn perplexity<'a>(
    model: &Model,
    tokenizer: &Tokenizer,
    text: &str,
    options: impl Into<PerplexityOptions<'a>>,
) -> Result<Perplexity> {
    let PerplexityOptions { chunk, mut progress } = options.into();
    ensure!(chunk >= 4, InvalidArgument, "a chunk must have at least 4 tokens, not {chunk}");
    model.check_length(chunk)?;
    let (mut tokens, start) = (tokenizer.encode(text)?, tokenizer.encode("")?);
    let count = tokens.len();
    ensure!(
        count >= chunk,
        InvalidArgument,
        "the text has {count} tokens, and a chunk needs {chunk}"
    );
    model.check_ids(&tokens)?;

    let mut result = Perplexity { total_loss: 0.0, scored_tokens: 0 };
    let mut is_wide = false;
    for (index, ids) in tokens.chunks_exact_mut(chunk).enumerate() {
        progress(index as u64, (count / chunk) as u64);
        ids[0] = start.first().copied().unwrap_or(ids[0]);
        let ids = Array::from_slice(ids, [1, chunk])?;
        let mut loss = total_loss(model, &ids, is_wide)?;
        if !loss.is_finite() && !is_wide && model.dtype() == Dtype::Float16 {
            is_wide = true;
            loss = total_loss(model, &ids, is_wide)?;
        }
        if !loss.is_finite() {
            return Err(model.not_finite());
        }
        result.total_loss += loss;
        result.scored_tokens += chunk - 1 - chunk / 2;
    }
    Ok(result)
}

/// The loss over the second half of `ids`. If `is_wide`, activations are in `f32`.
fn total_loss(model: &Model, ids: &Array, is_wide: bool) -> Result<f64> {
    let (middle, mut cache) = (ids.dim(1)? / 2, model.new_cache());
    cache.is_wide = is_wide;
    let hidden =
        model.hidden(&ids.get((.., ..-1))?, is_wide.then_some(&mut cache), Purpose::Graph)?;
    let logits = model.head(&hidden.get((.., middle..))?)?.astype(Dtype::Float32)?;
    let losses = fast::cross_entropy(&logits, &ids.get((.., middle + 1..))?)?;
    Ok(losses.sum(..)?.item::<f32>()?.into())
}

impl Perplexity {
    /// The exponential of the mean loss.
    pub fn value(self) -> f64 {
        (self.total_loss / self.scored_tokens as f64).exp()
    }

    /// How many predictions that is the mean of.
    pub fn scored_tokens(self) -> usize {
        self.scored_tokens
    }
}

impl<'a> PerplexityOptions<'a> {
    /// The defaults, for which `()` also stands.
    pub fn new() -> Self {
        Self { chunk: 512, progress: Box::new(|_, _| {}) }
    }

    /// The tokens in a chunk. The default is 512.
    pub fn chunk(self, chunk: usize) -> Self {
        Self { chunk, ..self }
    }

    /// Calls `listener` with the chunks that are done, and their total.
    pub fn progress(self, listener: impl FnMut(u64, u64) + 'a) -> Self {
        Self { progress: Box::new(listener), ..self }
    }
}

impl Default for PerplexityOptions<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl From<()> for PerplexityOptions<'_> {
    fn from((): ()) -> Self {
        Self::new()
    }
}

impl fmt::Debug for PerplexityOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerplexityOptions").field("chunk", &self.chunk).finish_non_exhaustive()
    }
}
