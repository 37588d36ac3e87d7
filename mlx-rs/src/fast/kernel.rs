//! Metal and CUDA kernels, compiled from source while the program runs.

use std::fmt;

use super::launch::Launch;
use crate::array::Array;
use crate::backend::{has_cuda, has_metal};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::ffi::ArrayList;
use crate::ffi::kernel::{self as ffi, cuda, metal};
use crate::options::options;

options! {
    /// Options of [`CustomKernel::cuda`].
    pub struct CudaKernelOptions<'a> {
        /// Source that goes before the kernel: includes and helper functions.
        header: &'a str = "",
        /// Copies each input that is not contiguous in row-major order. The default is true.
        ensure_row_contiguous: bool = true,
        /// The bytes of dynamic shared memory for each group of threads. The default is none.
        shared_memory: i32 = 0,
    }
}

options! {
    /// Options of [`CustomKernel::metal`].
    pub struct MetalKernelOptions<'a> {
        /// Source that goes before the kernel: includes and helper functions.
        header: &'a str = "",
        /// Copies each input that is not contiguous in row-major order. The default is true.
        ensure_row_contiguous: bool = true,
        /// Declares the outputs as `device atomic<T>*`.
        atomic_outputs: bool = false,
    }
}

/// A GPU kernel, given as the body of its function.
///
/// MLX writes the signature: a pointer for each input and output, under the names given, and
/// `x_shape`, `x_strides` and `x_ndim` for an input `x` if the body mentions them. The kernel is
/// compiled when a result is first evaluated, once in a process for each combination of dtypes and
/// template constants. If it does not compile, that evaluation returns the compiler's message.
///
/// ```
/// use mlx_rs::fast::{CustomKernel, Launch};
/// use mlx_rs::{Array, Dtype, backend};
///
/// const BODY: &str = "
///     int i = blockIdx.x * blockDim.x + threadIdx.x;
///     if (i < x_shape[0]) y[i] = x[i] * T(FACTOR);";
///
/// if backend::has_cuda() {
///     let kernel = CustomKernel::cuda("scale", &["x"], &["y"], BODY, ())?;
///     let x = Array::from_slice(&[1.0f32, 2.0, 3.0], [3])?;
///     let launch = Launch::new([3, 1, 1], [256, 1, 1])
///         .output(x.shape(), x.dtype())?
///         .template("T", Dtype::Float32)
///         .template("FACTOR", 2);
///     // SAFETY: `x` and `y` have one axis of the same length, and the body stays inside it.
///     let outputs = unsafe { kernel.apply([&x], &launch) }?;
///     assert_eq!(outputs[0].to_vec::<f32>()?, [2.0, 4.0, 6.0]);
/// }
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub struct CustomKernel {
    name: String,
    handle: Handle,
}

enum Handle {
    Cuda(cuda::Kernel),
    Metal(metal::Kernel),
}

impl CustomKernel {
    /// A kernel in CUDA C++. It is an error unless the GPU back end is CUDA.
    #[doc(alias = "cuda_kernel")]
    pub fn cuda<'a>(
        name: &str,
        inputs: &[&str],
        outputs: &[&str],
        source: &str,
        options: impl Into<CudaKernelOptions<'a>>,
    ) -> Result<Self> {
        let CudaKernelOptions { header, ensure_row_contiguous, shared_memory } = options.into();
        check_names(name, inputs, outputs)?;
        ensure!(shared_memory >= 0, "kernel {name}: {shared_memory} bytes of shared memory");
        require(has_cuda(), name, "CUDA")?;
        let (inputs, outputs) = (&ffi::names(inputs)?, &ffi::names(outputs)?);
        let kernel =
            cuda::new(name, inputs, outputs, source, header, ensure_row_contiguous, shared_memory)?;
        Ok(Self { name: name.into(), handle: Handle::Cuda(kernel) })
    }

    /// A kernel in the Metal Shading Language. It is an error unless the GPU back end is Metal.
    ///
    /// The body can use Metal's attributes, such as `thread_position_in_grid`, by name.
    #[doc(alias = "metal_kernel")]
    pub fn metal<'a>(
        name: &str,
        inputs: &[&str],
        outputs: &[&str],
        source: &str,
        options: impl Into<MetalKernelOptions<'a>>,
    ) -> Result<Self> {
        let MetalKernelOptions { header, ensure_row_contiguous, atomic_outputs } = options.into();
        check_names(name, inputs, outputs)?;
        require(has_metal(), name, "Metal")?;
        let (inputs, outputs) = (&ffi::names(inputs)?, &ffi::names(outputs)?);
        let kernel = metal::new(
            name,
            inputs,
            outputs,
            source,
            header,
            ensure_row_contiguous,
            atomic_outputs,
        )?;
        Ok(Self { name: name.into(), handle: Handle::Metal(kernel) })
    }

    /// Adds a launch to the graph, on the current stream, and returns its outputs.
    ///
    /// # Safety
    /// For these inputs, whatever their values, and this launch, the kernel must:
    /// - finish, and touch no memory outside its arrays;
    /// - leave its inputs unchanged, unless all that shares their memory is meant to see the change,
    ///   and is computed in a known order;
    /// - write every element of every output, unless the launch has an
    ///   [`init_value`](Launch::init_value);
    /// - not mention the shape, strides or rank of an input that has no axes.
    #[allow(unsafe_code)]
    pub unsafe fn apply(
        &self,
        inputs: impl IntoIterator<Item = impl AsRef<Array>>,
        launch: &Launch,
    ) -> Result<Vec<Array>> {
        let inputs = ArrayList::new(inputs)?;
        let outputs = match &self.handle {
            Handle::Cuda(kernel) => launch.for_cuda().and_then(|c| cuda::apply(kernel, &inputs, c)),
            Handle::Metal(kernel) => {
                launch.for_metal().and_then(|c| metal::apply(kernel, &inputs, c))
            }
        };
        outputs.map_err(|error| error.context(format_args!("kernel {}", self.name)))
    }
}

impl fmt::Debug for CustomKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CustomKernel({})", self.name)
    }
}

/// The names are pasted into source code, and the kernel's also into the path of a cached file.
fn check_names(kernel: &str, inputs: &[&str], outputs: &[&str]) -> Result<()> {
    for name in [kernel].iter().chain(inputs).chain(outputs) {
        let is_identifier = name.starts_with(|first: char| !first.is_ascii_digit())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        ensure!(is_identifier, "kernel {kernel:?}: {name:?} is not an identifier");
    }
    ensure!(!outputs.is_empty(), "kernel {kernel}: there must be at least one output");
    Ok(())
}

fn require(is_present: bool, kernel: &str, back_end: &str) -> Result<()> {
    let absent = || format!("kernel {kernel}: the GPU back end is not {back_end}");
    if is_present { Ok(()) } else { Err(Error::new(ErrorKind::Unsupported, absent())) }
}
