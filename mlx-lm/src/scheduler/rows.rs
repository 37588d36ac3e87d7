//! Moves requests into the batches, between their pools, and out again.

use mlx_rs::prelude::*;

use super::{RequestId, Scheduler};
use crate::cache::{BatchCache, Cache, RowSize};

impl Scheduler<'_> {
    /// The requests in the batches.
    pub(super) fn rows(&self) -> impl Iterator<Item = (RequestId, RowSize)> {
        (0..self.batches.len()).flat_map(|batch| self.rows_in(batch))
    }

    /// The requests in one batch, in the order of a pass.
    pub(super) fn rows_in(&self, batch: usize) -> impl Iterator<Item = (RequestId, RowSize)> {
        self.batches[batch].rows().map(|(row, size)| (RequestId(row), size))
    }

    pub(super) fn running(&self) -> impl Iterator<Item = RequestId> {
        self.readers.iter().map(|reader| reader.id).chain(self.rows().map(|(id, _)| id))
    }

    pub(super) fn batch_of(&self, id: RequestId) -> usize {
        self.sequences[&id].summary.is_widened.into()
    }

    fn has_row(&self, id: RequestId) -> bool {
        self.rows().any(|(other, _)| other == id)
    }

    /// Gives a row to a request that is nowhere else. `cache` has read a start of its text.
    pub(super) fn join(&mut self, id: RequestId, cache: &Cache) {
        let (len, spare_rows) = (self.sequences[&id].text.len() as i32 - 1, self.spare_rows(id));
        self.change_batch(self.batch_of(id), |batch| batch.join(id.0, cache, len, spare_rows));
        if !self.has_row(id) {
            self.make_wait(id, true);
        }
    }

    /// Makes a request wait, and drops its caches. One that `is_spoilt` may have NaN in them.
    pub(super) fn requeue(&mut self, id: RequestId, is_spoilt: bool) {
        self.readers.retain(|reader| reader.id != id);
        if self.has_row(id) {
            let batch = self.batch_of(id);
            self.flights[batch] = self.flights[batch].take().and_then(|flight| flight.without(id));
            self.change_batch(batch, |batch| batch.remove(id.0, is_spoilt));
        }
        self.make_wait(id, is_spoilt);
    }

    fn make_wait(&mut self, id: RequestId, is_suspect: bool) {
        let sequence = self.sequences.get_mut(&id).expect("it has yet to end");
        (sequence.draft_cache, sequence.boarded_with) = (None, None);
        sequence.is_suspect |= is_suspect;
        self.waiting.insert(id);
    }

    /// Keeps what a request's row has read, for later requests.
    pub(super) fn keep_prefix(&mut self, id: RequestId) {
        if self.has_row(id)
            && self.sequences[&id].boarded_with.is_none()
            && let Ok(cache) = self.copy_row(id)
        {
            self.prefixes.insert(self.model, cache);
        }
    }

    /// A cache with all but the last token of a request's text. A pass that was started ahead may
    /// have read that too, but has yet to prove finite.
    fn copy_row(&self, id: RequestId) -> Result<Cache> {
        let (batch, text) = (self.batch_of(id), &self.sequences[&id].text);
        let cache = self.batches[batch].copy_out(id.0, &text[..text.len() - 1])?;
        match self.flights[batch] {
            Some(_) => async_eval(&cache.arrays())?,
            None => eval(&cache.arrays())?,
        }
        Ok(cache)
    }

    /// Whether a row cannot take part in another pass where it is.
    pub(super) fn is_stuck(&self, id: RequestId, size: RowSize) -> bool {
        self.sequences[&id].unread_prompt(size.len) == 0
            && (self.turns_long(size) || self.batches[self.batch_of(id)].outgrows(size))
    }

    /// Whether a row is at the length past which the model encodes every position in another way.
    fn turns_long(&self, size: RowSize) -> bool {
        self.model.is_long(size.len) != self.model.is_long(size.len + 1)
    }

    /// Frees the rows that are stuck. No pass may be under way.
    pub(super) fn make_room(&mut self, batch: usize) {
        let stuck = self.rows_in(batch).filter(|&(id, size)| self.is_stuck(id, size));
        for (id, size) in stuck.collect::<Vec<_>>() {
            // Making room for an earlier row may have sent this one back to wait.
            if self.waiting.contains(&id) {
                continue;
            }
            match (!self.turns_long(size)).then(|| self.copy_row(id)) {
                Some(Ok(cache)) => self.move_up(id, &cache),
                _ => self.requeue(id, false),
            }
        }
    }

    /// Gives a request a larger row, if newer requests can make room for it. Otherwise it waits.
    fn move_up(&mut self, id: RequestId, cache: &Cache) {
        self.change_batch(self.batch_of(id), |batch| batch.remove(id.0, false));
        let capacity = self.batches[self.batch_of(id)].capacity_for(cache.len);
        while self.committed().saturating_add(self.need_in_row(id, capacity)) > self.budget.bytes {
            let Some(newest) = self.running().max() else { break };
            self.stats.preemptions += 1;
            self.requeue(newest.max(id), false);
            if newest < id {
                return self.prefixes.insert(self.model, cache.clone());
            }
        }
        self.join(id, cache);
    }

    /// While a pass is under way, the change's writes are left to the next, so that nothing waits.
    pub(super) fn change_batch(
        &mut self,
        index: usize,
        change: impl FnOnce(&mut BatchCache) -> Result<()>,
    ) {
        let (batch, is_busy) = (&mut self.batches[index], self.flights[index].is_some());
        if change(batch).and_then(|()| if is_busy { Ok(()) } else { batch.eval() }).is_err() {
            self.abandon(index);
        }
    }

    /// Makes all rows of a failed batch wait. Reading each alone gives it a token or an error of its
    /// own, so this cannot go on for ever.
    pub(super) fn abandon(&mut self, batch: usize) {
        let rows: Vec<_> = self.rows_in(batch).collect();
        rows.into_iter().for_each(|(id, _)| self.make_wait(id, true));
        self.stats.failed_passes += 1;
        self.batches[batch].clear();
        self.flights[batch] = None;
        // The likeliest cause is a lack of memory.
        self.prefixes.shrink_to(0);
    }
}
