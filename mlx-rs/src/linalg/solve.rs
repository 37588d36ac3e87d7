//! Inverses, linear systems and determinants.

use super::TriangleOptions;
use crate::array::Array;
use crate::error::Result;
use crate::ffi::{linalg as ffi, ops};
use crate::ops::support::with_rank;
use crate::stream::on_cpu;

/// The inverse of a square matrix. Evaluation fails if it is singular.
pub fn inv(a: &Array) -> Result<Array> {
    on_cpu(|| ffi::inv(a))
}

/// The inverse of one triangle of a square matrix. Evaluation fails if its diagonal has a zero.
pub fn tri_inv(a: &Array, options: impl Into<TriangleOptions>) -> Result<Array> {
    on_triangle(a, options.into(), ffi::tri_inv)
}

/// The inverse of the matrix whose [`cholesky`](super::cholesky) factor this is.
pub fn cholesky_inv(factor: &Array, options: impl Into<TriangleOptions>) -> Result<Array> {
    on_triangle(factor, options.into(), ffi::cholesky_inv)
}

/// The Moore-Penrose pseudo-inverse. Evaluation fails if `a` holds a NaN or an infinity.
pub fn pinv(a: &Array) -> Result<Array> {
    on_cpu(|| ffi::pinv(a))
}

/// The `x` with `a x = b`. Evaluation fails if `a` is singular.
///
/// `b` is one vector, or matrices whose leading axes broadcast with those of `a`.
pub fn solve(a: &Array, b: &Array) -> Result<Array> {
    on_cpu(|| {
        // MLX permutes the rows of `b` with an index array, which must have the same rank.
        match (a.ndim(), b.ndim()) {
            (3.., 1) => {
                let column = with_rank(&ops::expand_dims_axes(b, &[-1])?, a.ndim())?;
                ops::squeeze_axes(&ffi::solve(a, &column)?, &[-1])
            }
            (2.., 2..) => ffi::solve(&with_rank(a, b.ndim())?, &with_rank(b, a.ndim())?),
            _ => ffi::solve(a, b),
        }
    })
}

/// [`solve`] with one triangle of `a`.
pub fn solve_triangular(
    a: &Array,
    b: &Array,
    options: impl Into<TriangleOptions>,
) -> Result<Array> {
    on_triangle(a, options.into(), |a, upper| ffi::solve_triangular(a, b, upper))
}

/// Clears the other triangle first, because MLX's own `vmap` inverts the whole matrix, and an
/// exported function may meet it.
fn on_triangle(
    a: &Array,
    options: TriangleOptions,
    apply: impl FnOnce(&Array, bool) -> Result<Array>,
) -> Result<Array> {
    let upper = options.is_upper();
    on_cpu(|| match a.ndim() {
        2.. => apply(&if upper { a.triu(0) } else { a.tril(0) }?, upper),
        _ => apply(a, upper),
    })
}

/// The determinant of a real square matrix.
pub fn det(a: &Array) -> Result<Array> {
    on_cpu(|| ffi::det(a))
}

/// The sign of the determinant, and the natural logarithm of its magnitude.
pub fn slogdet(a: &Array) -> Result<(Array, Array)> {
    on_cpu(|| ffi::slogdet(a))
}
