//! `mlx lora`

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlx_lm::Tokenizer;
use mlx_lm::lora::{self, DataOptions, Dataset, TrainOptions, Training};
use mlx_rs::memory;
use serde_json::json;

use crate::model::ModelArgs;
use crate::output::{self, Report};
use crate::{interrupt, progress};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,

    /// JSON Lines, each with "messages", "text", or "prompt" and "completion"; or a folder with
    /// train.jsonl
    data: PathBuf,

    /// The folder to write, which must be new or empty unless its run is resumed
    #[arg(long, short, value_name = "FOLDER", default_value = "adapter")]
    output: PathBuf,

    /// The number of updates
    #[arg(long, value_name = "N", default_value_t = 100)]
    steps: usize,

    /// The examples that are computed at once
    #[arg(long, value_name = "N", default_value_t = 4)]
    batch_size: usize,

    /// Adam's step size
    #[arg(long, value_name = "RATE", default_value_t = 1e-4)]
    learning_rate: f64,

    /// The inner size of each adapter
    #[arg(long, value_name = "N", default_value_t = 8)]
    rank: usize,

    /// Multiplies each adapter's output
    #[arg(long, value_name = "FACTOR", default_value_t = 20.0)]
    scale: f64,

    /// Adapt this many blocks, from the last
    #[arg(long, value_name = "N", default_value_t = 16)]
    layers: usize,

    /// Decides the adapters' first values and the order of the examples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Learn every reply of the assistant in a conversation, not only the last
    #[arg(long)]
    all_turns: bool,

    /// Add up the gradients of this many batches for each update
    #[arg(long, value_name = "N", default_value_t = 1)]
    accumulate: usize,

    /// Save memory by computing each block again for its gradient
    #[arg(long)]
    gradient_checkpointing: bool,

    /// Examples to measure the loss on, but not to learn [default: valid.jsonl in a data folder]
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,

    /// The steps between validations
    #[arg(long, value_name = "N", default_value_t = 50)]
    validate_every: usize,

    /// The steps between saves
    #[arg(long, value_name = "N", default_value_t = 50)]
    save_every: usize,

    /// Continue the run in the output folder; give its other arguments again
    #[arg(long)]
    resume: bool,
}

impl Args {
    fn train_options(&self) -> TrainOptions {
        TrainOptions::new()
            .steps(self.steps)
            .batch_size(self.batch_size)
            .learning_rate(self.learning_rate)
            .rank(self.rank)
            .scale(self.scale)
            .layers(self.layers)
            .accumulate(self.accumulate)
            .gradient_checkpointing(self.gradient_checkpointing)
            .validate_every(self.validate_every)
            .output(&self.output)
            .save_every(self.save_every)
            .resume(self.resume)
    }

    fn validation_file(&self) -> Option<PathBuf> {
        let file = |folder: &Path| folder.join("valid.jsonl");
        match &self.validation {
            Some(folder) if folder.is_dir() => Some(file(folder)),
            Some(given) => Some(given.clone()),
            None => Some(file(&self.data)).filter(|file| file.exists()),
        }
    }
}

pub fn run(args: Args) -> Result<Report> {
    let mut options = args.train_options();
    options.check()?;
    let folder = args.output.display();
    let is_taken = fs::read_dir(&args.output).is_ok_and(|mut entries| entries.next().is_some());
    ensure!(
        args.resume || !is_taken,
        "{folder} is not empty; choose another folder with --output, or continue its run with --resume"
    );

    let source = args.model.open()?;
    let tokenizer = Tokenizer::load(&source)?;
    let read = |path: &Path| {
        Dataset::load_with(path, &tokenizer, DataOptions::new().all_turns(args.all_turns))
    };
    let data = read(&args.data)?;
    if let Some(file) = args.validation_file() {
        options = options.validation(read(&file)?);
    }
    let mut model = args.model.load(&source)?;
    mlx_rs::random::seed(args.seed)?;
    memory::reset_peak()?;
    let mut training = lora::train(&mut model, &data, options)?;
    training.warnings().iter().for_each(output::warn);
    if training.losses().len() == args.steps {
        // A finished run makes no step that would write its adapter.
        training.save(&args.output)?;
    }
    let step_seconds = interrupt::deferring(|| follow(&mut training, &args))?;

    let validations = training.validation_losses().iter();
    let validations = validations.map(|(step, loss)| json!({ "step": step, "loss": loss }));
    let json = json!({
        "adapter": folder.to_string(),
        "examples": data.example_count(),
        "losses": training.losses(),
        "validation_losses": Vec::from_iter(validations),
        "step_seconds": step_seconds,
        "peak_memory_bytes": memory::peak()?,
    });
    Ok(Report::new(json, format_args!("Wrote {folder}; use it with --adapter.")))
}

/// Makes the steps and shows their losses, until the last one or a signal. It returns their times.
fn follow(training: &mut Training<'_>, args: &Args) -> Result<Vec<f64>> {
    let (first, mut shown) = (training.losses().len() + 1, training.validation_losses().len());
    let bar = progress::steps("Training", args.steps as u64).with_position(first as u64 - 1);
    bar.reset_eta();
    let note = |text: String| bar.suspend(|| output::note(text));
    let mut seconds = Vec::new();
    for step in first.. {
        let started = Instant::now();
        let Some(loss) = training.next() else { break };
        let loss = loss.with_context(|| format!("step {step}"))?;
        seconds.push(started.elapsed().as_secs_f64());
        bar.inc(1);
        let mut lines = Vec::new();
        if step == first || step.is_multiple_of(args.steps.div_ceil(10)) {
            lines.push((step, "loss", loss));
        }
        let validations = &training.validation_losses()[shown..];
        lines.extend(validations.iter().map(|&(step, loss)| (step, "validation loss", loss)));
        shown += validations.len();
        lines.sort_by_key(|&(step, ..)| step);
        lines.iter().for_each(|(step, name, loss)| note(format!("step {step}: {name} {loss:.4}")));

        if interrupt::is_pending() {
            training.save_state(&args.output)?;
            let folder = args.output.display();
            note(format!("Saved step {step} in {folder}; continue with --resume."));
            break;
        }
    }
    Ok(seconds)
}
