//! What a run needs in order to go on, and the file that holds it.

use std::path::Path;
use std::{fs, io};

use mlx_rs::io::Checkpoint;
use mlx_rs::optim::Adam;
use mlx_rs::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Dataset, TrainOptions};
use crate::error::{ensure, error, in_file};
use crate::model::Model;

/// It is a safetensors file. Under that extension, readers of the folder would take it for weights.
const FILE: &str = "training.state";
const VERSION: u64 = 1;

/// How far a run has come.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub losses: Vec<f32>,
    pub validation_losses: Vec<(usize, f32)>,
    /// The examples that this pass over the data has yet to use.
    pub unused: Vec<u32>,
}

/// A run between two steps.
pub(super) struct State {
    pub model: Model,
    pub optimizer: Adam,
    pub progress: Progress,
    pub random_key: Array,
}

/// The part of the file that is JSON.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u64,
    data_sha256: String,
    rank: usize,
    scale: f64,
    layers: usize,
    examples_per_step: usize,
    progress: Progress,
}

#[derive(Tree)]
struct Stored {
    model: Model,
    optimizer: Adam,
    random_key: Array,
    /// The bytes of a [`Record`]. One file holds everything, so that a crash cannot part them.
    record: Array,
}

/// Makes the folder, and fails now if a later save would fail or would replace another run.
pub(super) fn prepare(folder: &Path, resumes: bool) -> Result<()> {
    let (shown, has_run) = (folder.display(), folder.join(FILE).exists());
    ensure!(has_run || !resumes, NotFound, "{shown} has no {FILE}, so there is no run to resume");
    ensure!(
        resumes || !has_run,
        InvalidArgument,
        "{shown} holds an earlier run; resume it, or choose another folder"
    );
    let probe = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    let explain =
        |cause: io::Error| Error::from(cause).context(format_args!("cannot write to {shown}"));
    probe.map(drop).map_err(explain)
}

impl State {
    pub fn save(&self, folder: &Path, data: &Dataset, options: &TrainOptions) -> Result<()> {
        let record = Record {
            version: VERSION,
            data_sha256: data.digest.clone(),
            rank: options.rank,
            scale: options.scale,
            layers: options.layers,
            examples_per_step: options.examples_per_step(),
            progress: self.progress.clone(),
        };
        let record = serde_json::to_vec(&record).map_err(Error::other)?;
        let stored = self.stored(Array::from_slice(&record, record.len())?);
        optim::save_state_without_frozen(folder.join(FILE), &stored)
    }

    /// The run in `folder`. `self` is a new one with the same settings.
    pub fn load(&self, folder: &Path, data: &Dataset, options: &TrainOptions) -> Result<Self> {
        let path = folder.join(FILE);
        let bytes = Checkpoint::open(&path, ())?.read("state.record")?;
        let record = Record::parse(&bytes).map_err(in_file(&path))?;
        record.check(data, options).map_err(in_file(&path))?;
        let mut stored = self.stored(bytes);
        optim::load_state(&path, &mut stored)?;
        let Stored { model, optimizer, random_key, .. } = stored;
        Ok(Self { model, optimizer, progress: record.progress, random_key })
    }

    fn stored(&self, record: Array) -> Stored {
        let (model, optimizer) = (self.model.clone(), self.optimizer.clone());
        Stored { model, optimizer, random_key: self.random_key.clone(), record }
    }
}

impl Record {
    fn parse(bytes: &Array) -> Result<Self> {
        let damaged = |cause| error!(InvalidFile, "its record of the run is damaged: {cause}");
        let json: Value = serde_json::from_slice(&bytes.to_vec::<u8>()?).map_err(damaged)?;
        let version = &json["version"];
        ensure!(
            *version == VERSION,
            Unsupported,
            "its format is version {version}, and this build reads {VERSION}"
        );
        Self::deserialize(json).map_err(damaged)
    }

    fn check(&self, data: &Dataset, options: &TrainOptions) -> Result<()> {
        ensure!(
            self.data_sha256 == data.digest,
            InvalidArgument,
            "the run had other examples, or learned other turns of them"
        );
        let settings = [
            ("rank", self.rank as f64, options.rank as f64),
            ("scale", self.scale, options.scale),
            ("number of adapted layers", self.layers as f64, options.layers as f64),
            (
                "batch size times accumulation",
                self.examples_per_step as f64,
                options.examples_per_step() as f64,
            ),
        ];
        for (name, saved, given) in settings {
            ensure!(saved == given, InvalidArgument, "the run's {name} is {saved}, not {given}");
        }
        let (done, steps) = (self.progress.losses.len(), options.steps);
        ensure!(done <= steps, InvalidArgument, "the run has made {done} steps, more than {steps}");
        let exists = |&index: &u32| (index as usize) < data.example_count();
        ensure!(
            self.progress.unused.iter().all(exists),
            InvalidFile,
            "its order of the examples is damaged"
        );
        Ok(())
    }
}
