//! The decoder that every architecture shares.

pub(crate) mod block;
mod mask;
mod pace;

use std::fmt;
use std::sync::Arc;

use mlx_rs::compare::tapped;
use mlx_rs::nn::{Embedding, Linear};
use mlx_rs::prelude::*;

use self::block::{Block, Norm, linear, placeholder};
use self::mask::Visibility;
use self::pace::Pace;
use crate::cache::Cache;
use crate::config::{Architecture, Config};
use crate::error::{ensure, error};

/// A causal language model.
///
/// Generation borrows it immutably, so one model in an `Arc` serves any number of threads. As a
/// [`Tree`], its paths are the names of a Hugging Face checkpoint.
#[derive(Clone, Tree)]
pub struct Model {
    #[tree(rename = "model.embed_tokens")]
    pub(crate) embed_tokens: Embedding,
    #[tree(rename = "model.layers")]
    pub(crate) layers: Vec<Block>,
    #[tree(rename = "model.norm")]
    pub(crate) norm: Norm,
    /// Absent if the embedding serves as the head.
    pub(crate) lm_head: Option<Linear>,
    #[tree(skip)]
    pub(crate) config: Arc<Config>,
    #[tree(skip)]
    pub(crate) warnings: Vec<String>,
}

impl Model {
    /// A model with placeholders for weights.
    pub(crate) fn skeleton(config: Config) -> Result<Self> {
        let Config { vocab_size, hidden_size, tied_head, .. } = config;
        let layers = (0..config.layer_count()).map(|layer| Block::new(&config, layer));
        Ok(Self {
            embed_tokens: Embedding::from_weight(placeholder([vocab_size, hidden_size])?)?,
            layers: layers.collect::<Result<_>>()?,
            norm: Norm::new(&config, hidden_size)?,
            lm_head: (!tied_head).then(|| linear(hidden_size, vocab_size, false)).transpose()?,
            config: Arc::new(config),
            warnings: Vec::new(),
        })
    }

    /// The architecture and sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The type that the model computes in.
    pub fn dtype(&self) -> Dtype {
        self.norm.rms.weight().dtype()
    }

    /// What was wrong with the files but did not stop the loading, such as a stale index.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// An empty cache for this model and its clones.
    pub fn new_cache(&self) -> Cache {
        Cache::new(&self.config)
    }

    /// Makes earlier caches another model's, after a change to the weights.
    pub(crate) fn disown_caches(&mut self) {
        self.config = Arc::new(Config::clone(&self.config));
    }

    /// The logits `[rows, count, vocabulary]` after each of `tokens`, which is `[rows, count]`.
    ///
    /// The tokens follow whatever is in `cache`, and are added to it. They are read on the host to
    /// be checked, so they cannot be the input of a compiled function.
    ///
    /// It [taps](mlx_rs::compare::tapped) `model.embed_tokens`, `model.layers.N` and `model.norm`.
    pub fn forward(&self, tokens: &Array, mut cache: Option<&mut Cache>) -> Result<Array> {
        let ([rows, count], dtype) = (tokens.dims()?, tokens.dtype());
        ensure!(dtype.is_integer(), InvalidArgument, "tokens must be integers, not {dtype}");
        let ids = tokens.astype(Dtype::Int64)?.to_vec::<i64>()?;
        self.check_ids(&ids)?;
        self.check_length(count as usize + cache.as_deref().map_or(0, Cache::len))?;
        if let Some(cache) = cache.as_deref_mut() {
            cache.check(&self.config, Some(rows))?;
            if rows == 1 && cache.tokens.len() == cache.len() {
                cache.tokens.extend(ids.iter().map(|&id| id as u32));
            }
        }
        let hidden = self.hidden(tokens, cache.as_deref_mut());
        // A failure leaves some layers ahead of the others.
        self.head(&hidden.inspect_err(|_| cache.into_iter().for_each(Cache::clear))?)
    }

    /// The logits `[rows, vocabulary]` after the last of `tokens`.
    pub(crate) fn next_logits(&self, tokens: &Array, cache: &mut Cache) -> Result<Array> {
        self.head(&self.read(tokens, cache)?.get((.., -1))?)
    }

    /// [`hidden`](Self::hidden) for generation, which may start to evaluate it.
    pub(crate) fn read(&self, tokens: &Array, cache: &mut Cache) -> Result<Array> {
        self.run_blocks(tokens, Some(cache), Pace::for_reading(tokens))
    }

    /// The output of the last block.
    pub(crate) fn hidden(&self, tokens: &Array, cache: Option<&mut Cache>) -> Result<Array> {
        self.run_blocks(tokens, cache, Pace::default())
    }

    fn run_blocks(
        &self,
        tokens: &Array,
        cache: Option<&mut Cache>,
        mut pace: Pace,
    ) -> Result<Array> {
        let count = tokens.dim(1)?;
        let offset = cache.as_deref().map_or(0, Cache::len) as i32;
        let padding = cache.as_deref().and_then(|cache| cache.padding.as_ref());
        let full = Visibility::new(offset, count, None, padding)?;
        let sliding = Visibility::new(offset, count, self.config.window, padding)?;
        let mut caches = cache.into_iter().flat_map(|cache| &mut cache.layers);

        let mut x = self.embed_tokens.forward(tokens)?;
        // An embedding in a block-float format has no dtype of its own.
        x = x.astype(self.dtype())?;
        if self.config.architecture == Architecture::Gemma3 {
            x = (x * f64::from(self.config.hidden_size).sqrt())?;
        }
        x = tapped("model.embed_tokens", x);
        for (index, (block, &slides)) in self.layers.iter().zip(&self.config.slides).enumerate() {
            let visibility = if slides { &sliding } else { &full };
            pace.admit(&x)?;
            x = block.forward(&x, visibility.as_mask(), caches.next())?;
            x = tapped(format_args!("model.layers.{index}"), x);
        }
        Ok(x)
    }

    /// The logits, from the output of the last block.
    pub(crate) fn head(&self, hidden: &Array) -> Result<Array> {
        self.logits(&self.normalize(hidden)?)
    }

    /// The last norm of the output of the last block.
    pub(crate) fn normalize(&self, hidden: &Array) -> Result<Array> {
        Ok(tapped("model.norm", self.norm.forward(hidden)?))
    }

    /// The logits, from the output of the last norm.
    pub(crate) fn logits(&self, x: &Array) -> Result<Array> {
        let logits = match &self.lm_head {
            Some(head) => head.forward(x)?,
            None => self.embed_tokens.as_linear(x)?,
        };
        match self.config.logit_cap {
            Some(cap) => (logits / cap)?.tanh()? * cap,
            None => Ok(logits),
        }
    }

    pub(crate) fn check_ids<T: Copy + Into<i64>>(&self, ids: &[T]) -> Result<()> {
        ensure!(!ids.is_empty(), InvalidArgument, "there are no tokens to read");
        let size = self.config.vocab_size;
        match ids.iter().map(|&id| id.into()).find(|id| !(0..size.into()).contains(id)) {
            Some(id) => {
                Err(error!(InvalidArgument, "token {id} is outside the vocabulary of {size}"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_length(&self, count: usize) -> Result<()> {
        let most = self.config.context_length();
        ensure!(count <= most, InvalidArgument, "{count} tokens do not fit the context of {most}");
        Ok(())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("architecture", &self.config.architecture)
            .field("layers", &self.layers.len())
            .field("dtype", &self.dtype())
            .finish_non_exhaustive()
    }
}
