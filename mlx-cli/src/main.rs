//! The `mlx` command: it parses arguments, calls the libraries and prints.

#![deny(unsafe_code)]

mod commands;
mod flags;
mod html;
mod interrupt;
mod model;
mod output;
mod progress;
mod report;
mod template;
mod terminal;
mod weights;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output::{Output, Report};

/// Run, inspect, convert and verify models with MLX.
#[derive(Parser)]
#[command(name = "mlx", version)]
#[command(after_help = "The exit status is 0, 1 for a failed comparison, or 2 for an error.")]
struct Cli {
    /// Print one JSON object on standard output, and nothing else there
    #[arg(long, global = true)]
    json: bool,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the tensors and metadata in a weights file or folder
    Inspect(commands::inspect::Args),
    /// Write weights again in another format, type or shard size
    Convert(commands::convert::Args),
    /// Check tensors against a reference, and find the first that differs
    Compare(commands::compare::Args),
    /// Answer or continue a prompt
    Generate(commands::generate::Args),
    /// Talk with a model, one line at a time
    Chat(commands::chat::Args),
    /// Answer HTTP requests with a model, in the way of OpenAI's API
    Serve(commands::serve::Args),
    /// Check a model against a PyTorch reference, layer by layer
    Verify(commands::verify::Args),
    /// Write a quantized copy of a model
    Quantize(commands::quantize::Args),
    /// Measure how well a model predicts a text
    Perplexity(commands::perplexity::Args),
    /// Fine-tune a model with low-rank adapters
    Lora(commands::lora::Args),
    /// Merge an adapter into a copy of its model
    Fuse(commands::fuse::Args),
    /// Time a model's prefill and decoding
    Bench(commands::bench::Args),
    /// Show the versions and devices, and try each device
    Doctor,
}

impl Command {
    fn run(self, output: Output) -> anyhow::Result<Report> {
        use Command::{Compare, Convert, Fuse, Lora, Quantize, Verify};
        if matches!(self, Convert(_) | Compare(_) | Verify(_) | Quantize(_) | Lora(_) | Fuse(_)) {
            interrupt::delete_drafts_on_signal()?;
        }
        match self {
            Self::Inspect(args) => commands::inspect::run(args, output),
            Self::Convert(args) => commands::convert::run(args),
            Self::Compare(args) => commands::compare::run(args),
            Self::Generate(args) => commands::generate::run(args, output),
            Self::Chat(args) => commands::chat::run(args, output),
            Self::Serve(args) => commands::serve::run(args),
            Self::Verify(args) => commands::verify::run(args),
            Self::Quantize(args) => commands::quantize::run(args),
            Self::Perplexity(args) => commands::perplexity::run(args),
            Self::Lora(args) => commands::lora::run(args),
            Self::Fuse(args) => commands::fuse::run(args),
            Self::Bench(args) => commands::bench::run(args),
            Self::Doctor => commands::doctor::run(),
        }
    }
}

fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(Cli { json, command }) => {
            if matches!(command, Command::Verify(_)) {
                turn_off_tf32();
            }
            let output = Output::new(json);
            output.finish(command.run(output))
        }
        Err(error) => {
            let mut flags = std::env::args_os().take_while(|argument| argument != "--");
            Output::new(flags.any(|flag| flag == "--json")).finish_parsing(&error)
        }
    }
}

/// On CUDA, MLX would round the inputs of `float32` products to 10 bits. It reads this variable once.
#[allow(unsafe_code)]
fn turn_off_tf32() {
    // SAFETY: `main` calls this before it starts a thread or uses MLX, and the workers that a BLAS
    // may have started on loading are idle, so nothing else is using the environment.
    unsafe { std::env::set_var("MLX_ENABLE_TF32", "0") }
}
