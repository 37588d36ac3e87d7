//! An HTTP server for [`mlx_lm`]'s models, with OpenAI's API. It is the library behind `mlx serve`.
//!
//! ```no_run
//! use std::net::TcpListener;
//! use std::sync::Arc;
//!
//! use mlx_lm::{Model, Source, Tokenizer};
//! use mlx_serve::{Server, ServerOptions};
//!
//! let source = Source::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let (model, tokenizer) = (Model::load(&source, ())?, Arc::new(Tokenizer::load(&source)?));
//! let server = Server::new(&model, &tokenizer, ServerOptions::new().model_name("smollm2"))?;
//! server.run(TcpListener::bind("127.0.0.1:8080")?)?;
//! # Ok::<(), mlx_rs::Error>(())
//! ```

#![forbid(unsafe_code)]

mod access;
mod connections;
mod engine;
mod error;
mod metrics;
mod options;
mod queue;
mod reply;
mod request;
mod routes;
mod server;

pub use options::ServerOptions;
pub use server::{Server, Shutdown};
