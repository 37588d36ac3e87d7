//! Matrix products with gathered, segmented or masked operands; einsum; the Hadamard transform.

use super::promote::{is_half, promote, result_type};
use super::support::{
    batch_shape, clamp_positions, runs_on_cpu, stays_on_our_kernels, widen_on_cpu,
};
use crate::array::{Array, element_count};
use crate::dtype::Dtype;
use crate::error::{Result, ensure, invalid};
use crate::ffi::{ArrayList, ops as ffi};
use crate::options::options;

options! {
    /// Options of [`gather_mm`].
    pub struct GatherMmOptions<'a> {
        /// Which matrices of `a` to use. The default is each in its place.
        lhs_indices: &'a Array,
        /// Which matrices of `b` to use. The default is each in its place.
        rhs_indices: &'a Array,
        /// Says that the one array of indices given is in ascending order, which is faster on a
        /// GPU. If it is not, the values may be wrong.
        sorted_indices: bool = false,
    }
}

options! {
    /// Options of [`block_masked_mm`]. A mask has one element for each block of its matrix. A
    /// boolean one zeroes the blocks where it is false, and any other multiplies them.
    pub struct BlockMaskedMmOptions<'a> {
        /// The side of a block: 32, or the default of 64.
        block_size: i32 = 64,
        /// The mask of the result.
        mask_out: &'a Array,
        /// The mask of `a`.
        mask_lhs: &'a Array,
        /// The mask of `b`.
        mask_rhs: &'a Array,
    }
}

options! {
    /// Options of [`hadamard_transform`].
    pub struct HadamardOptions {
        /// Multiplies the result. The default, `1 / √n`, makes the transform orthonormal.
        scale: f32,
    }
}

/// Multiplies chosen matrices of `a` by chosen matrices of `b`, as a mixture of experts does.
///
/// An index counts matrices in row-major order over all of the leading axes, and one out of range
/// is clamped. The two arrays of indices broadcast to the leading axes of the result.
///
/// ```
/// use mlx_rs::ops::{self, GatherMmOptions};
/// use mlx_rs::{Array, random};
///
/// // Each of three tokens goes to two of eight experts.
/// let (tokens, experts) = (random::normal([3, 1, 1, 16], ())?, random::normal([8, 16, 4], ())?);
/// let chosen = Array::from_slice(&[0, 5, 2, 7, 5, 1], [3, 2])?;
/// let y = ops::gather_mm(&tokens, &experts, GatherMmOptions::new().rhs_indices(&chosen))?;
/// assert_eq!(y.shape(), [3, 2, 1, 4]);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub fn gather_mm<'a>(
    a: &Array,
    b: &Array,
    options: impl Into<GatherMmOptions<'a>>,
) -> Result<Array> {
    let GatherMmOptions { lhs_indices, rhs_indices, sorted_indices } = options.into();
    if lhs_indices.is_none() && rhs_indices.is_none() {
        return ffi::matmul(a, b);
    }
    let lhs = matrix_indices("gather_mm", lhs_indices, a)?;
    let rhs = matrix_indices("gather_mm", rhs_indices, b)?;
    let (lhs, rhs) = (lhs.as_ref(), rhs.as_ref());
    let product = ffi::gather_mm(a, b, lhs, rhs, sorted_indices)?;
    let dtype = product.dtype();
    if product.size() == 0 || a.size() == 0 {
        return ffi::zeros(product.shape(), dtype);
    }
    if sorted_indices && a.ndim() > 1 && a.dim(-2)? == 1 && !runs_on_cpu() {
        // CUDA's sorted kernel steps between single rows by the stride of their axis, which after
        // `expand_dims` is 1. Reshaping restores it, in the input and in the result's gradient.
        let restride = |x: &Array| x.flatten(0, -1)?.reshape(x.shape());
        return restride(&ffi::gather_mm(&restride(a)?, b, lhs, rhs, true)?);
    }
    if dtype == Dtype::Float32 || !runs_on_cpu() {
        return Ok(product);
    }
    if is_half(dtype) && stays_on_our_kernels([a, b])? {
        return Ok(product);
    }
    // MLX's CPU kernel takes only f32. Widen every matrix, unless copying the chosen ones is less.
    if is_half(dtype) && element_count(batch_shape(&product))? > element_count(batch_shape(b))? {
        let (a, b) = (widen_on_cpu(a)?, widen_on_cpu(b)?);
        return ffi::astype(&ffi::gather_mm(&a, &b, lhs, rhs, sorted_indices)?, dtype);
    }
    ffi::matmul(&take_matrices(a, lhs)?, &take_matrices(b, rhs)?)
}

