//! Ranks sentences by how close in meaning they are to a query, with all-MiniLM-L6-v2.
//!
//! ```sh
//! cargo run --release --example embed -- "A query" "One sentence" "Another"
//! ```

mod bert;

use std::fs;

use anyhow::anyhow;
use bert::Bert;
use clap::Parser;
use mlx_lm::fetch_file;
use mlx_rs::io;
use mlx_rs::prelude::*;
use tokenizers::{PaddingParams, Tokenizer, TruncationParams};

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const MOST_TOKENS: usize = 256;

/// Ranks sentences by how close in meaning they are to a query.
#[derive(Parser)]
struct Arguments {
    #[arg(default_value = "How do I bake bread?")]
    query: String,
    #[arg(default_values = ["The orbit of Mars is an ellipse.", "Knead the dough, then let it rise."])]
    sentences: Vec<String>,
}

pub struct Embedder {
    tokenizer: Tokenizer,
    model: Bert,
}

impl Embedder {
    pub fn download() -> anyhow::Result<Self> {
        let fetch = |file| fetch_file(MODEL, file, |_| {});
        let mut model = Bert::new(&serde_json::from_slice(&fs::read(fetch("config.json")?)?)?)?;
        let weights = io::load_weights(fetch("model.safetensors")?, ())?;
        nn::load(
            &mut model,
            weights,
            nn::LoadOptions::new().ignore("pooler").ignore("position_ids"),
        )?;

        let mut tokenizer =
            Tokenizer::from_file(fetch("tokenizer.json")?).map_err(|e| anyhow!(e))?;
        let truncation = TruncationParams { max_length: MOST_TOKENS, ..Default::default() };
        tokenizer.with_padding(Some(PaddingParams::default()));
        tokenizer.with_truncation(Some(truncation)).map_err(|e| anyhow!(e))?;
        Ok(Self { tokenizer, model })
    }

    /// One row of unit length for each sentence: the mean of its tokens' vectors.
    pub fn embed(&self, sentences: &[&str]) -> anyhow::Result<Array> {
        let batch =
            self.tokenizer.encode_batch(sentences.to_vec(), true).map_err(|e| anyhow!(e))?;
        let rows = |field: fn(&tokenizers::Encoding) -> &[u32]| {
            let values: Vec<u32> = batch.iter().flat_map(field).copied().collect();
            Array::from_slice(&values, values.len())?.unflatten(0, [batch.len() as i32, -1])
        };
        let is_token = rows(|encoding| encoding.get_attention_mask())?.astype(Dtype::Bool)?;
        let vectors = self.model.forward(&rows(|encoding| encoding.get_ids())?, &is_token)?;
        Ok(nn::l2_norm(&(vectors * is_token.expand_dims(-1))?.sum(1)?, -1, 1e-12)?)
    }

    /// Each sentence with its cosine similarity to `query`, the closest first.
    pub fn rank<'a>(
        &self,
        query: &'a str,
        sentences: &[&'a str],
    ) -> anyhow::Result<Vec<(f32, &'a str)>> {
        let embeddings = self.embed(&[&[query], sentences].concat())?;
        let similarities = embeddings.get(1..)?.matmul(&embeddings.get(0)?)?.to_vec::<f32>()?;
        let mut ranked: Vec<_> = similarities.into_iter().zip(sentences.iter().copied()).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        Ok(ranked)
    }
}

fn main() -> anyhow::Result<()> {
    let Arguments { query, sentences } = Arguments::parse();
    let sentences: Vec<_> = sentences.iter().map(String::as_str).collect();
    let ranked = Embedder::download()?.rank(&query, &sentences)?;
    println!("{query:?}");
    ranked.iter().for_each(|(similarity, sentence)| println!("{similarity:7.3}  {sentence:?}"));
    Ok(())
}
