//! The training loop.

use std::fmt;
use std::iter::FusedIterator;
use std::path::Path;

use mlx_rs::nn::lora::{self, LoraOptions};
use mlx_rs::optim::Adam;
use mlx_rs::prelude::*;
use mlx_rs::transforms::CompiledMut;

use super::batch::Sizes;
use super::loss::Objective;
use super::stacks::{Learned, Stacking};
use super::state::{self, Progress, State};
use super::{Dataset, TrainOptions, adapter};
use crate::decoder::Purpose;
use crate::device::is_on_gpu;
use crate::error::{ensure, error};
use crate::memory::{Wired, release_freed_buffers};
use crate::model::Model;

const MAX_GRADIENT_NORM: f64 = 1.0;

/// A run in progress. Each item makes one update, and is the mean loss of its examples before it.
///
/// It ends after an error, with the model as the last good update left it. If it has an
/// [`output`](TrainOptions::output), it first saves the last state that gave a finite loss.
#[must_use = "nothing is trained until the iterator advances"]
pub struct Training<'a> {
    model: &'a mut Model,
    data: &'a Dataset,
    options: TrainOptions,
    stacking: Stacking,
    learned: Learned,
    objective: Objective,
    descend: CompiledMut<'static, Learned, Vec<Array>, Array>,
    progress: Progress,
    /// The run before its latest update. An overflow shows only in the step after the one that
    /// caused it, so this is what is worth saving then.
    fallback: Option<Snapshot>,
    has_failed: bool,
    warnings: Vec<String>,
    _wired: Option<Wired>,
}

/// A [`State`] with its arrays still in stacks.
#[derive(Clone)]
struct Snapshot {
    learned: Learned,
    progress: Progress,
    random_key: Array,
}

/// Gives `model` new adapters, and returns the steps that train them. Its own weights do not change.
///
/// The adapters' first values and the order of the examples follow [`mlx_rs::random::seed`]. To
/// [`resume`](TrainOptions::resume), pass a model without adapters too. After an error the model is
/// unchanged.
pub fn train<'a>(
    model: &'a mut Model,
    data: &'a Dataset,
    options: impl Into<TrainOptions>,
) -> Result<Training<'a>> {
    let mut options = options.into();
    options.check()?;
    options.layers = options.layers.min(model.config.layer_count());
    data.check_fit(model, "example")?;
    options.validation.iter().try_for_each(|data| data.check_fit(model, "validation example"))?;

    let (mut state, mut warnings) = (begin(model, &options)?, Vec::new());
    if let Some(folder) = &options.output {
        state::prepare(folder, options.resume)?;
        if options.resume {
            state = state.load(folder, data, &options)?;
            random::set_state(&state.random_key)?;
            let (was, is) = (state.optimizer.learning_rate().item::<f32>()?, options.learning_rate);
            if was != is as f32 {
                warnings.push(format!("the run's learning rate was {was}, and is now {is}"));
                state.optimizer.set_learning_rate(is)?;
            }
        }
    }
    let _wired = Wired::on(&Stream::current()?)?;
    let stacking = Stacking::of(&state.model);
    let learned = stacking.stack(&state.model, &state.optimizer)?;
    stacking.fill(&mut state.model, &learned.stacks)?;
    // A trace would compute a lazy weight again at every step.
    eval(&state.model)?;
    let purpose =
        if options.gradient_checkpointing { Purpose::Checkpointing } else { Purpose::Training };
    // The CPU is bound by arithmetic, to which padding would add.
    let sizes = if is_on_gpu() { Sizes::Rounded } else { Sizes::Exact };
    let objective = Objective::new(&state.model, &stacking, purpose, (options.batch_size, sizes));
    let progress = state.progress;
    *model = state.model;
    model.disown_caches();
    let (fallback, has_failed) = (None, false);
    Ok(Training {
        model,
        data,
        options,
        stacking,
        learned,
        objective,
        descend: compile_mut(descend),
        progress,
        fallback,
        has_failed,
        warnings,
        _wired,
    })
}

/// A run on a clone of `base`, before its first step.
fn begin(base: &Model, options: &TrainOptions) -> Result<State> {
    let (first, decoder) = (base.config.layer_count() - options.layers, &base.decoder);
    let is_chosen = |path: &str| {
        decoder.is_tunable(path) && decoder.block_of(path).is_some_and(|block| block >= first)
    };
    let adapters = LoraOptions::new().rank(options.rank as i32).scale(options.scale).experts(true);
    let mut model = base.clone();
    lora::attach(&mut model, is_chosen, adapters)?;
    let optimizer = Adam::new(&model, options.learning_rate, ())?;
    Ok(State { model, optimizer, progress: Progress::default(), random_key: random::state()? })
}

/// One update. It returns the norm that the gradients had.
fn descend(learned: &mut Learned, gradients: &Vec<Array>) -> Result<Array> {
    let (gradients, norm) = optim::clip_grad_norm(gradients, MAX_GRADIENT_NORM)?;
    learned.optimizer.update(&mut learned.stacks, &gradients).map(|()| norm)
}

