//! What the other ranks see when one is lost. A rank that hung would be killed, and fail its test.

use std::io::Write;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::Result;
use mlx_rs::distributed::{self, Group};
use mlx_rs::prelude::{Array, Dtype, async_eval, ops};

use crate::job::{self, report};
use crate::support::{self, assert_error};

const VICTIM: i32 = 1;
const LOST: &str = "connection to another rank";

fn ring_notices_losses() -> bool {
    support::has_patches("can wait for ever on a ring's lost rank")
}

fn die() -> ! {
    Command::new("kill").args(["-KILL", &process::id().to_string()]).status().unwrap();
    unreachable!("this process has been killed");
}

/// Sums that are checked until one fails. The victim dies in the middle of the third.
fn sum_until_failure(world: &Group) -> Result<Array> {
    let total: i32 = (0..world.size()).sum();
    for step in 0..10 {
        let sum = world.all_sum(&ops::full([2_000_000], world.rank() + step, Dtype::Int32)?)?;
        if world.rank() == VICTIM && step == 2 {
            async_eval(&sum)?;
            die();
        }
        let Ok(values) = sum.to_vec::<i32>() else { return Ok(sum) };
        if values.iter().any(|&value| value != total + step * world.size()) {
            report("wrong sum");
        }
    }
    anyhow::bail!("the sums went on without rank {VICTIM}")
}

/// With four ranks, one survivor has no connection to the victim and must hear from the others.
#[test]
fn every_survivor_of_a_ring_gets_errors_and_carries_on_alone() -> Result<()> {
    if support::is_child() {
        let world = distributed::init(())?;
        let failed = sum_until_failure(&world)?;
        assert_error(failed.to_vec::<i32>(), &[LOST]);
        assert_error((&failed + 1)?.to_vec::<i32>(), &[LOST]);
        let (one, next) = (Array::scalar(1)?, (world.rank() + 1) % world.size());
        let later = [world.all_max(&one)?, world.all_gather(&one)?, world.send(&one, next)?];
        for result in later.into_iter().chain([world.recv_like(&one, next)?]) {
            assert_error((result * 2)?.to_vec::<i32>(), &[LOST]);
        }
        assert_eq!((&one + 1)?.item::<i32>()?, 2);
        wait_for_the_other_survivors(&world)?;
        // Left pending, for the exit handler to meet.
        let _ = async_eval(&world.all_sum(&one)?);
        return Ok(());
    }
    if !ring_notices_losses() {
        return Ok(());
    }
    for size in [2, 3, 4] {
        let mut survivors = job::ring(size);
        assert_eq!(survivors.remove(VICTIM as usize).0.code(), None);
        let output = job::output_of_success(survivors);
        assert_eq!(output.matches("1 passed").count(), size - 1, "{output}");
        assert!(!output.contains("wrong sum"), "{output}");
    }
    Ok(())
}

/// A survivor that exited would close its connections, and so pass on the news by accident.
fn wait_for_the_other_survivors(world: &Group) -> Result<()> {
    let hostfile = env::var("MLX_HOSTFILE")?;
    writeln!(fs::File::options().append(true).open(&hostfile)?)?;
    while fs::read_to_string(&hostfile)?.matches('\n').count() < world.size() as usize - 1 {
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

#[test]
fn a_rank_that_never_starts_is_an_error() {
    if support::is_child() {
        return assert_error(distributed::init(()), &["did not connect within 60 seconds"]);
    }
    if !ring_notices_losses() {
        return;
    }
    let hosts = job::hostfile(&job::addresses(2));
    let output = job::output_of_success(vec![job::run(&mut job::ring_rank(&hosts, "0"))]);
    assert!(output.contains("1 passed"), "{output}");
}

fn assert_mpi_job_fails() {
    for size in [2, 3] {
        let Some(mut command) = job::mpirun(size) else { return };
        let (status, output) = job::run(&mut command);
        assert!(status.code().is_some_and(|code| code != 0), "{status}\n{output}");
        assert_eq!(output.matches("joined").count(), size, "{output}");
        assert!(!output.contains("wrong sum") && !output.contains("went on"), "{output}");
    }
}

fn join() -> Result<Group> {
    let world = distributed::init(())?;
    report("joined");
    world.all_sum(&Array::scalar(1)?)?.eval()?;
    Ok(world)
}

#[test]
fn a_killed_rank_ends_an_mpi_job() -> Result<()> {
    if support::is_child() {
        return sum_until_failure(&join()?).map(drop);
    }
    assert_mpi_job_fails();
    Ok(())
}

/// Finalizing MPI would wait for the others, while they wait for this rank's part of a sum.
#[test]
fn a_rank_that_fails_ends_an_mpi_job() -> Result<()> {
    if support::is_child() {
        let world = join()?;
        anyhow::ensure!(world.rank() != VICTIM, "this rank has an error of its own");
        world.all_sum(&Array::scalar(1)?)?.eval()?;
        report("the sum went on");
    } else if cfg!(target_env = "gnu") {
        assert_mpi_job_fails();
    } else {
        support::skip("only glibc tells an exit handler the status");
    }
    Ok(())
}
