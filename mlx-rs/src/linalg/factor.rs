//! Factorizations and eigenvalues.

use super::TriangleOptions;
use crate::array::{Array, Dims};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::ffi::array::exactly;
use crate::ffi::{linalg as ffi, ops};
use crate::ops::support::batch_shape;
use crate::stream::on_cpu;

/// The triangular `L` with `a = L Lᵀ`, or the upper `U` with `a = Uᵀ U`.
///
/// Only that triangle of `a` is read. Evaluation fails unless `a` is positive definite.
pub fn cholesky(a: &Array, options: impl Into<TriangleOptions>) -> Result<Array> {
    on_cpu(|| ffi::cholesky(a, options.into().is_upper()))
}

/// `(Q, R)` with `a = Q R`, where `Q` has `min(rows, columns)` orthonormal columns and `R` is upper
/// triangular.
pub fn qr(a: &Array) -> Result<(Array, Array)> {
    on_cpu(|| ffi::qr(a))
}

/// `(U, S, Vᴴ)` with `a = U diag(S) Vᴴ`. `U` and `Vᴴ` are square, and `S` descends.
///
/// `a` may be complex. Evaluation fails if it holds a NaN or an infinity.
pub fn svd(a: &Array) -> Result<(Array, Array, Array)> {
    let [u, s, vh] = on_cpu(|| exactly(ffi::svd(a, true)?))?;
    if a.size() > 0 {
        return Ok((u, s, vh));
    }
    let identity = |like: &Array| {
        let one = ops::identity(like.dim(-1)?, Dtype::Float32)?;
        ops::broadcast_to(&ops::astype(&one, like.dtype())?, like.shape())
    };
    Ok((identity(&u)?, blank(&s)?, identity(&vh)?))
}

/// The singular values alone, in descending order.
#[doc(alias = "compute_uv")]
pub fn svdvals(a: &Array) -> Result<Array> {
    let [values] = on_cpu(|| exactly(ffi::svd(a, false)?))?;
    Ok(values)
}

/// `(p, L, U)` such that row `i` of `a` is row `p[i]` of `L U`.
///
/// `L` is lower triangular with ones on its diagonal, and `U` is upper triangular.
pub fn lu(a: &Array) -> Result<(Array, Array, Array)> {
    let [rows, lower, upper] = on_cpu(|| exactly(ffi::lu(a)?))?;
    if a.size() > 0 {
        return Ok((rows, lower, upper));
    }
    let in_place = ops::arange(0.0, a.dim(-2)?.into(), 1.0, Dtype::Uint32)?;
    let shaped = |tail: [i32; 2]| {
        let shape: Dims = batch_shape(a).iter().copied().chain(tail).collect();
        ops::zeros(&shape, a.dtype())
    };
    let [height, width] = [a.dim(-2)?, a.dim(-1)?];
    let rank = height.min(width);
    Ok((
        ops::broadcast_to(&in_place, rows.shape())?,
        shaped([height, rank])?,
        shaped([rank, width])?,
    ))
}

/// [`lu`] in LAPACK's compact form: both triangles in one matrix, and for each row the row that it
/// was swapped with, counted from zero.
pub fn lu_factor(a: &Array) -> Result<(Array, Array)> {
    let (factors, pivots) = on_cpu(|| ffi::lu_factor(a))?;
    if a.size() > 0 { Ok((factors, pivots)) } else { Ok((blank(&factors)?, blank(&pivots)?)) }
}

/// The complex eigenvalues of a square matrix, in no set order, and its eigenvectors as columns.
///
/// `a` may be complex. Evaluation fails if it holds a NaN or an infinity.
pub fn eig(a: &Array) -> Result<(Array, Array)> {
    on_cpu(|| ffi::eig(a))
}

/// The eigenvalues of [`eig`] alone.
pub fn eigvals(a: &Array) -> Result<Array> {
    on_cpu(|| ffi::eigvals(a))
}

/// The real eigenvalues of a symmetric or Hermitian matrix, ascending, and its eigenvectors as
/// columns. Only one triangle of `a` is read.
pub fn eigh(a: &Array, options: impl Into<TriangleOptions>) -> Result<(Array, Array)> {
    on_cpu(|| ffi::eigh(a, uplo(options.into())))
}

/// The eigenvalues of [`eigh`] alone.
pub fn eigvalsh(a: &Array, options: impl Into<TriangleOptions>) -> Result<Array> {
    on_cpu(|| ffi::eigvalsh(a, uplo(options.into())))
}

fn uplo(options: TriangleOptions) -> &'static str {
    if options.is_upper() { "U" } else { "L" }
}

/// An empty result, cut off from the kernel that would divide by its length.
fn blank(like: &Array) -> Result<Array> {
    ops::zeros(like.shape(), like.dtype())
}
