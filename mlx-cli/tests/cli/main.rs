//! The `mlx` command, run as a user runs it.

#[path = "../../../tests/support/mod.rs"]
mod support;

mod bench;
mod compare;
mod files;
mod frame;
mod hub;
mod interrupt;
mod language;
mod lora;
mod released;
mod released_flags;
mod run;
mod serve;
mod smollm;
