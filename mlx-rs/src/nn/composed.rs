//! Small operators that other frameworks have as one call.

use super::support::{check_shape, float_dtype, widen};
use crate::error::{Result, ensure};
use crate::index::Index;
use crate::ops::keepdims;
use crate::{Array, Dtype};

/// Divides `x` by its Euclidean length along `axis`, or by `eps` where that is greater.
#[doc(alias = "normalize")]
pub fn l2_norm(x: &Array, axis: i32, eps: f64) -> Result<Array> {
    x.check_axis("l2_norm", axis)?;
    ensure!(eps >= 0.0, "l2_norm: eps must be zero or positive, not {eps}");
    let wide = widen(&x.astype(float_dtype(x))?)?;
    // Bounding the square, not its root, keeps the gradient finite at zero.
    let least = (eps * eps).max(f32::MIN_POSITIVE.into());
    let squares = wide.square()?.sum(keepdims(axis))?.maximum(least)?;
    (wide * squares.rsqrt())?.astype(float_dtype(x))
}

/// Undoes [`Array::pad`]: removes `(before, after)` positions from each axis.
pub fn unpad(x: &Array, widths: impl AsRef<[(i32, i32)]>) -> Result<Array> {
    let widths = widths.as_ref();
    let fits = |(&(before, after), &length): (&(i32, i32), &i32)| {
        before >= 0 && after >= 0 && before <= length - after
    };
    let all_fit = widths.len() == x.ndim() && widths.iter().zip(x.shape()).all(fits);
    ensure!(all_fit, "unpad: cannot remove {widths:?} from {}", x.summary());
    let kept =
        widths.iter().zip(x.shape()).map(|(&(before, after), length)| before..length - after);
    x.get(kept.map(Index::from).collect::<Vec<_>>())
}

/// Adds slice `i` of `source` to slice `indices[i]` of `x`, along `axis`. Repeated indices add up.
pub fn index_add(x: &Array, indices: &Array, source: &Array, axis: i32) -> Result<Array> {
    check_slices("index_add", x, indices, source, axis)?;
    x.moveaxis(axis, 0)?.at(indices).add(source.moveaxis(axis, 0))?.moveaxis(0, axis)
}

/// `x` with row `indices[i]` replaced by row `i` of `rows`. If an index is repeated, which of its
/// rows remains is unspecified.
#[doc(alias = "index_copy")]
pub fn set_rows(x: &Array, indices: &Array, rows: &Array) -> Result<Array> {
    check_slices("set_rows", x, indices, rows, 0)?;
    x.at(indices).set(rows)
}

/// At how many positions two arrays of one shape are equal, as an `int64` scalar.
pub fn count_equal(a: &Array, b: &Array) -> Result<Array> {
    check_shape("count_equal", "the second array", b, a.shape())?;
    a.equal(b)?.astype(Dtype::Int64)?.sum(..)
}

fn check_slices(
    function: &str,
    x: &Array,
    indices: &Array,
    slices: &Array,
    axis: i32,
) -> Result<()> {
    let is_list = indices.ndim() == 1 && indices.dtype().is_integer();
    ensure!(is_list, "{function}: the indices {} are not a list of integers", indices.summary());
    let mut shape = x.shape().to_vec();
    shape[x.check_axis(function, axis)?] = indices.dim(0)?;
    check_shape(function, "the new values", slices, &shape)
}
