//! Reading and writing at positions that arrays give.

use super::axes::{Axis, distinct_axes};
use super::clamp::{check_indices, clamp_indices, clamp_starts, require_integers};
use super::join::stack;
use super::logic::select;
use super::operand::Operand;
use super::scan::ScanOptions;
use crate::array::{Array, Dims, IntoShape};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::ffi::{self, ArrayList};
use crate::stream::on_cpu;

/// How [`Array::scatter`] combines an update with what is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScatterMode {
    /// Replaces it. Which of several updates to one position stays is unspecified.
    Replace,
    /// Adds every update.
    Add,
    /// Multiplies by every update.
    Prod,
    /// Keeps the largest.
    Max,
    /// Keeps the smallest.
    Min,
}

/// # Gathering and scattering
///
/// A negative index counts from the end. One that is still out of range is clamped to the nearest
/// end, in the graph. [`check_indices`] reports it instead, and the `_unchecked` forms skip the
/// clamp. [`get`](Self::get), [`set`](Self::set) and [`at`](Self::at) are often easier to read.
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let table = Array::from_slice(&[10, 20, 30], 3)?;
/// let ids = Array::from_slice(&[-1, 0, 99], 3)?;
/// assert_eq!(table.take(&ids, 0)?.to_vec::<i32>()?, [30, 10, 30]);
/// assert!(table.take_checked(&ids, 0).is_err());
/// # Ok::<(), Error>(())
/// ```
impl Array {
    /// The elements at `indices` on `axis`, whose place in the shape the indices' shape takes.
    pub fn take(&self, indices: &Array, axis: impl Axis) -> Result<Array> {
        self.along(axis.chosen()?, |a, axis| {
            ffi::ops::take_axis(a, &a.clamped("take", indices, axis)?, axis)
        })
    }

    /// [`take`](Self::take), but it evaluates `indices` now and fails if one is out of range.
    pub fn take_checked(&self, indices: &Array, axis: impl Axis) -> Result<Array> {
        self.along(axis.chosen()?, |a, axis| {
            let length = a.axis_length("take_checked", axis)?;
            a.checking("take", || check_indices(indices, length))?;
            // Clamped too, since a transform may run the graph again on other indices.
            a.take(indices, axis)
        })
    }

    /// Picks, for each position on the other axes, its own elements of `axis`. `indices` has as
    /// many axes as the array, as the result of [`argsort`](Self::argsort) does.
    pub fn take_along_axis(&self, indices: &Array, axis: impl Axis) -> Result<Array> {
        self.along(axis.chosen()?, |a, axis| {
            ffi::ops::take_along_axis(a, &a.clamped("take_along_axis", indices, axis)?, axis)
        })
    }

    /// The array with `values` where [`take_along_axis`](Self::take_along_axis) would read.
    pub fn put_along_axis(
        &self,
        indices: &Array,
        values: impl Operand,
        axis: i32,
    ) -> Result<Array> {
        let indices = self.clamped("put_along_axis", indices, axis)?;
        let values = values.into_value()?.exactly(self.dtype())?;
        where_scatter_runs(self.dtype(), || ffi::ops::put_along_axis(self, &indices, &values, axis))
    }

    /// The array with `values` added where [`take_along_axis`](Self::take_along_axis) would read.
    pub fn scatter_add_axis(
        &self,
        indices: &Array,
        values: impl Operand,
        axis: i32,
    ) -> Result<Array> {
        let indices = self.clamped("scatter_add_axis", indices, axis)?;
        let values = values.into_value()?.exactly(self.dtype())?;
        where_scatter_runs(self.dtype(), || {
            ffi::ops::scatter_add_axis(self, &indices, &values, axis)
        })
    }

    /// Windows of shape `sizes`, which start at `indices[i]` on `axes[i]` and at 0 on other axes.
    /// The result's shape is that to which the indices broadcast, followed by `sizes`.
    pub fn gather(
        &self,
        indices: impl IntoIterator<Item = impl AsRef<Array>>,
        axes: impl IntoShape,
        sizes: impl IntoShape,
    ) -> Result<Array> {
        let (axes, sizes) = (axes.into_dims()?, sizes.into_dims()?);
        gather(self, &ArrayList::new(indices)?.to_vec()?, &axes, &sizes)
    }

