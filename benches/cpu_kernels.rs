//! Our CPU kernels beside MLX's own, OpenBLAS and the machine's read bandwidth.
//!
//! `cargo bench --bench cpu_kernels`. The kernels are chosen as a process starts, so each round
//! runs this program again, once for each side. Figures are medians over the rounds.

mod support;

use std::collections::BTreeMap;
use std::hint::black_box;
use std::process::Command;
use std::time::Instant;
use std::{env, thread};

use anyhow::{Result, ensure};
use mlx_rs::cpu;
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;
use support::median;

const ROUNDS: usize = 5;
const REPEATS: usize = 3;
/// Several times any last-level cache, so that matrix-vector products read from memory.
const STREAMED_BYTES: usize = 256 << 20;
const SIDE: i32 = 4096;
const READ: &str = "memory read, GB/s";
const SGEMM: &str = "512x1024x1024 float32, GFLOP/s";

type Rates = BTreeMap<String, f64>;

/// Billions of `units` a second. Slow work is timed once, and quick work after a warm-up.
fn rate(units: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut time = || {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64())
    };
    let first = time()?;
    let seconds = match first > 0.1 {
        true => first,
        false => median((0..REPEATS).map(|_| time()).collect::<Result<_>>()?),
    };
    Ok(units as f64 / seconds / 1e9)
}

/// Touches each cache line of `streams` parts of `words` side by side.
fn read_lines(words: &[u64], streams: usize) -> u64 {
    let part = words.len() / streams;
    let across = |at| (0..streams).fold(0, |seen, stream| seen ^ words[stream * part + at]);
    (0..part).step_by(8).fold(0, |seen, at| seen ^ across(at))
}

/// The best of several patterns, on as many threads as the kernels have.
fn read_bandwidth() -> Result<f64> {
    let words = vec![1u64; STREAMED_BYTES / 8];
    let share = words.len().div_ceil(cpu::threads());
    [1, 2, 4, 8].into_iter().try_fold(0.0, |best, streams| {
        let read = || {
            thread::scope(|scope| {
                for part in words.chunks(share) {
                    scope.spawn(move || black_box(read_lines(part, streams)));
                }
            });
            Ok(())
        };
        Ok(rate(STREAMED_BYTES, read)?.max(best))
    })
}

/// Values between -2 and 2, from a random row that is quick to make.
fn matrix(rows: i32, columns: i32, dtype: Dtype) -> Result<Array> {
    let row = random::uniform(-2.0, 2.0, [1, columns], ())?.astype(dtype)?;
    let matrix = row.tile([rows, 1])?.contiguous()?;
    matrix.eval()?;
    Ok(matrix)
}

/// A vector times each of enough matrices to fill `bytes`.
fn matrix_vector(dtype: Dtype, bits: Option<i32>, bytes: usize) -> Result<f64> {
    let x = matrix(1, SIDE, dtype)?;
    let format = Quantization::affine(64, bits.unwrap_or(4))?;
    let (mut weights, mut total) = (Vec::new(), 0);
    while total < bytes {
        let parts = match bits {
            None => vec![matrix(SIDE, SIDE, dtype)?],
            Some(bits) => vec![
                matrix(SIDE, SIDE * bits / 32, Dtype::Float32)?.view(Dtype::Uint32)?,
                matrix(SIDE, SIDE / 64, dtype)?,
                matrix(SIDE, SIDE / 64, dtype)?,
            ],
        };
        total += parts.iter().map(Array::nbytes).sum::<usize>();
        weights.push(parts);
    }
    let multiply = |parts: &Vec<Array>| match &parts[..] {
        [packed, scales, biases] => ops::quantized_matmul(&x, packed, scales, biases, format),
        dense => x.matmul(&dense[0].t()?),
    };
    rate(total, || Ok(eval(&weights.iter().map(multiply).collect::<mlx_rs::Result<Vec<_>>>()?)?))
}

fn measure() -> Result<Rates> {
    let mut rates = Rates::new();
    let is_stock = cpu::kernels() == cpu::Kernels::Stock;
    if !is_stock {
        rates.insert(READ.into(), read_bandwidth()?);
    }
    for dtype in [Dtype::Bfloat16, Dtype::Float16, Dtype::Float32] {
        // Arithmetic limits MLX's own half-precision loops, so a smaller job shows the same rate.
        let is_slow = is_stock && dtype != Dtype::Float32;
        let (bytes, rows) = if is_slow { (1, 64) } else { (STREAMED_BYTES, 512) };
        rates.insert(format!("1x4096x4096 {dtype}, GB/s"), matrix_vector(dtype, None, bytes)?);
        for bits in [8, 4].into_iter().filter(|_| dtype == Dtype::Bfloat16) {
            let name = format!("1x4096x4096 {bits}-bit, GB/s");
            rates.insert(name, matrix_vector(dtype, Some(bits), bytes)?);
        }
        let (a, b) = (matrix(rows, 1024, dtype)?, matrix(1024, 1024, dtype)?);
        let flops = rate(2 * a.size() * 1024, || Ok(a.matmul(&b)?.eval()?))?;
        rates.insert(format!("512x1024x1024 {dtype}, GFLOP/s"), flops);
    }
    let x = matrix(1024, SIDE, Dtype::Float32)?;
    let mut note = |name: &str, op: &dyn Fn() -> mlx_rs::Result<Array>| {
        let elements = rate(x.size(), || Ok(op()?.eval()?))?;
        anyhow::Ok(rates.insert(format!("{name} of 4M float32, G/s"), elements))
    };
    note("exp", &|| x.exp())?;
    note("tanh", &|| x.tanh())?;
    note("softmax", &|| x.softmax(-1))?;
    note("sort", &|| x.sort(-1))?;
    note("sum", &|| x.sum(..))?;
    note("rms_norm", &|| fast::rms_norm(&x, None, 1e-5))?;
    Ok(rates)
}

fn measure_in_child(kernels: &str) -> Result<Rates> {
    let mut child = Command::new(env::current_exe()?);
    let output = child.arg("--measure").env("MLX_RS_CPU_KERNELS", kernels).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn main() -> Result<()> {
    support::require_release_build()?;
    if env::args().any(|argument| argument == "--measure") {
        println!("{}", serde_json::to_string(&Device::cpu().scope(measure)?)?);
        return Ok(());
    }
    ensure!(
        cpu::kernels() != cpu::Kernels::Stock,
        "this build or processor has no kernels of ours"
    );
    let (mut ours, mut stock) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(measure_in_child(&cpu::kernels().to_string())?);
        stock.push(measure_in_child("stock")?);
    }
    let figure = |rounds: &[Rates], name: &str| median(rounds.iter().map(|r| r[name]).collect());
    let (read, sgemm) = (figure(&ours, READ), figure(&stock, SGEMM));
    println!("{} kernels, {} threads, {read:.1} GB/s read\n", cpu::kernels(), cpu::threads());
    println!("| Job | Ours | Stock | Ratio | Share of the limit |\n|---|--:|--:|--:|---|");
    for name in ours[0].keys().filter(|&name| name != READ) {
        let (ours, stock) = (figure(&ours, name), figure(&stock, name));
        let share = match name.rsplit(' ').next() {
            Some("GB/s") => format!("{:.0}% of the read bandwidth", 100.0 * ours / read),
            Some("GFLOP/s") => format!("{:.0}% of sgemm", 100.0 * ours / sgemm),
            _ => String::new(),
        };
        println!("| {name} | {ours:.2} | {stock:.2} | {:.1}× | {share} |", ours / stock);
    }
    Ok(())
}
