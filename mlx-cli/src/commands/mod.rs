//! One module for each subcommand, with its `Args` and a `run` that returns a `Report`.

pub mod bench;
pub mod chat;
pub mod compare;
pub mod convert;
pub mod doctor;
pub mod fuse;
pub mod generate;
pub mod inspect;
pub mod lora;
pub mod perplexity;
pub mod quantize;
pub mod serve;
pub mod verify;
