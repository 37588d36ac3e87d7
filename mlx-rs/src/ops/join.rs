//! Joining, splitting and repeating.

use super::axes::{Axes, Axis};
use crate::array::{Array, Dims, IntoShape};
use crate::error::{Result, ensure};
use crate::ffi::{self, ArrayList};

/// Each part is a node of a few hundred bytes, however few elements it has.
const MOST_PARTS: i32 = 1 << 20;

/// Joins arrays end to end along an axis. Their other axes must match.
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let (a, b) = (Array::from_slice(&[1, 2], 2)?, Array::from_slice(&[3, 4], 2)?);
/// assert_eq!(ops::concatenate([&a, &b], 0)?.to_vec::<i32>()?, [1, 2, 3, 4]);
/// assert_eq!(ops::stack([&a, &b], 1)?.to_vec::<i32>()?, [1, 3, 2, 4]);
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "cat", alias = "concat")]
pub fn concatenate(
    arrays: impl IntoIterator<Item = impl AsRef<Array>>,
    axis: impl Axis,
) -> Result<Array> {
    let mut arrays = arrays.into_iter().peekable();
    let Some(axis) = axis.chosen()? else {
        return ffi::ops::concatenate(&ArrayList::new(arrays)?);
    };
    // MLX does not look at the axis when there is only one array.
    if let Some(first) = arrays.peek().map(AsRef::as_ref) {
        first.check_axis("concatenate", axis)?;
    }
    ffi::ops::concatenate_axis(&ArrayList::new(arrays)?, axis)
}

/// Joins arrays of one shape along a new axis.
pub fn stack(arrays: impl IntoIterator<Item = impl AsRef<Array>>, axis: i32) -> Result<Array> {
    ffi::ops::stack_axis(&ArrayList::new(arrays)?, axis)
}

/// # Splitting and repeating
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let a = Array::from_slice(&[1, 2, 3, 4], 4)?;
/// assert_eq!(a.split(2, 0)?[1].to_vec::<i32>()?, [3, 4]);
/// assert_eq!(a.split_at([1], 0)?[0].repeat(3, 0)?.to_vec::<i32>()?, [1, 1, 1]);
/// assert_eq!(a.roll(1, 0)?.to_vec::<i32>()?, [4, 1, 2, 3]);
/// # Ok::<(), Error>(())
/// ```
impl Array {
    /// Cuts `axis` into `parts` pieces of equal length, at most 2<sup>20</sup> of them.
    pub fn split(&self, parts: i32, axis: i32) -> Result<Vec<Array>> {
        self.checking("split", || check_parts(parts))?;
        ffi::ops::split(self, parts, axis)
    }

    /// Cuts `axis` before each of `positions`, which gives one piece more than there are positions.
    #[doc(alias = "split_sections")]
    pub fn split_at(&self, positions: impl IntoShape, axis: i32) -> Result<Vec<Array>> {
        self.check_axis("split_at", axis)?;
        ffi::ops::split_sections(self, &positions.into_dims()?, axis)
    }

    /// The array at each position of `axis`, which has at most 2<sup>20</sup> of them.
    pub fn unstack(&self, axis: i32) -> Result<Vec<Array>> {
        let parts = self.axis_length("unstack", axis)?;
        self.checking("unstack", || check_parts(parts))?;
        ffi::ops::unstack_axis(self, axis)
    }

    /// Repeats each element `count` times in a row.
    pub fn repeat(&self, count: i32, axis: impl Axis) -> Result<Array> {
        self.along(axis.chosen()?, |a, axis| ffi::ops::repeat_axis(a, count, axis))
    }

    /// Repeats the whole array along each axis. `counts` lines up with the last axes.
    pub fn tile(&self, counts: impl IntoShape) -> Result<Array> {
        ffi::ops::tile(self, &counts.into_dims()?)
    }

    /// Moves the elements forwards along `axes`, and those that fall off come round to the start.
    /// Give one shift, or one for each axis. `..` rolls the flattened array.
    pub fn roll(&self, shifts: impl IntoShape, axes: impl Axes) -> Result<Array> {
        roll(self, shifts.into_dims()?, axes.listed()?)
    }
}

fn check_parts(parts: i32) -> Result<()> {
    ensure!(parts <= MOST_PARTS, "{parts} parts are more than the limit of {MOST_PARTS}");
    Ok(())
}

fn roll(a: &Array, mut shifts: Dims, axes: Option<Dims>) -> Result<Array> {
    let count = axes.as_ref().map_or(1, Dims::len);
    if let [shift] = *shifts {
        shifts = Dims::from_elem(shift, count);
    }
    ensure!(shifts.len() == count, "roll of {}: {shifts:?} is not {count} shifts", a.summary());
    match axes {
        Some(axes) => ffi::ops::roll_axes(a, &shifts, &axes),
        None => ffi::ops::roll(a, &shifts),
    }
}
