//! Times building and evaluating small graphs from safe Rust and from raw mlx-c.
//!
//! It prints one JSON object of median nanoseconds for each operation. `scripts/bench/graphs.py`
//! runs it beside Python MLX.

mod support;

use std::hint::black_box;
use std::time::Instant;

use mlx_rs::prelude::*;
use mlx_sys as sys;
use serde_json::json;

const OPERATIONS: usize = 1000;
const ROUNDS: usize = 201;

/// Nanoseconds for each operation: to build the graph, and to evaluate it.
type Timing = [f64; 2];

fn time<G>(
    build: impl FnOnce() -> Result<G>,
    evaluate: impl FnOnce(&G) -> Result<()>,
) -> Result<Timing> {
    let start = Instant::now();
    let graph = black_box(build()?);
    let built = Instant::now();
    evaluate(&graph)?;
    Ok([built - start, built.elapsed()].map(|spent| spent.as_nanos() as f64 / OPERATIONS as f64))
}

fn safe(x: &Array, step: impl Fn(usize, &Array) -> Result<Array>) -> Result<Timing> {
    time(|| (0..OPERATIONS).try_fold(x.clone(), |y, index| step(index, &y)), Array::eval)
}

fn safe_elementwise(index: usize, y: &Array, w: &Array) -> Result<Array> {
    match index % 4 {
        0 => y + w,
        1 => y * w,
        2 => y.tanh(),
        _ => y - w,
    }
}

fn safe_layer(index: usize, y: &Array, w: &Array) -> Result<Array> {
    match index % 4 {
        0 => y.matmul(w),
        1 => y.reshape([16]),
        2 => y.tanh(),
        _ => y.reshape([4, 4]),
    }
}

/// The same graphs, written as a careful C program would: every status checked, every handle freed.
fn raw(x: &Array, w: &Array, elementwise: bool) -> Result<Timing> {
    // SAFETY: this program has one thread, every handle is live where it is used and is freed once,
    // and the arguments are those that the safe graphs have shown to be valid.
    unsafe {
        let (x, w, stream) =
            (x.clone().into_raw(), w.clone().into_raw(), sys::mlx_default_cpu_stream_new());
        let build = || {
            let mut y = x;
            for index in 0..OPERATIONS {
                let mut next = sys::mlx_array::default();
                let status = match (elementwise, index % 4) {
                    (_, 2) => sys::mlx_tanh(&mut next, y, stream),
                    (true, 0) => sys::mlx_add(&mut next, y, w, stream),
                    (true, 1) => sys::mlx_multiply(&mut next, y, w, stream),
                    (true, _) => sys::mlx_subtract(&mut next, y, w, stream),
                    (false, 0) => sys::mlx_matmul(&mut next, y, w, stream),
                    (false, 1) => sys::mlx_reshape(&mut next, y, [16].as_ptr(), 1, stream),
                    (false, _) => sys::mlx_reshape(&mut next, y, [4, 4].as_ptr(), 2, stream),
                };
                assert_eq!(status, 0);
                sys::mlx_array_free(std::mem::replace(&mut y, next));
            }
            Ok(y)
        };
        let timing = time(build, |&y| {
            assert_eq!(sys::mlx_array_eval(y), 0);
            sys::mlx_array_free(y);
            Ok(())
        });
        sys::mlx_array_free(w);
        sys::mlx_stream_free(stream);
        timing
    }
}

fn main() -> anyhow::Result<()> {
    support::require_release_build()?;
    Device::cpu().set_default();
    let x = Array::from_slice(&[0.5f32; 16], [4, 4])?;
    let w = Array::from_slice(&[0.25f32; 16], [4, 4])?;
    let ids = Array::from_slice(&[3, 0, 1, 2], [4])?;
    // SAFETY: every index is within the four rows.
    let unchecked = |_, y: &Array| unsafe { y.take_unchecked(&ids, 0) };
    let cases: [(&str, &dyn Fn() -> Result<Timing>); 6] = [
        ("elementwise/safe", &|| safe(&x, |index, y| safe_elementwise(index, y, &w))),
        ("elementwise/raw", &|| raw(&x, &w, true)),
        ("layer/safe", &|| safe(&x, |index, y| safe_layer(index, y, &w))),
        ("layer/raw", &|| raw(&x, &w, false)),
        ("take/safe", &|| safe(&x, |_, y| y.take(&ids, 0))),
        ("take/unchecked", &|| safe(&x, unchecked)),
    ];

    let mut report = serde_json::Map::new();
    for pair in cases.chunks(2) {
        // The two sides take turns, so that a change in the machine's load reaches both.
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for ((_, case), samples) in pair.iter().zip(&mut samples) {
                // Building is mostly `malloc`, whose speed depends on what the last graph freed.
                case()?;
                samples.push(case()?);
            }
        }
        for ((name, _), mut samples) in pair.iter().zip(samples) {
            let [build, evaluate] = [0, 1].map(|phase| {
                samples.sort_by(|a, b| a[phase].total_cmp(&b[phase]));
                samples[ROUNDS / 2][phase]
            });
            report.insert((*name).into(), json!({ "build": build, "evaluate": evaluate }));
        }
    }
    println!("{}", json!(report));
    Ok(())
}
