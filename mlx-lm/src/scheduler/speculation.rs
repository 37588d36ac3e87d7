//! Guesses tokens, so that one step can check several.
//!
//! The model still chooses every token, with the random numbers that it would have used anyway. A
//! guess only lets it choose the one after in the same step, so no guess can change a reply.

use mlx_rs::prelude::*;

use super::sampler::{Draw, sample};
use super::sequence::Sequence;
use super::{RequestId, Scheduler};
use crate::cache::Cache;
use crate::fused::FusedStep;
use crate::model::Model;

/// A larger batch already uses the arithmetic that checking guesses would.
const MAX_ROWS: usize = 4;
/// A lookup needs this many tokens to match, and compares no more than `MAX_MATCH`.
const MIN_MATCH: usize = 3;
const MAX_MATCH: usize = 16;

impl Scheduler<'_> {
    /// Whether a batch of this many rows checks guesses.
    pub(super) fn speculates(&self, rows: usize) -> bool {
        self.options.max_drafts() > 0 && rows <= MAX_ROWS
    }

    /// Guesses at what follows a request's text.
    pub(super) fn guess(&mut self, id: RequestId) -> Vec<u32> {
        let sequence = self.sequences.get_mut(&id).expect("it is running");
        let (model, len) = (self.model, sequence.text.len());
        let most = self.options.max_drafts().min(sequence.room() - 1);
        let encodes_alike =
            |more: &usize| model.is_long((len + more) as i32) == model.is_long(len as i32);
        let count = (1..=most).take_while(encodes_alike).count();
        if count == 0 || sequence.boarded_with.is_some() {
            return Vec::new();
        }
        let found = if self.options.prompt_lookup { look_up(&sequence.text, count) } else { &[] };
        let (Some(draft), []) = (self.options.draft_model, found) else { return found.to_vec() };
        let mut cache = sequence.draft_cache.take().unwrap_or_else(|| draft.new_cache());
        // The reply does not depend on the draft model, so its failure only costs time.
        let Ok(mut drafts) = ask(draft, &mut cache, sequence, count, self.chunk) else {
            return vec![];
        };
        sequence.draft_cache = Some(cache);
        let known = drafts.iter().take_while(|&&id| (id as usize) < model.config.vocab_size());
        drafts.truncate(known.count());
        drafts
    }
}

/// Up to `count` tokens that followed the longest, and then latest, earlier match of the text's end.
fn look_up(text: &[u32], count: usize) -> &[u32] {
    let matched = |&end: &usize| {
        let pairs = text[..end].iter().rev().zip(text.iter().rev()).take(MAX_MATCH);
        pairs.take_while(|(a, b)| a == b).count()
    };
    let best = (MIN_MATCH..text.len()).max_by_key(matched).filter(|end| matched(end) >= MIN_MATCH);
    best.map_or(&[], |end| &text[end..text.len().min(end + count)])
}

/// The draft model's next `count` tokens. While it is more than a chunk behind, it only reads one.
fn ask(
    draft: &Model,
    cache: &mut Cache,
    sequence: &Sequence<'_>,
    count: usize,
    chunk: usize,
) -> Result<Vec<u32>> {
    let (text, mut drafts) = (&sequence.text, Vec::new());
    draft.check_length(text.len() + count)?;
    draft.reuse(cache, text)?;
    cache.final_len = text.len() as i32;
    // After a step it is at most two tokens behind.
    let mut unread = text[cache.len()..].iter().copied().take(chunk.max(2)).collect::<Vec<_>>();
    let mut fused = FusedStep::new(draft);
    while drafts.len() < count {
        cache.tokens.extend(&unread);
        let tokens = Array::from_slice(&unread, [1, unread.len()])?;
        if cache.tokens.len() < text.len() {
            return fused.read(&tokens, cache).map(|()| drafts);
        }
        let draw = Draw { logprobs: None, ..sequence.draw(&drafts, None) };
        let token = sample(&fused.next_logits(&tokens, cache)?.0, &[draw])?.remove(0);
        unread = vec![token.ok_or_else(|| draft.not_finite())?.id];
        drafts.extend(&unread);
    }
    Ok(drafts)
}
