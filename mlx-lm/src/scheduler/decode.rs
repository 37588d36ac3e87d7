//! One step of the requests whose prompts have been read.

use mlx_rs::prelude::*;

use super::sampler::sample;
use super::{RequestId, Scheduler, Token};
use crate::cache::Cache;

/// One row of a step.
struct Plan {
    id: RequestId,
    /// Guesses at the tokens that follow its last.
    drafts: Vec<u32>,
    masks: Vec<Vec<bool>>,
}

impl Scheduler<'_> {
    /// Gives each row of a batch its next token, and any more that were guessed right.
    pub(super) fn decode(&mut self, batch: usize) {
        self.make_room(batch);
        let plans = self.plan(batch);
        if plans.is_empty() {
            return;
        }
        let guesses: Vec<_> = plans.iter().map(|plan| (plan.id, plan.drafts.clone())).collect();
        let Ok(tokens) = self.run(batch, plans) else { return self.abandon(batch) };

        let (mut tokens, mut counts, mut leavers) = (tokens.into_iter(), Vec::new(), Vec::new());
        for (id, drafts) in guesses {
            let own = tokens.by_ref().take(drafts.len() + 1).collect();
            let before = self.sequences[&id].text.len();
            leavers.extend(self.accept(id, own, &drafts).map(|leaving| (id, leaving)));
            counts.push((self.sequences[&id].text.len() - before) as i32);
        }
        self.batches[batch].advance(&counts);
        for (id, leaving) in leavers {
            match leaving {
                Leaving::Ended(outcome) => self.end(id, outcome),
                Leaving::NotFinite => self.requeue(id, true),
            }
        }
    }

    /// Moves the rows that have no room for another step to larger ones.
    fn make_room(&mut self, batch: usize) {
        let rows: Vec<_> = self.batches[batch].rows().collect();
        for (row, capacity) in rows {
            let id = RequestId(row);
            // Making room for an earlier row may have sent this one back to wait.
            if self.waiting.contains(&id) {
                continue;
            }
            let text = &self.sequences[&id].text;
            let len = text.len() as i32 - 1;
            if self.model.is_long(len) != self.model.is_long(len + 1) {
                // Past this length the model encodes every position in another way.
                self.requeue(id, false);
            } else if self.batches[batch].outgrows(len, capacity) {
                match self.batches[batch].copy_out(row, text) {
                    Ok(cache) => self.move_up(id, &cache),
                    Err(_) => self.requeue(id, false),
                }
            }
        }
    }

    /// Each row's guesses and masks, in the order of the batch.
    fn plan(&mut self, batch: usize) -> Vec<Plan> {
        let ids: Vec<_> = self.batches[batch].rows().map(|(row, _)| RequestId(row)).collect();
        let mut plans = Vec::new();
        for &id in &ids {
            let mut drafts = self.guess(id, ids.len());
            let sequence = self.sequences.get_mut(&id).expect("it is running");
            match sequence.masks(&mut drafts, self.model.config.vocab_size(), &self.ends) {
                Ok(masks) => plans.push(Plan { id, drafts, masks }),
                Err(error) => self.end(id, Err(error)),
            }
        }
        // A row that leaves changes the order.
        let in_order = self.batches[batch].rows().filter_map(|(row, _)| {
            Some(plans.swap_remove(plans.iter().position(|plan| plan.id.0 == row)?))
        });
        in_order.collect()
    }

    /// The model's choice after each row's last token, and after each of its guesses.
    fn run(&mut self, batch: usize, plans: Vec<Plan>) -> Result<Vec<Option<Token>>> {
        let count = 1 + plans.iter().map(|plan| plan.drafts.len()).max().unwrap_or(0);
        let (mut tokens, mut lengths, mut real, mut draws) = (vec![], vec![], vec![], vec![]);
        for Plan { id, drafts, masks } in plans {
            let (sequence, start) = (&self.sequences[&id], tokens.len());
            tokens.extend(sequence.text.last().into_iter().chain(&drafts));
            real.extend(start as u32..tokens.len() as u32);
            tokens.resize(start + count, 0u32);
            lengths.push((sequence.text.len() + drafts.len()) as i32);
            let mut masks = masks.into_iter();
            draws.extend((0..=drafts.len()).map(|end| sequence.draw(&drafts[..end], masks.next())));
        }
        let tokens = Array::from_slice(&tokens, [lengths.len(), count])?;
        let mut hidden =
            self.model.step(&tokens, lengths, &mut self.batches[batch])?.flatten(0, 1)?;
        if real.len() < tokens.size() {
            hidden = hidden.take(&Array::from_slice(&real, real.len())?, 0)?;
        }
        sample(&self.model.head(&hidden)?, &draws)
    }

    /// Takes the chosen tokens, up to the first that differs from its guess.
    fn accept(
        &mut self,
        id: RequestId,
        tokens: Vec<Option<Token>>,
        drafts: &[u32],
    ) -> Option<Leaving> {
        self.stats.drafted_tokens += drafts.len() as u64;
        let Some(tokens) = tokens.into_iter().collect::<Option<Vec<_>>>() else {
            return Some(Leaving::NotFinite);
        };
        for (index, token) in tokens.into_iter().enumerate() {
            let was_guessed = drafts.get(index) == Some(&token.id);
            self.stats.accepted_tokens += u64::from(was_guessed);
            match self.push(id, token) {
                Ok(true) if was_guessed => {}
                Ok(true) => break,
                ended => return Some(Leaving::Ended(ended.map(drop))),
            }
        }
        None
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
}

/// Why a row leaves its batch.
enum Leaving {
    Ended(Result<()>),
    /// Reading it again, alone, will show whether that is its own doing.
    NotFinite,
}
