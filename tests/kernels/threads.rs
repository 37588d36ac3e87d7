use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use fastrand::Rng;
use mlx_rs::cpu;
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;

use crate::check::with_our_kernels;
use crate::quantized::Weights;
use crate::sample::Sample;
use crate::support::{self, assert_error, isolated, isolated_with, this_test};

/// The bytes that come out of each kind of kernel, at sizes that the pool shares out.
fn workload() -> Result<Vec<Vec<u8>>> {
    let rng = &mut Rng::with_seed(0);
    let x = Sample::plain(rng, &[300, 512], Dtype::Float32)?.array;
    let weights = Weights::new(rng, Quantization::default(), [1, 300, 512], Dtype::Bfloat16)?;
    let (row, heads) = (x.get(..1)?, x.reshape([1, 8, 300, 64])?);
    let results = [
        x.matmul(&x.t()?)?,
        row.matmul(&x.t()?)?,
        x.get((..1, ..300))?.matmul(&x)?,
        heads.matmul(&heads.get((.., .., ..64))?)?,
        weights.matmul(&row.astype(Dtype::Bfloat16)?, true)?,
        weights.matmul(&x.astype(Dtype::Bfloat16)?, true)?,
        x.astype(Dtype::Bfloat16)?.matmul(&x.t()?.astype(Dtype::Bfloat16)?)?,
        ops::conv2d(&heads, &x.get(..27)?.reshape([24, 3, 3, 64])?, ())?,
        x.t()?.contiguous()?.sin()?,
        x.sum(..)?,
        x.sum(0)?,
        x.softmax(-1)?.exp()?,
        fast::scaled_dot_product_attention(&heads, &heads, &heads, 0.1, Mask::Causal)?,
    ];
    results.iter().map(|result| Ok(result.to_bytes()?)).collect()
}

/// The scheduler's state letter for each of the pool's threads.
fn worker_states() -> Result<Vec<String>> {
    let mut states = Vec::new();
    for task in fs::read_dir("/proc/self/task")? {
        let stat = fs::read_to_string(task?.path().join("stat")).unwrap_or_default();
        states.extend(stat.split_once("(mlx-kernels) ").map(|(_, rest)| rest[..1].to_owned()));
    }
    Ok(states)
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    isolated(|| {
        with_our_kernels(|| {
            cpu::set_threads(1)?;
            let alone = workload()?;
            ensure!(worker_states()?.is_empty(), "one thread needs no workers");
            for count in [2, 7, 3] {
                cpu::set_threads(count)?;
                ensure!(cpu::threads() == count && workload()? == alone, "on {count} threads");
            }
            Ok(())
        })
    });
}

#[test]
fn streams_share_the_pool_while_it_is_resized() {
    isolated(|| {
        with_our_kernels(|| {
            let expected = workload()?;
            thread::scope(|scope| {
                let run = || Stream::new(Device::cpu())?.scope(workload);
                let runs = [(); 3].map(|()| scope.spawn(run));
                for count in
                    (1..=4).cycle().take_while(|_| runs.iter().any(|run| !run.is_finished()))
                {
                    cpu::set_threads(count)?;
                    thread::sleep(Duration::from_micros(500));
                }
                for run in runs {
                    ensure!(run.join().unwrap()? == expected);
                }
                Ok(())
            })
        })
    });
}

#[test]
fn workers_sleep_when_there_is_no_work() {
    isolated_with(this_test().env("MLX_RS_CPU_THREADS", "3"), || {
        with_our_kernels(|| {
            workload()?;
            let deadline = Instant::now() + Duration::from_secs(60);
            while worker_states()? != ["S", "S"] {
                ensure!(Instant::now() < deadline, "the workers are {:?}", worker_states()?);
                thread::sleep(Duration::from_millis(10));
            }
            Ok(())
        })
    });
}

#[test]
fn the_pool_fits_the_affinity_mask() -> Result<()> {
    with_our_kernels(|| {
        let status = fs::read_to_string("/proc/self/status")?;
        let allowed = status.split_once("Cpus_allowed_list:").unwrap().1.trim_start();
        let first = allowed.split(|c: char| !c.is_ascii_digit()).next().unwrap();
        let (test, mut pinned) = (this_test(), Command::new("taskset"));
        pinned.args(["--cpu-list", first]).arg(env::current_exe()?).args(test.get_args());
        pinned.envs(test.get_envs().filter_map(|(name, value)| Some((name, value?))));
        isolated_with(pinned.env_remove("MLX_RS_CPU_THREADS"), || {
            ensure!(cpu::threads() == 1, "{} threads", cpu::threads());
            Ok(())
        });
        Ok(())
    })
}

#[test]
fn bad_settings_are_named() -> Result<()> {
    assert_error(cpu::set_threads(0), &["0 is not between 1 and 1024"]);
    assert_error(cpu::set_threads(usize::MAX), &["is not between 1 and 1024"]);
    with_our_kernels(|| {
        if !support::is_child() {
            let mut child = this_test();
            child.env("MLX_RS_CPU_THREADS", "many").env("MLX_RS_CPU_KERNELS", "sse");
            let (status, output) = support::run_with_deadline(&mut child, Duration::from_secs(600));
            let warnings = ["ignoring MLX_RS_CPU_THREADS", "ignoring MLX_RS_CPU_KERNELS"];
            ensure!(status.success() && warnings.iter().all(|w| output.contains(w)), "{output}");
        }
        Ok(())
    })
}
