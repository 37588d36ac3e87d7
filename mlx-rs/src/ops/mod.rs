//! Operations on arrays.
//!
//! An operation with an obvious receiver is a method of [`Array`](crate::Array). This module holds
//! the others, and the types of their arguments. Every one is lazy: it checks its arguments, and
//! returns an array that is computed when it is read.
//!
//! ```
//! use mlx_rs::prelude::*;
//!
//! let x = ops::arange(0, 6, 1, Dtype::Float32)?.reshape([2, 3])?;
//! let centred = (&x - x.mean(keepdims(-1)))?;
//! let positive = ops::select(&centred.greater(0)?, &x, 0)?;
//! assert_eq!(positive.to_vec::<f32>()?, [0.0, 0.0, 2.0, 0.0, 0.0, 5.0]);
//! # Ok::<(), Error>(())
//! ```

mod arithmetic;
pub(crate) mod axes;
pub(crate) mod clamp;
mod conv;
mod conv_f64;
mod create;
pub(crate) mod curve;
mod diagonal;
pub(crate) mod gather;
mod integer;
mod join;
mod logic;
mod matmul;
mod memory;
pub(crate) mod operand;
mod operators;
mod pad;
mod products;
pub(crate) mod promote;
mod qqmm;
mod quantization;
mod quantized;
mod reduce;
mod scan;
mod shape;
mod sort;
pub(crate) mod support;
mod unary;
mod unchecked;
mod unique;

pub use axes::{Axes, Axis, KeepDims, ReduceAxes, keepdims};
pub use clamp::check_indices;
pub use conv::{
    ConvGeneralOptions, ConvOptions, ConvTransposeOptions, PerAxis, conv_general, conv_transpose1d,
    conv_transpose2d, conv_transpose3d, conv1d, conv2d, conv3d,
};
pub use create::{
    GridIndexing, LinspaceOptions, MeshgridOptions, arange, bartlett, blackman, full, hamming,
    hanning, linspace, meshgrid, ones, scalar_like, zeros,
};
pub use diagonal::{DiagonalOptions, EyeOptions, TraceOptions, eye, identity, tri};
pub use gather::ScatterMode;
pub use join::{concatenate, stack};
pub use logic::{CloseOptions, EqualOptions, select};
pub use matmul::{AddmmOptions, Contraction, addmm};
pub use memory::depends;
pub use operand::Operand;
pub use pad::{PadMode, PadOptions, PadWidths};
pub use products::{
    BlockMaskedMmOptions, GatherMmOptions, HadamardOptions, block_masked_mm, einsum, gather_mm,
    hadamard_transform, segmented_mm,
};
pub use promote::{broadcast_arrays, broadcast_shapes, result_type};
pub use qqmm::{GatherQqmmOptions, QqmmOptions, gather_qqmm, qqmm};
pub use quantization::{Quantization, QuantizationMode};
pub use quantized::{
    DequantizeOptions, GatherQmmOptions, QuantizeOptions, QuantizedMatmulOptions, dequantize,
    from_fp8, gather_qmm, quantize, quantized_matmul, to_fp8,
};
pub use reduce::VarOptions;
pub use scan::ScanOptions;
pub use sort::Side;
pub use unary::NanToNumOptions;
pub use unique::{Unique, UniqueOptions};
