//! The functions of NVIDIA's driver, compiler and cuBLASLt, which an MLX for CUDA has loaded.

use std::ffi::{CStr, c_char, c_void};
use std::sync::LazyLock;
use std::{mem, ptr};

use crate::error::{Error, ErrorKind, Result};

/// Any of NVIDIA's opaque objects.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Handle(pub *mut c_void);

// SAFETY: NVIDIA's objects belong to no thread.
unsafe impl Send for Handle {}

impl Handle {
    pub const NULL: Self = Self(ptr::null_mut());
}

/// `CUlaunchConfig`
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    /// Each is a number, and then 64 bytes for its value.
    pub attributes: *const [u64; 9],
    pub attribute_count: u32,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`
#[repr(C)]
pub(super) struct KernelNode {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub arguments: *const *const u64,
    pub unused: [usize; 3],
}

/// `cublasLtMatmulHeuristicResult_t`, which starts with the algorithm.
pub(super) type Heuristic = [u64; 12];

macro_rules! functions {
    ($($name:ident($($type:ty),*);)+) => {
        /// Each returns a status, which is 0 for success.
        #[allow(non_snake_case)]
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($type),*) -> i32,)+
        }

        impl Library {
            fn find() -> Option<Self> {
                // SAFETY: NVIDIA's headers give the functions these signatures.
                unsafe {
                    Some(Self {$(
                        $name: mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> i32>(
                            symbol(concat!(stringify!($name), "\0"))?,
                        ),
                    )+})
                }
            }
        }
    };
}

functions! {
    cuGetErrorString(i32, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGetAttribute(*mut i32, i32, i32);
    cuCtxGetDevice(*mut i32);
    cuModuleLoadData(*mut Handle, *const u8);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncSetAttribute(Handle, i32, i32);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const u64, *const c_void);
    cuGraphCreate(*mut Handle, u32);
    cuGraphAddKernelNode_v2(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
    cuGraphAddDependencies_v2(Handle, *const Handle, *const Handle, *const [u8; 8], usize);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphExecKernelNodeSetParams_v2(Handle, Handle, *const KernelNode);
    cuGraphLaunch(Handle, Handle);
    cuGraphExecDestroy(Handle);
    cuGraphDestroy(Handle);

    nvrtcVersion(*mut i32, *mut i32);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, i32, *const c_void, *const c_void);
    nvrtcCompileProgram(Handle, i32, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut u8);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
    nvrtcDestroyProgram(*mut Handle);

    cublasLtCreate(*mut Handle);
    cublasLtMatmulDescCreate(*mut Handle, i32, i32);
    cublasLtMatmulDescSetAttribute(Handle, i32, *const c_void, usize);
    cublasLtMatmulDescDestroy(Handle);
    cublasLtMatrixLayoutCreate(*mut Handle, i32, u64, u64, i64);
    cublasLtMatrixLayoutDestroy(Handle);
    cublasLtMatmulPreferenceCreate(*mut Handle);
    cublasLtMatmulPreferenceSetAttribute(Handle, i32, *const c_void, usize);
    cublasLtMatmulPreferenceDestroy(Handle);
    cublasLtMatmulAlgoGetHeuristic(
        Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut Heuristic, *mut i32
    );
    cublasLtMatmul(
        Handle, Handle, *const f32, u64, Handle, u64, Handle, *const f32, u64, Handle, u64, Handle,
        *const Heuristic, u64, usize, Handle
    );
}

fn symbol(name: &str) -> Option<*mut c_void> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
    // SAFETY: it only looks up a C string.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|found| !found.is_null())
}

/// It fails without CUDA, and with a driver older than CUDA 12.3's.
pub(super) fn library() -> Result<&'static Library> {
    static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(Library::find);
    LIBRARY.as_ref().ok_or_else(|| Error::new(ErrorKind::Unsupported, "CUDA is missing or too old"))
}

/// Calls a function of the [`Library`], and turns its status into a `Result`.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        match ($crate::ffi::cuda::library::library()?.$name)($($argument),*) {
            0 => Ok(()),
            status => Err($crate::ffi::cuda::library::failure(stringify!($name), status)),
        }
    };
}
pub(super) use call;

#[cold]
pub(super) fn failure(function: &str, status: i32) -> Error {
    let mut text = ptr::null();
    let is_drivers = !function.starts_with("cublas") && !function.starts_with("nvrtc");
    // SAFETY: after a success, `text` is a static C string.
    let cause = unsafe {
        match library() {
            Ok(found) if is_drivers && (found.cuGetErrorString)(status, &mut text) == 0 => {
                CStr::from_ptr(text).to_string_lossy().into_owned()
            }
            _ => format!("status {status}"),
        }
    };
    Error::new(ErrorKind::Backend, format_args!("{function} failed: {cause}"))
}

/// An object, and the function that destroys it.
pub(super) struct Owned(pub Handle, unsafe extern "C" fn(Handle) -> i32);

impl Owned {
    /// # Safety
    /// If `create` succeeds, it has made an object that `destroy` takes.
    pub unsafe fn new(
        destroy: unsafe extern "C" fn(Handle) -> i32,
        create: impl FnOnce(&mut Handle) -> Result<()>,
    ) -> Result<Self> {
        let mut handle = Handle::NULL;
        create(&mut handle).map(|()| Self(handle, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the object's only owner.
        unsafe { (self.1)(self.0) };
    }
}

/// What the kernels need to know of one GPU.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    pub(super) index: i32,
    /// Its compute capability, such as 90 for 9.0.
    pub capability: i32,
    pub multiprocessors: i32,
}

impl Gpu {
    /// Every GPU. There are none if the library is missing.
    pub fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<Gpu>> = LazyLock::new(|| Gpu::find().unwrap_or_default());
        &ALL
    }

    fn find() -> Result<Vec<Self>> {
        const MULTIPROCESSORS: i32 = 16;
        const MAJOR: i32 = 75;
        const MINOR: i32 = 76;
        let mut count = 0;
        // SAFETY: it writes one number.
        unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        let describe = |index| {
            let get = |attribute| -> Result<i32> {
                let mut value = 0;
                // SAFETY: it writes one number.
                unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, index)) }.map(|()| value)
            };
            let capability = 10 * get(MAJOR)? + get(MINOR)?;
            Ok(Self { index, capability, multiprocessors: get(MULTIPROCESSORS)? })
        };
        (0..count).map(describe).collect()
    }

    /// The one on which MLX is evaluating a node.
    pub(super) fn current() -> Result<Self> {
        let mut index = 0;
        // SAFETY: it writes one number.
        unsafe { call!(cuCtxGetDevice(&mut index)) }?;
        let unknown = || Error::new(ErrorKind::Backend, format_args!("there is no GPU {index}"));
        Self::all().get(index as usize).copied().ok_or_else(unknown)
    }
}
