//! The settings of a training run.

use std::path::PathBuf;

use mlx_rs::Result;

use super::Dataset;
use crate::error::ensure;

const MAX_RANK: usize = 1024;
const MAX_ROWS: usize = 1 << 16;

/// Options of [`train`](super::train).
#[derive(Clone, Debug)]
#[must_use]
pub struct TrainOptions {
    pub(super) steps: usize,
    pub(super) batch_size: usize,
    pub(super) learning_rate: f64,
    pub(super) rank: usize,
    pub(super) scale: f64,
    pub(super) layers: usize,
    pub(super) accumulate: usize,
    pub(super) gradient_checkpointing: bool,
    pub(super) validation: Option<Dataset>,
    pub(super) validate_every: usize,
    pub(super) output: Option<PathBuf>,
    pub(super) save_every: usize,
    pub(super) resume: bool,
}

impl TrainOptions {
    /// The defaults, for which `()` also stands.
    pub fn new() -> Self {
        Self {
            steps: 100,
            batch_size: 4,
            learning_rate: 1e-4,
            rank: 8,
            scale: 20.0,
            layers: 16,
            accumulate: 1,
            gradient_checkpointing: false,
            validation: None,
            validate_every: 50,
            output: None,
            save_every: 50,
            resume: false,
        }
    }

    /// The number of updates. The default is 100.
    pub fn steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    /// The most examples that are computed at once. The default is 4.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Adam's step size. The default is 0.0001.
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate, ..self }
    }

    /// The inner size of each adapter. The default is 8.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    /// Multiplies each adapter's output. The default is 20.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Adapts the projections of at most this many blocks, from the last. The default is 16.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Adds up the gradients of this many batches for each update. That gives the update of one
    /// batch so many times larger, without its memory. The default is 1.
    pub fn accumulate(self, accumulate: usize) -> Self {
        Self { accumulate, ..self }
    }

    /// Computes each block again for its gradient, instead of keeping its activations. That trades
    /// time for memory, and is off by default.
    pub fn gradient_checkpointing(self, gradient_checkpointing: bool) -> Self {
        Self { gradient_checkpointing, ..self }
    }

    /// Examples that are not learned. Their mean loss is measured before the first step, at
    /// [intervals](Self::validate_every), and after the last step.
    pub fn validation(self, data: Dataset) -> Self {
        Self { validation: Some(data), ..self }
    }

    /// The number of steps between validations. The default is 50.
    pub fn validate_every(self, validate_every: usize) -> Self {
        Self { validate_every, ..self }
    }

    /// A folder in which the run [saves itself](super::Training::save_state): at
    /// [intervals](Self::save_every), after the last step, and after an error. One that cannot be
    /// written, or that holds a run that is not resumed, is refused before the first step.
    pub fn output(self, folder: impl Into<PathBuf>) -> Self {
        Self { output: Some(folder.into()), ..self }
    }

    /// The number of steps between saves. The default is 50.
    pub fn save_every(self, save_every: usize) -> Self {
        Self { save_every, ..self }
    }

    /// Continues the run in the [`output`](Self::output) folder, until it has made
    /// [`steps`](Self::steps) in all. This restores the process's random key too.
    ///
    /// The model, the data, the rank, the scale, the layers and the examples in an update must be
    /// as they were. The rest may change.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    pub(super) fn examples_per_step(&self) -> usize {
        self.batch_size * self.accumulate
    }

    /// Returns the error that training would give for an option out of range.
    pub fn check(&self) -> Result<()> {
        let counts = [
            ("the batch size", self.batch_size, MAX_ROWS),
            ("the accumulation", self.accumulate, MAX_ROWS),
            ("the rank", self.rank, MAX_RANK),
        ];
        for (name, count, most) in counts {
            ensure!(
                (1..=most).contains(&count),
                InvalidArgument,
                "{name} is {count}, not from 1 to {most}"
            );
        }
        for (name, value) in [("the learning rate", self.learning_rate), ("the scale", self.scale)]
        {
            let is_usable = value > 0.0 && (value as f32).is_normal();
            ensure!(is_usable, InvalidArgument, "{name} must be a number above zero, not {value}");
        }
        ensure!(self.steps > 0, InvalidArgument, "there must be at least one step");
        ensure!(self.layers > 0, InvalidArgument, "at least one layer must be adapted");
        for (name, interval) in [("validations", self.validate_every), ("saves", self.save_every)] {
            ensure!(interval > 0, InvalidArgument, "{name} must be at least one step apart");
        }
        let has_folder = self.output.is_some();
        ensure!(
            has_folder || !self.resume,
            InvalidArgument,
            "resuming needs the run's output folder"
        );
        Ok(())
    }
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl From<()> for TrainOptions {
    fn from((): ()) -> Self {
        Self::new()
    }
}
