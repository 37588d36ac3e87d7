//! Axes as arguments.

use std::ops::RangeFull;

use crate::array::shape::sealed::{Length, Shape};
use crate::array::{Array, Dims, ShapeLength, normalize_axis};
use crate::error::{Result, ensure};
use crate::ffi;

/// One axis, an array, slice or `Vec` of them, or `..` for all. Negative axes count from the end.
pub trait Axes: sealed::AxisList {}

/// One axis, or `..` to treat the array as flat. A negative axis counts from the end.
pub trait Axis: sealed::OneAxis {}

/// The [`Axes`] that a reduction removes, or [`keepdims`] of them.
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let a = ops::ones([2, 3, 4], Dtype::Float32)?;
/// assert_eq!(a.sum(..)?.ndim(), 0);
/// assert_eq!(a.sum(-1)?.shape(), [2, 3]);
/// assert_eq!(a.sum([0, 1])?.shape(), [4]);
/// assert_eq!(a.sum(keepdims(1))?.shape(), [2, 1, 4]);
/// # Ok::<(), Error>(())
/// ```
pub trait ReduceAxes: sealed::Reduced {}

/// What [`keepdims`] returns.
#[derive(Clone, Copy, Debug)]
pub struct KeepDims<A>(A);

/// Makes a reduction leave `axes` in place with length 1, so that its result broadcasts.
pub fn keepdims<A: Axes>(axes: A) -> KeepDims<A> {
    KeepDims(axes)
}

pub(crate) mod sealed {
    use super::{Dims, Result};

    pub trait AxisList: Sized {
        /// The axes as given, or `None` for all of them.
        fn listed(self) -> Result<Option<Dims>>;

        /// The axes as given, or all those of an array with `ndim` axes.
        #[inline]
        fn or_all(self, ndim: usize) -> Result<Dims> {
            Ok(self.listed()?.unwrap_or_else(|| (0..ndim as i32).collect()))
        }
    }

    pub trait OneAxis {
        /// The axis as given, or `None` for the flattened array.
        fn chosen(self) -> Result<Option<i32>>;
    }

    pub trait Reduced {
        fn reduction(self, ndim: usize) -> Result<Reduction>;
    }

    pub struct Reduction {
        pub axes: Dims,
        pub keepdims: bool,
    }
}

pub(super) use sealed::Reduction;
use sealed::{AxisList, OneAxis, Reduced};

macro_rules! axis_lists {
    ($([$($generics:tt)*] $type:ty;)+) => {$(
        impl<$($generics)*> Axes for $type {}
        impl<$($generics)*> AxisList for $type {
            #[inline]
            fn listed(self) -> Result<Option<Dims>> {
                self.into_dims().map(Some)
            }
        }
    )+};
}

// `()` is left out: it means the defaults elsewhere, and here it would reduce nothing.
axis_lists! {
    [] i32;
    [] usize;
    [L: ShapeLength, const N: usize] [L; N];
    [L: ShapeLength, const N: usize] &[L; N];
    [L: ShapeLength] &[L];
    [L: ShapeLength] Vec<L>;
    [L: ShapeLength] &Vec<L>;
}

impl Axes for RangeFull {}
impl AxisList for RangeFull {
    #[inline]
    fn listed(self) -> Result<Option<Dims>> {
        Ok(None)
    }
}

impl Axis for i32 {}
impl OneAxis for i32 {
    #[inline]
    fn chosen(self) -> Result<Option<i32>> {
        Ok(Some(self))
    }
}

impl Axis for usize {}
impl OneAxis for usize {
    fn chosen(self) -> Result<Option<i32>> {
        self.to_dim().map(Some)
    }
}

impl Axis for RangeFull {}
impl OneAxis for RangeFull {
    fn chosen(self) -> Result<Option<i32>> {
        Ok(None)
    }
}

impl<A: Axes> ReduceAxes for A {}
impl<A: Axes> Reduced for A {
    #[inline]
    fn reduction(self, ndim: usize) -> Result<Reduction> {
        Ok(Reduction { axes: self.or_all(ndim)?, keepdims: false })
    }
}

impl<A: Axes> ReduceAxes for KeepDims<A> {}
impl<A: Axes> Reduced for KeepDims<A> {
    #[inline]
    fn reduction(self, ndim: usize) -> Result<Reduction> {
        Ok(Reduction { axes: self.0.or_all(ndim)?, keepdims: true })
    }
}

/// The axes counted from the start, in the order given. None may be repeated.
pub(crate) fn distinct_axes(axes: &[i32], ndim: usize) -> Result<Dims> {
    let mut distinct = Dims::new();
    for &axis in axes {
        let axis = normalize_axis(axis, ndim)? as i32;
        ensure!(!distinct.contains(&axis), "axis {axis} is repeated in {axes:?}");
        distinct.push(axis);
    }
    Ok(distinct)
}

impl Array {
    /// Runs `op` along `axis`, or along the only axis of the flattened array.
    pub(super) fn along(
        &self,
        axis: Option<i32>,
        op: impl FnOnce(&Array, i32) -> Result<Array>,
    ) -> Result<Array> {
        match axis {
            Some(axis) => op(self, axis),
            None => op(&ffi::ops::flatten(self, 0, -1)?, 0),
        }
    }
}
