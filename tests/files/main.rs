//! Weights files and comparisons.

#[path = "../support/mod.rs"]
mod support;

mod causes;
mod check;
mod compare;
mod damage;
mod fixtures;
mod folders;
mod fuzz;
mod gguf;
mod loading;
mod numpy;
mod saving;
mod taps;
