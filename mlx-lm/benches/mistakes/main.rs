//! Plants mistakes in four real ports, and counts how many the checker places and explains.
//!
//! ```sh
//! python scripts/bench/mistakes.py
//! cargo test --workspace --bench mistakes
//! cargo test --workspace --bench mistakes -- epsilon --dtypes f32 --reports
//! ```
//!
//! It fails if a right port has a suspect or if, in `f32`, a mistake is not placed at its layer, a
//! confirmed cause is false, or too few mistakes are explained. Nothing is timed.

#[path = "../../../examples/embed/bert.rs"]
mod bert;
mod plant;
mod ports;
#[path = "../../../examples/classify/resnet.rs"]
mod resnet;
mod score;
mod table;
#[path = "../../../examples/whisper/model.rs"]
mod whisper;

use anyhow::{Context, ensure};
use clap::Parser;
use mlx_rs::prelude::*;
use ports::Port;
use score::{Outcome, Totals};
use table::Mistake;

const FEWEST_EXPLAINED: usize = 10;
const RIGHT_PORT: &str = "none: the right port";

/// Counts how many planted mistakes the checker places and explains.
#[derive(Parser)]
struct Arguments {
    /// Runs only the rows whose model or mistake contains this
    filter: Option<String>,
    /// The types of the weights and inputs
    #[arg(long, value_delimiter = ',', default_value = "f32,bf16,f16")]
    dtypes: Vec<Dtype>,
    /// Also prints each of the checker's reports, to standard error
    #[arg(long)]
    reports: bool,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// Prints the rows of one model, and adds them to the totals of each dtype.
fn run<P: Port>(
    mistakes: &[Mistake<P>],
    arguments: &Arguments,
    totals: &mut [Totals],
) -> anyhow::Result<()> {
    let filter = arguments.filter.as_deref().unwrap_or_default().to_lowercase();
    let is_chosen = |name| format!("{} {name}", P::NAME).to_lowercase().contains(&filter);
    let mistakes = Vec::from_iter(mistakes.iter().filter(|mistake| is_chosen(mistake.name)));
    if mistakes.is_empty() && !is_chosen(RIGHT_PORT) {
        return Ok(());
    }
    ensure!(P::reference().exists(), "{} has no reference: run scripts/bench/mistakes.py", P::NAME);

    let loaded = P::load()?;
    let mut ports = Vec::new();
    for &dtype in &arguments.dtypes {
        let mut port = loaded.clone();
        nn::cast(&mut port, dtype)?;
        eval(&port)?;
        ports.push((port, dtype));
    }
    let check = |port: &P, dtype, name| {
        let title = format!("{} in {dtype}, {name}", P::NAME);
        let report = port.check(dtype).with_context(|| title.clone())?;
        if arguments.reports {
            eprintln!("\n{title}\n{report}");
        }
        anyhow::Ok(report)
    };

    if is_chosen(RIGHT_PORT) {
        let mut cells = Vec::new();
        for ((port, dtype), totals) in ports.iter().zip(&mut *totals) {
            let report = check(port, *dtype, RIGHT_PORT)?;
            let alarm = report.first_suspect().map(|at| format!("**suspect** `{}`", at.name()));
            totals.right_ports += 1;
            totals.false_alarms += usize::from(alarm.is_some());
            let remark = if report.passed() { "" } else { ", but fails the limits" };
            cells.push(alarm.unwrap_or_else(|| format!("no suspect{remark}")));
        }
        println!("| {} | {RIGHT_PORT} | | {} |", P::NAME, cells.join(" | "));
    }
    for mistake in mistakes {
        let mut cells = Vec::new();
        for ((port, dtype), totals) in ports.iter().zip(&mut *totals) {
            let mut port = port.clone();
            (mistake.plant)(&mut port).with_context(|| format!("planting {}", mistake.name))?;
            let outcome = Outcome::new(mistake, &check(&port, *dtype, mistake.name)?);
            totals.add(&outcome);
            cells.push(outcome.to_string());
        }
        println!(
            "| {} | {} | `{}` | {} |",
            P::NAME,
            mistake.name,
            mistake.layer,
            cells.join(" | ")
        );
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let names = Vec::from_iter(arguments.dtypes.iter().map(Dtype::to_string));
    println!("| Model | Mistake | Layer | {} |", names.join(" | "));
    println!("|---|---|---|{}", "---|".repeat(names.len()));

    let mut totals = Vec::from_iter(names.iter().map(|_| Totals::default()));
    run(table::SMOLLM2, &arguments, &mut totals)?;
    run(table::WHISPER, &arguments, &mut totals)?;
    run(table::MINILM, &arguments, &mut totals)?;
    run(table::RESNET, &arguments, &mut totals)?;
    println!();
    names.iter().zip(&totals).for_each(|(name, totals)| println!("- {name}: {totals}."));

    for (&dtype, totals) in arguments.dtypes.iter().zip(&totals) {
        ensure!(totals.planted + totals.right_ports > 0, "no model or mistake matches the filter");
        ensure!(totals.false_alarms == 0, "a right port has a suspect in {dtype}");
        if dtype == Dtype::Float32 {
            ensure!(totals.placed == totals.planted, "a mistake is not placed at its layer");
            ensure!(totals.false_causes == 0, "a confirmed cause is false");
            ensure!(
                totals.explained >= FEWEST_EXPLAINED || arguments.filter.is_some(),
                "fewer than {FEWEST_EXPLAINED} mistakes have a right cause or hint"
            );
        }
    }
    Ok(())
}
