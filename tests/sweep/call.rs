//! One call of the sweep, in the child process. What it prints tells the parent how far it got.

use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, process, slice, thread};

use mlx_rs::prelude::*;
use mlx_rs::transforms::{VmapOptions, export_function, import_function, jvp, vjp};

use crate::arguments::Arguments;

pub const STARTED: &str = "started ";
pub const COMPUTED: &str = "computed ";
pub const TRANSFORMED: &str = "transformed";
pub const REFUSED: &str = "refused ";
pub const MEMORY_CAP: usize = 2 << 30;
const PATIENCE: Duration = Duration::from_secs(120);
const MOST_ELEMENTS: usize = 1 << 18;

pub struct Op {
    pub name: &'static str,
    pub call: fn(&mut Arguments) -> Result<Vec<Array>>,
}

/// A `Vec<Op>` from rows `name => expression`. The expression draws its arguments from the
/// [`Arguments`] named before the rows, and is a `Result` of any tree.
macro_rules! table {
    ($arguments:ident; $($name:ident => $call:expr,)+) => {
        vec![$($crate::call::Op {
            name: stringify!($name),
            call: |$arguments| Ok(mlx_rs::tree::leaves(&$call?)),
        }),+]
    };
}

pub(crate) use table;

pub fn run_batch(table: &[Op], calls: Range<u64>) {
    // A memory checker takes minutes over its first call on a busy machine.
    let patience = if env::var_os("SWEEP_WRAPPER").is_some() { PATIENCE * 10 } else { PATIENCE };
    let (progress, watched) = mpsc::channel();
    thread::spawn(move || {
        loop {
            match watched.recv_timeout(patience) {
                Ok(()) => {}
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    println!("hung");
                    process::abort();
                }
            }
        }
    });
    Device::cpu().set_default();
    // A buffer that is kept for reuse would hide a stray access from a memory checker.
    mlx_rs::memory::set_cache_limit(0).unwrap();
    for number in calls {
        let op = &table[(number % table.len() as u64) as usize];
        println!("{STARTED}{number} {}", op.name);
        call(op, number);
        progress.send(()).unwrap();
    }
}

fn call(op: &Op, seed: u64) {
    let mut arguments = Arguments::new(seed, Vec::new());
    let Ok(results) = (op.call)(&mut arguments) else { return };
    if !compute(&results).unwrap_or(false) {
        return;
    }
    println!("{COMPUTED}{}", op.name);

    // A transform traces some of the call's arrays, and the others are constants to it.
    let drawn = std::mem::take(&mut arguments.drawn);
    let chance = arguments.pick(&[60, 100]);
    let traced: Vec<usize> = (0..drawn.len()).filter(|_| arguments.percent(chance)).collect();
    let repeat = |traced: &[usize], tracers: &Vec<Array>| {
        let mut substitutes = drawn.clone();
        traced.iter().zip(tracers).for_each(|(&at, tracer)| substitutes[at] = tracer.clone());
        (op.call)(&mut Arguments::new(seed, substitutes))
    };
    let attempt = |name: &str, transform: &mut dyn FnMut() -> Result<Vec<Array>>| {
        println!("{name}");
        match transform().and_then(|results| compute(&results)) {
            Ok(true) => println!("{TRANSFORMED}"),
            Err(error) if error.kind() != mlx_rs::ErrorKind::OutOfMemory => {
                let message = error.to_string().replace('\n', " ");
                println!("{REFUSED}{}\t{name}\tcall {seed}: {message}", op.name);
            }
            _ => {}
        }
    };

    let is_continuous =
        |&at: &usize| drawn[at].dtype().is_float() || drawn[at].dtype().is_complex();
    let varied: Vec<usize> = traced.iter().copied().filter(is_continuous).collect();
    if !varied.is_empty() && !results.is_empty() {
        let point: Vec<Array> = varied.iter().map(|&at| drawn[at].clone()).collect();
        attempt("vjp", &mut || Ok(vjp(|x| repeat(&varied, x), &point, &results)?.1));
        attempt("jvp", &mut || Ok(jvp(|x| repeat(&varied, x), &point, &point)?.1));
        attempt("jvp of vjp", &mut || {
            let pull_back = |point: &_| Ok(vjp(|x| repeat(&varied, x), point, &results)?.1);
            Ok(jvp(pull_back, &point, &point)?.1)
        });
        attempt("vmap of vjp", &mut || {
            let pull_back = |cotangent: &_| Ok(vjp(|x| repeat(&varied, x), &point, cotangent)?.1);
            let batches = results.iter().map(|result| ops::stack([result; 2], -1));
            vmap(pull_back, &batches.collect::<Result<_>>()?, VmapOptions::new().in_axes([-1]))
        });
    }
    if !traced.is_empty() {
        let inputs: Vec<Array> = traced.iter().map(|&at| drawn[at].clone()).collect();
        attempt("compile", &mut || compile(|x| repeat(&traced, x)).call(&inputs));
        attempt("export", &mut || {
            let file = tempfile::NamedTempFile::new()?;
            export_function(&file, |x| repeat(&traced, x), slice::from_ref(&inputs), ())?;
            // SAFETY: the file has just been written, and is not shapeless.
            unsafe { import_function(&file) }?.call(&inputs)
        });
        let (count, axis) = (arguments.pick(&[1, 2, 3]), arguments.pick(&[0, -1]));
        let batch = |&at: &usize| drawn[at].expand_dims(axis)?.repeat(count, axis);
        attempt("vmap", &mut || {
            let batches = traced.iter().map(batch).collect::<Result<_>>()?;
            vmap(|x| repeat(&traced, x), &batches, VmapOptions::new().in_axes([axis]))
        });
    }
}

/// Evaluates and reads `results`, and says whether that gave values.
fn compute(results: &Vec<Array>) -> Result<bool> {
    let is_small = |array: &Array| array.size() <= MOST_ELEMENTS;
    if results.iter().all(is_small) {
        eval(results)?;
        return results.iter().try_fold(true, |_, array| array.to_bytes().and(Ok(true)));
    }
    // A large result that fits would only be slow. One that cannot fit tests a failed allocation.
    let is_capped = cfg!(target_os = "linux");
    if is_capped && results.iter().all(|array| is_small(array) || array.nbytes() > MEMORY_CAP) {
        let _ = eval(results);
    }
    Ok(false)
}