impl Training<'_> {
    /// The model as it is now.
    pub fn model(&self) -> &Model {
        self.model
    }

    /// The loss of each step so far, including those before the run was resumed.
    pub fn losses(&self) -> &[f32] {
        &self.progress.losses
    }

    /// Each loss on the [`validation`](TrainOptions::validation) data so far, after the number of
    /// steps that had been made.
    pub fn validation_losses(&self) -> &[(usize, f32)] {
        &self.progress.validation_losses
    }

    /// What differs from the run that was resumed, but did not stop it.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Writes the adapters as they are now into `folder`, in place of any that are there.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        adapter::save(self.model, &self.options, folder.as_ref())
    }

    /// [`save`](Self::save), and also what [`resume`](TrainOptions::resume) needs. After an error,
    /// it writes the last state that gave a finite loss.
    pub fn save_state(&self, folder: impl AsRef<Path>) -> Result<()> {
        let write = |snapshot: Snapshot| {
            let state = self.unstack(snapshot)?;
            adapter::save(&state.model, &self.options, folder.as_ref())?;
            state.save(folder.as_ref(), self.data, &self.options)
        };
        match &self.fallback {
            _ if !self.has_failed => write(self.snapshot()?),
            Some(fallback) => write(fallback.clone()),
            None => Err(error!(InvalidArgument, "the run failed before it had anything to save")),
        }
    }

    fn unstack(&self, Snapshot { learned, progress, random_key }: Snapshot) -> Result<State> {
        let mut model = self.model.clone();
        self.stacking.fill(&mut model, &learned.stacks)?;
        let optimizer = self.stacking.unstack(&model, &learned.optimizer)?;
        Ok(State { model, optimizer, progress, random_key })
    }

    fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot {
            learned: self.learned.clone(),
            progress: self.progress.clone(),
            random_key: random::state()?,
        })
    }

    /// One update, with the validation and the save that are due.
    fn advance(&mut self) -> Result<f32> {
        if self.progress.losses.is_empty() && self.progress.validation_losses.is_empty() {
            self.validate()?;
        }
        let loss = self.update()?;
        let (done, steps) = (self.progress.losses.len(), self.options.steps);
        let is_due = |interval| done == steps || done.is_multiple_of(interval);
        if is_due(self.options.validate_every) {
            self.validate()?;
        }
        if let Some(folder) =
            self.options.output.as_ref().filter(|_| is_due(self.options.save_every))
        {
            self.save_state(folder)?;
        }
        release_freed_buffers().map(|()| loss)
    }

    fn update(&mut self) -> Result<f32> {
        let (before, examples) = (self.snapshot()?, &self.data.examples);
        let unused = &mut self.progress.unused;
        if unused.is_empty() {
            *unused = random::permutation(examples.len(), ())?.astype(Dtype::Uint32)?.to_vec()?;
        }
        let chosen =
            unused.split_off(unused.len().saturating_sub(self.options.examples_per_step()));
        let chosen = chosen.iter().map(|&index| &examples[index as usize]);

        let mut next = self.learned.clone();
        let (loss, gradients) = self.objective.mean_and_gradients(&next.stacks, chosen)?;
        let norm = self.descend.call(&mut next, &gradients)?;
        // The update is made before it is known to be good, so that it needs no wait of its own.
        eval((&loss, &norm, &next))?;
        let loss = loss.item()?;
        check_finite(loss)?;
        check_finite(norm.item()?)?;
        self.stacking.fill(self.model, &next.stacks)?;
        (self.fallback, self.learned) = (Some(before), next);
        self.progress.losses.push(loss);
        Ok(loss)
    }

    fn validate(&mut self) -> Result<()> {
        let Some(data) = &self.options.validation else { return Ok(()) };
        let loss = self.objective.mean(self.model, &data.examples)?;
        check_finite(loss).map_err(|error| error.context("validation"))?;
        self.progress.validation_losses.push((self.progress.losses.len(), loss));
        Ok(())
    }

    /// Ends the run, saves what it can, and adds the outcome of that to `cause`.
    fn fail(&mut self, cause: Error) -> Error {
        self.has_failed = true;
        let kept = self.fallback.as_ref().map_or(0, |state| state.progress.losses.len());
        let Some(folder) = self.options.output.as_ref().filter(|_| kept > 0) else { return cause };
        let outcome = match self.save_state(folder) {
            Ok(()) => format!("{} has the run up to step {kept}, to be resumed", folder.display()),
            Err(error) => format!("the run could not be saved: {error}"),
        };
        Error::new(cause.kind(), format_args!("{cause}; {outcome}"))
    }

    fn steps_left(&self) -> usize {
        if self.has_failed { 0 } else { self.options.steps - self.progress.losses.len() }
    }
}

fn check_finite(value: f32) -> Result<()> {
    let advice = "lower the learning rate, or use a wider dtype";
    ensure!(value.is_finite(), Backend, "training overflowed; {advice}");
    Ok(())
}

impl Iterator for Training<'_> {
    type Item = Result<f32>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.steps_left() > 0).then(|| {
            self.model.disown_caches();
            self.advance().map_err(|cause| self.fail(cause))
        })
    }
}

impl FusedIterator for Training<'_> {}

impl fmt::Debug for Training<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Training").field("steps_left", &self.steps_left()).finish_non_exhaustive()
    }
}