    /// The array with `updates` written to the windows that [`gather`](Self::gather) would read.
    /// `updates` has the shape that `gather` would return.
    #[doc(alias = "scatter_add", alias = "scatter_prod")]
    #[doc(alias = "scatter_max", alias = "scatter_min")]
    pub fn scatter(
        &self,
        indices: impl IntoIterator<Item = impl AsRef<Array>>,
        updates: &Array,
        axes: impl IntoShape,
        mode: ScatterMode,
    ) -> Result<Array> {
        scatter(self, &ArrayList::new(indices)?.to_vec()?, updates, &axes.into_dims()?, mode)
    }

    /// The array with the positions where `mask` is true filled, in order, from `values`.
    ///
    /// `mask` has the shape of the leading axes. `values` is one value for all, or has a first axis
    /// with an entry for each true element. Too few are an error when the CPU evaluates the
    /// result; under a transform the last is repeated.
    pub fn masked_scatter(&self, mask: &Array, values: impl Operand) -> Result<Array> {
        masked_scatter(self, mask, &*values.into_value()?.exactly(self.dtype())?)
    }

    /// The window of shape `sizes` that starts at `start[i]` on `axes[i]` and at 0 on other axes.
    /// Unlike a range in [`get`](Self::get), `start` can change without a new trace.
    pub fn slice_dynamic(
        &self,
        start: &Array,
        axes: impl IntoShape,
        sizes: impl IntoShape,
    ) -> Result<Array> {
        let (axes, sizes) = (axes.into_dims()?, sizes.into_dims()?);
        let start = self.checking("slice_dynamic", || self.window_start(start, &axes, &sizes))?;
        ffi::ops::slice_dynamic(self, &start, &axes, &sizes)
    }

    /// The array with `update` in the window that [`slice_dynamic`](Self::slice_dynamic) would
    /// read. If `update` has fewer axes, it is repeated along the leading ones not in `axes`.
    pub fn slice_update_dynamic(
        &self,
        update: &Array,
        start: &Array,
        axes: impl IntoShape,
    ) -> Result<Array> {
        slice_update_dynamic(self, update, start, &axes.into_dims()?)
    }

    fn clamped(&self, operation: &str, indices: &Array, axis: i32) -> Result<Array> {
        let length = self.axis_length(operation, axis)?;
        self.checking(operation, || clamp_indices(indices, length))
    }

    /// The clamped indices and the axes, counted from the start, of windows of shape `sizes`.
    fn windows(
        &self,
        indices: &[Array],
        axes: &[i32],
        sizes: &[i32],
    ) -> Result<(Vec<Array>, Dims)> {
        let axes = distinct_axes(axes, self.ndim())?;
        ensure!(!axes.is_empty(), "it needs at least one axis to index");
        ensure!(indices.len() == axes.len(), "{axes:?} needs one index for each axis");
        // An empty axis has no window, which is no matter if none is asked for.
        let least = i32::from(indices.iter().any(|indices| indices.size() == 0));
        let fits = |(size, length): (&i32, &i32)| (0..=least.max(*length)).contains(size);
        let all_fit = sizes.len() == self.ndim() && sizes.iter().zip(self.shape()).all(fits);
        ensure!(all_fit, "it has no window of shape {sizes:?}");
        let clamp = |(starts, &axis): (&Array, &i32)| {
            clamp_starts(starts, self.shape()[axis as usize], sizes[axis as usize])
        };
        Ok((indices.iter().zip(&axes).map(clamp).collect::<Result<_>>()?, axes))
    }

    /// The clamped start of one window. These kernels do not count negative starts from the end.
    fn window_start(&self, start: &Array, axes: &[i32], sizes: &[i32]) -> Result<Array> {
        require_integers(start)?;
        let is_list = start.ndim() <= 1 && start.size() == axes.len();
        ensure!(is_list, "the start {} is not one number for each of {axes:?}", start.summary());
        let starts = if start.ndim() == 0 { vec![start.clone()] } else { start.unstack(0)? };
        let (starts, axes) = self.windows(&starts, axes, sizes)?;
        let lengths: Dims = axes.iter().map(|&axis| self.shape()[axis as usize]).collect();
        let start = stack(starts, 0)?.astype(Dtype::Int32)?;
        &start + (Array::from_slice(&lengths, lengths.len())? * start.less(0))
    }
}

