//! What counts as the right result, for the consumers that round or have several right answers too.

use std::rc::Rc;

use mlx_rs::{Array, Dtype, bf16, f16};

use super::arithmetic::{fold_lanes, largest_magnitude, map_lanes, order, require_exact_sum};
use super::node::{Node, Op, Reduce};
use super::tensor::{Tensor, decode, require};
use super::{arithmetic, model, print};

/// The inputs of `exp` are at most this large, which bounds its error.
pub const MAX_EXPONENT: i32 = 4;

pub enum Expected {
    Exact(Rc<Tensor>),
    /// Each element is within `absolute + relative * |value|`.
    Close {
        dtype: Dtype,
        shape: Vec<usize>,
        values: Vec<f64>,
        absolute: f64,
        relative: f64,
    },
    /// Sorting each side of `kth` gives `sorted`.
    Partitioned {
        sorted: Tensor,
        kth: usize,
        axis: usize,
    },
}

impl Expected {
    pub fn of(root: &Node) -> Option<Self> {
        let input = || model::evaluate(&root.inputs[0]);
        match root.op {
            Op::Reduce { kind: Reduce::Mean, ref axes, keepdims } => {
                mean(&*input()?, axes, keepdims)
            }
            Op::Reduce { kind: Reduce::Logsumexp, ref axes, keepdims } => {
                logsumexp(&*input()?, axes, keepdims)
            }
            Op::Softmax(ref axes) => softmax(&*input()?, axes),
            Op::Partition { kth, axis } => {
                let sorted = arithmetic::apply(&Op::Sort(axis), &[input()?])?;
                (kth < sorted.shape[axis]).then_some(Self::Partitioned { sorted, kth, axis })
            }
            _ => model::evaluate(root).map(Self::Exact),
        }
    }

    pub fn compare(&self, result: &Array) -> Result<(), String> {
        let shape = result.shape().iter().map(|&length| length as usize).collect();
        let bytes = result.to_bytes().map_err(|error| error.to_string())?;
        let found = Tensor::from_bytes(result.dtype(), shape, &bytes);
        match *self {
            Self::Exact(ref wanted) => compare_exactly(&found, wanted),
            Self::Close { dtype, ref shape, ref values, absolute, relative } => {
                compare_types(&found, dtype, shape)?;
                let error = |at: usize| (decode(dtype, found.bits[at]) - values[at]).abs();
                let is_right = |at: usize| error(at) <= absolute + relative * values[at].abs();
                compare_elements(&found, is_right, || values.clone())
            }
            Self::Partitioned { ref sorted, kth, axis } => {
                compare_types(&found, sorted.dtype, &sorted.shape)?;
                let settled = map_lanes(&found, &[axis], |lane| {
                    lane[..kth].sort_by(order);
                    lane[kth + 1..].sort_by(order);
                    Some(())
                });
                let (settled, sorted) = (settled.unwrap_or_default(), sorted.values());
                compare_elements(&found, |at| settled.get(at) == sorted.get(at), || sorted.clone())
            }
        }
    }
}

fn compare_exactly(found: &Tensor, wanted: &Tensor) -> Result<(), String> {
    compare_types(found, wanted.dtype, &wanted.shape)?;
    // The sign of a zero depends on the order of a sum.
    let is_zero = |bits| decode(wanted.dtype, bits) == 0.0;
    let is_right = |at: usize| {
        let (a, b) = (found.bits[at], wanted.bits[at]);
        a == b || is_zero(a) && is_zero(b)
    };
    compare_elements(found, is_right, || wanted.values())
}

fn compare_types(found: &Tensor, dtype: Dtype, shape: &[usize]) -> Result<(), String> {
    if found.dtype == dtype && found.shape == shape {
        return Ok(());
    }
    Err(format!("gave {}{:?}, not {dtype}{shape:?}", found.dtype, found.shape))
}

fn compare_elements(
    found: &Tensor,
    is_right: impl Fn(usize) -> bool,
    wanted: impl Fn() -> Vec<f64>,
) -> Result<(), String> {
    let count = found.bits.len();
    let Some(first) = (0..count).find(|&at| !is_right(at)) else { return Ok(()) };
    let wrong = (first..count).filter(|&at| !is_right(at)).count();
    let from = if count > print::MAX_VALUES { first } else { 0 };
    let [found, wanted] = [found.values(), wanted()].map(|values| print::values(&values[from..]));
    Err(format!("{wrong} of {count} are wrong. From element {from} it gave {found}, not {wanted}"))
}

pub fn floating(dtype: Dtype) -> Dtype {
    if dtype.is_float() { dtype } else { Dtype::Float32 }
}

fn epsilon(dtype: Dtype) -> f64 {
    match dtype {
        Dtype::Float64 => f64::EPSILON,
        Dtype::Float16 => f16::EPSILON.into(),
        Dtype::Bfloat16 => bf16::EPSILON.into(),
        _ => f32::EPSILON.into(),
    }
}

/// The relative error of a sum of exponentials along `axes`, in any order and in `f32` or better,
/// that is then rounded to `dtype`.
fn exponential_error(x: &Tensor, axes: &[usize], dtype: Dtype) -> Option<f64> {
    require(largest_magnitude(&x.exact_values()?) <= MAX_EXPONENT.into())?;
    let terms = axes.iter().map(|&axis| x.length(axis)).product::<Option<usize>>()? as f64;
    Some((terms + 64.0) * epsilon(dtype).min(f32::EPSILON.into()) + 2.0 * epsilon(dtype))
}

/// Below the smallest normal `f16` the error is absolute.
fn underflow(dtype: Dtype) -> f64 {
    if dtype == Dtype::Float16 { f16::MIN_POSITIVE_SUBNORMAL.into() } else { 0.0 }
}

fn sum_of_exponentials(lane: &[f64]) -> f64 {
    lane.iter().map(|x| x.exp()).sum()
}

fn mean(x: &Tensor, axes: &[usize], keepdims: bool) -> Option<Expected> {
    let dtype = floating(x.dtype);
    let (shape, values) = fold_lanes(x, axes, keepdims, |lane| {
        require_exact_sum(lane, dtype).map(|()| lane.iter().sum::<f64>() / lane.len() as f64)
    })?;
    let (absolute, relative) = (underflow(dtype), 2.0 * epsilon(dtype));
    Some(Expected::Close { dtype, shape, values, absolute, relative })
}

fn logsumexp(x: &Tensor, axes: &[usize], keepdims: bool) -> Option<Expected> {
    let dtype = floating(x.dtype);
    let (shape, values) = fold_lanes(x, axes, keepdims, |x| Some(sum_of_exponentials(x).ln()))?;
    // The logarithm turns a relative error into an absolute one.
    let (absolute, relative) = (exponential_error(x, axes, dtype)?, 4.0 * epsilon(dtype));
    Some(Expected::Close { dtype, shape, values, absolute, relative })
}

fn softmax(x: &Tensor, axes: &[usize]) -> Option<Expected> {
    let dtype = floating(x.dtype);
    let values = map_lanes(x, axes, |lane| {
        let total = sum_of_exponentials(lane);
        lane.iter_mut().for_each(|x| *x = x.exp() / total);
        Some(())
    })?;
    let (absolute, relative) = (underflow(dtype), exponential_error(x, axes, dtype)?);
    Some(Expected::Close { dtype, shape: x.shape.clone(), values, absolute, relative })
}
