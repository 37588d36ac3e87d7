//! The activations that a port may take for one another.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use crate::array::Array;
use crate::error::Result;
use crate::probe;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Curve {
    Gelu,
    GeluApprox,
    GeluFastApprox,
    Silu,
    Relu,
    Relu2,
    Relu6,
    Mish,
    Hardswish,
}

impl Curve {
    /// The commonest first.
    pub const ALL: [Self; 9] = [
        Self::Gelu,
        Self::GeluApprox,
        Self::Silu,
        Self::Relu,
        Self::GeluFastApprox,
        Self::Relu2,
        Self::Relu6,
        Self::Mish,
        Self::Hardswish,
    ];

    /// The name of the function in `nn`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gelu => "gelu",
            Self::GeluApprox => "gelu_approx",
            Self::GeluFastApprox => "gelu_fast_approx",
            Self::Silu => "silu",
            Self::Relu => "relu",
            Self::Relu2 => "relu2",
            Self::Relu6 => "relu6",
            Self::Mish => "mish",
            Self::Hardswish => "hardswish",
        }
    }

    /// Applies this curve, or the one that a check of a port tries in its place.
    #[inline]
    pub fn probed(self, x: &Array) -> Result<Array> {
        probe::activation(self).apply(x)
    }

    pub fn apply(self, x: &Array) -> Result<Array> {
        match self {
            // With `x` as a bare factor, a gradient has one array fewer to keep.
            Self::Gelu => x * (((x * FRAC_1_SQRT_2)?.erf()? * 0.5)? + 0.5),
            Self::GeluApprox => {
                let slope = FRAC_2_PI.sqrt();
                // The tanh is 1 long before this, and a square that overflowed would make the
                // gradient NaN.
                let square = x.square()?.minimum(100)?;
                let inner = (x * ((square * (0.044715 * slope))? + slope))?;
                x * ((inner.tanh()? * 0.5)? + 0.5)
            }
            Self::GeluFastApprox => x * (x * 1.702)?.sigmoid(),
            Self::Silu => x * x.sigmoid(),
            Self::Relu => x.maximum(0),
            Self::Relu2 => x.maximum(0)?.square(),
            Self::Relu6 => x.clip(0, 6),
            Self::Mish => x * x.logaddexp(0)?.tanh(),
            Self::Hardswish => x * ((x + 3)?.clip(0, 6)? / 6.0),
        }
    }
}
