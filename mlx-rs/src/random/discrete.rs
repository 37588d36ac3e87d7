//! Distributions over integers, classes and orders.

use std::ops::RangeInclusive;

use super::options::{
    BernoulliOptions, CategoricalOptions, Parameter, PermutationOptions, RandomOptions, Value,
    checked_shape, key_or_next,
};
use crate::array::{Array, Dims, IntoShape, normalize_axis};
use crate::dtype::Dtype;
use crate::error::{Result, ensure, invalid};
use crate::ffi::random as ffi;

/// Draws random bits as `u8`, `u16` or, by default, `u32`.
pub fn bits<'a>(shape: impl IntoShape, options: impl Into<RandomOptions<'a>>) -> Result<Array> {
    let RandomOptions { key, dtype } = options.into();
    let dtype = dtype.unwrap_or(Dtype::Uint32);
    let is_supported = matches!(dtype, Dtype::Uint8 | Dtype::Uint16 | Dtype::Uint32);
    ensure!(is_supported, "bits: the dtype must be uint8, uint16 or uint32, not {dtype}");
    ffi::bits(&checked_shape(shape)?, dtype.size() as i32, &*key_or_next(key)?)
}

/// Draws integers from `low` up to but not including `high`, by default as `i32`.
///
/// MLX draws through `f32`, so it skips some integers beyond ±2²⁴. [`bits`] does not.
pub fn randint<'a>(
    low: impl Into<Parameter<'a>>,
    high: impl Into<Parameter<'a>>,
    shape: impl IntoShape,
    options: impl Into<RandomOptions<'a>>,
) -> Result<Array> {
    let (RandomOptions { key, dtype }, low, high) = (options.into(), low.into(), high.into());
    let dtype = dtype.unwrap_or(Dtype::Int32);
    let held = integers_of(dtype).ok_or_else(|| invalid!("randint: {dtype} is not an integer"))?;
    if let (Value::Integer(low), Value::Integer(high)) = (low.0, high.0) {
        ensure!(low < high, "randint: the range {low}..{high} is empty");
        let fits = held.contains(&low.into()) && held.contains(&(high - 1).into());
        ensure!(fits, "randint: the range {low}..{high} does not fit {dtype}");
    }
    let (low, high) = (low.to_array()?, high.to_array()?);
    ffi::randint(&low, &high, &checked_shape(shape)?, dtype, &*key_or_next(key)?)
}

fn integers_of(dtype: Dtype) -> Option<RangeInclusive<i128>> {
    let count = 1i128 << (8 * dtype.size());
    match dtype {
        Dtype::Bool => Some(0..=1),
        _ if dtype.is_signed_integer() => Some(-count / 2..=count / 2 - 1),
        _ => dtype.is_unsigned_integer().then_some(0..=count - 1),
    }
}

/// Draws booleans that are true with probability `p`.
pub fn bernoulli<'a>(
    p: impl Into<Parameter<'a>>,
    shape: impl IntoShape,
    options: impl Into<BernoulliOptions<'a>>,
) -> Result<Array> {
    let (p, shape) = (p.into().to_array()?, checked_shape(shape)?);
    ffi::bernoulli(&p, &shape, &*key_or_next(options.into().key)?)
}

/// Draws class numbers, as `u32`, with the probabilities that the softmax of `logits` gives.
///
/// By default there is one for each distribution, so the result lacks the axis of the classes.
pub fn categorical<'a>(
    logits: &Array,
    options: impl Into<CategoricalOptions<'a>>,
) -> Result<Array> {
    let CategoricalOptions { key, axis, num_samples, shape } = options.into();
    let mut others = Dims::from(logits.shape());
    let position = logits.check_axis("categorical", axis)?;
    ensure!(others.remove(position) > 0, "categorical: {} has no classes", logits.summary());
    match (num_samples, shape) {
        (Some(_), Some(_)) => Err(invalid!("categorical: give num_samples or shape, not both")),
        (Some(count), None) => {
            ensure!(count >= 0, "categorical: cannot draw {count} samples");
            ffi::categorical_num_samples(logits, axis, count, &*key_or_next(key)?)
        }
        (None, shape) => {
            let shape = checked_shape(shape.unwrap_or(&others))?;
            ffi::categorical(logits, axis, &shape, &*key_or_next(key)?)
        }
    }
}

/// What [`permutation`] shuffles: an array, or a count `n` that stands for the `u32` in `0..n`.
#[derive(Clone, Copy, Debug)]
pub struct Population<'a>(Members<'a>);

#[derive(Clone, Copy, Debug)]
enum Members<'a> {
    Count(i128),
    Array(&'a Array),
}

impl From<i32> for Population<'_> {
    fn from(count: i32) -> Self {
        Self(Members::Count(count.into()))
    }
}

impl From<usize> for Population<'_> {
    fn from(count: usize) -> Self {
        Self(Members::Count(count as i128))
    }
}

impl<'a> From<&'a Array> for Population<'a> {
    fn from(array: &'a Array) -> Self {
        Self(Members::Array(array))
    }
}

/// Shuffles an array along one axis, or the numbers below a count.
#[doc(alias = "shuffle")]
pub fn permutation<'a>(
    x: impl Into<Population<'a>>,
    options: impl Into<PermutationOptions<'a>>,
) -> Result<Array> {
    let PermutationOptions { key, axis } = options.into();
    match x.into().0 {
        Members::Count(count) => {
            normalize_axis(axis, 1)
                .map_err(|error| error.context(format_args!("permutation of uint32[{count}]")))?;
            let length = (i32::try_from(count).ok().filter(|&length| length >= 0))
                .ok_or_else(|| invalid!("permutation: {count} is not the length of an axis"))?;
            ffi::permutation_arange(length, &*key_or_next(key)?)
        }
        Members::Array(x) => {
            x.check_axis("permutation", axis)?;
            let key = key_or_next(key)?;
            if x.size() == 0 { Ok(x.clone()) } else { ffi::permutation(x, axis, &key) }
        }
    }
}
