//! The CUDA kernels that work on a cache's buffers. `mlx_rs::cuda` launches them.

mod attention;
mod rows;

use mlx_rs::{Array, Dtype};

pub(crate) use self::attention::{Heads, Queries};
pub(crate) use self::rows::{Columns, Rows, Span, Spans, copy_columns};

/// Whether an array has exactly this shape and type.
pub(crate) fn is(array: &Array, shape: &[i32], dtype: Dtype) -> bool {
    array.shape() == shape && array.dtype() == dtype
}
