//! `mlx bench`

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{ArgGroup, ValueEnum, value_parser};
use indicatif::HumanBytes;
use mlx_lm::{Config, GenerateOptions, Model};
use mlx_rs::ops::{self, Quantization};

use mlx_rs::{Array, Device, DeviceKind, Dtype, memory, random};
use serde_json::json;

use crate::flags::DeviceFlag;
use crate::output::Report;
use crate::{model, progress};

const GROUP_SIZE: i32 = 64;

/// A CPU takes minutes to draw a billion numbers, so there a matrix repeats this many random rows.
const DISTINCT_ROWS_ON_CPU: i32 = 61;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("subject").required(true).args(["model", "shape"]))]
pub struct Args {
    /// A folder, a GGUF file, or a Hugging Face name
    model: Option<PathBuf>,

    /// Time a model of this shape, with random bf16 weights
    #[arg(long)]
    shape: Option<Shape>,

    /// Quantize the weights to this many bits, in groups of 64
    #[arg(long, value_name = "N")]
    bits: Option<i32>,

    #[command(flatten)]
    device: DeviceFlag,

    /// The length of each prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    prompt_tokens: u32,

    /// The tokens to generate for each prompt
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u32).range(2..))]
    decode_tokens: u32,

    /// How many prompts to continue at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    batch: u32,

    /// The timed runs, which follow one that warms up
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    repeats: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shape {
    /// As SmolLM2 135M
    #[value(name = "135m")]
    Small,
    /// As Llama 3.2 1B
    #[value(name = "1b")]
    Medium,
    /// As Llama 3.1 8B
    #[value(name = "8b")]
    Large,
    /// Qwen3 with 32 experts, of which a token uses 8
    #[value(name = "1b-experts")]
    Experts,
    /// As Qwen3.5 0.8B, with DeltaNet in three blocks of four
    #[value(name = "0.8b-hybrid")]
    Hybrid,
    /// As Qwen3 30B-A3B, with 128 experts, of which a token uses 8
    #[value(name = "30b-a3b")]
    LargeExperts,
}

struct Run {
    prefill_rate: f64,
    decode_rate: f64,
    fused_steps: usize,
}

pub fn run(args: Args) -> Result<Report> {
    let device = args.device.select()?;
    let model = args.model()?;
    let prompts = args.prompts(model.config().vocab_size());

    let bar = progress::steps("Timing", u64::from(args.repeats) + 1);
    let started = Instant::now();
    time(&model, &prompts, args.decode_tokens)?;
    let warm_up = started.elapsed().as_secs_f64();
    bar.inc(1);
    memory::reset_peak()?;
    let runs = bar.wrap_iter(0..args.repeats).map(|_| time(&model, &prompts, args.decode_tokens));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let peak = memory::peak()?;

    let prefill = median(runs.iter().map(|run| run.prefill_rate).collect());
    let decode = median(runs.iter().map(|run| run.decode_rate).collect());
    let is_fused = runs.iter().all(|run| run.fused_steps > 0);
    let Args { bits, prompt_tokens, decode_tokens, batch, repeats, .. } = args;
    let mut text = format!("prefill      {prefill:.1} tokens/s\n");
    writeln!(text, "decode       {decode:.1} tokens/s{}", if is_fused { ", fused" } else { "" })?;
    writeln!(text, "peak memory  {}", HumanBytes(peak as u64))?;
    writeln!(
        text,
        "The median of {repeats} on {device}: {batch} × ({prompt_tokens} + {decode_tokens}) tokens."
    )?;
    let json = json!({
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
        "peak_memory_bytes": peak,
        "fused": is_fused,
        "warm_up_seconds": warm_up,
        "device": device.to_string(),
        "bits": bits,
        "prompt_tokens": prompt_tokens,
        "decode_tokens": decode_tokens,
        "batch": batch,
        "repeats": repeats,
    });
    Ok(Report::new(json, text))
}

impl Args {
    fn model(&self) -> Result<Model> {
        let quantization =
            self.bits.map(|bits| Quantization::affine(GROUP_SIZE, bits)).transpose()?;
        if let Some(shape) = self.shape {
            let config = shape.config(quantization)?;
            self.check_context(&config)?;
            let weight = |name: &str, size: &[i32]| random_weight(size, shape.deviation(name));
            return Ok(Model::from_fn(&config, weight)?);
        }
        let source = model::open(self.model.as_deref().expect("clap requires a model or a shape"))?;
        self.check_context(&Config::load(&source)?)?;
        let options =
            quantization.into_iter().fold(model::load_options(), |all, q| all.quantize(q));
        model::load(&source, options)
    }

