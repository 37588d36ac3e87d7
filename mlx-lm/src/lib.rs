//! Language models on [`mlx_rs`]: the built-in [`Architecture`]s, or any [`Decoder`] of your own.
//!
//! A [`Source`] finds a model's files, a [`Model`] and a [`Tokenizer`] load them, and
//! [`Model::generate`] or a [`Chat`] streams the result. A [`Scheduler`] serves many requests at once.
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
mod cuda;
mod decoder;
mod device;
mod error;
mod evaluate;
mod fields;
mod files;
mod fused;
mod generate;
mod layers;
mod list;
mod load;
pub mod lora;
mod memory;
mod model;
mod models;
mod quantize;
mod reply;
mod save;
mod scheduler;
mod source;
mod tokenizer;

pub use cache::{Cache, Memory};
pub use chat::{Chat, Reply};
pub use config::{Config, RopeConfig};
pub use decoder::{CloneDecoder, Decoder, Pass};
pub use evaluate::{Perplexity, PerplexityOptions, Verification, perplexity, verify};
pub use generate::{Batch, BatchText, FinishReason, GenerateOptions, Summary, Text, Tokens};
pub use load::LoadOptions;
pub use model::Model;
pub use models::Architecture;
pub use quantize::{Quantized, quantize};
pub use reply::{Piece, ReplyFormat, ReplyParser, ToolCall};
pub use scheduler::{
    Constraint, Request, RequestId, Scheduler, SchedulerOptions, SchedulerStats, Token, Update,
};
pub use source::{Download, Source, fetch_file};
pub use tokenizer::{Message, Role, TemplateOptions, Tokenizer};
