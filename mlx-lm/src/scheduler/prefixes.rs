//! The caches that are kept for later requests.

use std::collections::VecDeque;

use mlx_rs::Result;

use crate::cache::Cache;
use crate::model::Model;

/// Every request searches them all.
const MAX_ENTRIES: usize = 256;

/// Caches of one row, with their sizes. The least recently used is first.
#[derive(Default)]
pub(super) struct Prefixes(VecDeque<(Cache, usize)>);

impl Prefixes {
    pub fn nbytes(&self) -> usize {
        self.0.iter().map(|(_, bytes)| bytes).sum()
    }

    /// A cache with the longest start of `text` that any can go back to. It also returns the longest
    /// start that any has read, which is more if a window or a recurrent state has moved past it.
    pub fn find(&mut self, model: &Model, text: &[u32], is_wide: bool) -> Result<(Cache, usize)> {
        let (mut best, mut used, mut longest) = (model.new_cache(), None, 0);
        for (index, (entry, _)) in self.0.iter().enumerate().rev() {
            let shared = if entry.is_wide == is_wide { entry.shared_with(text) } else { 0 };
            longest = longest.max(shared);
            if shared > best.len() {
                let mut cache = entry.clone();
                model.reuse(&mut cache, text)?;
                if cache.len() > best.len() {
                    (best, used) = (cache, Some(index));
                }
            }
        }
        let used = used.and_then(|index| self.0.remove(index));
        self.0.extend(used);
        best.is_wide = is_wide;
        best.drop_spare_room()?;
        Ok((best, longest))
    }

    /// Keeps `cache`, unless another covers it. It drops those that `cache` covers.
    pub fn insert(&mut self, model: &Model, cache: Cache) {
        let covers = |long: &Cache, short: &Cache| {
            long.is_wide == short.is_wide
                && long.tokens.starts_with(&short.tokens)
                && model.is_long(long.text_len()) == model.is_long(short.text_len())
                && long.can_roll_back(short.len)
        };
        if cache.is_empty() || self.0.iter().any(|(entry, _)| covers(entry, &cache)) {
            return;
        }
        self.0.retain(|(entry, _)| !covers(&cache, entry));
        let bytes = cache.nbytes();
        self.0.push_back((cache, bytes));
        self.0.drain(..self.0.len().saturating_sub(MAX_ENTRIES));
    }

    /// Drops the least recently used, until at most `bytes` are held.
    pub fn shrink_to(&mut self, bytes: usize) {
        // One that cannot fit must not push out those that can.
        self.0.retain(|(_, own)| *own <= bytes);
        let mut held = self.nbytes();
        while held > bytes {
            held -= self.0.pop_front().map_or(held, |(_, own)| own);
        }
    }
}
