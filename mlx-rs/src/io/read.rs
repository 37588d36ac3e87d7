//! Reading tensors into MLX's buffers, one at a time or in parallel.

use std::cmp::Reverse;
use std::num::NonZero;
use std::sync::mpsc;
use std::thread;

use parking_lot::Mutex;

use super::codec::Encoding;
use super::options::Meter;
use super::packed::Packer;
use super::tensor::Place;
use super::{ReadOptions, TensorInfo, Weights};
use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::ffi::blank::Blank;

/// More readers than this only contend for the disk and the page tables.
const MOST_THREADS: usize = 16;

/// Reads a tensor as its own dtype, or as a floating-point one.
pub(super) fn read_one(tensor: &TensorInfo, dtype: Dtype) -> Result<Array> {
    let mut blank = Blank::new(tensor.shape(), dtype).map_err(|error| tensor.blame(error))?;
    fill(tensor, dtype, &mut blank)?;
    blank.finish()
}

pub(super) fn read_all(tensors: &[TensorInfo], options: ReadOptions<'_>) -> Result<Weights> {
    options.check()?;
    let jobs = tensors.iter().map(|tensor| Job::new(tensor, &options));
    let mut jobs = jobs.collect::<Result<Vec<_>>>()?;
    // With the small ones last, the threads finish together.
    jobs.sort_by_key(|job| Reverse(job.tensor.nbytes()));

    let total = tensors.iter().map(TensorInfo::nbytes).sum();
    run_in_parallel(&mut jobs, Meter::start(options.progress, total))?;

    let mut weights = Weights::new();
    jobs.into_iter().try_for_each(|job| job.finish(&mut weights))?;
    Ok(weights)
}

fn run_in_parallel(jobs: &mut [Job<'_>], mut meter: Meter<'_>) -> Result<()> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let threads = cores.min(MOST_THREADS).min(jobs.len());
    let queue = Mutex::new(jobs.iter_mut());
    let take = || queue.lock().next();
    thread::scope(|scope| {
        // The receiver is dropped on the first error, which stops the other threads.
        let (report, outcomes) = mpsc::channel();
        for _ in 0..threads {
            let report = report.clone();
            thread::Builder::new().name("mlx-read".into()).spawn_scoped(scope, move || {
                while take().is_some_and(|job| report.send(job.run()).is_ok()) {}
            })?;
        }
        drop(report);
        outcomes.into_iter().try_for_each(|bytes| bytes.map(|bytes| meter.advance(bytes)))
    })
}

struct Job<'a> {
    tensor: &'a TensorInfo,
    target: Target,
}

enum Target {
    Dense(Dtype, Blank),
    Packed(Packer),
}

impl<'a> Job<'a> {
    fn new(tensor: &'a TensorInfo, options: &ReadOptions<'_>) -> Result<Self> {
        let own = tensor.readable_dtype()?;
        let dtype = options.dtype.filter(|_| own.is_float()).unwrap_or(own);
        let allocate = || {
            let may_pack = options.keep_packed || options.requantize.is_some();
            if may_pack && let Some(packer) = Packer::new(tensor, options)? {
                return Ok(Target::Packed(packer));
            }
            Blank::new(tensor.shape(), dtype).map(|blank| Target::Dense(dtype, blank))
        };
        Ok(Self { tensor, target: allocate().map_err(|error| tensor.blame(error))? })
    }

    /// Returns the bytes that were read.
    fn run(&mut self) -> Result<u64> {
        match &mut self.target {
            Target::Dense(dtype, blank) => fill(self.tensor, *dtype, blank)?,
            Target::Packed(packer) => packer.fill(self.tensor)?,
        }
        Ok(self.tensor.nbytes())
    }

    fn finish(self, weights: &mut Weights) -> Result<()> {
        let mut add = |name: String, array| {
            ensure!(!weights.contains_key(&name), "packing would make a second tensor {name:?}");
            weights.insert(name, array);
            Ok(())
        };
        let name = self.tensor.name();
        match self.target {
            Target::Dense(_, blank) => add(name.to_owned(), blank.finish()?),
            Target::Packed(packer) => {
                let (weight, scales, biases) = packer.finish()?.into_parts();
                let layer = name.strip_suffix(".weight").unwrap_or(name);
                add(name.to_owned(), weight)?;
                add(format!("{layer}.scales"), scales)?;
                add(format!("{layer}.biases"), biases)
            }
        }
    }
}

fn fill(tensor: &TensorInfo, dtype: Dtype, blank: &mut Blank) -> Result<()> {
    let as_is = matches!(tensor.encoding, Encoding::Plain(own) if own == dtype)
        && dtype != Dtype::Bool
        && !tensor.big_endian
        && !tensor.column_major;
    match &tensor.place {
        Place::File { source, offset } if as_is => {
            blank.read_at(&source.file, *offset).map_err(|error| tensor.read_failed(error))
        }
        _ => tensor.decode(dtype, |values| values.for_each(|chunk| blank.push(chunk))),
    }
}