pub(crate) fn gather(a: &Array, indices: &[Array], axes: &[i32], sizes: &[i32]) -> Result<Array> {
    let (indices, axes) = a.checking("gather", || a.windows(indices, axes, sizes))?;
    ffi::ops::gather(a, &ArrayList::new(indices)?, &axes, sizes)
}

pub(crate) fn scatter(
    a: &Array,
    indices: &[Array],
    updates: &Array,
    axes: &[i32],
    mode: ScatterMode,
) -> Result<Array> {
    let sizes = &updates.shape()[updates.ndim().saturating_sub(a.ndim())..];
    let (indices, axes) = a.checking("scatter", || a.windows(indices, axes, sizes))?;
    // MLX refuses a window on an empty axis even when there are no indices.
    if a.size() == 0 && updates.size() == 0 {
        return a.copy();
    }
    scatter_as_given(a, &ArrayList::new(indices)?, updates, &axes, mode)
}

pub(super) fn scatter_as_given(
    a: &Array,
    indices: &ArrayList,
    updates: &Array,
    axes: &[i32],
    mode: ScatterMode,
) -> Result<Array> {
    let op = match mode {
        ScatterMode::Replace => ffi::ops::scatter,
        ScatterMode::Add => ffi::ops::scatter_add,
        ScatterMode::Prod => ffi::ops::scatter_prod,
        ScatterMode::Max => ffi::ops::scatter_max,
        ScatterMode::Min => ffi::ops::scatter_min,
    };
    where_scatter_runs(a.dtype(), || op(a, indices, updates, axes))
}

/// MLX's GPU kernels cannot scatter 8-byte elements.
pub(super) fn where_scatter_runs(
    dtype: Dtype,
    op: impl FnOnce() -> Result<Array>,
) -> Result<Array> {
    if dtype.size() == 8 { on_cpu(op) } else { op() }
}

fn masked_scatter(a: &Array, mask: &Array, values: &Array) -> Result<Array> {
    // MLX's kernels do not expect an empty source.
    if values.size() == 0 && a.size() > 0 {
        let is_unused = !mask.any(..)?.item::<bool>()?;
        ensure!(is_unused, "masked_scatter of {}: there are no values", a.summary());
        return masked_scatter(a, mask, &Array::scalar(false)?);
    }
    let checked = ffi::ops::masked_scatter(a, mask, values)?;
    if !ffi::tracing::is_traced([a, mask, values])? {
        return Ok(checked);
    }
    // MLX's gradient writes past the last value for each false that follows the last true.
    let trailing: Vec<usize> = (mask.ndim()..a.ndim()).collect();
    let spread = mask.expand_dims(&trailing)?;
    if values.ndim() <= trailing.len() || a.size() == 0 {
        return select(&spread, if a.size() == 0 { a } else { values }, a);
    }
    let ranks = mask.cumsum(.., ScanOptions::new().inclusive(false))?.reshape(mask.shape())?;
    select(&spread, values.take(&ranks, 0), a)
}

fn slice_update_dynamic(a: &Array, update: &Array, start: &Array, axes: &[i32]) -> Result<Array> {
    let start = a.checking("slice_update_dynamic", || {
        ensure!(update.ndim() <= a.ndim(), "the update {} has too many axes", update.summary());
        let moving = distinct_axes(axes, a.ndim())?;
        let leading = (0..).zip(&a.shape()[..a.ndim() - update.ndim()]);
        let leading =
            leading.map(|(axis, &length)| if moving.contains(&axis) { 1 } else { length });
        let sizes: Dims = leading.chain(update.shape().iter().copied()).collect();
        a.window_start(start, axes, &sizes)
    })?;
    if update.size() == 0 {
        return a.copy();
    }
    ffi::ops::slice_update_dynamic(a, update, &start, axes)
}
