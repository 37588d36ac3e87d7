//! Writes down the speech in a WAV file, with whisper-tiny.
//!
//! ```sh
//! cargo run --release --example whisper -- speech.wav
//! ```

pub mod features;
mod model;
pub mod wav;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use clap::Parser;
use mlx_lm::fetch_file;
use mlx_rs::io;
use mlx_rs::nn::{ConvLayout, LoadOptions};
use mlx_rs::prelude::*;
use model::{Config, Whisper};
use serde::Deserialize;
use tokenizers::Tokenizer;

const MODEL: &str = "openai/whisper-tiny";

/// Writes down the speech in a WAV file, a line for each 30 seconds or so.
#[derive(Parser)]
struct Arguments {
    /// A WAV file, with any number of channels
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/examples/speech.wav"))]
    audio: PathBuf,
    /// The language's code, such as `de`. By default the model guesses it
    #[arg(long)]
    language: Option<String>,
}

/// The special tokens and the limit, from `generation_config.json`.
#[derive(Deserialize)]
struct Generation {
    decoder_start_token_id: u32,
    lang_to_id: BTreeMap<String, u32>,
    task_to_id: Tasks,
    no_timestamps_token_id: u32,
    eos_token_id: u32,
    suppress_tokens: Vec<u32>,
    begin_suppress_tokens: Vec<u32>,
    max_length: usize,
}

#[derive(Deserialize)]
struct Tasks {
    transcribe: u32,
}

pub struct Transcriber {
    pub model: Whisper,
    pub config: Config,
    generation: Generation,
    tokenizer: Tokenizer,
}

impl Transcriber {
    pub fn download() -> anyhow::Result<Self> {
        let read = |file| anyhow::Ok(fs::read(fetch_file(MODEL, file, |_| {})?)?);
        let config = serde_json::from_slice(&read("config.json")?)?;
        let generation = serde_json::from_slice(&read("generation_config.json")?)?;
        let tokenizer = Tokenizer::from_bytes(read("tokenizer.json")?).map_err(|e| anyhow!(e))?;

        let mut model = Whisper::new(&config)?;
        let weights = io::load_weights(fetch_file(MODEL, "model.safetensors", |_| {})?, ())?;
        nn::load(&mut model, weights, LoadOptions::new().conv_layout(ConvLayout::PyTorch))?;
        Ok(Self { model, config, generation, tokenizer })
    }

    /// Leaves the model only the language with this code to choose.
    pub fn set_language(&mut self, code: &str) -> anyhow::Result<()> {
        let languages = &mut self.generation.lang_to_id;
        let Some(chosen) = languages.remove_entry(&format!("<|{code}|>")) else {
            let known = languages.keys().map(|token| token.trim_matches(['<', '|', '>']));
            bail!("the language {code:?} is not one of {}", Vec::from_iter(known).join(", "));
        };
        *languages = BTreeMap::from([chosen]);
        Ok(())
    }

    /// The text of each window of `samples`, which are at [`features::SAMPLE_RATE`].
    pub fn transcribe(&self, samples: &[f32]) -> impl Iterator<Item = anyhow::Result<String>> {
        features::windows(samples).map(|window| {
            let tokens = self.decode(&features::log_mel(window, self.config.num_mel_bins)?)?;
            Ok(self.tokenizer.decode(&tokens, true).map_err(|e| anyhow!(e))?.trim().to_owned())
        })
    }

    /// The prompt, with the language that the model hears, and then the likeliest token each time.
    pub fn decode(&self, features: &Array) -> Result<Vec<u32>> {
        let (Whisper { encoder, decoder }, rules) = (&self.model, &self.generation);
        let mut cache = decoder.new_cache(&encoder.forward(features)?)?;
        let mut logits_after = |tokens: &[u32]| {
            decoder
                .forward(&Array::from_slice(tokens, [1, tokens.len()])?, &mut cache)?
                .get((0, -1))
        };
        let list = |tokens: &[u32]| Array::from_slice(tokens, tokens.len());
        let likeliest = |logits: &Array| logits.argmax(-1)?.item::<u32>();

        let languages = Vec::from_iter(rules.lang_to_id.values().copied());
        let scores = logits_after(&[rules.decoder_start_token_id])?.get(&list(&languages)?)?;
        let mut tokens = vec![
            rules.decoder_start_token_id,
            languages[likeliest(&scores)? as usize],
            rules.task_to_id.transcribe,
            rules.no_timestamps_token_id,
        ];

        let suppressed = list(&rules.suppress_tokens)?;
        let mut logits = logits_after(&tokens[1..])?;
        logits.set(&list(&rules.begin_suppress_tokens)?, f32::NEG_INFINITY)?;
        while tokens.len() < rules.max_length {
            logits.set(&suppressed, f32::NEG_INFINITY)?;
            let token = likeliest(&logits)?;
            if token == rules.eos_token_id {
                break;
            }
            tokens.push(token);
            logits = logits_after(&[token])?;
        }
        Ok(tokens)
    }
}

fn main() -> anyhow::Result<()> {
    let Arguments { audio, language } = Arguments::parse();
    let samples =
        wav::read(&audio, features::SAMPLE_RATE).with_context(|| audio.display().to_string())?;
    let mut transcriber = Transcriber::download()?;
    if let Some(code) = language {
        transcriber.set_language(&code)?;
    }
    for text in transcriber.transcribe(&samples) {
        // The model can spell any byte, and a terminal would obey some.
        println!("{}", text?.replace(char::is_control, " "));
    }
    Ok(())
}
