//! Running totals and differences.

use super::axes::Axis;
use super::logic::select;
use super::promote::floating;
use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::ffi;
use crate::options::options;

options! {
    /// Options of [`Array::cumsum`] and the other running totals.
    pub struct ScanOptions {
        /// Whether to run from the end of the axis. The default is from its start.
        reverse: bool = false,
        /// Whether a total includes the element at its own position, as it does by default.
        inclusive: bool = true,
        /// What the elements are converted to first. The default is to leave them.
        dtype: Dtype,
    }
}

type Scan = fn(&Array, i32, bool, bool) -> Result<Array>;

macro_rules! scans {
    ($($(#[$meta:meta])+ $name:ident = $op:path;)+) => {$(
        $(#[$meta])+
        pub fn $name(&self, axis: impl Axis, options: impl Into<ScanOptions>) -> Result<Array> {
            let axis = axis.chosen()?;
            self.check_axes(stringify!($name), axis.as_slice())?;
            self.scan(axis, options.into(), $op)
        }
    )+};
}

/// # Running totals
///
/// ```
/// use mlx_rs::ops::ScanOptions;
/// use mlx_rs::prelude::*;
///
/// let lengths = Array::from_slice(&[3, 1, 4], 3)?;
/// assert_eq!(lengths.cumsum(0, ())?.to_vec::<i32>()?, [3, 4, 8]);
/// let offsets = lengths.cumsum(0, ScanOptions::new().inclusive(false))?;
/// assert_eq!(offsets.to_vec::<i32>()?, [0, 3, 4]);
/// # Ok::<(), Error>(())
/// ```
impl Array {
    scans! {
        /// The running sum. On the CPU, half precision is added up in `f32`.
        cumsum = cumsum;
        /// The running product.
        cumprod = cumprod;
        /// The largest element so far.
        cummax = cummax;
        /// The smallest element so far.
        cummin = cummin;
        /// The running [`logsumexp`](Self::logsumexp).
        logcumsumexp = logcumsumexp;
    }

    /// Each element minus the one before it on `axis`, repeated `order` times.
    pub fn diff(&self, order: i32, axis: i32) -> Result<Array> {
        // MLX adds nodes for every round, even once the axis is empty.
        const MAX_ORDER: i32 = 1 << 16;
        let length = self.axis_length("diff", axis)?;
        let order = order.min(length);
        ensure!(order <= MAX_ORDER, "diff: the order {order} is over the limit of {MAX_ORDER}");
        ffi::ops::diff(self, order, axis)
    }

    fn scan(&self, axis: Option<i32>, options: ScanOptions, op: Scan) -> Result<Array> {
        let ScanOptions { reverse, inclusive, dtype } = options;
        self.as_dtype(dtype.unwrap_or(self.dtype()), |a| {
            a.along(axis, |a, axis| op(a, axis, reverse, inclusive))
        })
    }
}

fn cumsum(a: &Array, axis: i32, reverse: bool, inclusive: bool) -> Result<Array> {
    a.accumulating(|a| ffi::ops::cumsum_axis(a, axis, reverse, inclusive, None))
}

fn cumprod(a: &Array, axis: i32, reverse: bool, inclusive: bool) -> Result<Array> {
    a.accumulating(|a| ffi::ops::cumprod_axis(a, axis, reverse, inclusive, None))
}

fn cummax(a: &Array, axis: i32, reverse: bool, inclusive: bool) -> Result<Array> {
    running_extreme(a, f64::NEG_INFINITY, &|a| ffi::ops::cummax_axis(a, axis, reverse, inclusive))
}

fn cummin(a: &Array, axis: i32, reverse: bool, inclusive: bool) -> Result<Array> {
    running_extreme(a, f64::INFINITY, &|a| ffi::ops::cummin_axis(a, axis, reverse, inclusive))
}

/// MLX's gradient looks for the element that equals each result, and writes outside the array when
/// that is NaN. So it is only shown an array without NaN.
fn running_extreme(a: &Array, neutral: f64, op: &dyn Fn(&Array) -> Result<Array>) -> Result<Array> {
    // The CPU's half-precision kernels drop NaN.
    let scan = |a: &Array| a.accumulating(op);
    if floating(a.dtype()) != a.dtype() || !ffi::tracing::is_traced([a])? {
        return scan(a);
    }
    ensure!(a.dtype().is_float(), "a transform cannot take the running extreme of {}", a.summary());
    let values = scan(a)?.stop_gradient()?;
    select(&values.isnan()?, &values, scan(&select(&a.isnan()?, neutral, a)?))
}

fn logcumsumexp(a: &Array, axis: i32, reverse: bool, inclusive: bool) -> Result<Array> {
    a.as_dtype(floating(a.dtype()), |a| {
        a.accumulating(|a| ffi::ops::logcumsumexp_axis(a, axis, reverse, inclusive))
    })
}
