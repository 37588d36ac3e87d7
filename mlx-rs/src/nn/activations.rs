//! Activations and gated units. Each keeps the dtype of a floating-point input.

use super::module::modules;
use super::support::{check_sizes, float_dtype, widen};
use crate::error::Result;
use crate::ops::curve::Curve;
use crate::ops::{self, keepdims, select};
use crate::{Array, Dtype, Tree};

/// `max(x, 0)`
pub fn relu(x: &Array) -> Result<Array> {
    Curve::Relu.probed(x)
}

/// `max(x, 0)²`
pub fn relu2(x: &Array) -> Result<Array> {
    Curve::Relu2.probed(x)
}

/// `x` clipped to between 0 and 6.
pub fn relu6(x: &Array) -> Result<Array> {
    Curve::Relu6.probed(x)
}

/// `x` where it is positive, and `negative_slope · x` elsewhere. The usual slope is 0.01.
pub fn leaky_relu(x: &Array, negative_slope: f64) -> Result<Array> {
    select(&x.greater(0)?, x, x * negative_slope)
}

/// [`leaky_relu`] with an array of slopes that broadcasts to `x`.
pub fn prelu(x: &Array, slopes: &Array) -> Result<Array> {
    select(&x.greater(0)?, x, x * slopes.astype(float_dtype(x)))
}

/// `x` where it is positive, and `alpha · (eˣ - 1)` elsewhere. The usual `alpha` is 1.
pub fn elu(x: &Array, alpha: f64) -> Result<Array> {
    saturating_below_zero(x, |negative| negative.expm1()? * alpha)
}

/// `x` where it is positive, and `alpha · (exp(x / alpha) - 1)` elsewhere. The usual `alpha` is 1.
pub fn celu(x: &Array, alpha: f64) -> Result<Array> {
    saturating_below_zero(x, |negative| (negative / alpha)?.expm1()? * alpha)
}

/// The self-normalizing multiple of [`elu`] (Klambauer et al., 2017).
pub fn selu(x: &Array) -> Result<Array> {
    elu(x, 1.673_263_242_354_377_2)? * 1.050_700_987_355_480_5
}

fn saturating_below_zero(x: &Array, curve: impl FnOnce(Array) -> Result<Array>) -> Result<Array> {
    let is_positive = x.greater(0)?;
    // An exponential that overflowed would make the gradient NaN even where it is not selected.
    select(&is_positive, x, curve(select(&is_positive, 0, x)?))
}

/// `x · sigmoid(x)`
#[doc(alias = "swish")]
pub fn silu(x: &Array) -> Result<Array> {
    Curve::Silu.probed(x)
}

/// `x · Φ(x)`, where `Φ` is the normal distribution function.
pub fn gelu(x: &Array) -> Result<Array> {
    Curve::Gelu.probed(x)
}

/// [`gelu`] approximated with `tanh`, to within 0.0005.
#[doc(alias = "gelu_tanh", alias = "gelu_new")]
pub fn gelu_approx(x: &Array) -> Result<Array> {
    Curve::GeluApprox.probed(x)
}

/// [`gelu`] approximated as `x · sigmoid(1.702 x)`, to within 0.021.
#[doc(alias = "quick_gelu")]
pub fn gelu_fast_approx(x: &Array) -> Result<Array> {
    Curve::GeluFastApprox.probed(x)
}

/// `log(1 + eˣ)`
pub fn softplus(x: &Array) -> Result<Array> {
    x.logaddexp(0)
}

/// `x / (1 + |x|)`
pub fn softsign(x: &Array) -> Result<Array> {
    x / (x.abs()? + 1)
}

/// `log(sigmoid(x))`, accurate far below zero too.
pub fn log_sigmoid(x: &Array) -> Result<Array> {
    softplus(&(-x)?)?.negative()
}

/// `x · tanh(softplus(x))`
pub fn mish(x: &Array) -> Result<Array> {
    Curve::Mish.probed(x)
}

/// `x · relu6(x + 3) / 6`
pub fn hardswish(x: &Array) -> Result<Array> {
    Curve::Hardswish.probed(x)
}

/// `x` clipped to between `min` and `max`, which are usually -1 and 1.
pub fn hard_tanh(x: &Array, min: f64, max: f64) -> Result<Array> {
    x.clip(min, max)
}

/// `x` moved towards zero by `lambda`, stopping there. The usual `lambda` is 0.5.
pub fn softshrink(x: &Array, lambda: f64) -> Result<Array> {
    x - x.clip(-lambda, lambda)
}

/// `x`, but zero where it is within `lambda` of zero. The usual `lambda` is 0.5.
pub fn hard_shrink(x: &Array, lambda: f64) -> Result<Array> {
    select(&x.abs()?.less_equal(lambda)?, 0, x)
}

