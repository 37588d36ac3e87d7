//! A node of MLX's graph whose CUDA kernels we compile and launch ourselves.

mod blas;
mod graphs;
mod kernel;
mod library;
mod store;

use std::ffi::{CString, c_char, c_void};
use std::ops::Range;
use std::{ptr, slice};

use mlx_sys as sys;

pub(crate) use self::blas::{Gemm, WORKSPACE_BYTES as GEMM_WORKSPACE_BYTES};
pub(crate) use self::graphs::Geometry;
use self::graphs::{Launch, start_chain};
pub(crate) use self::kernel::Kernel;
pub(crate) use self::library::Gpu;
use self::library::Handle;
use super::array::{ArrayList, Arrays};
use super::bind::{Output, bind};
use super::closure::Closure;
use super::context::current_raw;
use super::lock;
use super::runtime::take_error;
use crate::dtype::Dtype;
use crate::error::Result;

/// Up to this many kernels join the graph that MLX is building. Ending it would cost more.
const MAX_JOINING: usize = 4;

/// From this compute capability on, a kernel can start before the last has ended.
const OVERLAPPING_CAPABILITY: i32 = 90;

/// One argument: `value`, plus the address of one of the node's arrays if it names one. They are
/// numbered as its outputs, its inputs and then its workspace.
pub(crate) struct Word {
    pub array: Option<usize>,
    pub value: u64,
}

pub(crate) enum Work {
    Kernel { kernel: &'static Kernel, geometry: Geometry, overlaps: bool },
    Gemm(Gemm),
}

/// What a node does, in order. Each step has a range of the `words`.
pub(crate) struct Steps {
    pub steps: Vec<(Work, Range<usize>)>,
    pub words: Vec<Word>,
}

struct Payload {
    steps: Steps,
    failure: CString,
}

/// # Safety
/// With any values in the inputs, the steps must stay inside their arrays and write all the outputs.
pub(crate) unsafe fn node(
    steps: Steps,
    inputs: &ArrayList,
    outputs: &[(Vec<i32>, Dtype)],
    workspace_bytes: usize,
) -> Result<Arrays> {
    let header = |(shape, dtype): &(Vec<i32>, Dtype)| sys::mlx_rs_array_header {
        shape: shape.as_ptr(),
        size: 0,
        ndim: shape.len() as u32,
        dtype: *dtype as _,
    };
    let headers: Vec<_> = outputs.iter().map(header).collect();
    let guard = lock();
    let (stream, mut result) = (current_raw(&guard)?, sys::mlx_vector_array::default());
    let payload = Box::into_raw(Box::new(Payload { steps, failure: CString::default() }));
    // SAFETY: the lock is held, the shim takes over the payload, and the result starts empty.
    unsafe {
        let status = sys::mlx_rs_cuda_node(
            &mut result,
            inputs.0,
            headers.as_ptr(),
            headers.len(),
            workspace_bytes,
            Some(launch),
            payload.cast(),
            Some(release),
            stream,
        );
        if status == 0 { Arrays::adopt(result) } else { Err(take_error()) }
    }
}

unsafe extern "C" fn release(payload: *mut c_void) {
    // SAFETY: this is the box that `node` gave away, and the shim releases it once.
    drop(unsafe { Box::from_raw(payload.cast::<Payload>()) });
}

unsafe extern "C" fn launch(
    payload: *mut c_void,
    addresses: *const u64,
    count: usize,
    context: *mut c_void,
) -> *const c_char {
    // SAFETY: the shim holds the lock, and passes our payload and the node's addresses.
    unsafe {
        let Payload { steps, failure } = &mut *payload.cast::<Payload>();
        let Err(error) = steps.start(slice::from_raw_parts(addresses, count), context) else {
            return ptr::null();
        };
        *failure = CString::new(error.to_string().replace('\0', "")).unwrap_or_default();
        failure.as_ptr()
    }
}

impl Steps {
    /// # Safety
    /// The arguments are those that the shim has just passed.
    unsafe fn start(&self, addresses: &[u64], context: *mut c_void) -> Result<()> {
        let gpu = Gpu::current()?;
        let resolve = |word: &Word| word.array.map_or(0, |array| addresses[array]) + word.value;
        let words: Vec<_> = self.words.iter().map(resolve).collect();
        // Every kernel is compiled before the first one changes anything.
        let mut launches = Vec::with_capacity(self.steps.len());
        for (work, range) in &self.steps {
            if let Work::Kernel { kernel, geometry, overlaps } = *work {
                let overlaps = overlaps && gpu.capability >= OVERLAPPING_CAPABILITY;
                let arguments = &words[range.clone()];
                launches.push(Launch {
                    function: kernel.function(gpu)?,
                    geometry,
                    overlaps,
                    arguments,
                });
            }
        }
        let has_only_kernels = launches.len() == self.steps.len();
        let check = |status| if status == 0 { Ok(()) } else { Err(take_error()) };
        // SAFETY: the lock is held, and the maker of the node answers for its steps.
        unsafe {
            if has_only_kernels && launches.len() <= MAX_JOINING {
                return launches.iter().try_for_each(|launch| {
                    let Geometry { grid, threads, shared_bytes } = launch.geometry;
                    let mut arguments = launch.arguments.as_ptr().cast_mut().cast();
                    check(sys::mlx_rs_cuda_add_kernel(
                        context,
                        launch.function.0,
                        grid.as_ptr(),
                        threads,
                        shared_bytes,
                        &mut arguments,
                    ))
                });
            }
            let mut stream = Handle::NULL;
            check(sys::mlx_rs_cuda_flush(&mut stream.0, context))?;
            if has_only_kernels {
                return start_chain(&launches, stream);
            }
            let mut launches = launches.iter();
            self.steps.iter().try_for_each(|(work, range)| match work {
                Work::Gemm(gemm) => gemm.launch(&words[range.clone()], gpu, stream),
                Work::Kernel { .. } => launches.next().map_or(Ok(()), |next| next.start(stream)),
            })
        }
    }
}

bind! { plain:
    fn can_launch = mlx_rs_cuda_can_launch() -> bool;
    fn replace_products = mlx_rs_cuda_replace_products(product: &Closure) -> ();
}
