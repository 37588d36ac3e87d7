//! Element-wise functions of one array.

use crate::array::Array;
use crate::error::Result;
use crate::ffi;
use crate::options::options;

macro_rules! unary_methods {
    ($($(#[$meta:meta])+ $name:ident;)+) => {$(
        $(#[$meta])+
        #[inline]
        pub fn $name(&self) -> Result<Array> {
            ffi::ops::$name(self)
        }
    )+};
}

pub(super) use unary_methods;

options! {
    /// The replacements that [`Array::nan_to_num`] makes.
    pub struct NanToNumOptions {
        /// What replaces NaN. The default is 0.
        nan: f32 = 0.0,
        /// What replaces positive infinity. The default is the dtype's largest finite value.
        posinf: f32,
        /// What replaces negative infinity. The default is the dtype's lowest finite value.
        neginf: f32,
    }
}

/// # Element-wise functions
///
/// Those whose results are not whole numbers turn integers into `Float32`.
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let x = Array::from_slice(&[-4, 9], 2)?;
/// assert_eq!(x.abs()?.sqrt()?.to_vec::<f32>()?, [2.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
impl Array {
    unary_methods! {
        /// The absolute value, or the magnitude of a complex number.
        abs;
        /// The array with each sign changed, as `-a` gives.
        negative;
        /// The array unchanged.
        positive;
        /// -1, 0 or 1 by the sign, or a complex number scaled to magnitude 1.
        sign;
        /// `x * x`.
        square;
        /// The square root.
        sqrt;
        /// `1 / sqrt(x)`.
        rsqrt;
        /// `1 / x`.
        reciprocal;
        /// `e` to the power of each element.
        exp;
        /// `exp(x) - 1`, accurate near zero.
        expm1;
        /// The natural logarithm.
        #[doc(alias = "ln")]
        log;
        /// The logarithm to base 2.
        log2;
        /// The logarithm to base 10.
        log10;
        /// `log(1 + x)`, accurate near zero.
        log1p;
        /// `1 / (1 + exp(-x))`.
        sigmoid;
        /// The error function.
        erf;
        /// The inverse of the error function.
        erfinv;
        /// The sine of an angle in radians.
        sin;
        /// The cosine of an angle in radians.
        cos;
        /// The tangent of an angle in radians.
        tan;
        /// The inverse sine, in radians.
        arcsin;
        /// The inverse cosine, in radians.
        arccos;
        /// The inverse tangent, in radians.
        arctan;
        /// The hyperbolic sine.
        sinh;
        /// The hyperbolic cosine.
        cosh;
        /// The hyperbolic tangent.
        tanh;
        /// The inverse hyperbolic sine.
        arcsinh;
        /// The inverse hyperbolic cosine.
        arccosh;
        /// The inverse hyperbolic tangent.
        arctanh;
        /// Radians converted to degrees.
        degrees;
        /// Degrees converted to radians.
        radians;
        /// Rounds down.
        floor;
        /// Rounds up.
        ceil;
        /// Rounds towards zero.
        trunc;
        /// The real part.
        real;
        /// The imaginary part, which is zero for a real array.
        imag;
        /// The complex conjugate.
        #[doc(alias = "conj")]
        conjugate;
    }

    /// Rounds to `decimals` places, with halves going to the even neighbour. A negative count
    /// rounds to tens, hundreds and so on.
    pub fn round(&self, decimals: i32) -> Result<Array> {
        // MLX's power of ten is an `f32`.
        if self.dtype() == crate::Dtype::Float64 && decimals != 0 {
            let scale = 10f64.powi(decimals);
            return (self * scale)?.round(0)? / scale;
        }
        // MLX would take integers through `f32`, and lose their low bits.
        let is_whole = !self.dtype().is_float() && !self.dtype().is_complex();
        ffi::ops::round(self, if is_whole { decimals.min(0) } else { decimals })
    }

    /// Replaces NaN and the infinities with finite numbers. `Float64` and `Complex64` need both
    /// infinities' replacements to be given.
    pub fn nan_to_num(&self, options: impl Into<NanToNumOptions>) -> Result<Array> {
        let NanToNumOptions { nan, posinf, neginf } = options.into();
        ffi::ops::nan_to_num(self, nan, posinf, neginf)
    }
}
