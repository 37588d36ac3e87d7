//! Gathering and scattering without the clamp.

#![allow(unsafe_code)]

use super::axes::{Axis, distinct_axes};
use super::clamp::require_integers;
use super::gather::{ScatterMode, scatter_as_given, where_scatter_runs};
use super::operand::Operand;
use crate::array::{Array, IntoShape};
use crate::error::Result;
use crate::ffi::{self, ArrayList};

/// # Gathering and scattering without the clamp
///
/// Each saves the one or two element-wise operations that clamp its indices. An index out of range
/// reads or writes outside the array when the graph is evaluated, so a caller's promise must also
/// hold for every later input of a compiled function.
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let a = Array::from_slice(&[3, 1, 2], 3)?;
/// // SAFETY: `argsort` gives positions on this axis.
/// let sorted = unsafe { a.take_unchecked(&a.argsort(0)?, 0) }?;
/// assert_eq!(sorted.to_vec::<i32>()?, [1, 2, 3]);
/// # Ok::<(), Error>(())
/// ```
impl Array {
    /// [`take`](Self::take) without the clamp.
    ///
    /// # Safety
    /// Every index is in `-length..length` for the axis.
    pub unsafe fn take_unchecked(&self, indices: &Array, axis: impl Axis) -> Result<Array> {
        self.along(axis.chosen()?, |a, axis| {
            a.check_axis("take_unchecked", axis)?;
            ffi::ops::take_axis(a, indices, axis)
        })
    }

    /// [`take_along_axis`](Self::take_along_axis) without the clamp.
    ///
    /// # Safety
    /// Every index is in `-length..length` for the axis.
    pub unsafe fn take_along_axis_unchecked(
        &self,
        indices: &Array,
        axis: impl Axis,
    ) -> Result<Array> {
        require_integers(indices)?;
        self.along(axis.chosen()?, |a, axis| {
            a.check_axis("take_along_axis_unchecked", axis)?;
            ffi::ops::take_along_axis(a, indices, axis)
        })
    }

    /// [`put_along_axis`](Self::put_along_axis) without the clamp.
    ///
    /// # Safety
    /// Every index is in `-length..length` for the axis.
    pub unsafe fn put_along_axis_unchecked(
        &self,
        indices: &Array,
        values: impl Operand,
        axis: i32,
    ) -> Result<Array> {
        require_integers(indices)?;
        self.check_axis("put_along_axis_unchecked", axis)?;
        let values = values.into_value()?.exactly(self.dtype())?;
        where_scatter_runs(self.dtype(), || ffi::ops::put_along_axis(self, indices, &values, axis))
    }

    /// [`gather`](Self::gather) without the clamp.
    ///
    /// # Safety
    /// Every window lies inside the array.
    pub unsafe fn gather_unchecked(
        &self,
        indices: impl IntoIterator<Item = impl AsRef<Array>>,
        axes: impl IntoShape,
        sizes: impl IntoShape,
    ) -> Result<Array> {
        let axes =
            self.checking("gather_unchecked", || distinct_axes(&axes.into_dims()?, self.ndim()))?;
        ffi::ops::gather(self, &integer_list(indices)?, &axes, &sizes.into_dims()?)
    }

    /// [`scatter`](Self::scatter) without the clamp.
    ///
    /// # Safety
    /// Every window lies inside the array.
    pub unsafe fn scatter_unchecked(
        &self,
        indices: impl IntoIterator<Item = impl AsRef<Array>>,
        updates: &Array,
        axes: impl IntoShape,
        mode: ScatterMode,
    ) -> Result<Array> {
        let axes =
            self.checking("scatter_unchecked", || distinct_axes(&axes.into_dims()?, self.ndim()))?;
        scatter_as_given(self, &integer_list(indices)?, updates, &axes, mode)
    }
}

fn integer_list(indices: impl IntoIterator<Item = impl AsRef<Array>>) -> Result<ArrayList> {
    let mut list = ArrayList::empty()?;
    for indices in indices {
        require_integers(indices.as_ref())?;
        list.push(indices.as_ref())?;
    }
    Ok(list)
}
