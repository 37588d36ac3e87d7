//! Checks the values of seeded programs against a plain model. A wrong value, an error, a crash or
//! a hang is a failure, and is shrunk to a short program.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `PROGRAMS_COUNT` | How many chains of views each test checks on the CPU |
//! | `PROGRAMS_GPU_COUNT` | The same on the GPU |
//! | `PROGRAMS_STACKS` | How many stacks of transforms each test checks |
//! | `PROGRAMS_FUSED` | How many of those are checked with fused kernels, which take seconds each on a GPU |
//! | `PROGRAMS_FIRST` | The seed of the first program |
//! | `PROGRAMS_WORKERS` | The most child processes that a test runs at once. The default is one a core |
//! | `PROGRAMS_SHRUNK` | The most failures to shrink |
//! | `PROGRAMS_WRAPPER` | A command to run each child under, such as `valgrind -q --error-exitcode=9` |
//!
//! To repeat one failure, set `PROGRAMS_FIRST` to its seed and the count to 1.
//!
//! A write outside a buffer may crash a later program, or none. With glibc, the wrapper
//! `env LD_PRELOAD=libc_malloc_debug.so.0 MALLOC_CHECK_=3` notices most of them at once, and is
//! far quicker than valgrind.

#[path = "../support/mod.rs"]
mod support;

mod child;
mod runner;
mod stacks;
mod views;

use std::time::Duration;

use mlx_rs::Device;
use mlx_rs::cpu::{self, Kernels};
use mlx_rs::transforms::{CompileMode, set_compile_mode};

use runner::Sweep;
use stacks::Stack;
use views::{CpuChain, GpuChain};

fn chains_on_the_cpu() -> Sweep {
    Sweep {
        count_variable: "PROGRAMS_COUNT",
        default_count: 200_000,
        batch: 10_000,
        timeout: Duration::from_secs(120),
        environment: &[],
        prepare: use_the_cpu,
        required: CpuChain::coverage(),
    }
}

fn use_the_cpu() {
    Device::cpu().set_default();
    // A buffer that is kept for reuse would hide a stray access from the allocator and valgrind.
    mlx_rs::memory::set_cache_limit(0).unwrap();
}

#[test]
fn views_match_the_model_on_our_kernels() {
    runner::run::<CpuChain>(&chains_on_the_cpu());
}

#[test]
fn views_match_the_model_on_stock_kernels() {
    runner::run::<CpuChain>(&Sweep {
        environment: &[("MLX_RS_CPU_KERNELS", "stock")],
        prepare: || {
            use_the_cpu();
            assert_eq!(cpu::kernels(), Kernels::Stock);
        },
        ..chains_on_the_cpu()
    });
}

#[test]
fn views_match_the_model_on_the_gpu() {
    if support::gpu().is_none() {
        return;
    }
    runner::run::<GpuChain>(&Sweep {
        count_variable: "PROGRAMS_GPU_COUNT",
        default_count: 4_000,
        batch: 2_000,
        // A group may compile many kernels.
        timeout: Duration::from_secs(600),
        environment: &[],
        prepare: || Device::gpu().unwrap().set_default(),
        required: GpuChain::coverage(),
    });
}

fn stacks_on_the_cpu() -> Sweep {
    Sweep {
        count_variable: "PROGRAMS_STACKS",
        default_count: 5_000,
        batch: 500,
        required: Stack::<false>::coverage(),
        ..chains_on_the_cpu()
    }
}

#[test]
fn stacks_match_the_model_on_our_kernels() {
    runner::run::<Stack<false>>(&stacks_on_the_cpu());
}

#[test]
fn stacks_match_the_model_on_stock_kernels() {
    runner::run::<Stack<false>>(&Sweep {
        environment: &[("MLX_RS_CPU_KERNELS", "stock")],
        ..stacks_on_the_cpu()
    });
}

#[test]
fn stacks_match_the_model_on_the_gpu() {
    if support::gpu().is_none() {
        return;
    }
    runner::run::<Stack<false>>(&Sweep {
        default_count: 400,
        batch: 25,
        timeout: Duration::from_secs(600),
        prepare: || set_compile_mode(CompileMode::NoFuse),
        ..stacks_on_the_cpu()
    });
}

#[test]
fn fused_stacks_match_the_model() {
    let is_on_cpu = Device::current() == Device::cpu();
    runner::run::<Stack<true>>(&Sweep {
        count_variable: "PROGRAMS_FUSED",
        default_count: if is_on_cpu { 2_000 } else { 16 },
        batch: if is_on_cpu { 500 } else { 4 },
        timeout: Duration::from_secs(600),
        environment: &[],
        prepare: || {},
        required: vec!["compile"],
    });
}
