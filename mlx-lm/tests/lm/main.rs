//! mlx-lm, used from outside. scripts/fixtures/lm.py records the expected values.

#[path = "../../../tests/support/mod.rs"]
mod support;

mod architectures;
mod auto_traits;
mod chat;
mod config;
mod decoders;
mod families;
mod fixtures;
mod fuse;
mod generation;
mod gguf;
mod imports;
mod loading;
mod lora;
mod lora_data;
mod lora_runs;
mod memory;
mod messages;
mod published;
mod quantize;
mod released;
mod replies;
mod sampling;
mod scheduler;
mod templates;
mod text;
mod tokenizers;
mod toy;
mod vocabularies;
