//! Generation, as iterators over tokens.

mod engine;
mod options;
mod sampler;
mod summary;
mod text;

use std::iter::FusedIterator;

use mlx_rs::Result;

pub(crate) use self::engine::SNAPSHOT_MARGIN;
use self::engine::{CacheSlot, Engine};
pub use self::options::GenerateOptions;
pub(crate) use self::sampler::{COLDEST, filter, lower};
pub use self::summary::{FinishReason, Summary};
pub use self::text::{BatchText, Text};
use crate::cache::Cache;
use crate::error::error;
use crate::model::Model;
use crate::tokenizer::Tokenizer;

impl Model {
    /// The tokens that continue `prompt`. [`Tokens::text`] turns them into text.
    ///
    /// An empty prompt, one longer than the context and a token outside the vocabulary are errors.
    /// The work is done as the iterator advances, on the stream that is current now.
    pub fn generate(
        &self,
        prompt: &[u32],
        options: impl Into<GenerateOptions>,
    ) -> Result<Tokens<'_>> {
        self.generate_batch(&[prompt], options).map(Tokens)
    }

    /// [`generate`](Self::generate), which does not read again the start of `prompt` that `cache`
    /// holds. Whatever else it holds is replaced by the rest of the prompt and by the output.
    pub fn generate_cached<'a>(
        &'a self,
        prompt: &[u32],
        cache: &'a mut Cache,
        options: impl Into<GenerateOptions>,
    ) -> Result<Tokens<'a>> {
        let engine =
            Engine::new(self, vec![prompt.to_vec()], CacheSlot::Lent(cache), options.into())?;
        Ok(Tokens(Batch(engine)))
    }

    /// Continues several prompts at once. They may differ in length.
    pub fn generate_batch(
        &self,
        prompts: &[impl AsRef<[u32]>],
        options: impl Into<GenerateOptions>,
    ) -> Result<Batch<'_>> {
        let prompts = prompts.iter().map(|prompt| prompt.as_ref().to_vec()).collect();
        Engine::new(self, prompts, CacheSlot::Own(self.new_cache()), options.into()).map(Batch)
    }
}

/// The new tokens of one prompt, without the one that ends the text.
///
/// It can be dropped at any point, and it ends after an error.
#[derive(Debug)]
#[must_use = "nothing is generated until the iterator advances"]
pub struct Tokens<'a>(Batch<'a>);

impl<'a> Tokens<'a> {
    /// The text of the remaining tokens. The tokenizer's end-of-text token ends it too.
    pub fn text(self, tokenizer: &'a Tokenizer) -> Text<'a> {
        Text(self.0.text(tokenizer))
    }

    /// [`text`](Self::text), as a text of its own: it has no space to join it to the prompt.
    pub(crate) fn separate_text(self, tokenizer: &'a Tokenizer) -> Text<'a> {
        Text(BatchText::new(self.0.0, tokenizer, false))
    }

    /// What has been done so far.
    pub fn summary(&self) -> &Summary {
        &self.0.summaries()[0]
    }
}

impl Iterator for Tokens<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()?.map(|rows| rows[0]).transpose()
    }
}

/// For each step, the new token of each prompt, or `None` for a prompt that has finished.
///
/// It can be dropped at any point, and it ends after an error.
#[derive(Debug)]
#[must_use = "nothing is generated until the iterator advances"]
pub struct Batch<'a>(Engine<'a>);

impl<'a> Batch<'a> {
    /// The text of the remaining tokens. The tokenizer's end-of-text token ends a row too.
    pub fn text(self, tokenizer: &'a Tokenizer) -> BatchText<'a> {
        BatchText::new(self.0, tokenizer, true)
    }

    /// What has been done so far for each prompt.
    pub fn summaries(&self) -> &[Summary] {
        &self.0.summaries
    }
}

impl Iterator for Batch<'_> {
    type Item = Result<Vec<Option<u32>>>;

    fn next(&mut self) -> Option<Self::Item> {
        if !std::mem::take(&mut self.0.options.stops).is_empty() {
            let error = error!(InvalidArgument, "stop strings apply to text; call `text` first");
            return Some(Err(self.0.fail(error)));
        }
        self.0
            .step()
            .filter(|step| !step.as_ref().is_ok_and(|rows| rows.iter().all(Option::is_none)))
    }
}

impl FusedIterator for Tokens<'_> {}
impl FusedIterator for Batch<'_> {}
