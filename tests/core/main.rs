//! Arrays, devices, streams, threads, trees and transforms.

#[path = "../support/mod.rs"]
mod support;

mod auto_traits;
mod autodiff;
mod build;
mod compile;
mod composition;
mod custom;
mod devices;
mod exit;
mod export;
mod failures;
mod host_data;
mod memory_cap;
mod raii;
mod raw;
mod reference;
mod released;
mod threads;
mod trees;
