use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use mlx_rs::Event;
use mlx_rs::prelude::*;
use mlx_rs::transforms::checkpoint;

use crate::reference::floats;
use crate::support::{isolated, skip};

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

/// Whether a graph was built while another thread waited for a chain of `count` products.
fn builds_during_a_wait(count: usize) -> Result<bool> {
    let slow = Device::cpu().scope(|| {
        let ones = ops::ones([1500, 1500], Dtype::Float32)?;
        (0..count).try_fold(ones.clone(), |product, _| product.matmul(&ones)? / 1500.0)
    })?;
    let event = Event::schedule(&slow)?;
    thread::scope(|s| {
        let waiter = s.spawn(|| slow.eval());
        // Were the wait under the lock, nothing could be built from now until the event is ready.
        thread::sleep(Duration::from_millis(20));
        let built = twos().is_ok() && !event.is_ready()?;
        waiter.join().unwrap().map(|()| built)
    })
}

#[test]
fn graphs_can_be_built_while_another_thread_waits() {
    isolated(|| {
        // A fast machine needs a longer chain to have any wait at all.
        for count in [1, 4, 16, 64, 256] {
            if builds_during_a_wait(count)? {
                return Ok(());
            }
        }
        anyhow::bail!("building a graph waited for the result");
    });
}

/// Runs for a minute, or for `MLX_RS_STRESS_SECONDS`.
#[test]
fn eight_threads_mix_everything() {
    isolated(|| {
        let seconds = std::env::var("MLX_RS_STRESS_SECONDS").map_or(Ok(60), |text| text.parse())?;
        let end = Instant::now() + Duration::from_secs(seconds);
        let cube = compile(|x: &Array| x.square()? * x);
        let exchange = std::sync::Mutex::new((floats(&[0.0; 2]), 0.0));
        let step = |round: usize| -> Result<()> {
            let value = (round % 17) as f32;
            let x = floats(&[value; 2]);
            let (result, expected) = match round % 7 {
                0 => (cube.call(&x)?, value.powi(3)),
                1 => (grad(|x| cube.call(x)?.sum(..), &x)?, 3.0 * value * value),
                2 => (vmap(|x| x + 1.0, &x, ())?, value + 1.0),
                3 => (grad(|x| checkpoint(Array::square, x)?.sum(..), &x)?, 2.0 * value),
                4 => (Stream::new(Device::current())?.scope(|| &x * 4.0)?, 4.0 * value),
                5 => (compile(|x: &Array| -x).call(&x)?, -value),
                _ => (ops::stack([&x, &x], 0)?.split(2, 0)?[1].reshape([2])?, value),
            };
            if round.is_multiple_of(3) {
                async_eval(&result)?;
                assert!((&x + floats(&[0.0; 3])).is_err());
            }
            // Read, or drop unread, what another thread built.
            let (theirs, expected) =
                std::mem::replace(&mut *exchange.lock().unwrap(), (result, expected));
            if !round.is_multiple_of(5) {
                assert_eq!(theirs.to_vec::<f32>()?, [expected; 2]);
            }
            Ok(())
        };
        thread::scope(|s| {
            let rounds = |first| (first..).take_while(move |_| Instant::now() < end);
            let workers: Vec<_> =
                (0..8).map(|n| s.spawn(move || rounds(n).try_for_each(step))).collect();
            workers.into_iter().try_for_each(|worker| worker.join().unwrap())
        })?;
        Ok(())
    });
}
