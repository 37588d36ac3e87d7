//! Layers, optimizers and training, against values recorded from Python MLX and PyTorch.

#[path = "../support/mod.rs"]
mod support;

mod behaviour;
mod call_forms;
mod experts;
mod frozen_state;
mod harness;
mod layers;
mod layouts;
mod loading;
mod lora;
mod operators;
mod optimizers;
mod refusals;
mod released;
mod scans;
mod sinks;
mod training;
