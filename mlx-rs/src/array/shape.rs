//! Shapes and axes as arguments.

use smallvec::SmallVec;

use crate::error::{Result, invalid};

/// A shape or a list of axes, on the stack at ordinary ranks.
pub(crate) type Dims = SmallVec<[i32; 8]>;

/// A shape: an array, slice or `Vec` of lengths, a single length, or `()` for a scalar.
///
/// Lengths are `i32`, as in MLX. A `usize` is converted, and is an error if it does not fit.
pub trait IntoShape: sealed::Shape {}

/// The length of one axis: an `i32` or a `usize`.
pub trait ShapeLength: sealed::Length {}

pub(crate) mod sealed {
    use super::{Dims, Result};

    pub trait Shape {
        /// The lengths as given, which may be negative.
        fn into_dims(self) -> Result<Dims>;
    }

    pub trait Length: Copy {
        fn to_dim(self) -> Result<i32>;
    }
}

use sealed::{Length, Shape};

impl ShapeLength for i32 {}
impl Length for i32 {
    #[inline]
    fn to_dim(self) -> Result<i32> {
        Ok(self)
    }
}

impl ShapeLength for usize {}
impl Length for usize {
    fn to_dim(self) -> Result<i32> {
        self.try_into().map_err(|_| invalid!("an axis of length {self} is too long for MLX"))
    }
}

macro_rules! shapes {
    ($([$($generics:tt)*] $type:ty: |$shape:pat_param| $lengths:expr;)+) => {$(
        impl<$($generics)*> IntoShape for $type {}
        impl<$($generics)*> Shape for $type {
            #[inline]
            fn into_dims(self) -> Result<Dims> {
                let $shape = self;
                let mut dims = Dims::new();
                for length in $lengths.iter() {
                    dims.push(length.to_dim()?);
                }
                Ok(dims)
            }
        }
    )+};
}

shapes! {
    [] (): |()| [0i32; 0];
    [] i32: |length| [length];
    [] usize: |length| [length];
    [L: ShapeLength, const N: usize] [L; N]: |lengths| lengths;
    [L: ShapeLength, const N: usize] &[L; N]: |lengths| lengths;
    [L: ShapeLength] &[L]: |lengths| lengths;
    [L: ShapeLength] Vec<L>: |lengths| lengths;
    [L: ShapeLength] &Vec<L>: |lengths| lengths;
}

/// The one check of a shape: no length is negative, and no stride overflows.
pub(crate) fn element_count(shape: &[i32]) -> Result<usize> {
    // Leaves room for the widest element.
    const MOST: usize = isize::MAX as usize / 8;
    let mut span = 1usize;
    for &length in shape {
        let length = usize::try_from(length)
            .map_err(|_| invalid!("the shape {shape:?} has a negative dimension"))?;
        span = (span.checked_mul(length.max(1)).filter(|&span| span <= MOST))
            .ok_or_else(|| invalid!("the shape {shape:?} has too many elements"))?;
    }
    Ok(if shape.contains(&0) { 0 } else { span })
}

/// An axis counted from the start, given one that counts from the end if negative.
#[inline]
pub(crate) fn normalize_axis(axis: i32, ndim: usize) -> Result<usize> {
    let from_start = if axis < 0 { i64::from(axis) + ndim as i64 } else { axis.into() };
    (usize::try_from(from_start).ok().filter(|&axis| axis < ndim))
        .ok_or_else(|| invalid!("axis {axis} is out of range for an array with {ndim} axes"))
}
