//! The flags of the commands that run a language model.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use mlx_lm::{GenerateOptions, LoadOptions, Model, Source, lora};

use crate::flags::{DeviceFlag, FloatType};
use crate::{output, progress};

/// Which model, and where it runs.
#[derive(Args)]
pub struct ModelArgs {
    /// A folder, a GGUF file, or a Hugging Face name such as owner/model
    model: PathBuf,

    /// The type to compute in [default: that of the weights]
    #[arg(long)]
    dtype: Option<FloatType>,

    #[command(flatten)]
    device: DeviceFlag,
}

impl ModelArgs {
    /// Chooses the device, and finds or downloads the model.
    pub fn open(&self) -> Result<Source> {
        self.device.select()?;
        open(&self.model)
    }

    pub fn load_options(&self) -> LoadOptions<'static> {
        self.dtype.into_iter().fold(load_options(), |options, dtype| options.dtype(dtype.into()))
    }

    pub fn load(&self, source: &Source) -> Result<Model> {
        load(source, self.load_options())
    }
}

/// Finds the model, or downloads it with a progress bar.
pub fn open(model: &Path) -> Result<Source> {
    let mut current = None;
    Ok(Source::open_with_progress(model, |download| {
        let (file, total) = (download.file(), download.total());
        current.take_if(|(name, _)| name != file);
        let (_, bar) =
            current.get_or_insert_with(|| (file.to_owned(), progress::bytes(file, total)));
        bar.set_position(download.done());
    })?)
}

/// Options that draw a progress bar.
pub fn load_options() -> LoadOptions<'static> {
    let bar = progress::bytes("Loading", 0);
    LoadOptions::new().progress(move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })
}

/// Loads the model, and shows its warnings.
pub fn load(source: &Source, options: LoadOptions) -> Result<Model> {
    let model = Model::load(source, options)?;
    model.warnings().iter().for_each(output::warn);
    Ok(model)
}

/// [`ModelArgs`], and an adapter.
#[derive(Args)]
pub struct TunedModelArgs {
    #[command(flatten)]
    base: ModelArgs,

    /// A folder from `mlx lora` or mlx-lm
    #[arg(long, value_name = "FOLDER")]
    adapter: Option<PathBuf>,
}

impl TunedModelArgs {
    /// The model, as it was typed.
    pub fn name(&self) -> String {
        self.base.model.to_string_lossy().into()
    }

    pub fn open(&self) -> Result<Source> {
        self.base.open()
    }

    pub fn load(&self, source: &Source) -> Result<Model> {
        let mut model = self.base.load(source)?;
        if let Some(folder) = &self.adapter {
            lora::load(&mut model, folder)?;
        }
        Ok(model)
    }

    /// Loads another model with the same flags, but without the adapter.
    pub fn load_untuned(&self, source: &Source) -> Result<Model> {
        self.base.load(source)
    }
}

/// How tokens are chosen.
#[derive(Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingArgs {
    /// Stop after this many new tokens
    #[arg(long, value_name = "N", default_value_t = 512)]
    max_tokens: usize,

    /// 0 takes the likeliest token [default: 0, or 1 with --top-k, --top-p or --min-p]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,

    /// Sample among the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Sample among the fewest tokens whose chances add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,

    /// Sample among the tokens at least P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f64>,

    /// Above 1, make the tokens that have occurred less likely
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    repetition_penalty: f64,

    /// Make the sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// End the text before this string; it can be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Write special tokens, such as the marks around reasoning, instead of leaving them out
    #[arg(long)]
    show_special_tokens: bool,
}

impl SamplingArgs {
    /// The checked options. A seed goes to the process's key, so that each turn draws afresh.
    pub fn options(&self) -> Result<GenerateOptions> {
        let mut options = GenerateOptions::new().max_tokens(self.max_tokens);
        options = options.repetition_penalty(self.repetition_penalty);
        options = self.temperature.into_iter().fold(options, GenerateOptions::temperature);
        options = self.top_k.into_iter().fold(options, GenerateOptions::top_k);
        options = self.top_p.into_iter().fold(options, GenerateOptions::top_p);
        options = self.min_p.into_iter().fold(options, GenerateOptions::min_p);
        options = self.stop.iter().fold(options, GenerateOptions::stop);
        options = options.show_special_tokens(self.show_special_tokens);
        options.check()?;
        self.seed.map(mlx_rs::random::seed).transpose()?;
        Ok(options)
    }
}
