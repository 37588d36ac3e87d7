//! `mlx fuse`

use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use mlx_lm::lora::{self, FuseOptions};
use serde_json::json;

use crate::model::ModelArgs;
use crate::output::{self, Report};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,

    /// A folder from `mlx lora` or mlx-lm
    adapter: PathBuf,

    /// The folder to write, which must be new or empty
    destination: PathBuf,

    /// Write a quantized model dense, instead of rounding the merged layers again
    #[arg(long)]
    dequantize: bool,
}

pub fn run(args: Args) -> Result<Report> {
    let source = args.model.open()?;
    let options = FuseOptions::new().dequantize(args.dequantize).load(args.model.load_options());
    let written = lora::fuse(&source, &args.adapter, &args.destination, options)?;

    if written.is_quantized() {
        output::warn(
            "the model stays quantized, which rounds away small corrections; --dequantize keeps them",
        );
    }
    let (folder, bytes, layers) =
        (args.destination.display(), written.nbytes(), written.layer_count());
    let json = json!({
        "destination": folder.to_string(),
        "layers": layers,
        "bytes": bytes,
        "quantized": written.is_quantized(),
    });
    let size = HumanBytes(bytes);
    Ok(Report::new(json, format_args!("Wrote {folder}: {size}, with {layers} layers merged.")))
}
