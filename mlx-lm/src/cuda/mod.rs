//! What our CUDA kernels share: how their source is put together, and how numbers reach them.

use std::env;

use mlx_rs::fast::{CudaKernelOptions, CustomKernel};
use mlx_rs::{Array, Dtype, Result};

use crate::device::is_on_cuda;

/// The device code of an attention's softmax.
pub(crate) const SOFTMAX: &str = include_str!("softmax.cuh");

/// The kernels read memory in packets of this many bytes.
pub(crate) const PACKET_BYTES: i32 = 16;

/// Whether the current device is CUDA's, and the user has not asked for MLX's own kernels.
pub(crate) fn is_enabled() -> bool {
    is_on_cuda() && env::var_os("MLX_RS_CUDA_KERNELS").is_none_or(|choice| choice != "stock")
}

/// A float type that the kernels can compute with.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Float {
    pub(crate) dtype: Dtype,
    pub(crate) bytes: i32,
    cuda_name: &'static str,
}

impl Float {
    pub(crate) fn of(dtype: Dtype) -> Option<Self> {
        let (bytes, cuda_name) = match dtype {
            Dtype::Bfloat16 => (2, "__nv_bfloat16"),
            Dtype::Float16 => (2, "__half"),
            Dtype::Float32 => (4, "float"),
            _ => return None,
        };
        Some(Self { dtype, bytes, cuda_name })
    }

    /// Whether [`SOFTMAX`] can take heads of this size: at most a warp's lanes, a packet to each.
    pub(crate) fn suits_head(self, head_dim: i32) -> bool {
        let per_packet = PACKET_BYTES / self.bytes;
        (1..=32 * per_packet).contains(&head_dim) && head_dim % per_packet == 0
    }
}

/// What goes before a kernel's body: constants and device code, in namespace `fused`.
pub(crate) struct Header(String);

impl Header {
    pub(crate) fn new(float: Float, constants: &[(&str, i32)], files: &[&str]) -> Self {
        let mut text = format!("namespace fused {{\nusing T = {};\n", float.cuda_name);
        for (name, value) in constants {
            text += &format!("constexpr int {name} = {value};\n");
        }
        // MLX copies and hashes the source at every launch, so only the code goes in.
        for line in [include_str!("common.cuh")].iter().chain(files).flat_map(|file| file.lines()) {
            let code = line.split_once("//").map_or(line, |(code, _comment)| code).trim();
            if !code.is_empty() {
                text.extend([code, "\n"]);
            }
        }
        Self(text + "}\n")
    }

    pub(crate) fn kernel(
        &self,
        name: &str,
        inputs: &[&str],
        outputs: &[&str],
        body: &str,
    ) -> Result<CustomKernel> {
        CustomKernel::cuda(name, inputs, outputs, body, self.options())
    }

    /// The options of a kernel with this header.
    pub(crate) fn options(&self) -> CudaKernelOptions<'_> {
        CudaKernelOptions::new().header(&self.0)
    }

    /// The kernel that finishes a split attention. The header must include [`SOFTMAX`].
    pub(crate) fn join_kernel(&self) -> Result<CustomKernel> {
        self.kernel("join", &["partials"], &["out"], "fused::join_splits(partials, out);")
    }
}

/// A CUDA expression for exactly this number, finite or not.
pub(crate) fn literal(value: f32) -> String {
    format!("__uint_as_float({}u)", value.to_bits())
}

/// Stands in for an input that a launch does not use.
pub(crate) fn absent(dtype: Dtype) -> Result<Array> {
    Array::from_bytes(&[], [0], dtype)
}

/// An input from which a kernel reads `values` as `NAME_shape[1]`, `NAME_shape[2]` and so on.
///
/// Shapes arrive as kernel arguments. An element would have to be fetched from the host's memory.
pub(crate) fn numbers(values: &[i32]) -> Result<Array> {
    Array::from_bytes(&[], &[&[0], values].concat()[..], Dtype::Int32)
}

pub(crate) fn is(array: &Array, shape: &[i32], dtype: Dtype) -> bool {
    array.shape() == shape && array.dtype() == dtype
}
