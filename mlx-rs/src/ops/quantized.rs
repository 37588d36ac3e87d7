//! Quantizing weights, and multiplying by them.

use super::logic::select;
use super::products::{GatherMmOptions, gather_mm, matrix_indices};
use super::promote::promote;
use super::quantization::{Quantization, QuantizationMode, check_float};
use super::support::with_rank;
use crate::array::Array;
use crate::cuda;
use crate::dtype::Dtype;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::ffi::ops as ffi;
use crate::options::options;

/// [`options!`] with a `quantization`, from which or from whose mode the struct also converts.
macro_rules! quantized_options {
    ($(#[$meta:meta])* $name:ident $(<$lifetime:lifetime>)? { $($fields:tt)* }) => {
        options! {
            $(#[$meta])*
            /// A [`Quantization`] or a [`QuantizationMode`] converts to this.
            pub struct $name $(<$lifetime>)? {
                /// The format of the weight. The default is affine, at 4 bits in groups of 64.
                quantization: Quantization = Quantization::default(),
                $($fields)*
            }
        }

        impl $(<$lifetime>)? From<Quantization> for $name $(<$lifetime>)? {
            fn from(quantization: Quantization) -> Self {
                Self::new().quantization(quantization)
            }
        }

        impl $(<$lifetime>)? From<QuantizationMode> for $name $(<$lifetime>)? {
            fn from(mode: QuantizationMode) -> Self {
                Self::new().quantization(mode.into())
            }
        }
    };
}

quantized_options! {
    /// Options of [`quantize`].
    QuantizeOptions<'a> {
        /// For nvfp4, the largest magnitude in the whole weight, as one `f32`.
        global_scale: &'a Array,
    }
}

quantized_options! {
    /// Options of [`dequantize`].
    DequantizeOptions<'a> {
        /// For nvfp4, the scale that was given to [`quantize`].
        global_scale: &'a Array,
        /// The type of the result. The default is that of affine scales, and otherwise `bf16`.
        dtype: Dtype,
    }
}

quantized_options! {
    /// Options of [`quantized_matmul`].
    QuantizedMatmulOptions {
        /// Multiplies by the weight's transpose, as a linear layer does. The default is true.
        transpose: bool = true,
    }
}

quantized_options! {
    /// Options of [`gather_qmm`].
    GatherQmmOptions<'a> {
        /// Multiplies by each weight's transpose, as a linear layer does. The default is true.
        transpose: bool = true,
        /// Which matrices of `x` to use. The default is each in its place.
        lhs_indices: &'a Array,
        /// Which matrices of the weight to use. The default is each in its place.
        rhs_indices: &'a Array,
        /// Says that the one array of indices given is in ascending order, which is faster on a
        /// GPU. If it is not, the values may be wrong.
        sorted_indices: bool = false,
    }
}

/// Quantizes the rows of `w`, and returns the packed weight, its scales and, for the affine mode,
/// its biases. The length of a row must be a multiple of the group size.
///
/// ```
/// use mlx_rs::ops::{self, Quantization};
/// use mlx_rs::random;
///
/// let format = Quantization::affine(32, 8)?;
/// let (packed, scales, biases) = ops::quantize(&random::normal([16, 64], ())?, format)?;
/// assert_eq!((packed.shape(), scales.shape()), (&[16, 16][..], &[16, 2][..]));
///
/// let x = random::normal([3, 64], ())?;
/// let y = ops::quantized_matmul(&x, &packed, &scales, biases.as_ref(), format)?;
/// assert_eq!(y.shape(), [3, 16]);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub fn quantize<'a>(
    w: &Array,
    options: impl Into<QuantizeOptions<'a>>,
) -> Result<(Array, Array, Option<Array>)> {
    let QuantizeOptions { quantization, global_scale } = options.into();
    quantization.check_dense("quantize", w)?;
    let (group_size, bits, mode) = quantization.arguments();
    if w.size() == 0 {
        return quantize_nothing(w, quantization);
    }
    let global_scale = global_scale.map(|scale| ffi::reshape(scale, &[])).transpose()?;
    let mut parts = ffi::quantize(w, group_size, bits, mode, global_scale.as_ref())?.into_iter();
    let missing = || Error::new(ErrorKind::Backend, "quantize: MLX returned too few arrays");
    Ok((parts.next().ok_or_else(missing)?, parts.next().ok_or_else(missing)?, parts.next()))
}

fn quantize_nothing(w: &Array, format: Quantization) -> Result<(Array, Array, Option<Array>)> {
    let with_columns = |resize: &dyn Fn(i32) -> i32, dtype| {
        let mut shape = w.shape().to_vec();
        shape[w.ndim() - 1] = resize(w.dim(-1)?);
        ffi::zeros(&shape, dtype)
    };
    let is_affine = format.mode() == QuantizationMode::Affine;
    let packed = with_columns(&|columns| columns * format.bits() / 32, Dtype::Uint32)?;
    let scale_dtype = if is_affine { w.dtype() } else { Dtype::Uint8 };
    let scales = with_columns(&|columns| columns / format.group_size(), scale_dtype)?;
    Ok((packed, scales.clone(), is_affine.then_some(scales)))
}

