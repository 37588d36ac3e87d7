//! Dense products.

use super::axes::distinct_axes;
use crate::array::{Array, IntoShape};
use crate::error::{Result, ensure};
use crate::options::options;
use crate::{ffi, probe};

options! {
    /// The factors in [`addmm`].
    pub struct AddmmOptions {
        /// Multiplies the product. The default is 1.
        alpha: f32 = 1.0,
        /// Multiplies the array that is added. The default is 1.
        beta: f32 = 1.0,
    }
}

/// `beta * c + alpha * a.matmul(b)` as one operation. `c` broadcasts to the product's shape.
pub fn addmm(c: &Array, a: &Array, b: &Array, options: impl Into<AddmmOptions>) -> Result<Array> {
    let AddmmOptions { alpha, beta } = options.into();
    ffi::ops::addmm(c, a, &probe::factor(b), alpha, beta)
}

/// The axes that [`Array::tensordot`] sums over: a count `n`, for the last `n` of the first array
/// and the first `n` of the second, or a pair with a list for each array.
pub trait Contraction: sealed::Contract {}

mod sealed {
    use super::{Array, Result};

    pub trait Contract {
        fn contract(self, a: &Array, b: &Array) -> Result<Array>;
    }
}

impl Contraction for i32 {}
impl sealed::Contract for i32 {
    fn contract(self, a: &Array, b: &Array) -> Result<Array> {
        let fits = usize::try_from(self).is_ok_and(|count| count <= a.ndim().min(b.ndim()));
        ensure!(fits, "tensordot of {}, {}: cannot sum over {self} axes", a.summary(), b.summary());
        ffi::ops::tensordot_axis(a, b, self)
    }
}

impl<A: IntoShape, B: IntoShape> Contraction for (A, B) {}
impl<A: IntoShape, B: IntoShape> sealed::Contract for (A, B) {
    fn contract(self, a: &Array, b: &Array) -> Result<Array> {
        let axes_a = a.checking("tensordot", || distinct_axes(&self.0.into_dims()?, a.ndim()))?;
        let axes_b = b.checking("tensordot", || distinct_axes(&self.1.into_dims()?, b.ndim()))?;
        ffi::ops::tensordot(a, b, &axes_a, &axes_b)
    }
}

/// # Products
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let a = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
/// let v = Array::from_slice(&[1.0f32, -1.0], 2)?;
/// assert_eq!(a.matmul(&v)?.to_vec::<f32>()?, [-1.0, -1.0]);
/// assert_eq!(a.tensordot(&v, ([0], [0]))?.to_vec::<f32>()?, [-2.0, -2.0]);
/// # Ok::<(), Error>(())
/// ```
impl Array {
    /// The matrix product over the last two axes; the others broadcast. A vector is a row on the
    /// left and a column on the right. At least one side must be real or complex.
    #[inline]
    pub fn matmul(&self, other: &Array) -> Result<Array> {
        ffi::ops::matmul(self, &probe::factor(other))
    }

    /// The sums of products over the last axis of both, for every pair of other positions.
    pub fn inner(&self, other: &Array) -> Result<Array> {
        ffi::ops::inner(self, other)
    }

    /// The matrix of every product of an element of `self` and one of `other`.
    pub fn outer(&self, other: &Array) -> Result<Array> {
        ffi::ops::outer(self, other)
    }

    /// The Kronecker product: a copy of `other` scaled by each element of `self`.
    pub fn kron(&self, other: &Array) -> Result<Array> {
        ffi::ops::kron(self, other)
    }

    /// The dot products along `axis`, with `self` conjugated. The other axes broadcast.
    pub fn vecdot(&self, other: &Array, axis: i32) -> Result<Array> {
        let length = self.axis_length("vecdot", axis)?;
        let matches = other.axis_length("vecdot", axis)? == length;
        ensure!(matches, "vecdot of {}, {}: axis {axis} differs", self.summary(), other.summary());
        (self.moveaxis(axis, -1)?.conjugate()? * other.moveaxis(axis, -1))?.sum(-1)
    }

    /// The sums of products over pairs of axes. The result has the other axes of `self`, and then
    /// those of `other`.
    pub fn tensordot(&self, other: &Array, axes: impl Contraction) -> Result<Array> {
        axes.contract(self, other)
    }
}
