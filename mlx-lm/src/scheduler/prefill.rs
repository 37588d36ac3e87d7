//! Starts waiting requests, and reads their prompts a chunk at a time.
//!
//! Where it can, a request *boards* its batch with its last chunk unread. The batch's next pass then
//! reads that too, which saves a pass through the weights.

use std::collections::BTreeSet;

use mlx_rs::prelude::*;

use super::sampler::sample;
use super::{RequestId, Scheduler};
use crate::cache::{Cache, Memory};
use crate::generate::SNAPSHOT_MARGIN;

/// This many prompts take turns, so that a long one does not hold up the short ones behind it.
const MAX_READERS: usize = 4;
/// Fewer shared tokens are quicker to read twice than to keep.
const MIN_SHARED: usize = 16;
/// The most that a prompt's new tokens times all of its tokens may come to, for it to board.
/// Without our kernels, a batch's attention may need a mask of that size, which a prompt alone does not.
const MAX_BOARDING_PAIRS: usize = 1 << 22;

/// A request whose text is being read into a cache of its own.
pub(super) struct Reader {
    pub id: RequestId,
    pub cache: Cache,
    /// The lengths at which a copy of the cache is kept, for other requests to go on from.
    checkpoints: BTreeSet<usize>,
}

impl Scheduler<'_> {
    /// Lets up to one chunk of tokens board, and returns how many fewer did.
    pub(super) fn board(&mut self) -> usize {
        let unread = self.rows().map(|(id, size)| self.sequences[&id].unread_prompt(size.len));
        let mut left = self.chunk.saturating_sub(unread.sum());
        loop {
            self.admit();
            let count = self.readers.front().and_then(|reader| self.boarding_count(reader));
            let Some(count) = count.filter(|&count| count <= left) else { return left };
            left -= count;
            let Reader { id, cache, .. } = self.readers.pop_front().expect("there is a reader");
            self.sequences.entry(id).and_modify(|it| it.boarded_with = Some(cache.len()));
            self.join(id, &if cache.is_empty() { self.blank.clone() } else { cache });
        }
    }

    /// How many tokens a reader has left, if its batch can read them.
    fn boarding_count(&self, reader: &Reader) -> Option<usize> {
        let sequence = &self.sequences[&reader.id];
        let (len, count) = (sequence.text.len(), sequence.text.len() - reader.cache.len());
        let has_room = |kind: &Memory| match *kind {
            Memory::Window(window) => len <= window as usize,
            kind => kind != Memory::Recurrent,
        };
        let can_board = !sequence.is_suspect
            && !sequence.summary.is_widened
            && reader.checkpoints.is_empty()
            && count <= self.chunk.min(MAX_BOARDING_PAIRS / len)
            && self.model.memory.iter().all(has_room);
        can_board.then_some(count)
    }

    /// Reads up to `left` tokens in passes of their own, from one prompt or several.
    pub(super) fn prefill(&mut self, mut left: usize) {
        loop {
            self.admit();
            let reader = self.readers.front().filter(|it| self.boarding_count(it).is_none());
            let Some(Reader { id, cache, checkpoints }) = reader else { return };
            let stop = checkpoints.first().copied().unwrap_or(self.sequences[id].text.len());
            let (id, count) = (*id, self.chunk.min(stop - cache.len()));
            if count > left {
                return;
            }
            left -= count;
            if let Err(error) = self.read(count) {
                self.end(id, Err(error));
            }
        }
    }

    /// Starts waiting requests in order, for as long as they fit.
    fn admit(&mut self) {
        let first: Vec<_> = self.waiting.iter().copied().take(self.options.max_rows).collect();
        for id in first {
            let running = self.running().count();
            if self.readers.len() == MAX_READERS || running == self.options.max_rows {
                return;
            }
            if self.waits_for_a_row(id) || self.waits_for_a_reader(id) {
                continue;
            }
            let needed = self.committed().saturating_add(self.need_to_start(id));
            if running > 0 && needed > self.budget.bytes {
                return;
            }
            self.waiting.remove(&id);
            match self.start(id) {
                Ok(reader) => self.readers.push_back(reader),
                Err(error) => self.end(id, Err(error)),
            }
        }
    }

    /// Whether a batch is about to read a start that this request shares.
    fn waits_for_a_row(&self, id: RequestId) -> bool {
        self.rows().any(|(other, _)| {
            let (text, other) = (&self.sequences[&id].text, &self.sequences[&other]);
            other.boarded_with.is_some_and(|read| common(text, &other.text) >= read + MIN_SHARED)
        })
    }

    /// Whether another request has yet to read a start that this one shares. If so, that one will
    /// keep a copy of its cache there.
    fn waits_for_a_reader(&mut self, id: RequestId) -> bool {
        let text = &self.sequences[&id].text;
        self.readers.iter_mut().any(|reader| {
            let other = &self.sequences[&reader.id].text;
            let most = text.len().min(other.len()).saturating_sub(SNAPSHOT_MARGIN);
            let shared = common(text, other).min(most);
            if shared >= reader.cache.len() + MIN_SHARED {
                reader.checkpoints.insert(shared);
            }
            reader.checkpoints.contains(&shared)
        })
    }

    /// [`Prefixes::find`](super::Prefixes::find), with what the running requests have read. A row is
    /// copied only now that another request has a use for it.
    fn find_prefix(&mut self, id: RequestId) -> Result<(Cache, usize)> {
        let (text, is_wide) = (&self.sequences[&id].text, self.sequences[&id].summary.is_widened);
        let found = self.prefixes.find(self.model, text, is_wide)?;
        let rows = self.rows_in(self.batch_of(id)).map(|(other, _)| other);
        let read = rows.filter(|other| self.sequences[other].boarded_with.is_none());
        match read.map(|other| (common(text, &self.sequences[&other].text), other)).max() {
            Some((shared, other)) if shared >= found.1 + MIN_SHARED => self.keep_prefix(other),
            _ => return Ok(found),
        }
        self.prefixes.find(self.model, &self.sequences[&id].text, is_wide)
    }

    fn start(&mut self, id: RequestId) -> Result<Reader> {
        let (mut cache, longest) = self.find_prefix(id)?;
        let sequence = self.sequences.get_mut(&id).expect("it was waiting");
        let (text, summary) = (&sequence.text, &mut sequence.summary);
        cache.final_len = text.len() as i32;
        if summary.generated_tokens == 0 {
            summary.cached_tokens = cache.len();
        }
        // A window or a recurrent state cannot go back, so it is kept where later prompts are likely
        // to part from this one: where an earlier one did, and just before its end.
        let cannot_go_back = self.model.memory.iter().any(|kind| match *kind {
            Memory::Window(window) => (window as usize) < text.len() + sequence.room(),
            kind => kind == Memory::Recurrent,
        });
        let last = text.len().saturating_sub(SNAPSHOT_MARGIN);
        let is_worth_keeping = |&at: &usize| cannot_go_back && at >= cache.len() + MIN_SHARED;
        let checkpoints = [longest.min(last), last].into_iter().filter(is_worth_keeping).collect();
        Ok(Reader { id, cache, checkpoints })
    }

    /// Lets the first reader read `count` tokens. If that is the rest, it chooses the next token.
    fn read(&mut self, count: usize) -> Result<()> {
        let mut reader = self.readers.pop_front().expect("there is a reader");
        let (id, cache, model) = (reader.id, &mut reader.cache, self.model);
        let sequence = self.sequences.get_mut(&id).expect("it is running");
        let tokens = &sequence.text[cache.len()..][..count];
        cache.tokens.extend(tokens);
        let tokens = Array::from_slice(tokens, [1, count])?;
        if cache.tokens.len() < sequence.text.len() {
            self.fused.read(&tokens, cache)?;
            if reader.checkpoints.remove(&cache.len()) {
                self.prefixes.insert(model, cache.clone());
            }
            self.readers.push_back(reader);
            return Ok(());
        }
        let (logits, _) = self.fused.next_logits(&tokens, cache)?;
        let allowed = sequence.masks(&mut Vec::new(), model.config.vocab_size(), &self.ends)?.pop();
        let Some(token) = sample(&logits, &[sequence.draw(&[], allowed)])?.remove(0) else {
            // The activations may have overflowed `f16`, and would then fit `f32`.
            if std::mem::replace(&mut sequence.summary.is_widened, true)
                || model.dtype() != Dtype::Float16
            {
                return Err(model.not_finite());
            }
            self.waiting.insert(id);
            return Ok(());
        };
        cache.eval()?;
        if self.push(id, token)? {
            self.join(id, cache);
        } else {
            self.end(id, Ok(()));
        }
        self.prefixes.insert(model, reader.cache);
        Ok(())
    }
}

/// How many tokens two texts start with that are the same.
fn common(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
