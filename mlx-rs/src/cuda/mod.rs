//! Our own CUDA kernels: how they are launched, and the matrix products.
//!
//! It is shared with `mlx-lm`, and is not part of the API.

#![allow(unsafe_code, missing_docs)]

mod layers;
mod matrix;
mod matvec;
mod product;
mod program;
mod routes;

use std::env;
use std::sync::LazyLock;

pub(crate) use self::layers::replace_products;
pub use self::matrix::Matrix;
pub use self::product::{Gate, Input, Norm};
pub use self::program::{Argument, Buffer, Grid, Program, Source};
pub use self::routes::{MAX_EXPERTS, Routes, Sources};
pub use crate::__cuda_arguments as arguments;
use crate::ffi::cuda::{self as ffi, Gpu};
use crate::{Device, DeviceKind, Dtype, backend};

/// The kernels take their arrays in chunks of this many elements.
pub const CHUNK: i32 = 8;

/// The kernels need the tensor cores of Ampere or later.
const OLDEST_CAPABILITY: i32 = 80;

/// Whether the current device is a GPU that the kernels serve, and the user has not asked for MLX's.
pub fn is_enabled() -> bool {
    Device::current().kind() == DeviceKind::Gpu && is_available()
}

fn is_available() -> bool {
    static HAS_GPUS: LazyLock<bool> = LazyLock::new(|| {
        let gpus = Gpu::all();
        env::var_os("MLX_RS_CUDA_KERNELS").is_none_or(|choice| choice != "stock")
            && !gpus.is_empty()
            && gpus.iter().all(|gpu| gpu.capability >= OLDEST_CAPABILITY)
    });
    // These start MLX, and so the driver.
    backend::has_cuda() && ffi::can_launch().unwrap_or(false) && *HAS_GPUS
}

/// Whether the kernels can compute in this type.
pub fn serves(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::Float32 | Dtype::Float16 | Dtype::Bfloat16)
}

/// How many blocks it takes to give each multiprocessor one.
pub fn multiprocessors() -> i32 {
    Gpu::all().first().map_or(1, |gpu| gpu.multiprocessors)
}

/// How many parts of size `each` it takes to cover `all`.
pub fn parts(all: i32, each: i32) -> i32 {
    (all as u32).div_ceil(each as u32) as i32
}
