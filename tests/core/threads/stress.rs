//! Eight threads that mix everything. Each makes seeded choices, and checks every value it reads.
//!
//! It runs for `MLX_RS_STRESS_SECONDS`, by default 20, with seeds from `MLX_RS_STRESS_SEED`.

use std::fmt::Write;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use fastrand::Rng;
use mlx_rs::prelude::*;
use mlx_rs::transforms::{Compiled, checkpoint, jvp};
use mlx_rs::{Event, linalg, memory};

use super::waits::block_on;
use crate::reference::floats;
use crate::support::{assert_error, is_child, run_with_deadline, this_test};

/// Two equal elements and their value, or none if the array has to fail.
type Claim = (Array, Option<f32>);

struct Shared {
    cube: Compiled<'static, Array, Array>,
    exchange: Mutex<Claim>,
    log: Mutex<String>,
}

impl Shared {
    /// Formats under the test's own lock, as `println!` does.
    fn print(&self, array: &Array) {
        let mut log = self.log.lock().unwrap();
        log.clear();
        write!(log, "{array}").unwrap();
    }

    fn make(&self, rng: &mut Rng) -> Result<Claim> {
        let value = f32::from(rng.u8(..17));
        let x = floats(&[value; 2]);
        let printed = |x: &Array| x.square().inspect(|y| self.print(y));
        let far = |x: &Array| thread::scope(|s| s.spawn(|| printed(x)).join().unwrap());
        let (result, expected) = match rng.u8(..14) {
            0 => (self.cube.call(&x)?, value.powi(3)),
            1 => (grad(|x| self.cube.call(x)?.sum(..), &x)?, 3.0 * value * value),
            2 => (vmap(|x| x + 1.0, &x, ())?, value + 1.0),
            3 => (grad(|x| checkpoint(Array::square, x)?.sum(..), &x)?, 2.0 * value),
            4 => (Stream::new(Device::current())?.scope(|| &x * 4.0)?, 4.0 * value),
            5 => (compile(|x: &Array| -x).call(&x)?, -value),
            6 => (ops::stack([&x, &x], 0)?.split(2, 0)?[1].reshape([2])?, value),
            7 => (grad(|x| grad(|x| printed(x)?.sum(..), x)?.sum(..), &x)?, 2.0),
            8 => (jvp(far, &x, &x)?.1, 2.0 * value * value),
            9 => return Ok((linalg::inv(&x.broadcast_to([2, 2])?.triu(1)?)?.get(0)?, None)),
            10 => {
                // Large enough for the kernels' threads, and sometimes for several slices.
                let wide =
                    x.broadcast_to([if rng.u8(..20) == 0 { 1 << 21 } else { 1 << 15 }, 2])?;
                (((&wide + 1)? * (&wide + 2)?)?.max(0)?, (value + 1.0) * (value + 2.0))
            }
            11 => {
                let captured = x.clone();
                (
                    Device::cpu().scope(|| checkpoint(move |y: &Array| y + &captured, &x))?,
                    2.0 * value,
                )
            }
            _ => {
                // A closure takes the lock under which other threads read, and builds on their work.
                let mut known = None;
                let scaled = |x: &Array| {
                    let theirs = self.exchange.lock().unwrap();
                    known = theirs.1;
                    (x * &theirs.0)?.sum(..)
                };
                return Ok((grad(scaled, &x)?, known));
            }
        };
        Ok((result, Some(expected)))
    }

    fn step(&self, rng: &mut Rng) -> Result<()> {
        let own = self.make(rng)?;
        match rng.u8(..20) {
            0..4 => drop(async_eval(&own.0)),
            4 => drop(Event::start(&own.0)),
            5 => assert!((&own.0 + floats(&[0.0; 3])).is_err()),
            6 if rng.u8(..50) == 0 => memory::clear_cache()?,
            7 => Stream::current()?.synchronize()?,
            _ => {}
        }
        let (theirs, expected) = mem::replace(&mut *self.exchange.lock().unwrap(), own);
        let read = match rng.u8(..6) {
            0 => return Ok(()),
            1 => Event::start(&theirs).and_then(|event| block_on(event, || ())),
            2 => self.exchange.lock().map(|_held| theirs.eval()).unwrap(),
            3 => {
                self.print(&theirs);
                Ok(())
            }
            _ => Ok(()),
        };
        match (read.and_then(|()| theirs.to_vec::<f32>()), expected) {
            (values, Some(expected)) => assert_eq!(values?, [expected; 2]),
            (failure, None) => assert_error(failure, &["singular"]),
        }
        Ok(())
    }
}

#[test]
fn eight_threads_mix_everything() -> Result<()> {
    let setting = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let duration = Duration::from_secs(setting("MLX_RS_STRESS_SECONDS", 20));
    if !is_child() {
        let (status, log) =
            run_with_deadline(&mut this_test(), duration + Duration::from_secs(300));
        assert!(status.success() && log.contains("1 passed"), "{status}\n{log}");
        log.lines().filter(|line| line.ends_with("steps")).for_each(|line| println!("{line}"));
        return Ok(());
    }
    let shared = Shared {
        cube: compile(|x: &Array| x.square()? * x),
        exchange: Mutex::new((floats(&[0.0; 2]), Some(0.0))),
        log: Mutex::default(),
    };
    let end = Instant::now() + duration;
    // Each worker is a line of short threads, so that some are always ending.
    let work = |seed| {
        let (mut rng, mut steps) = (Rng::with_seed(seed), 0);
        while Instant::now() < end {
            let count = rng.usize(1..60);
            let shift = || (0..count).try_for_each(|_| shared.step(&mut rng));
            thread::scope(|s| s.spawn(shift).join().unwrap())?;
            steps += count;
        }
        Ok(steps)
    };
    let first = setting("MLX_RS_STRESS_SEED", 0);
    let steps: Result<usize> = thread::scope(|s| {
        let workers = Vec::from_iter((first..first + 8).map(|seed| s.spawn(move || work(seed))));
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    println!("{} steps", steps?);
    Ok(())
}
