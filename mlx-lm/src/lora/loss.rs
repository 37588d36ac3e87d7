//! The mean loss over the tokens that some examples teach, computed a batch at a time.

use mlx_rs::nn::Gradients;
use mlx_rs::prelude::*;

use super::data::{Dataset, Example};
use super::example::Sequence;
use crate::decoder::Purpose;
use crate::memory::release_freed_buffers;
use crate::model::Model;

struct Batch {
    /// `[rows, width]`, padded on the right, where no real token can see the padding.
    inputs: Array,
    /// The indices into the flattened `inputs` after which `targets` are to be predicted.
    places: Array,
    targets: Array,
    /// Its fraction of the targets of all batches.
    share: f64,
}

impl Batch {
    fn new(rows: &[&Sequence], all_targets: usize) -> Result<Self> {
        let width = rows.iter().map(|row| row.tokens.len() - 1).max().unwrap_or(0);
        let (mut inputs, mut places, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for Sequence { tokens, targets: ranges } in rows {
            let start = inputs.len();
            for index in ranges.iter().cloned().flatten() {
                places.push((start + index - 1) as u64);
                targets.push(tokens[index]);
            }
            inputs.extend_from_slice(&tokens[..tokens.len() - 1]);
            inputs.resize(start + width, 0);
        }
        Ok(Self {
            inputs: Array::from_slice(&inputs, [rows.len(), width])?,
            places: Array::from_slice(&places, places.len())?,
            targets: Array::from_slice(&targets, targets.len())?,
            share: targets.len() as f64 / all_targets as f64,
        })
    }

    /// Its part of the mean over all batches.
    fn loss(&self, model: &Model, purpose: Purpose) -> Result<Array> {
        // Logits are the largest arrays by far, so only those that count are computed.
        let hidden = model.hidden(&self.inputs, None, purpose)?.flatten(0, 1)?;
        let logits = model.head(&hidden.take(&self.places, 0)?)?.astype(Dtype::Float32)?;
        fast::cross_entropy(&logits, &self.targets)?.mean(..)? * self.share
    }
}

/// Adds up what `loss` returns for each batch of at most `size` rows.
fn sum_over_batches<'a>(
    examples: impl Iterator<Item = &'a Example>,
    size: usize,
    mut loss: impl FnMut(Batch) -> Result<Array>,
) -> Result<f32> {
    let rows: Vec<_> = examples.flat_map(|example| &example.sequences).collect();
    let all_targets = rows.iter().map(|row| row.target_count()).sum();
    let mut total = 0.0;
    for (index, rows) in rows.chunks(size).enumerate() {
        if index > 0 {
            release_freed_buffers()?;
        }
        total += f64::from(loss(Batch::new(rows, all_targets)?)?.item::<f32>()?);
    }
    Ok(total as f32)
}

pub(super) fn mean(model: &Model, data: &Dataset, batch_size: usize) -> Result<f32> {
    let loss = |batch: Batch| batch.loss(model, Purpose::Generation);
    sum_over_batches(data.examples.iter(), batch_size, loss)
}

pub(super) fn mean_and_gradients<'a>(
    model: &mut Model,
    examples: impl Iterator<Item = &'a Example>,
    batch_size: usize,
    purpose: Purpose,
) -> Result<(f32, Gradients)> {
    let mut sums = Gradients::new();
    let loss = sum_over_batches(examples, batch_size, |batch| {
        let (loss, gradients) = nn::value_and_grad(model, |model| batch.loss(model, purpose))?;
        for (path, gradient) in gradients {
            let sum = match sums.get(&path) {
                Some(sum) => (sum + gradient)?,
                None => gradient,
            };
            sums.insert(path, sum);
        }
        // This frees the batch's activations before the next one makes its own.
        eval((&loss, &sums)).map(|()| loss)
    })?;
    Ok((loss, sums))
}
