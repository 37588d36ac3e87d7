//! Language models on [`mlx_rs`]: Llama, Mistral, Qwen2, Qwen3 and Gemma 3.
//!
//! A [`Source`] finds a model's files, a [`Model`] and a [`Tokenizer`] load them, and
//! [`Model::generate`] or a [`Chat`] streams the result.
//!
//! ```no_run
//! use mlx_lm::{Chat, GenerateOptions, Model, Source, Tokenizer};
//!
//! let source = Source::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let (model, tokenizer) = (Model::load(&source, ())?, Tokenizer::load(&source)?);
//!
//! let prompt = tokenizer.encode("The capital of France is")?;
//! let options = GenerateOptions::new().max_tokens(20).stop("\n");
//! for piece in model.generate(&prompt, options)?.text(&tokenizer) {
//!     print!("{}", piece?);
//! }
//!
//! let mut chat = Chat::new(&model, &tokenizer);
//! let reply: String = chat.send("Name a bird.", ())?.collect::<Result<_, _>>()?;
//! # Ok::<(), mlx_rs::Error>(())
//! ```

#![deny(unsafe_code)]

mod cache;
mod chat;
mod config;
mod error;
mod evaluate;
mod files;
mod fused;
mod generate;
pub mod lora;
mod memory;
mod model;
mod quantize;
mod source;
mod tokenizer;
mod weights;

pub use cache::Cache;
pub use chat::{Chat, Reply};
pub use config::{Architecture, Config};
pub use evaluate::{Perplexity, PerplexityOptions, Verification, perplexity, verify};
pub use generate::{Batch, BatchText, FinishReason, GenerateOptions, Summary, Text, Tokens};
pub use model::Model;
pub use quantize::{Quantized, quantize};
pub use source::{Download, Source, fetch_file};
pub use tokenizer::{Message, Role, TemplateOptions, Tokenizer};
pub use weights::LoadOptions;
