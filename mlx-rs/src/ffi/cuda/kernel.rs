//! Compiles a kernel when it is first launched.

use std::ffi::{CString, c_void};
use std::ptr;

use parking_lot::Mutex;

use super::library::{Gpu, Handle, call, library};
use super::store::Store;
use crate::error::{Error, ErrorKind, Result, invalid};

/// Every GPU that we serve can give a block this much, besides what its code declares.
const MAX_SHARED_BYTES: i32 = 80 << 10;

/// CUDA source with one entry point, whose only argument is a struct.
pub(crate) struct Kernel {
    name: &'static str,
    source: String,
    /// For each GPU on which it has been loaded. It is never unloaded.
    functions: Mutex<Vec<(i32, Handle)>>,
}

impl Kernel {
    pub fn new(name: &'static str, source: String) -> Self {
        Self { name, source, functions: Mutex::default() }
    }

    /// `gpu` must be the current one.
    pub(super) fn function(&self, gpu: Gpu) -> Result<Handle> {
        let mut functions = self.functions.lock();
        if let Some(&(_, function)) = functions.iter().find(|(index, _)| *index == gpu.index) {
            return Ok(function);
        }
        let function = self.load(gpu).map_err(|error| error.context(self.name))?;
        functions.push((gpu.index, function));
        Ok(function)
    }

    fn load(&self, gpu: Gpu) -> Result<Handle> {
        const MAX_DYNAMIC_SHARED_SIZE: i32 = 8;
        const SHARED_MEMORY_PERCENT: i32 = 9;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it writes two numbers.
        unsafe { call!(nvrtcVersion(&mut major, &mut minor)) }?;
        let target = format!("--gpu-architecture=sm_{}", gpu.capability);
        let key = format!("{major}.{minor} {target} {}", self.source);
        let code = Store::of_user().get_or_make(&key, || compile(&self.source, &target))?;

        let (mut module, mut function, name) = (Handle::NULL, Handle::NULL, text(self.name)?);
        // SAFETY: the code is what the compiler gave, and each handle comes from the call before.
        unsafe {
            call!(cuModuleLoadData(&mut module, code.as_ptr()))?;
            call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            call!(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE, MAX_SHARED_BYTES))?;
            // Kernels that divide their memory alike can share a multiprocessor.
            call!(cuFuncSetAttribute(function, SHARED_MEMORY_PERCENT, 50))?;
        }
        Ok(function)
    }
}

fn compile(source: &str, target: &str) -> Result<Vec<u8>> {
    let (source, target, found) = (text(source)?, text(target)?, library()?);
    let options = [target.as_ptr(), c"--std=c++17".as_ptr(), c"-default-device".as_ptr()];
    let (mut program, mut size, none) = (Handle::NULL, 0, ptr::null::<c_void>());
    // SAFETY: the strings outlive the program, and each buffer has the size that NVRTC asked for.
    unsafe {
        call!(nvrtcCreateProgram(&mut program, source.as_ptr(), none.cast(), 0, none, none))?;
        let mut build = || {
            if (found.nvrtcCompileProgram)(program, options.len() as i32, options.as_ptr()) == 0 {
                call!(nvrtcGetCUBINSize(program, &mut size))?;
                let mut code = vec![0; size];
                return call!(nvrtcGetCUBIN(program, code.as_mut_ptr())).map(|()| code);
            }
            call!(nvrtcGetProgramLogSize(program, &mut size))?;
            let mut log = vec![0; size];
            call!(nvrtcGetProgramLog(program, log.as_mut_ptr()))?;
            Err(Error::new(
                ErrorKind::Backend,
                String::from_utf8_lossy(&log).trim_end_matches('\0'),
            ))
        };
        let code = build();
        (found.nvrtcDestroyProgram)(&mut program);
        code
    }
}

fn text(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| invalid!("the kernel's source has a null character"))
}
