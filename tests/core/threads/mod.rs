//! Programs with several threads. No verdict here depends on a clock: a thread that waits where it
//! should not never ends, and its process is killed.

mod closures;
mod gate;
mod stress;
mod waits;

use std::collections::HashSet;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use mlx_rs::prelude::*;
use mlx_rs::transforms::checkpoint;

use crate::reference::floats;
use crate::support::{isolated, resident_bytes, skip};

fn twos() -> Result<Array> {
    ops::ones([3], Dtype::Float32)? + 1.0
}

#[test]
fn an_array_outlives_the_thread_that_built_it() -> Result<()> {
    let lazy = thread::spawn(twos).join().unwrap()?;
    assert_eq!(thread::spawn(move || lazy.to_vec::<f32>()).join().unwrap()?, [2.0; 3]);
    Ok(())
}

#[test]
fn threads_agree_on_one_unevaluated_array() -> Result<()> {
    let arrays = (0..1000).map(|round| twos()? * f64::from(round)).collect::<Result<Vec<_>>>()?;
    let start = Barrier::new(8);
    let read_all = || {
        let read = |array: &Array| {
            start.wait();
            array.to_vec::<f32>().unwrap_or_default()
        };
        arrays.iter().map(read).collect::<Vec<_>>()
    };
    let expected: Vec<_> = (0..1000).map(|round| vec![2.0 * round as f32; 3]).collect();
    thread::scope(|s| {
        for reader in [(); 8].map(|()| s.spawn(read_all)) {
            assert_eq!(reader.join().unwrap(), expected);
        }
    });
    Ok(())
}

#[test]
fn short_threads_and_streams_leave_no_threads_behind() {
    isolated(|| {
        let count = || std::fs::read_dir("/proc/self/task").map(Iterator::count);
        let work = || Stream::new(Device::cpu())?.scope(twos)?.eval().and(twos()?.eval());
        thread::spawn(work).join().unwrap()?;
        let Ok(before) = count() else {
            skip("there is no /proc to count threads in");
            return Ok(());
        };
        for _ in 0..200 {
            thread::spawn(work).join().unwrap()?;
        }
        // A joined thread can stay listed for a moment.
        assert!(count()? <= before + 2, "{before} threads became {}", count()?);
        Ok(())
    });
}

#[test]
fn threads_never_draw_the_same_numbers() -> Result<()> {
    let draw = |(): &()| random::bits(2, ());
    let (compiled, start) = (compile(draw), Barrier::new(4));
    let work = || -> Result<Vec<_>> {
        start.wait();
        let pairs = (0..200).map(|_| Ok([compiled.call(&())?, checkpoint(draw, &())?]));
        pairs.collect::<Result<Vec<_>>>()?.iter().flatten().map(Array::to_vec::<u32>).collect()
    };
    let all = thread::scope(|s| [(); 4].map(|()| s.spawn(work)).map(|one| one.join().unwrap()));
    let all = all.into_iter().collect::<Result<Vec<_>>>()?.concat();
    assert_eq!(HashSet::<_>::from_iter(&all).len(), 1600);
    Ok(())
}

#[test]
fn short_threads_share_a_trace_and_leave_no_memory_behind() {
    isolated(|| {
        let traces = AtomicUsize::new(0);
        let negate = compile(|x: &Array| {
            traces.fetch_add(1, Relaxed);
            -x
        });
        let call = || negate.call(&floats(&[1.0])).map(drop);
        let run =
            |count| (0..count).try_for_each(|_| thread::scope(|s| s.spawn(call).join().unwrap()));
        run(2_000)?;
        let before = resident_bytes();
        run(18_000)?;
        assert_eq!(traces.load(Relaxed), 1);
        match before.zip(resident_bytes()) {
            Some((before, after)) => assert!(after < before + (1 << 20), "{before} became {after}"),
            None => skip("there is no /proc to measure memory in"),
        }
        Ok(())
    });
}
