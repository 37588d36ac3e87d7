//! Keeps the caches within the memory budget.
//!
//! What running requests need comes first. The rest of the budget holds spare rows and prefixes.

use mlx_rs::prelude::*;

use super::footprint::{Footprint, blank_cache};
use super::{RequestId, Scheduler, SchedulerOptions};
use crate::cache::Cache;
use crate::error::ensure;

/// The fewest positions that a row has room for.
const MIN_CAPACITY: usize = 256;
/// Each pool costs a GPU more launches, so there all short texts share one, if memory is plentiful.
const ROOMY_CAPACITY: usize = 1024;

pub(super) struct Budget {
    pub bytes: usize,
    model: Footprint,
    draft: Footprint,
    chunk: usize,
    slack: usize,
}

impl Budget {
    /// For the model whose [`blank_cache`] is `blank`.
    pub fn new(blank: &Cache, options: &SchedulerOptions<'_>, chunk: usize) -> Result<Self> {
        let bytes = match options.memory_budget {
            Some(bytes) => bytes,
            None => mlx_rs::memory::limit()?.saturating_sub(mlx_rs::memory::active()?) / 2,
        };
        let draft = options
            .draft_model
            .map(|draft| Footprint::of(&blank_cache(draft)?))
            .transpose()?
            .unwrap_or_default();
        Ok(Self { bytes, model: Footprint::of(blank)?, draft, chunk, slack: options.max_drafts() })
    }

    /// The longest text, up to `most`, that fits when it runs alone.
    pub fn longest_text(&self, most: usize) -> Result<usize> {
        let need = |len| self.model.cache(len, self.chunk).saturating_add(self.for_draft(len));
        let (bytes, least) = (self.bytes, need(1));
        ensure!(
            least <= bytes,
            InvalidArgument,
            "the memory budget is {bytes} bytes, but even the shortest request needs {least}"
        );
        let (mut fits, mut too_long) = (1, most + 1);
        while too_long - fits > 1 {
            let middle = fits.midpoint(too_long);
            *(if need(middle) <= bytes { &mut fits } else { &mut too_long }) = middle;
        }
        Ok(fits)
    }

    /// The fewest positions that each of `rows` rows gets room for.
    pub fn min_capacity(&self, rows: usize, is_on_cpu: bool) -> i32 {
        let is_plentiful = self.model.row(ROOMY_CAPACITY, self.slack) <= self.bytes / 4 / rows;
        (if is_plentiful && !is_on_cpu { ROOMY_CAPACITY } else { MIN_CAPACITY }) as i32
    }

    fn for_draft(&self, len: usize) -> usize {
        self.draft.cache(len + self.slack, self.chunk.max(self.slack))
    }
}

impl Scheduler<'_> {
    /// What a request needs from when its prompt is read until it first outgrows its row.
    pub(super) fn need_to_start(&self, id: RequestId) -> usize {
        let (budget, len) = (&self.budget, self.sequences[&id].text.len());
        let capacity = self.batches[self.batch_of(id)].capacity_for(len as i32);
        let reading = budget.model.cache(len, budget.chunk).saturating_mul(self.widening(id));
        self.need_in_row(id, capacity).max(reading.saturating_add(budget.for_draft(len)))
    }

    pub(super) fn need_in_row(&self, id: RequestId, capacity: i32) -> usize {
        let row = self.budget.model.row(capacity as usize, self.budget.slack);
        let draft = self.budget.for_draft(self.sequences[&id].text.len());
        row.saturating_mul(self.widening(id)).saturating_add(draft)
    }

    fn widening(&self, id: RequestId) -> usize {
        if self.sequences[&id].summary.is_widened { 2 } else { 1 }
    }

    /// What the running requests need.
    pub(super) fn committed(&self) -> usize {
        let readers = self.readers.iter().map(|reader| self.need_to_start(reader.id));
        let rows = self.rows().map(|(id, size)| self.need_in_row(id, size.capacity));
        readers.chain(rows).fold(0, usize::saturating_add)
    }

    /// What the running requests hold, with the spare rows.
    pub(super) fn held(&self) -> usize {
        let drafts = self.running().filter_map(|id| self.sequences[&id].draft_cache.as_ref());
        let caches = self.readers.iter().map(|reader| &reader.cache).chain(drafts);
        let batches = self.batches.iter().map(|batch| batch.nbytes());
        caches.map(|cache| cache.nbytes()).chain(batches).sum()
    }

    /// How many spare rows may be allocated when a request joins its batch.
    pub(super) fn spare_rows(&self, id: RequestId) -> i32 {
        let free = self.budget.bytes.saturating_sub(self.held().max(self.committed()));
        let most = self.options.max_rows.saturating_sub(self.rows().count());
        (free / self.need_to_start(id).max(1)).min(most).saturating_sub(1) as i32
    }

    /// Makes the newest requests wait until the others fit, and then frees what is only spare.
    pub(super) fn fit_budget(&mut self) {
        while self.running().count() > 1 && self.committed() > self.budget.bytes {
            let Some(newest) = self.running().max() else { break };
            self.stats.preemptions += 1;
            self.requeue(newest, false);
        }
        for index in 0..self.batches.len() {
            if self.held() > self.budget.bytes {
                self.change_batch(index, |batch| batch.shrink_to_fit());
            }
        }
        self.fit_prefixes();
    }

    pub(super) fn fit_prefixes(&mut self) {
        self.prefixes.shrink_to(self.budget.bytes.saturating_sub(self.held()));
    }
}