/// `indices`, clamped to the number of matrices in `matrices`.
pub(super) fn matrix_indices(
    function: &str,
    indices: Option<&Array>,
    matrices: &Array,
) -> Result<Option<Array>> {
    ensure!(matrices.ndim() >= 2, "{function}: {} is not a matrix", matrices.summary());
    let Some(indices) = indices else { return Ok(None) };
    let count = element_count(batch_shape(matrices))?;
    let has_choice = count > 0 || indices.size() == 0;
    ensure!(has_choice, "{function}: {} has no matrix to choose", matrices.summary());
    clamp_positions(function, indices, count.saturating_sub(1)).map(Some)
}

fn take_matrices(matrices: &Array, indices: Option<&Array>) -> Result<Array> {
    let Some(indices) = indices else { return Ok(matrices.clone()) };
    let stack = ffi::reshape(matrices, &[-1, matrices.dim(-2)?, matrices.dim(-1)?])?;
    ffi::take_axis(&stack, indices, 0)
}

/// For each `[start, end]` along the last axis of `segments`, the product of those columns of the
/// matrix `a` and those rows of the matrix `b`.
///
/// The bounds are clamped to the shared axis, and an empty segment gives zeros.
pub fn segmented_mm(a: &Array, b: &Array, segments: &Array) -> Result<Array> {
    let depth = match (a.shape(), b.shape()) {
        (&[_, columns], &[rows, _]) if columns == rows => rows as usize,
        _ => {
            return Err(invalid!(
                "segmented_mm: cannot multiply {} by {}",
                a.summary(),
                b.summary()
            ));
        }
    };
    let segments = clamp_positions("segmented_mm", segments, depth)?;
    let has_pairs = segments.shape().last() == Some(&2);
    ensure!(has_pairs, "segmented_mm: the segments {:?} are not pairs", segments.shape());
    // A GPU would subtract the bounds of a backward segment, and wrap round.
    let segments = ffi::cummax_axis(&ffi::astype(&segments, Dtype::Uint32)?, -1, false, true)?;
    // The CPU's half-precision products assume that a segment is a whole matrix.
    let product = ffi::segmented_mm(&*widen_on_cpu(a)?, &*widen_on_cpu(b)?, &segments)?;
    let dtype = promote(a.dtype(), b.dtype());
    if depth == 0 { ffi::zeros(product.shape(), dtype) } else { ffi::astype(&product, dtype) }
}

/// The product of two matrices, or batches of them, in which square blocks are masked out.
pub fn block_masked_mm<'a>(
    a: &Array,
    b: &Array,
    options: impl Into<BlockMaskedMmOptions<'a>>,
) -> Result<Array> {
    let BlockMaskedMmOptions { block_size, mask_out, mask_lhs, mask_rhs } = options.into();
    for operand in [a, b] {
        ensure!(operand.ndim() >= 2, "block_masked_mm: {} is not a matrix", operand.summary());
    }
    let product = ffi::block_masked_mm(a, b, block_size, mask_out, mask_lhs, mask_rhs)?;
    if !runs_on_cpu() {
        return Ok(product);
    }
    // The CPU's kernel skips no work, takes only f32, and masks a broadcast operand wrongly.
    let masked = |matrices: &Array, mask| {
        mask_blocks(&ffi::astype(matrices, product.dtype())?, mask, block_size)
    };
    masked(&ffi::matmul(&masked(a, mask_lhs)?, &masked(b, mask_rhs)?)?, mask_out)
}

