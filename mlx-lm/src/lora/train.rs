//! The training loop.

use std::iter::FusedIterator;
use std::path::Path;
use std::{fmt, fs};

use mlx_rs::nn::lora::{self, LoraOptions};
use mlx_rs::optim::{self, Adam};
use mlx_rs::prelude::*;
use mlx_rs::{fast, nn};
use serde_json::json;

use super::data::Batch;
use super::{Dataset, SETTINGS, TrainOptions, WEIGHTS};
use crate::decoder::Purpose;
use crate::error::{ensure, in_file};
use crate::files;
use crate::memory::{Wired, release_freed_buffers};
use crate::model::Model;

const MOST_GRADIENT_NORM: f64 = 1.0;

/// A run in progress. Each item makes one update, and is the mean loss of its batch before it.
///
/// It ends after an error, with the model as the last good update left it.
#[must_use = "nothing is trained until the iterator advances"]
pub struct Training<'a> {
    model: &'a mut Model,
    data: &'a Dataset,
    options: TrainOptions,
    optimizer: Adam,
    /// The examples that this pass over the data has yet to use.
    unused: Vec<u32>,
    steps_left: usize,
    _wired: Option<Wired>,
}

/// Gives `model` new adapters, and returns the steps that train them. Its own weights do not change.
///
/// The adapters' first values and the order of the examples follow [`mlx_rs::random::seed`].
pub fn train<'a>(
    model: &'a mut Model,
    data: &'a Dataset,
    options: impl Into<TrainOptions>,
) -> Result<Training<'a>> {
    let mut options = options.into();
    options.check()?;
    for example in &data.examples {
        let checked = model
            .check_length(example.tokens.len())
            .and_then(|()| model.check_ids(&example.tokens));
        checked
            .map_err(|error| error.context(format_args!("the example on line {}", example.line)))?;
    }
    options.layers = options.layers.min(model.config.layer_count());
    let (first, decoder) =
        (model.config.layer_count() - options.layers, model.decoder.clone_decoder());
    let is_chosen = |path: &str| {
        decoder.is_tunable(path) && decoder.block_of(path).is_some_and(|block| block >= first)
    };
    let adapters = LoraOptions::new().rank(options.rank as i32).scale(options.scale).experts(true);
    lora::attach(model, is_chosen, adapters)?;
    model.disown_caches();
    let optimizer = Adam::new(&*model, options.learning_rate, ())?;
    let (steps_left, _wired) = (options.steps, Wired::on(&Stream::current()?)?);
    Ok(Training { model, data, options, optimizer, unused: Vec::new(), steps_left, _wired })
}

impl Training<'_> {
    /// The model as it is now.
    pub fn model(&self) -> &Model {
        self.model
    }

    /// Writes the adapters as they are now into `folder`, in place of any that are there.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, TrainOptions { layers, rank, scale, .. }) = (folder.as_ref(), &self.options);
        fs::create_dir_all(folder).map_err(in_file(folder))?;
        lora::save(folder.join(WEIGHTS), &*self.model)?;
        let settings = json!({
            "fine_tune_type": "lora",
            "num_layers": layers,
            "lora_parameters": { "rank": rank, "scale": scale, "dropout": 0.0 },
        });
        files::write_json(&folder.join(SETTINGS), &settings)
    }

    fn step(&mut self) -> Result<f32> {
        if self.unused.is_empty() {
            let order = random::permutation(self.data.examples.len(), ())?;
            self.unused = order.astype(Dtype::Uint32)?.to_vec()?;
        }
        let chosen =
            self.unused.split_off(self.unused.len().saturating_sub(self.options.batch_size));
        let Batch { inputs, places, targets } = self.data.batch(&chosen)?;

        let (loss, gradients) = nn::value_and_grad(&mut *self.model, |model| {
            // Logits are the largest arrays by far, so only those that count are computed.
            let hidden =
                model.hidden(&inputs, None, Purpose::Graph)?.flatten(0, 1)?.take(&places, 0)?;
            fast::cross_entropy(&model.head(&hidden)?.astype(Dtype::Float32)?, &targets)?.mean(..)
        })?;
        let (gradients, norm) = optim::clip_grad_norm(&gradients, MOST_GRADIENT_NORM)?;
        eval((&loss, &gradients, &norm))?;
        let loss = loss.item::<f32>()?;
        let is_finite = loss.is_finite() && norm.item::<f32>()?.is_finite();
        ensure!(
            is_finite,
            Backend,
            "training overflowed; lower the learning rate, or use a wider dtype"
        );
        self.optimizer.update(&mut *self.model, &gradients)?;
        eval((&*self.model, &self.optimizer))?;
        release_freed_buffers().map(|()| loss)
    }
}

impl Iterator for Training<'_> {
    type Item = Result<f32>;

    fn next(&mut self) -> Option<Self::Item> {
        self.steps_left = self.steps_left.checked_sub(1)?;
        self.model.disown_caches();
        Some(self.step().inspect_err(|_| self.steps_left = 0))
    }
}

impl FusedIterator for Training<'_> {}

impl fmt::Debug for Training<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Training").field("steps_left", &self.steps_left).finish_non_exhaustive()
    }
}
