//! The same elements under other axes.

use super::axes::{Axes, distinct_axes};
use super::unary::unary_methods;
use crate::array::{Array, Dims, IntoShape, element_count};
use crate::error::{Result, ensure};
use crate::ffi;

/// # Shapes
///
/// These share the array's memory where its layout allows.
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let a = ops::arange(1, 7, 1, Dtype::Int32)?.reshape([2, -1])?;
/// assert_eq!(a.t()?.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
/// assert_eq!(a.expand_dims([0, -1])?.shape(), [1, 2, 3, 1]);
/// # Ok::<(), Error>(())
/// ```
impl Array {
    /// The elements, in row-major order, in another shape. One length may be -1, to be inferred.
    #[inline]
    pub fn reshape(&self, shape: impl IntoShape) -> Result<Array> {
        ffi::ops::reshape(self, &shape.into_dims()?)
    }

    /// Merges the axes from `start_axis` to `end_axis`, both included: `flatten(0, -1)` merges all.
    pub fn flatten(&self, start_axis: i32, end_axis: i32) -> Result<Array> {
        // MLX clamps the two axes, so one out of range is blamed only after a failure.
        ffi::ops::flatten(self, start_axis, end_axis)
            .or_else(|error| self.check_axes("flatten", &[start_axis, end_axis]).and(Err(error)))
    }

    /// Splits one axis into several. One length may be -1, to be inferred.
    pub fn unflatten(&self, axis: i32, shape: impl IntoShape) -> Result<Array> {
        let shape = shape.into_dims()?;
        self.check_axis("unflatten", axis)?;
        self.checking("unflatten", || check_inferable(&shape))?;
        ffi::ops::unflatten(self, axis, &shape)
    }

    /// Removes `axes`, which must have length 1. `..` removes every axis that has.
    pub fn squeeze(&self, axes: impl Axes) -> Result<Array> {
        match axes.listed()? {
            Some(axes) => ffi::ops::squeeze_axes(self, &axes),
            None => ffi::ops::squeeze(self),
        }
    }

    /// Adds axes of length 1, at these positions of the result.
    #[doc(alias = "unsqueeze")]
    pub fn expand_dims(&self, axes: impl IntoShape) -> Result<Array> {
        ffi::ops::expand_dims_axes(self, &axes.into_dims()?)
    }

    /// Reverses the order of the axes, which transposes a matrix.
    #[inline]
    pub fn t(&self) -> Result<Array> {
        ffi::ops::transpose(self)
    }

    /// Reorders the axes, so that axis `i` of the result is `axes[i]` of this array.
    #[doc(alias = "permute")]
    pub fn transpose(&self, axes: impl IntoShape) -> Result<Array> {
        let axes = axes.into_dims()?;
        self.check_axes("transpose", &axes)?;
        ffi::ops::transpose_axes(self, &axes)
    }

    /// Exchanges two axes.
    #[inline]
    pub fn swapaxes(&self, axis1: i32, axis2: i32) -> Result<Array> {
        ffi::ops::swapaxes(self, axis1, axis2)
    }

    /// Moves one axis, and keeps the order of the others.
    pub fn moveaxis(&self, source: i32, destination: i32) -> Result<Array> {
        ffi::ops::moveaxis(self, source, destination)
    }

    /// Repeats the array along new leading axes and those of length 1, without copying it.
    pub fn broadcast_to(&self, shape: impl IntoShape) -> Result<Array> {
        ffi::ops::broadcast_to(self, &shape.into_dims()?)
    }

    /// Reverses the elements along `axes`.
    pub fn flip(&self, axes: impl Axes) -> Result<Array> {
        let axes = axes.or_all(self.ndim())?;
        let mut axes = self.checking("flip", || distinct_axes(&axes, self.ndim()))?;
        // MLX's gradient of a reversed axis of length 1 is wrong.
        axes.retain(|axis| self.shape()[*axis as usize] > 1);
        ffi::ops::flip_axes(self, &axes)
    }

    unary_methods! {
        /// Gives a scalar the shape `[1]`, and leaves any other array alone.
        atleast_1d;
        /// Adds leading axes of length 1 until there are two.
        atleast_2d;
        /// Gives shape `[n]` the shape `[1, n, 1]`, and `[m, n]` the shape `[m, n, 1]`.
        atleast_3d;
    }
}

/// MLX divides by the product of the given lengths to infer the missing one.
fn check_inferable(shape: &[i32]) -> Result<()> {
    let given: Dims = shape.iter().copied().filter(|&length| length != -1).collect();
    let is_ambiguous = element_count(&given)? == 0 && given.len() < shape.len();
    ensure!(!is_ambiguous, "the missing length in {shape:?} could be anything");
    Ok(())
}
