//! One step of a batch.

use mlx_rs::prelude::*;

use super::flight::{Flight, Plan};
use super::sampler::{Sampling, pick};
use super::{RequestId, Scheduler, Token};

/// Why a row leaves its batch.
enum Leaving {
    Ended(Result<()>),
    /// Reading it again, alone, will show whether that is its own doing.
    NotFinite,
}

type Leavers = Vec<(RequestId, Leaving)>;

impl Scheduler<'_> {
    /// Gives each row of a pass its next token, and any more that were guessed right.
    pub(super) fn decode(&mut self, batch: usize) {
        let mut leavers = Leavers::new();
        if self.take_step(batch, &mut leavers).is_err() {
            self.abandon(batch);
        }
        for (id, leaving) in leavers {
            match leaving {
                Leaving::Ended(outcome) => self.end(id, outcome),
                Leaving::NotFinite => self.requeue(id, true),
            }
        }
    }

    fn take_step(&mut self, batch: usize, leavers: &mut Leavers) -> Result<()> {
        let mut flight = self.flights[batch].take();
        if flight.is_none() {
            self.make_room(batch);
            flight = self.launch(batch, None)?;
        }
        let Some(flight) = flight else { return Ok(()) };
        let Some((plans, sampling)) = self.choose(flight, leavers)? else { return Ok(()) };
        if self.can_look_ahead(batch, &plans) {
            self.flights[batch] = self.launch(batch, Some((&plans, &sampling.ids)))?;
        }
        let mut tokens = sampling.finish()?.into_iter();
        let fused_steps = usize::from(self.batches[batch].is_in_place);
        for Plan { id, drafts, .. } in plans {
            self.sequences.entry(id).and_modify(|it| it.summary.fused_steps += fused_steps);
            let own = tokens.by_ref().take(drafts.len() + 1).collect();
            let before = self.sequences[&id].text.len();
            leavers.extend(self.accept(id, own, &drafts).map(|leaving| (id, leaving)));
            let guessed = self.sequences[&id].text.len().saturating_sub(before + 1);
            self.batches[batch].advance(id.0, guessed as i32)?;
        }
        Ok(())
    }

    /// Starts choosing the token after each row's last, and after each of its guesses.
    fn choose(
        &mut self,
        flight: Flight,
        leavers: &mut Leavers,
    ) -> Result<Option<(Vec<Plan>, Sampling)>> {
        let (mut plans, mut masks) = (Vec::new(), Vec::new());
        for mut plan in flight.plans {
            let sequence = self.sequences.get_mut(&plan.id).expect("it is running");
            match sequence.masks(&mut plan.drafts, self.model.config.vocab_size(), &self.ends) {
                Ok(own) => {
                    masks.push(own.into_iter());
                    plans.push(plan);
                }
                Err(error) => leavers.push((plan.id, Leaving::Ended(Err(error)))),
            }
        }
        let (mut rows, mut draws) = (Vec::new(), Vec::new());
        for (Plan { id, drafts, first }, mut masks) in plans.iter().zip(masks) {
            let sequence = &self.sequences[id];
            rows.extend(*first..=first + drafts.len() as u32);
            draws.extend((0..=drafts.len()).map(|end| sequence.draw(&drafts[..end], masks.next())));
        }
        if plans.is_empty() {
            return Ok(None);
        }
        Ok(Some((plans, Sampling::start(&pick(&flight.logits, &rows)?, &draws)?)))
    }

    /// Whether the next pass can start before the host knows the tokens of this one.
    fn can_look_ahead(&self, batch: usize, plans: &[Plan]) -> bool {
        self.looks_ahead
            && !self.speculates(self.rows_in(batch).count())
            && plans.iter().all(|plan| plan.drafts.is_empty())
            && !self.rows_in(batch).any(|(id, size)| self.is_stuck(id, size))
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
}