/// One where `x` reaches `threshold`, and zero elsewhere.
pub fn step(x: &Array, threshold: f64) -> Result<Array> {
    x.greater_equal(threshold)?.astype(x.dtype())
}

/// The logarithm of [`Array::softmax`], computed in at least `float32`.
pub fn log_softmax(x: &Array, axis: i32) -> Result<Array> {
    x.check_axis("log_softmax", axis)?;
    let wide = widen(x)?;
    // Without the shift, large logits would round away the logarithm of the sum.
    let shifted = (&wide - wide.max(keepdims(axis))?.stop_gradient())?;
    (&shifted - shifted.logsumexp(keepdims(axis)))?.astype(float_dtype(x))
}

/// The softmax of `-x`.
pub fn softmin(x: &Array, axis: i32) -> Result<Array> {
    x.check_axis("softmin", axis)?;
    (-x)?.softmax(axis)
}

/// The first half of `axis` times the sigmoid of its second half.
pub fn glu(x: &Array, axis: i32) -> Result<Array> {
    x.check_axis("glu", axis)?;
    let halves = x.split(2, axis)?;
    &halves[0] * halves[1].sigmoid()
}

/// `silu(gate) · up`
pub fn swiglu(gate: &Array, up: &Array) -> Result<Array> {
    silu(gate)? * up
}

/// `gelu(gate) · up`
pub fn geglu(gate: &Array, up: &Array) -> Result<Array> {
    gelu(gate)? * up
}

/// `gelu_approx(gate) · up`
pub fn geglu_approx(gate: &Array, up: &Array) -> Result<Array> {
    gelu_approx(gate)? * up
}

/// `gelu_fast_approx(gate) · up`
pub fn geglu_fast_approx(gate: &Array, up: &Array) -> Result<Array> {
    gelu_fast_approx(gate)? * up
}

/// `relu(gate) · up`
pub fn reglu(gate: &Array, up: &Array) -> Result<Array> {
    relu(gate)? * up
}

macro_rules! activations {
    ($(
        $variant:ident $({ $($field:ident: $type:ty),+ })? => $function:path,
    )+) => {
        /// An activation as a value: a layer with no parameters, or a setting of a larger one.
        #[derive(Clone, Copy, Debug, PartialEq, Tree)]
        #[non_exhaustive]
        pub enum Activation {
            /// Returns its input.
            Identity,
            $(
                #[doc = concat!("[`", stringify!($function), "`]")]
                $variant $({ $(#[doc = "As in the function."] $field: $type),+ })?,
            )+
        }

        impl Activation {
            /// Applies the activation.
            pub fn forward(&self, x: &Array) -> Result<Array> {
                match *self {
                    Self::Identity => Ok(x.clone()),
                    $(Self::$variant $({ $($field),+ })? => $function(x $($(, $field)+)?),)+
                }
            }
        }
    };
}

activations! {
    Celu { alpha: f64 } => celu,
    Elu { alpha: f64 } => elu,
    Gelu => gelu,
    GeluApprox => gelu_approx,
    GeluFastApprox => gelu_fast_approx,
    Glu { axis: i32 } => glu,
    HardShrink { lambda: f64 } => hard_shrink,
    HardTanh { min: f64, max: f64 } => hard_tanh,
    Hardswish => hardswish,
    LeakyRelu { negative_slope: f64 } => leaky_relu,
    LogSigmoid => log_sigmoid,
    LogSoftmax { axis: i32 } => log_softmax,
    Mish => mish,
    Relu => relu,
    Relu2 => relu2,
    Relu6 => relu6,
    Selu => selu,
    Sigmoid => Array::sigmoid,
    Silu => silu,
    Softmax { axis: i32 } => Array::softmax,
    Softmin { axis: i32 } => softmin,
    Softplus => softplus,
    Softshrink { lambda: f64 } => softshrink,
    Softsign => softsign,
    Step { threshold: f64 } => step,
    Tanh => Array::tanh,
}

/// [`prelu`] with learned slopes, in the parameter `weight`.
#[derive(Clone, Debug, Tree)]
#[doc(alias = "PReLU")]
pub struct Prelu {
    weight: Array,
}

impl Prelu {
    /// One slope, or one for each channel, starting at `slope`. The usual start is 0.25.
    pub fn new(count: i32, slope: f64) -> Result<Self> {
        check_sizes("Prelu", &[count])?;
        Ok(Self { weight: ops::full(count, slope, Dtype::Float32)? })
    }

    /// Applies the layer.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        prelu(x, &self.weight)
    }
}

modules!(Activation; Prelu);
