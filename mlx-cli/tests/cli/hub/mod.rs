//! Downloading, from a stand-in for Hugging Face that serves the tiny models.

mod access;
mod cache;
mod choice;
mod failures;
mod one_file;
mod server;
mod stand_in;