fn mask_blocks(matrices: &Array, mask: Option<&Array>, block_size: i32) -> Result<Array> {
    let Some(mask) = mask.filter(|_| matrices.size() > 0) else { return Ok(matrices.clone()) };
    let mut mask = mask.clone();
    for axis in [-1, -2].into_iter().take(mask.ndim()) {
        if mask.dim(axis)? > 1 {
            let positions = ffi::arange(0.0, matrices.dim(axis)?.into(), 1.0, Dtype::Int32)?;
            let blocks = ffi::floor_divide(&positions, &Array::scalar(block_size)?)?;
            mask = ffi::take_axis(&mask, &blocks, axis)?;
        }
    }
    match mask.dtype() {
        Dtype::Bool => ffi::select(&mask, matrices, &ffi::zeros(&[], matrices.dtype())?),
        _ => ffi::multiply(matrices, &ffi::astype(&mask, matrices.dtype())?),
    }
}

/// Sums products of the operands as Einstein's notation says, with NumPy's rules.
///
/// ```
/// use mlx_rs::{Array, ops};
///
/// let a = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
/// assert_eq!(ops::einsum("ij,jk->ki", [&a, &a])?.to_vec::<f32>()?, [7.0, 15.0, 10.0, 22.0]);
/// assert_eq!(ops::einsum("ii", [&a])?.item::<f32>()?, 5.0);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub fn einsum(
    subscripts: &str,
    operands: impl IntoIterator<Item = impl AsRef<Array>>,
) -> Result<Array> {
    const LETTERS: usize = 52;
    let operands: Vec<_> = operands.into_iter().collect();
    let (inputs, output) = subscripts.split_once("->").unwrap_or((subscripts, ""));
    let is_unbound = |letter: &char| letter.is_alphabetic() && !inputs.contains(*letter);
    if let Some(letter) = output.chars().find(is_unbound) {
        return Err(invalid!("einsum: no input of {subscripts:?} has the output's {letter:?}"));
    }
    // MLX names the axes of an ellipsis with the letters that are left, and does not count them.
    let used = ('A'..='Z').chain('a'..='z').filter(|&letter| inputs.contains(letter)).count();
    for (term, operand) in inputs.split(',').zip(&operands) {
        let named = term.chars().filter(char::is_ascii_alphabetic).count();
        let unnamed = operand.as_ref().ndim().saturating_sub(named);
        ensure!(used + unnamed <= LETTERS, "einsum: {subscripts:?} has more than {LETTERS} axes");
    }
    // The CPU would keep a half-precision total.
    let mut widened = ArrayList::empty()?;
    operands.iter().try_for_each(|operand| widened.push(&*widen_on_cpu(operand.as_ref())?))?;
    let dtype = result_type(operands.iter().map(|operand| operand.as_ref().dtype()));
    let sum = ffi::einsum(subscripts, &widened)?;
    if is_half(dtype) { ffi::astype(&sum, dtype) } else { Ok(sum) }
}

/// The Walsh-Hadamard transform of the last axis.
///
/// That axis has a length `n` of 1, 12, 20 or 28 times a power of two.
pub fn hadamard_transform(x: &Array, options: impl Into<HadamardOptions>) -> Result<Array> {
    let unfit = |why| Err(invalid!("hadamard_transform of {}: {why}", x.summary()));
    let length = x.shape().last().map_or(1, |&length| length as u32);
    let divides = |&base: &u32| length.is_multiple_of(base) && (length / base).is_power_of_two();
    if !([1, 12, 20, 28].iter().any(divides) && length <= 1 << 26) {
        return unfit("the last axis must be 1, 12, 20 or 28 times a power of two, up to 2^26");
    }
    match x.dtype() {
        Dtype::Float64 | Dtype::Complex64 => unfit("MLX has no kernel for this dtype"),
        dtype => {
            let x = ffi::astype(x, if dtype.is_float() { dtype } else { Dtype::Float32 })?;
            if x.size() == 0 { Ok(x) } else { ffi::hadamard_transform(&x, options.into().scale) }
        }
    }
}
