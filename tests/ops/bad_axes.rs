//! An axis out of range is an error that names the operation, the array and that axis.

use mlx_rs::ErrorKind;
use mlx_rs::fft::{self, FftOptions, FftnOptions, ShiftOptions};
use mlx_rs::linalg::{self, CrossOptions, NormOptions};
use mlx_rs::nn::losses::{self, CosineSimilarityOptions, CrossEntropyOptions, TripletOptions};
use mlx_rs::ops::{DiagonalOptions, ScatterMode, TraceOptions};
use mlx_rs::prelude::*;
use mlx_rs::random::{CategoricalOptions, PermutationOptions};
use mlx_rs::transforms::{VmapOptions, vmap};

/// Each call's name, with its error if it gave one.
macro_rules! calls {
    ($($receiver:ident.$method:ident($($argument:expr),*);)+) => {
        vec![$((stringify!($method), $receiver.$method($($argument),*).err())),+]
    };
    ($($module:ident::$function:ident($($argument:expr),*);)+) => {
        vec![$((stringify!($function), $module::$function($($argument),*).err())),+]
    };
}

fn call_all(x: &Array, axis: i32) -> Result<Vec<(&'static str, Option<Error>)>> {
    let (ids, list) = (&ops::zeros([2, 3], Dtype::Int32)?, &ops::zeros(1, Dtype::Int32)?);
    let (axes, pair) = (&[axis][..], &[0, axis][..]);
    let mut outcomes = calls! {
        x.dim(axis);
        x.sum(axis);
        x.sum(keepdims(pair));
        x.prod(axis);
        x.mean(axis);
        x.median(axis);
        x.max(axis);
        x.min(axis);
        x.all(axis);
        x.any(axis);
        x.count_nonzero(axis);
        x.logsumexp(axis);
        x.argmax(axis);
        x.argmax(pair);
        x.argmin(axis);
        x.var(axis, ());
        x.std(axis, ());
        x.softmax(axis);
        x.number_of_elements(axis, Dtype::Int32);
        x.cumsum(axis, ());
        x.cumprod(axis, ());
        x.cummax(axis, ());
        x.cummin(axis, ());
        x.logcumsumexp(axis, ());
        x.diff(1, axis);
        x.sort(axis);
        x.argsort(axis);
        x.partition(1, axis);
        x.argpartition(1, axis);
        x.topk(1, axis);
        x.split(1, axis);
        x.split_at([1], axis);
        x.unstack(axis);
        x.repeat(2, axis);
        x.roll(1, axis);
        x.flatten(axis, axis);
        x.unflatten(axis, [1, -1]);
        x.squeeze(axis);
        x.expand_dims(axis);
        x.transpose(pair);
        x.swapaxes(0, axis);
        x.moveaxis(axis, 0);
        x.moveaxis(0, axis);
        x.flip(axis);
        x.diagonal(DiagonalOptions::new().axis2(axis));
        x.trace(TraceOptions::new().axis1(axis));
        x.vecdot(x, axis);
        x.tensordot(x, axis);
        x.tensordot(x, ([0], axes));
        x.take(ids, axis);
        x.take_checked(ids, axis);
        x.take_along_axis(ids, axis);
        x.put_along_axis(ids, x, axis);
        x.scatter_add_axis(ids, x, axis);
        x.gather([ids], axis, [1, 1]);
        x.scatter([list], x, axis, ScatterMode::Add);
        x.slice_dynamic(list, axis, [1, 1]);
        x.slice_update_dynamic(x, list, axis);
    };
    // SAFETY: every index is zero.
    outcomes.extend(unsafe {
        calls! {
            x.take_unchecked(ids, axis);
            x.take_along_axis_unchecked(ids, axis);
            x.put_along_axis_unchecked(ids, x, axis);
            x.gather_unchecked([ids], axis, [1, 1]);
            x.scatter_unchecked([list], x, axis, ScatterMode::Add);
        }
    });
    let (one, many) = (|| FftOptions::new().axis(axis), || FftnOptions::new().axes(pair));
    outcomes.extend(calls! {
        ops::concatenate([x], axis);
        ops::concatenate([x, x], axis);
        ops::stack([x, x], axis);
        fft::fft(x, one());
        fft::ifft(x, one());
        fft::rfft(x, one());
        fft::irfft(x, one());
        fft::fft2(x, many());
        fft::ifft2(x, many());
        fft::rfft2(x, many());
        fft::irfft2(x, many());
        fft::fftn(x, many());
        fft::ifftn(x, many());
        fft::rfftn(x, many());
        fft::irfftn(x, many());
        fft::fftshift(x, ShiftOptions::new().axes(axes));
        fft::ifftshift(x, ShiftOptions::new().axes(axes));
        linalg::norm(x, NormOptions::new().axes(axes));
        linalg::cross(x, x, CrossOptions::new().axis(axis));
        random::categorical(x, CategoricalOptions::new().axis(axis));
        random::permutation(x, PermutationOptions::new().axis(axis));
        losses::cross_entropy(x, x, CrossEntropyOptions::new().axis(axis));
        losses::cross_entropy(x, ids, CrossEntropyOptions::new().axis(axis));
        nn::log_softmax(x, axis);
        nn::softmin(x, axis);
        nn::glu(x, axis);
        nn::l2_norm(x, axis, 0.0);
        nn::index_add(x, list, x, axis);
        losses::nll_loss(x, ids, axis);
        losses::kl_div_loss(x, x, axis);
        losses::triplet_loss(x, x, x, TripletOptions::new().axis(axis));
        losses::cosine_similarity_loss(x, x, CosineSimilarityOptions::new().axis(axis));
    });
    outcomes.extend([
        ("vmap's in_axes", vmap(Array::exp, x, VmapOptions::new().in_axes([axis])).err()),
        ("vmap's out_axes", vmap(Array::exp, x, VmapOptions::new().out_axes([axis])).err()),
    ]);
    Ok(outcomes)
}

#[test]
fn every_operation_names_itself_and_the_shape() -> Result<()> {
    let mut faults = Vec::new();
    for dtype in [Dtype::Float32, Dtype::Bfloat16] {
        // The first two are just past what `stack` and `expand_dims` accept.
        for axis in [3, -4, i32::MAX, i32::MIN] {
            for (name, error) in call_all(&ops::ones([2, 3], dtype)?, axis)? {
                let is_clear = error.as_ref().is_some_and(|error| {
                    let message = error.to_string();
                    error.kind() == ErrorKind::InvalidArgument
                        && message.starts_with(&format!("{name} of "))
                        && message.contains(&format!("{dtype}[2, 3]"))
                        && message
                            .split_once(": ")
                            .is_some_and(|(_, cause)| cause.contains(&format!(" {axis} ")))
                });
                if !is_clear {
                    faults.push(format!("{name} of {dtype} on axis {axis}: {error:?}"));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
