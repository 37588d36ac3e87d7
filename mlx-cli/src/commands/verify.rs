//! `mlx verify`

use std::path::PathBuf;

use anyhow::Result;

use crate::model::TunedModelArgs;
use crate::output::Report;
use crate::report::ReportArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: TunedModelArgs,

    /// A file from scripts/record_reference.py; .safetensors may be left off
    reference: PathBuf,

    /// Give each layer the reference's input, so that every wrong layer shows in one run
    #[arg(long)]
    isolate: bool,

    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: Args) -> Result<Report> {
    // A mistyped path should not cost a download.
    mlx_rs::io::Checkpoint::open(&args.reference, ())?;
    let source = args.model.open()?;
    let model = args.model.load(&source)?;
    let options = args.report.options().isolate(args.isolate);
    let verification = mlx_lm::verify(&model, &args.reference, options)?;
    let title = format!("{} against {}", source.path().display(), args.reference.display());
    args.report.write_html(verification.report(), &title)?;
    Ok(Report::new(serde_json::to_value(&verification)?, &verification)
        .passed(verification.passed()))
}
