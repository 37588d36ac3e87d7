//! Running out of address space.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use mlx_rs::cpu::{self, Kernels};
use mlx_rs::nn::TransformerEncoder;
use mlx_rs::prelude::*;
use mlx_rs::{ErrorKind, backend, linalg};

use crate::reference::floats;
use crate::support::{assert_error, isolated_with, mapped_bytes, skip, this_test};

/// Runs `body` in a new process, on the CPU.
fn capped(body: impl FnOnce() -> anyhow::Result<()>) {
    if mapped_bytes().is_none() {
        return skip("only Linux enforces a cap on address space");
    }
    if backend::has_cuda() {
        return skip("running CUDA's managed memory short can hang the GPU");
    }
    // Each further arena would reserve 64 MB, in which an allocation could still succeed.
    isolated_with(this_test().env("MALLOC_ARENA_MAX", "1"), || {
        Device::cpu().set_default();
        body()
    });
}

fn leave_only(bytes: u64) {
    let cap = mapped_bytes().unwrap() + bytes;
    // SAFETY: the argument is a valid limit.
    let status =
        unsafe { libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: cap, rlim_max: cap }) };
    assert_eq!(status, 0);
}

/// Runs `body` with a row whose product with itself needs more working memory than is left.
fn short_of_scratch(body: impl FnOnce(&Array) -> anyhow::Result<()>) {
    if cpu::kernels() == Kernels::Stock {
        return skip("only our own kernels have this need");
    }
    capped(|| {
        let row = (ops::ones([1, 1 << 25], Dtype::Bfloat16)? + 1)?;
        row.eval()?;
        // OpenBLAS would retry for ever to map its buffer.
        linalg::inv(&ops::ones([1, 1], Dtype::Float32)?)?.eval()?;
        leave_only(48 << 20);
        body(&row)
    });
}

fn product(row: &Array) -> Result<Array> {
    row.matmul(&row.t()?)?.astype(Dtype::Float32)
}

#[track_caller]
fn assert_out_of_memory<T: std::fmt::Debug>(result: Result<T>) {
    assert_eq!(result.unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_failed_product_fails_each_time_wherever_it_is_met_first() {
    short_of_scratch(|row| {
        let (inverted, differentiated) = (product(row)?, product(row)?);
        assert_out_of_memory(linalg::inv(&inverted)?.eval());
        let reads = |x: &Array| (x * &differentiated)?.item::<f32>().and(x.sum(..));
        assert_out_of_memory(grad(reads, &floats(&[1.0])));
        for failed in [&inverted, &differentiated, &inverted, &(&differentiated + 1)?] {
            assert_out_of_memory(failed.item::<f32>());
        }
        Ok(())
    });
}

#[test]
fn a_failed_product_spoils_no_sum_on_its_stream() {
    short_of_scratch(|row| {
        let is_over = AtomicBool::new(false);
        let add = || -> Result<()> {
            while !is_over.load(Relaxed) {
                assert_eq!((floats(&[1.0]) + 1)?.item::<f32>()?, 2.0);
            }
            Ok(())
        };
        let fail = || {
            (0..2_000).try_for_each(|_| {
                let (bad, good) = (product(row)?, (floats(&[1.0]) + 2)?);
                assert_out_of_memory(eval((&bad, &good)));
                good.item::<f32>().map(|sum| assert_eq!(sum, 3.0))
            })
        };
        thread::scope(|s| {
            let adder = s.spawn(add);
            let failed = s.spawn(fail).join();
            is_over.store(true, Relaxed);
            Ok(adder.join().unwrap().and(failed.unwrap())?)
        })
    });
}

#[test]
fn with_little_room_a_call_gives_its_value_or_an_error() {
    capped(|| {
        let x = floats(&[3.0]);
        assert_eq!((&x + 1)?.item::<f32>()?, 4.0);
        leave_only(300 << 20);
        assert_eq!(grad(|x| x.square()?.sum(..), &x)?.item::<f32>()?, 6.0);
        assert_out_of_memory(compile(Array::square).call(&x));
        assert_error(x.broadcast_to(1 << 30)?.diff(1 << 29, 0), &["limit"]);
        assert_error(TransformerEncoder::new(i32::MAX, 2, 1, ()), &["limit"]);
        Ok(())
    });
}
