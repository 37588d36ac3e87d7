//! Trains a small transformer on a text with a compiled step, and then continues that text.
//!
//! ```sh
//! cargo run --release --example train -- --state run.safetensors
//! ```
//!
//! Stop it at any point, and the same command goes on from the last save.

mod trainer;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use mlx_rs::prelude::*;
use trainer::{CONTEXT, Model, Trainer};

const SAVE_EVERY: u64 = 50;

/// Trains a small transformer on a text, and then continues that text.
#[derive(Parser)]
pub struct Arguments {
    /// The file to learn. The default is this project's licence
    text: Option<PathBuf>,
    /// The step at which to stop, counting those of earlier runs
    #[arg(long, default_value_t = 300)]
    steps: u64,
    /// A file to save the run in, and to resume from if it exists
    #[arg(long)]
    state: Option<PathBuf>,
    /// Decides the initial weights and the order of the passages
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> anyhow::Result<()> {
    let sample = run(Arguments::parse())?;
    println!("{:?}", String::from_utf8_lossy(&sample));
    Ok(())
}

/// Trains, and returns what the model makes of the start of the text.
pub fn run(Arguments { text, steps, state, seed }: Arguments) -> anyhow::Result<Vec<u8>> {
    let bytes = match &text {
        Some(path) => fs::read(path).with_context(|| path.display().to_string())?,
        None => include_bytes!("../../LICENSE").to_vec(),
    };
    ensure!(bytes.len() > CONTEXT as usize, "the text must be longer than {CONTEXT} bytes");
    let text = Array::from_slice(&bytes, bytes.len())?;

    random::seed(seed)?;
    let mut trainer = Trainer::new()?;
    if let Some(path) = state.as_ref().filter(|path| path.exists()) {
        optim::load_state(path, &mut trainer)?;
    }
    let done = trainer.optimizer.step().item::<u64>()?;
    println!("{} parameters, at step {done}", nn::count_parameters(&trainer.model).total());

    let style = ProgressStyle::with_template("{bar:40} {pos}/{len}  {msg}  {eta} left")?;
    let bar = ProgressBar::new(steps).with_style(style).with_position(done);
    let step = compile_mut(Trainer::step);
    for number in done.saturating_add(1)..=steps {
        let loss = step.call(&mut trainer, &text)?;
        eval((&loss, &trainer))?;
        let loss = loss.item::<f32>()?;
        bar.set_message(format!("loss {loss:.3}"));
        bar.inc(1);
        if number % SAVE_EVERY == 0 || number == steps {
            state.iter().try_for_each(|path| optim::save_state(path, &trainer))?;
            bar.suspend(|| println!("step {number}: loss {loss:.4}"));
        }
    }
    bar.finish_and_clear();

    Ok(continue_text(&trainer.model, bytes[..CONTEXT as usize].to_vec(), 160)?)
}

/// Appends the likeliest byte until there are `length`.
fn continue_text(model: &Model, mut text: Vec<u8>, length: usize) -> Result<Vec<u8>> {
    while text.len() < length {
        let recent = Array::from_slice(&text[text.len() - CONTEXT as usize..], [1, CONTEXT])?;
        let logits = model.forward(&recent)?.get((0, -1))?;
        text.push(logits.argmax(0)?.astype(Dtype::Uint8)?.item()?);
    }
    Ok(text)
}
