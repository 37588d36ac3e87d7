//! Starts one pass of a batch through the model.

use mlx_rs::prelude::*;

use super::sampler::pick;
use super::{RequestId, Scheduler};
use crate::decoder::Pass;

/// A pass that has been started, and whose tokens have yet to be chosen.
pub(super) struct Flight {
    pub plans: Vec<Plan>,
    pub logits: Array,
}

/// One request's part in a pass.
pub(super) struct Plan {
    pub id: RequestId,
    /// Guesses at the tokens that follow its last.
    pub drafts: Vec<u32>,
    /// The row of the logits that follows its last token. Those that follow its guesses come next.
    pub first: u32,
}

/// The tokens of the last pass, which are still on the device: one for each plan.
pub(super) type Pending<'a> = (&'a [Plan], &'a Array);

impl Flight {
    /// Forgets a request that has left. It is `None` if that was the last.
    pub fn without(mut self, id: RequestId) -> Option<Self> {
        self.plans.retain(|plan| plan.id != id);
        (!self.plans.is_empty()).then_some(self)
    }
}

impl Scheduler<'_> {
    /// Starts a pass of all the tokens that the rows have not read, if there are any.
    #[allow(unsafe_code)]
    pub(super) fn launch(
        &mut self,
        batch: usize,
        pending: Option<Pending<'_>>,
    ) -> Result<Option<Flight>> {
        let rows: Vec<_> = self.rows_in(batch).collect();
        let (earlier, chosen) = pending.unzip();
        let earlier = earlier.unwrap_or_default();
        // `order` numbers the tokens as they are in `chosen` and then in `known`.
        let (mut known, mut order, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        let (mut plans, mut counts, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for &(id, size) in &rows {
            let drafts = if self.speculates(rows.len()) { self.guess(id) } else { Vec::new() };
            let (sequence, start) = (&self.sequences[&id], order.len());
            if let Some(index) = earlier.iter().position(|plan| plan.id == id) {
                order.extend((sequence.room() > 1).then_some(index as u32));
            }
            for &token in sequence.text[size.len as usize..].iter().chain(&drafts) {
                order.push((earlier.len() + known.len()) as u32);
                known.push(token);
            }
            let count = (order.len() - start) as i32;
            counts.push(count);
            lengths.resize(order.len(), size.len + count);
            if count > 0 {
                let first = outputs.len() as u32;
                outputs.extend((order.len() - 1 - drafts.len()) as u32..order.len() as u32);
                plans.push(Plan { id, drafts, first });
            }
        }
        if plans.is_empty() {
            return Ok(None);
        }
        if self.pads && !self.batches[batch].is_in_place && outputs.len() < order.len() {
            let last = order.len() - 1;
            order.resize(padded(order.len()), order[last]);
            lengths.resize(order.len(), lengths[last]);
        }
        let known =
            (!known.is_empty()).then(|| Array::from_slice(&known, known.len())).transpose()?;
        let tokens = pick(&ops::concatenate(chosen.into_iter().chain(&known), 0)?, &order)?;
        let batch = &mut self.batches[batch];
        let (is_wide, is_in_place) = (batch.is_wide, batch.is_in_place);
        let logits = match self.fused.cuda().filter(|_| is_in_place) {
            // SAFETY: A pool hands out only copies. The logits are started below, and if anything
            // fails the batch is abandoned.
            Some(plan) => unsafe { plan.pass(&tokens, &outputs, batch.in_place(&counts)?) }?.0,
            None => {
                let cache = batch.start_pass(&counts, tokens.size())?;
                let tokens = tokens.expand_dims(1)?;
                let pass = Pass::in_batch(&tokens, &self.model.memory, cache, lengths)?;
                let hidden = self.model.run_blocks(pass, is_wide)?.squeeze(1)?;
                self.model.head(&pick(&hidden, &outputs)?)?
            }
        };
        async_eval(&logits)?;
        for (plan, count) in plans.iter().zip(counts.into_iter().filter(|&count| count > 0)) {
            batch.advance(plan.id.0, count - plan.drafts.len() as i32)?;
        }
        Ok(Some(Flight { plans, logits }))
    }
}

/// CUDA takes long over each new size of pass: it picks kernels, builds graphs, and allocates buffers
/// that no other size can reuse. So there are at most four sizes to each doubling.
fn padded(tokens: usize) -> usize {
    if tokens <= 32 {
        tokens
    } else {
        tokens.next_multiple_of((tokens.next_power_of_two() / 8).max(32))
    }
}

#[cfg(test)]
mod tests {
    use mlx_rs::prelude::*;

    use crate::generate::GenerateOptions;
    use crate::load::LoadOptions;
    use crate::model::Model;
    use crate::scheduler::{Request, Scheduler};
    use crate::source::Source;
    use crate::tokenizer::Tokenizer;

    #[test]
    fn padding_changes_no_reply() -> Result<()> {
        let source = Source::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/lm/llama3"))?;
        let model = Model::load(&source, LoadOptions::new().dtype(Dtype::Float32))?;
        let (tokenizer, options) =
            (Tokenizer::load(&source)?, GenerateOptions::new().max_tokens(9).ignore_eos(true));
        let mut scheduler = Scheduler { pads: true, ..Scheduler::new(&model, &tokenizer, ())? };
        let prompts = [5..45, 100..137, 200..203].map(Vec::from_iter);
        let mut updates = Vec::new();
        for prompt in &prompts {
            scheduler.submit(Request::new(prompt.clone()).options(options.clone()))?;
            updates.extend(scheduler.step());
        }
        while !scheduler.is_idle() {
            updates.extend(scheduler.step());
        }
        for (id, prompt) in (0..).zip(&prompts) {
            let own = updates.iter().filter(|update| update.id().0 == id);
            let reply: Vec<_> =
                own.flat_map(|update| update.tokens()).map(|token| token.id).collect();
            assert_eq!(
                reply,
                model.generate(prompt, options.clone())?.collect::<Result<Vec<_>>>()?
            );
        }
        assert_eq!(scheduler.stats().failed_passes(), 0);
        Ok(())
    }
}
