//! Puts our products in place of MLX's quantized ones, just before they are evaluated.

use std::sync::atomic::{AtomicBool, Ordering};

use super::{Input, Matrix, Program, Sources};
use crate::error::Result;
use crate::ffi::closure::Closure;
use crate::ffi::cuda as ffi;
use crate::{Array, Dtype};

/// More routed tokens than this would need too large a grid.
const MAX_ROUTED: i32 = 1 << 20;

/// Call it before a quantized product is built.
pub(crate) fn replace_products() -> Result<()> {
    static IS_DECIDED: AtomicBool = AtomicBool::new(false);
    if IS_DECIDED.load(Ordering::Relaxed) {
        return Ok(());
    }
    let _guard = crate::ffi::lock();
    if !IS_DECIDED.swap(true, Ordering::Relaxed) && super::is_available() {
        let callback = Box::new(|call: crate::ffi::closure::Call<'_>| product(&call.inputs));
        ffi::replace_products(&Closure::new(callback)?)?;
    }
    Ok(())
}

/// The product, from the inputs of MLX's node. It is empty if the kernels cannot compute it.
fn product(inputs: &[Array]) -> Result<Vec<Array>> {
    let [x, weight, scales, biases, indices @ ..] = inputs else { return Ok(Vec::new()) };
    let (dtype, columns) = (x.dtype(), x.dim(-1)?);
    let Some(matrix) = Matrix::new(dtype, columns, weight, Some([scales, biases]), None) else {
        return Ok(Vec::new());
    };
    let count = indices.first().map_or(x.size() / columns as usize, Array::size);
    let Ok(tokens) = i32::try_from(count) else { return Ok(Vec::new()) };

    let mut program = Program::new(dtype)?;
    let routes = match (indices, matrix.experts()) {
        ([], None) => None,
        ([rows, experts], Some(count))
            if x.dim(-2)? == 1
                && tokens <= MAX_ROUTED
                && indices.iter().all(|it| it.dtype() == Dtype::Uint32) =>
        {
            let (rows, experts) = (program.input(rows)?, program.input(experts)?);
            Some((program.routes(experts, count, tokens)?, Sources::Listed(rows)))
        }
        _ => return Ok(Vec::new()),
    };
    let (x, out) = (program.input(x)?, program.output(&[tokens, matrix.rows()], dtype));
    program.product(&matrix, Input { x, tokens, routes, norm: None }, out, matrix.rows())?;
    // SAFETY: `x` has rows of the matrix's width. MLX gave the two arrays of indices one shape, and
    // they were clamped when its node was built.
    unsafe { program.finish() }
}
