//! Checks and steps that several layers share.

use crate::error::{Result, ensure};
use crate::ops::support::channels_last_advice;
use crate::{Array, Dtype, ffi, probe, random};

/// `x` as `float32` if it has half precision, for sums that would lose too much there.
pub(crate) fn widen(x: &Array) -> Result<Array> {
    let is_half = matches!(x.dtype(), Dtype::Float16 | Dtype::Bfloat16);
    if is_half { x.astype(Dtype::Float32) } else { Ok(x.clone()) }
}

/// The dtype of a fractional result computed from `x`.
pub(super) fn float_dtype(x: &Array) -> Dtype {
    if x.dtype().is_float() || x.dtype().is_complex() { x.dtype() } else { Dtype::Float32 }
}

pub(super) fn check_sizes(layer: &str, sizes: &[i32]) -> Result<()> {
    ensure!(sizes.iter().all(|&size| size > 0), "{layer}: the sizes {sizes:?} must be positive");
    Ok(())
}

/// Keeps broadcasting from hiding an input of the wrong width.
pub(super) fn check_features(layer: &str, x: &Array, features: i32) -> Result<()> {
    let fits = x.shape().last() == Some(&features);
    ensure!(
        fits,
        "{layer}: the last axis of {} must have length {features}{}",
        x.summary(),
        channels_last_advice(x, features.into())
    );
    Ok(())
}

pub(super) fn check_shape(function: &str, name: &str, x: &Array, shape: &[i32]) -> Result<()> {
    ensure!(x.shape() == shape, "{function}: {name} must be {shape:?}, not {}", x.summary());
    Ok(())
}

/// The product of some lengths, as a length.
pub(super) fn product(lengths: &[i32]) -> Result<i32> {
    let product = lengths.iter().try_fold(1i32, |product, &length| product.checked_mul(length));
    product.ok_or_else(|| crate::error::invalid!("the product of {lengths:?} is too large an axis"))
}

/// Uniform values within `1 / sqrt(fan_in)` of zero, with which most layers start.
pub(super) fn initial(shape: &[i32], fan_in: impl Into<f64>) -> Result<Array> {
    let bound = fan_in.into().sqrt().recip();
    random::uniform(-bound, bound, shape, ())
}

/// `x` times the transpose of `weight`, plus `bias`.
pub(super) fn affine(x: &Array, weight: &Array, bias: Option<&Array>) -> Result<Array> {
    // The public products would probe the weight again, in its transposed form.
    let weight = probe::weight(weight).swapaxes(-1, -2)?;
    match bias {
        Some(bias) => ffi::ops::addmm(bias, x, &weight, 1.0, 1.0),
        None => ffi::ops::matmul(x, &weight),
    }
}

pub(super) fn add_bias(x: Array, bias: Option<&Array>) -> Result<Array> {
    match bias {
        Some(bias) => x + bias,
        None => Ok(x),
    }
}

/// The path of the part `name` of the layer at `layer`.
pub(super) fn join(layer: &str, name: &str) -> String {
    if layer.is_empty() { name.to_owned() } else { format!("{layer}.{name}") }
}

/// Defines options whose settings before the semicolon are each a [`PerAxis`](crate::ops::PerAxis).
macro_rules! spatial_options {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$doc:meta])* $field:ident $(= $default:literal)?),+; $($other:tt)*
    }) => {
        $crate::options::options! {
            $(#[$meta])*
            #[derive(Hash)]
            pub struct $name {
                $($field(manual): $crate::ops::PerAxis $(= $default.into())?,)+
                $($other)*
            }
        }

        impl $name {$(
            $(#[$doc])*
            // A setting with no default is stored in an `Option`.
            #[allow(clippy::useless_conversion)]
            pub fn $field(self, $field: impl Into<$crate::ops::PerAxis>) -> Self {
                let value: $crate::ops::PerAxis = $field.into();
                Self { $field: value.into(), ..self }
            }
        )+}
    };
}

pub(super) use spatial_options;
