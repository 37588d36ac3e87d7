//! The rows that are computed at once, and their loss.

use mlx_rs::prelude::*;

use super::data::Example;
use super::example::Sequence;
use crate::decoder::Purpose;
use crate::device::is_on_cuda;
use crate::model::Model;

/// With [`Sizes::Rounded`], a batch's width is a multiple of this.
const WIDTH_STEP: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sizes {
    Exact,
    /// Batches are padded to a few shapes, each of which is traced and planned only once.
    Rounded,
}

#[derive(Clone, Tree)]
pub(super) struct Batch {
    /// `[rows, width]`, padded on the right, where no real token can see the padding.
    inputs: Array,
    /// The indices into the flattened `inputs` after which `targets` are to be predicted.
    places: Array,
    targets: Array,
    /// Each target's share of the mean over all batches. That of padding is zero.
    shares: Array,
}

impl Batch {
    /// The rows of `examples`, at most `size` to a batch.
    pub fn all<'a>(
        model: &Model,
        examples: impl Iterator<Item = &'a Example>,
        size: usize,
        sizes: Sizes,
    ) -> impl Iterator<Item = Result<Self>> {
        let rows: Vec<_> = examples.flat_map(|example| &example.sequences).collect();
        let all_targets = rows.iter().map(|row| row.target_count()).sum();
        (0..rows.len()).step_by(size).map(move |start| {
            Self::new(model, &rows[start..rows.len().min(start + size)], all_targets, sizes)
        })
    }

    fn new(model: &Model, rows: &[&Sequence], all_targets: usize, sizes: Sizes) -> Result<Self> {
        let longest = rows.iter().map(|row| row.tokens.len() - 1).max().unwrap_or(0);
        let width = if sizes == Sizes::Rounded { rounded_width(model, longest) } else { longest };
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
        let real = targets.len();
        let mut shares = vec![(all_targets as f64).recip() as f32; real];
        if sizes == Sizes::Rounded {
            // The inputs, halved as often as leaves room. Repeated targets overflow no more than the
            // real ones do.
            let count = inputs.len() >> (inputs.len() / real).ilog2();
            places.extend_from_within(..count - real);
            targets.extend_from_within(..count - real);
            shares.resize(count, 0.0);
        }
        Ok(Self {
            inputs: Array::from_slice(&inputs, [rows.len(), width])?,
            places: Array::from_slice(&places, places.len())?,
            targets: Array::from_slice(&targets, targets.len())?,
            shares: Array::from_slice(&shares, shares.len())?,
        })
    }

    /// Its part of the mean over all batches.
    pub fn loss(&self, model: &Model, purpose: Purpose) -> Result<Array> {
        // Logits are the largest arrays by far, so only those that count are computed.
        let hidden = model.hidden(&self.inputs, None, purpose)?.flatten(0, 1)?;
        let mut logits = model.head(&hidden.take(&self.places, 0)?)?;
        // CUDA's kernel widens them as it reads.
        if !is_on_cuda() {
            logits = logits.astype(Dtype::Float32)?;
        }
        (fast::cross_entropy(&logits, &self.targets)? * &self.shares)?.sum(..)
    }
}

/// Padding must not pass the context, or change how the text is encoded.
fn rounded_width(model: &Model, longest: usize) -> usize {
    let width = longest.next_multiple_of(WIDTH_STEP).min(model.config.context_length());
    if model.is_long(width as i32) == model.is_long(longest as i32) { width } else { longest }
}
