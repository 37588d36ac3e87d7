//! Generation, as iterators over text.

use std::iter::FusedIterator;

use mlx_rs::Result;

use super::engine::Engine;
use super::{FinishReason, Summary};
use crate::tokenizer::{TextStream, Tokenizer};

/// The new text of one prompt, in pieces that are never empty and never split a character.
///
/// It can be dropped at any point, and it ends after an error.
#[derive(Debug)]
#[must_use = "nothing is generated until the iterator advances"]
pub struct Text<'a>(pub(super) BatchText<'a>);

impl Text<'_> {
    /// What has been done so far.
    pub fn summary(&self) -> &Summary {
        &self.0.summaries()[0]
    }

    /// The pieces so far, without special tokens.
    pub(crate) fn plain_text(&self) -> &str {
        self.0.streams[0].plain_text()
    }
}

impl Iterator for Text<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.map(|mut pieces| pieces.swap_remove(0)))
    }
}

/// The next piece of each prompt's text, which is empty for one that has nothing new.
///
/// It can be dropped at any point, and it ends after an error.
#[derive(Debug)]
#[must_use = "nothing is generated until the iterator advances"]
pub struct BatchText<'a> {
    engine: Engine<'a>,
    streams: Vec<TextStream<'a>>,
}

impl<'a> BatchText<'a> {
    pub(super) fn new(mut engine: Engine<'a>, tokenizer: &'a Tokenizer, continues: bool) -> Self {
        engine.eos_tokens.extend(tokenizer.end_tokens());
        let stream = |prompt: &Vec<u32>| {
            let (before, options) = (if continues { &prompt[..] } else { &[] }, &engine.options);
            TextStream::new(tokenizer, before, &options.stops, options.show_special_tokens)
        };
        Self { streams: engine.prompts.iter().map(stream).collect(), engine }
    }

    /// What has been done so far for each prompt.
    pub fn summaries(&self) -> &[Summary] {
        &self.engine.summaries
    }

    /// Runs to the end, and returns the remaining text of each prompt.
    pub fn finish(&mut self) -> Result<Vec<String>> {
        let mut texts = vec![String::new(); self.streams.len()];
        for pieces in self {
            texts.iter_mut().zip(pieces?).for_each(|(text, piece)| text.push_str(&piece));
        }
        Ok(texts)
    }

    fn decode(&mut self, tokens: Vec<Option<u32>>) -> Result<Vec<String>> {
        let rows = self.streams.iter_mut().zip(&mut self.engine.summaries).zip(tokens);
        rows.map(|((stream, summary), token)| {
            let mut piece = token.map(|token| stream.push(token)).transpose()?.unwrap_or_default();
            if summary.finish_reason.is_some() && !stream.is_stopped() {
                piece += &stream.finish()?;
            }
            if stream.is_stopped() {
                summary.finish_reason = Some(FinishReason::StopString);
            }
            Ok(piece)
        })
        .collect()
    }
}

impl Iterator for BatchText<'_> {
    type Item = Result<Vec<String>>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.engine.step()?.and_then(|tokens| self.decode(tokens)) {
                Ok(pieces) if pieces.iter().all(String::is_empty) => {}
                result => return Some(result.map_err(|error| self.engine.fail(error))),
            }
        }
    }
}

impl FusedIterator for Text<'_> {}
impl FusedIterator for BatchText<'_> {}
