//! The buffers of a batch, when our CUDA kernels write to them where they lie.
//!
//! MLX copies a whole buffer to change it while queued work still reads it. So the host could not
//! run a pass ahead of the GPU, and a request that joined with a prefix would copy every row.
//!
//! MLX knows nothing of these writes. They are sound because a batch's buffers are its own, and all
//! that it hands out is copied, and because each use of them is started before the next is built.

#![allow(unsafe_code)]

use std::ops::Range;

use mlx_rs::fast::{CustomKernel, Launch};
use mlx_rs::prelude::*;

use crate::cuda::{Float, Header, absent, is, numbers};
use crate::error::{ensure, error};

const THREADS: i32 = 256;

/// A pass whose buffers are written in place.
pub(crate) trait InPlace {
    /// Has `store` add the tokens to a block, and attends from each to what it may see there. `qkv`
    /// and the result have a row for each token.
    fn attend_in_place(
        &mut self,
        block: usize,
        qkv: &Array,
        scale: f32,
        store: &Store<'_>,
    ) -> Result<Array>;
}

/// Takes some tokens' projections and positions. It writes their keys and values, and gives their
/// queries.
pub(crate) type Store<'a> = dyn Fn(&Array, &Array, Destination<'_>) -> Result<Array> + 'a;

/// Where a kernel is to write the keys and values of a pass's tokens.
pub(crate) struct Destination<'a> {
    /// The keys and the values, each `[height, heads, columns, features]` without gaps.
    pub(crate) buffers: &'a [Array; 2],
    /// `[3, tokens]`, whose first two lines are each token's row and column.
    pub(crate) places: &'a Array,
}

pub(super) fn too_large() -> Error {
    error!(Unsupported, "the pass is too large for the attention kernel")
}

/// Copies positions into and out of a pool's row.
pub(crate) struct RowCopier(Dtype, CustomKernel);

impl RowCopier {
    pub fn new(dtype: Dtype) -> Result<Self> {
        let float = Float::of(dtype).ok_or_else(|| error!(Unsupported, "a pool of {dtype}"))?;
        let header = Header::new(float, &[("THREADS", THREADS)], &[include_str!("in_place.cuh")]);
        let side = |name| {
            format!(
                "fused::Side{{pool_{name}, run_shape[3] ? new_{name} : nullptr, \
                 new_{name}_strides[1], new_{name}_strides[2], new_{name}_strides[3], out_{name}}}"
            )
        };
        let body = format!(
            "fused::copy_run(blockIdx.z ? {} : {}, pool_keys_shape[1], pool_keys_shape[2], \
             pool_keys_shape[3], run_shape[1], run_shape[2]);",
            side("values"),
            side("keys")
        );
        let inputs = ["pool_keys", "pool_values", "new_keys", "new_values", "run"];
        // The positions that join are views, which MLX would otherwise copy first.
        let options = header.options().ensure_row_contiguous(false);
        let outputs = ["out_keys", "out_values"];
        Ok(Self(dtype, CustomKernel::cuda("copy_run", &inputs, &outputs, &body, options)?))
    }

    /// Copies `new` into some positions of a row, or without it gives a copy of them. Position `p`
    /// is in column `p % columns`. Nothing happens until the result is evaluated.
    ///
    /// # Safety
    /// The pool's arrays must be row-major without gaps. With `new`, whatever is computed afterwards
    /// must be meant to see the change.
    pub unsafe fn copy(
        &self,
        pool: &[Array; 2],
        row: i32,
        positions: Range<i32>,
        new: Option<&[Array; 2]>,
    ) -> Result<[Array; 2]> {
        let (Self(dtype, kernel), size) = (self, pool[0].dims()?);
        let [height, heads, columns, features] = size;
        let shape = [1, heads, positions.len() as i32, features];
        let fits = pool.iter().all(|array| is(array, &size, *dtype))
            && new.into_iter().flatten().all(|array| is(array, &shape, *dtype))
            && (0..height).contains(&row)
            && positions.start >= 0
            && (1..=columns).contains(&shape[2])
            && heads.checked_mul(features).is_some_and(|width| (1..1 << 30).contains(&width));
        ensure!(fits, InvalidArgument, "{positions:?} of row {row} do not fit the cache {size:?}");
        let run = numbers(&[row, positions.start % columns, new.is_some().into()])?;
        let (none, out) = (absent(*dtype)?, if new.is_some() { &[1][..] } else { &shape });
        let launch = Launch::new([shape[2], THREADS, 2], [1, THREADS, 1]);
        let launch = launch.output(out, *dtype)?.output(out, *dtype)?;
        let given = new.map_or([&none; 2], <[_; 2]>::each_ref);
        // SAFETY: The check above holds every array to the shape and type that the kernel indexes.
        // It writes all of its outputs, and the caller answers for the change to the pool.
        let outputs = unsafe { kernel.apply(pool.iter().chain(given).chain([&run]), &launch) }?;
        Ok(outputs.try_into().expect("the launch has two outputs"))
    }
}
