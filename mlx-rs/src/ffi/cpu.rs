//! Our CPU kernels' settings, and the nodes that only they compute.

use std::io::{self, Write};
use std::{env, thread};

use super::array::{ArrayList, Arrays};
use super::bind::bind;
use super::closure::Closure;

pub(crate) const MOST_THREADS: usize = 1024;
const THREADS_VARIABLE: &str = "MLX_RS_CPU_THREADS";

/// Gives the pool its first size. The caller holds the lock.
pub(super) fn start() {
    // This counts the affinity mask and a container's quota.
    let available = || thread::available_parallelism().map_or(1, |count| count.get());
    let threads = threads_from_environment().unwrap_or_else(available).min(MOST_THREADS);
    // SAFETY: it takes any count, and no work has been scheduled.
    unsafe { mlx_sys::mlx_rs_start_cpu(threads as i32) };
}

fn threads_from_environment() -> Option<usize> {
    let setting = env::var_os(THREADS_VARIABLE).filter(|setting| !setting.is_empty())?;
    let count = setting.to_str().and_then(|text| text.trim().parse().ok());
    let count = count.filter(|count| (1..=MOST_THREADS).contains(count));
    if count.is_none() {
        let rule = format!("it must be a number from 1 to {MOST_THREADS}");
        let _ = writeln!(io::stderr(), "mlx-rs: ignoring {THREADS_VARIABLE}: {rule}");
    }
    count
}

pub(crate) fn set_threads(count: i32) {
    let _guard = super::lock();
    // SAFETY: it takes any count, at any time.
    unsafe { mlx_sys::mlx_rs_set_cpu_threads(count) };
}

bind! { returning:
    fn vector_bits = mlx_rs_cpu_vector_bits() -> i32;
    fn threads = mlx_rs_cpu_threads() -> i32;
}

bind! { on_stream:
    fn delta_rule = mlx_rs_cpu_delta_rule(inputs: &ArrayList) -> Arrays;
    fn decoder_block = mlx_rs_cpu_decoder_block(parameters: &ArrayList) -> Closure;
}