    fn check_context(&self, config: &Config) -> Result<()> {
        let (tokens, most) =
            (self.prompt_tokens as usize + self.decode_tokens as usize, config.context_length());
        ensure!(
            tokens <= most,
            "the prompt and the new tokens, {tokens} in all, do not fit the context of {most}"
        );
        Ok(())
    }

    /// Tokens from all over the vocabulary, the same in every run.
    fn prompts(&self, vocab_size: usize) -> Vec<Vec<u32>> {
        let length = self.prompt_tokens as usize;
        let prompt =
            |row| (row * length..).take(length).map(|at| (at * 7919 % vocab_size) as u32).collect();
        (0..self.batch as usize).map(prompt).collect()
    }
}

impl Shape {
    fn config(self, quantization: Option<Quantization>) -> mlx_rs::Result<Config> {
        let (hidden, layers, feed_forward, heads, kv_heads, vocabulary, is_tied) = match self {
            Self::Small => (576, 30, 1536, 9, 3, 49152, true),
            Self::Medium => (2048, 16, 8192, 32, 8, 128256, true),
            Self::Large => (4096, 32, 14336, 32, 8, 128256, false),
            Self::Experts => (1024, 24, 4096, 16, 8, 49152, true),
            Self::Hybrid => (1024, 24, 3584, 8, 2, 248320, true),
            Self::LargeExperts => (2048, 48, 6144, 32, 4, 151936, false),
        };
        let family = match self {
            Self::Experts => json!({
                "model_type": "qwen3_moe",
                "head_dim": 64,
                "num_experts": 32,
                "num_experts_per_tok": 8,
                "moe_intermediate_size": 512,
                "norm_topk_prob": true,
            }),
            Self::LargeExperts => json!({
                "model_type": "qwen3_moe",
                "head_dim": 128,
                "num_experts": 128,
                "num_experts_per_tok": 8,
                "moe_intermediate_size": 768,
                "norm_topk_prob": true,
            }),
            Self::Hybrid => json!({"model_type": "qwen3_5_text", "linear_num_value_heads": 16}),
            _ => json!({"model_type": "llama"}),
        };
        let mut config = json!({
            "hidden_size": hidden,
            "num_hidden_layers": layers,
            "intermediate_size": feed_forward,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "vocab_size": vocabulary,
            "tie_word_embeddings": is_tied,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072,
            "quantization": quantization.map(|q| json!({"group_size": q.group_size(), "bits": q.bits()})),
        });
        for (key, value) in family.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        Config::from_json(&config.to_string())
    }

    /// The standard deviation of the matrix called `name`.
    fn deviation(self, name: &str) -> f64 {
        match self {
            // Random attention blurs small embeddings, and all tokens then choose the same experts.
            Self::LargeExperts if name.contains("embed_tokens") => 8.0,
            _ => 0.02,
        }
    }
}

fn random_weight(shape: &[i32], deviation: f64) -> mlx_rs::Result<Array> {
    let &[_, .., columns] = shape else { return ops::ones(shape, Dtype::Bfloat16) };
    let rows = shape.iter().product::<i32>() / columns;
    let draw = |rows| (random::normal([rows, columns], ())? * deviation)?.astype(Dtype::Bfloat16);
    if Device::current().kind() == DeviceKind::Gpu {
        return draw(rows)?.reshape(shape);
    }
    let picks = (ops::arange(0, rows, 1, Dtype::Int32)? % DISTINCT_ROWS_ON_CPU)?;
    draw(DISTINCT_ROWS_ON_CPU)?.take(&picks, 0)?.reshape(shape)
}

/// Prefill lasts until the first new token; decoding is the tokens after it.
fn time(model: &Model, prompts: &[Vec<u32>], new_tokens: u32) -> Result<Run> {
    let options = GenerateOptions::new().max_tokens(new_tokens as usize).ignore_eos(true);
    let started = Instant::now();
    let mut steps = model.generate_batch(prompts, options)?;
    steps.next().transpose()?;
    let first = started.elapsed();
    steps.try_for_each(|step| step.map(drop))?;
    let rest = started.elapsed() - first;

    let rows = steps.summaries();
    let read: usize = rows.iter().map(|row| row.prompt_tokens()).sum();
    let decoded: usize = rows.iter().map(|row| row.generated_tokens() - 1).sum();
    Ok(Run {
        prefill_rate: read as f64 / first.as_secs_f64(),
        decode_rate: decoded as f64 / rest.as_secs_f64(),
        fused_steps: rows[0].fused_steps(),
    })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}
