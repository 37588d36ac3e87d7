//! Reductions, and the softmax.

use super::axes::{Axes, ReduceAxes, Reduction, distinct_axes};
use super::promote::{floating, is_half};
use crate::array::{Array, Dims};
use crate::dtype::Dtype;
use crate::error::{Result, invalid};
use crate::options::options;
use crate::{ffi, probe};

options! {
    /// Options of [`Array::var`] and [`Array::std`].
    pub struct VarOptions {
        /// What is subtracted from the count before dividing by it. The default is 0; 1 gives the
        /// unbiased estimate from a sample.
        ddof: i32 = 0,
    }
}

macro_rules! reductions {
    ($($(#[$meta:meta])+ $name:ident = $op:path;)+) => {$(
        $(#[$meta])+
        #[inline]
        pub fn $name(&self, axes: impl ReduceAxes) -> Result<Array> {
            let Reduction { axes, keepdims } = axes.reduction(self.ndim())?;
            self.check_axes(stringify!($name), &axes)?;
            $op(self, &axes, keepdims)
        }
    )+};
}

/// # Reductions
///
/// See [`ReduceAxes`] for the ways to name the axes. On the CPU, half-precision arrays are added up
/// in `f32` and rounded once.
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let a = Array::from_slice(&[1.0f32, 5.0, 3.0, 3.0], [2, 2])?;
/// assert_eq!(a.mean(..)?.item::<f32>()?, 3.0);
/// assert_eq!(a.argmax(0)?.to_vec::<u32>()?, [1, 0]);
/// assert_eq!(a.softmax(-1)?.get(1)?.to_vec::<f32>()?, [0.5, 0.5]);
/// # Ok::<(), Error>(())
/// ```
impl Array {
    reductions! {
        /// The sum. Booleans and narrow integers are added as 32-bit integers.
        sum = sum;
        /// The product. Booleans and narrow integers are multiplied as 32-bit integers.
        prod = prod;
        /// The mean, which is `Float32` for integers.
        mean = mean;
        /// The middle value, or the mean of the middle two.
        median = median;
        /// The largest element, or NaN if there is one. An empty axis is an error.
        max = ffi::ops::max_axes;
        /// The smallest element, or NaN if there is one. An empty axis is an error.
        min = ffi::ops::min_axes;
        /// Whether every element is true or not zero.
        all = ffi::ops::all_axes;
        /// Whether some element is true or not zero.
        any = ffi::ops::any_axes;
        /// How many elements are not zero, as `Int32`.
        count_nonzero = ffi::ops::count_nonzero_axes;
        /// `log(sum(exp(x)))`, without overflow.
        logsumexp = logsumexp;
        /// The `Uint32` position of the first largest element, on one axis or, for `..`, in the
        /// flattened array.
        argmax = argmax;
        /// The `Uint32` position of the first smallest element, on one axis or, for `..`, in the
        /// flattened array.
        argmin = argmin;
    }

    /// The variance.
    pub fn var(&self, axes: impl ReduceAxes, options: impl Into<VarOptions>) -> Result<Array> {
        let Reduction { axes, keepdims } = axes.reduction(self.ndim())?;
        let ddof = options.into().ddof;
        self.check_axes("var", &axes)?;
        self.averaging(&|a| ffi::ops::var_axes(a, &axes, keepdims, ddof))
    }

    /// The standard deviation.
    pub fn std(&self, axes: impl ReduceAxes, options: impl Into<VarOptions>) -> Result<Array> {
        let Reduction { axes, keepdims } = axes.reduction(self.ndim())?;
        let ddof = options.into().ddof;
        self.check_axes("std", &axes)?;
        self.averaging(&|a| ffi::ops::std_axes(a, &axes, keepdims, ddof))
    }

    /// `exp(x) / sum(exp(x))` over `axes`. Half precision is always added up in `f32`.
    pub fn softmax(&self, axes: impl Axes) -> Result<Array> {
        softmax(self, &axes.or_all(self.ndim())?)
    }

    /// The product of the lengths of `axes`, as an array with no axes. Unlike a number taken from
    /// [`shape`](Self::shape), it follows the input of a function compiled for any shape.
    pub fn number_of_elements(&self, axes: impl Axes, dtype: Dtype) -> Result<Array> {
        let axes = axes.or_all(self.ndim())?;
        let axes = self.checking("number_of_elements", || distinct_axes(&axes, self.ndim()))?;
        ffi::ops::number_of_elements(self, &axes, false, dtype)
    }

    /// Converts integers first, because their total could wrap.
    fn averaging(&self, op: &dyn Fn(&Array) -> Result<Array>) -> Result<Array> {
        self.as_dtype(floating(self.dtype()), |a| a.accumulating(op))
    }
}

#[inline]
fn sum(a: &Array, axes: &[i32], keepdims: bool) -> Result<Array> {
    total(a, axes, keepdims, ffi::ops::sum_axes)
}

fn prod(a: &Array, axes: &[i32], keepdims: bool) -> Result<Array> {
    total(a, axes, keepdims, ffi::ops::prod_axes)
}

fn total(
    a: &Array,
    axes: &[i32],
    keepdims: bool,
    op: fn(&Array, &[i32], bool) -> Result<Array>,
) -> Result<Array> {
    // Over no axes, MLX would not widen small integers.
    if axes.is_empty() {
        return op(&a.expand_dims(0)?, &[0], false);
    }
    a.accumulating(|a| op(a, axes, keepdims))
}

fn mean(a: &Array, axes: &[i32], keepdims: bool) -> Result<Array> {
    a.averaging(&|a| ffi::ops::mean_axes(a, axes, keepdims))
}

fn median(a: &Array, axes: &[i32], keepdims: bool) -> Result<Array> {
    if axes.is_empty() {
        return a.astype(floating(a.dtype()));
    }
    ffi::ops::median_axes(a, axes, keepdims)
}

fn logsumexp(a: &Array, axes: &[i32], keepdims: bool) -> Result<Array> {
    let axes = a.checking("logsumexp", || distinct_axes(axes, a.ndim()))?;
    let op = |a: &Array| ffi::ops::logsumexp_axes(a, &axes, keepdims);
    // The kernel for the last axis already adds up in `f32`.
    if *axes == [a.ndim() as i32 - 1] { op(a) } else { a.averaging(&op) }
}

fn softmax(a: &Array, axes: &[i32]) -> Result<Array> {
    let axes = a.checking("softmax", || distinct_axes(axes, a.ndim()))?;
    a.as_dtype(floating(a.dtype()), |a| {
        ffi::ops::softmax_axes(&*probe::scores(a, &axes)?, &axes, is_half(a.dtype()))
    })
}

fn argmax(a: &Array, axes: &[i32], keepdims: bool) -> Result<Array> {
    position("argmax", a, axes, keepdims, ffi::ops::argmax_axis)
}

fn argmin(a: &Array, axes: &[i32], keepdims: bool) -> Result<Array> {
    position("argmin", a, axes, keepdims, ffi::ops::argmin_axis)
}

fn position(
    operation: &str,
    a: &Array,
    axes: &[i32],
    keepdims: bool,
    op: fn(&Array, i32, bool) -> Result<Array>,
) -> Result<Array> {
    if let &[axis] = axes {
        return op(a, axis, keepdims);
    }
    a.checking(operation, || match distinct_axes(axes, a.ndim())?.len() {
        count if count == a.ndim() => Ok(()),
        _ => Err(invalid!("it takes one axis or all of them, not {axes:?}")),
    })?;
    let position = a.along(None, |flat, axis| op(flat, axis, false))?;
    if keepdims { position.reshape(&Dims::from_elem(1, a.ndim())[..]) } else { Ok(position) }
}