/// The weight that the results of [`quantize`] stand for.
pub fn dequantize<'a>(
    packed: &Array,
    scales: &Array,
    biases: impl Into<Option<&'a Array>>,
    options: impl Into<DequantizeOptions<'a>>,
) -> Result<Array> {
    let (DequantizeOptions { quantization, global_scale, dtype }, biases) =
        (options.into(), biases.into());
    let shape = quantization.dense_shape("dequantize", packed, scales, biases)?;
    if let Some(biases) = biases {
        // A GPU reads both as the type of the scales.
        let (a, b) = (scales.dtype(), biases.dtype());
        ensure!(a == b, "dequantize: the scales are {a} and the biases {b}");
    }
    let dtype = dtype.unwrap_or(biases.map_or(Dtype::Bfloat16, Array::dtype));
    ensure!(dtype.is_float(), "dequantize: {dtype} is not a floating-point type");
    if packed.size() == 0 {
        return ffi::zeros(&shape, dtype);
    }
    let (group_size, bits, mode) = quantization.arguments();
    let scale = global_scale.map(|scale| ffi::reshape(scale, &[])).transpose()?;
    let decoded = Some(without_f64(dtype));
    let dense =
        ffi::dequantize(packed, scales, biases, group_size, bits, mode, scale.as_ref(), decoded)?;
    ffi::astype(&dense, dtype)
}

/// Multiplies `x` by a quantized weight, or by default its transpose, without expanding it.
///
/// Leading axes broadcast as in [`Array::matmul`].
pub fn quantized_matmul<'a>(
    x: &Array,
    packed: &Array,
    scales: &Array,
    biases: impl Into<Option<&'a Array>>,
    options: impl Into<QuantizedMatmulOptions>,
) -> Result<Array> {
    const NAME: &str = "quantized_matmul";
    let (options, biases) = (options.into(), biases.into());
    let QuantizedMatmulOptions { quantization, transpose } = options;
    let shape = quantization.dense_shape(NAME, packed, scales, biases)?;
    check_float(NAME, x)?;
    ensure!(x.ndim() > 0, "{NAME}: cannot multiply the scalar {}", x.summary());
    if x.size() == 0 || packed.size() == 0 {
        return ffi::matmul(x, &placeholder(&shape, x, biases, transpose)?);
    }
    cuda::replace_products()?;
    let (group_size, bits, mode) = quantization.arguments();
    let product =
        |x| ffi::quantized_matmul(x, packed, scales, biases, transpose, group_size, bits, mode);
    // MLX would use only the first of a batch of weights unless `x` is a batch too.
    match (x.ndim(), packed.ndim()) {
        (3.., _) | (_, 2) => product(x),
        (2, _) => product(&with_rank(x, 3)?),
        _ => ffi::squeeze_axes(&product(&with_rank(x, 3)?)?, &[-2]),
    }
}

/// [`gather_mm`] with a quantized weight, which by default is transposed.
pub fn gather_qmm<'a>(
    x: &Array,
    packed: &Array,
    scales: &Array,
    biases: impl Into<Option<&'a Array>>,
    options: impl Into<GatherQmmOptions<'a>>,
) -> Result<Array> {
    const NAME: &str = "gather_qmm";
    let (options, biases) = (options.into(), biases.into());
    let GatherQmmOptions { quantization, transpose, lhs_indices, rhs_indices, sorted_indices } =
        options;
    if lhs_indices.is_none() && rhs_indices.is_none() {
        let options = QuantizedMatmulOptions { quantization, transpose };
        return quantized_matmul(x, packed, scales, biases, options);
    }
    let shape = quantization.dense_shape(NAME, packed, scales, biases)?;
    check_float(NAME, x)?;
    if [x, packed].into_iter().chain(lhs_indices).chain(rhs_indices).any(|part| part.size() == 0) {
        let options = GatherMmOptions { lhs_indices, rhs_indices, sorted_indices };
        return gather_mm(x, &placeholder(&shape, x, biases, transpose)?, options);
    }
    let lhs = matrix_indices(NAME, lhs_indices, x)?;
    let rhs = matrix_indices(NAME, rhs_indices, packed)?;
    let (lhs, rhs, sorted) = (lhs.as_ref(), rhs.as_ref(), sorted_indices);
    let (size, bits, mode) = quantization.arguments();
    cuda::replace_products()?;
    ffi::gather_qmm(x, packed, scales, biases, lhs, rhs, transpose, size, bits, mode, sorted)
}

/// Zeros in place of the weight, for a product with no terms: the quantized kernels would divide
/// by its length.
fn placeholder(shape: &[i32], x: &Array, biases: Option<&Array>, transpose: bool) -> Result<Array> {
    let zeros = ffi::zeros(shape, promote(x.dtype(), biases.unwrap_or(x).dtype()))?;
    if transpose { ffi::swapaxes(&zeros, -1, -2) } else { Ok(zeros) }
}

/// The byte of an 8-bit float's NaN, with either sign. MLX takes it for the number 480.
const FP8_NAN: u8 = 0x7f;

/// Rounds to 8-bit floats (E4M3), and returns their bytes as `u8`. Magnitudes stop at 448, and NaN
/// becomes `0x7f`.
pub fn to_fp8(x: &Array) -> Result<Array> {
    select(&x.isnan()?, FP8_NAN, ffi::to_fp8(&ffi::astype(x, without_f64(x.dtype()))?)?)
}

/// Reads each `u8` as an 8-bit float (E4M3), and converts it to `dtype`.
pub fn from_fp8(bytes: &Array, dtype: Dtype) -> Result<Array> {
    let values = ffi::astype(&ffi::from_fp8(bytes, without_f64(dtype))?, dtype)?;
    select(&bytes.bitwise_and(FP8_NAN)?.equal(FP8_NAN)?, f64::NAN, values)
}

fn without_f64(dtype: Dtype) -> Dtype {
    if dtype == Dtype::Float64 { Dtype::Float32 } else { dtype }
}
