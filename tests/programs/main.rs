//! Checks the values of seeded programs against a plain model. A wrong value, an error, a crash or
//! a hang is a failure, and is shrunk to a short program.

#![allow(dead_code)]

#[path = "../support/mod.rs"]
mod support;

mod child;
mod runner;
