//! Work on a stream that ends only when the test says so: reading a file whose data is held back.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Condvar, Mutex};
use std::{mem, ptr};

use mlx_rs::prelude::*;
use mlx_sys as sys;

use crate::support::isolated;

/// The start of a NumPy file that holds one `f32`.
const HEADER: &[u8] =
    b"\x93NUMPY\x01\x00\x3a\x00{'descr': '<f4', 'fortran_order': False, 'shape': (1,), }\n";

struct State {
    header_read: usize,
    is_reached: bool,
    /// Once the gate is open, the message with which the read fails, unless that is empty.
    outcome: Option<&'static str>,
}

static STATE: Mutex<State> = Mutex::new(State { header_read: 0, is_reached: false, outcome: None });
static CHANGED: Condvar = Condvar::new();

unsafe extern "C-unwind" {
    /// Throws the C++ exception `std::runtime_error`.
    #[cfg_attr(target_os = "linux", link_name = "_ZSt21__throw_runtime_errorPKc")]
    #[cfg_attr(target_os = "macos", link_name = "_ZNSt3__121__throw_runtime_errorEPKc")]
    fn throw(message: *const c_char) -> !;
}

extern "C" fn yes(_: *mut c_void) -> bool {
    true
}

extern "C" fn tell(_: *mut c_void) -> usize {
    STATE.lock().unwrap().header_read
}

extern "C" fn seek(_: *mut c_void, _: i64, _: c_int) {}

extern "C" fn label(_: *mut c_void) -> *const c_char {
    c"the gate".as_ptr()
}

extern "C" fn free(_: *mut c_void) {}

unsafe extern "C" fn read_header(_: *mut c_void, to: *mut c_char, count: usize) {
    let mut state = STATE.lock().unwrap();
    let part = &HEADER[state.header_read..][..count];
    // SAFETY: MLX has room for what it asks for.
    unsafe { ptr::copy_nonoverlapping(part.as_ptr(), to.cast(), count) };
    state.header_read += count;
}

unsafe extern "C-unwind" fn read_data(_: *mut c_void, to: *mut c_char, _: usize, _: usize) {
    let mut state = STATE.lock().unwrap();
    state.is_reached = true;
    CHANGED.notify_all();
    let outcome = CHANGED.wait_while(state, |state| state.outcome.is_none()).unwrap().outcome;
    let message = CString::new(outcome.unwrap()).unwrap();
    // SAFETY: MLX catches what a reader throws, and has room for the file's one number.
    unsafe {
        if !message.is_empty() {
            throw(message.as_ptr());
        }
        to.cast::<f32>().write_unaligned(9.0);
    }
}

pub struct Gate(());

impl Gate {
    /// Runs `body` in a new process, on the CPU.
    pub fn test(body: impl FnOnce(&Self) -> anyhow::Result<()>) {
        isolated(|| {
            Device::cpu().set_default();
            body(&Self(()))
        });
    }

    /// `[-9]`, whose evaluation stops its stream until the gate opens. Call it once, before the test
    /// starts any thread.
    pub fn blocked(&self) -> Result<Array> {
        type Read = unsafe extern "C" fn(*mut c_void, *mut c_char, usize, usize);
        type Throwing = unsafe extern "C-unwind" fn(*mut c_void, *mut c_char, usize, usize);
        // This makes the current stream MLX's own default too.
        Array::scalar(0)?.negative()?.eval()?;
        // SAFETY: Only C++ calls the reader. No other thread is in MLX, and any may use the stream.
        let loaded = unsafe {
            let methods = sys::mlx_io_vtable {
                is_open: Some(yes),
                good: Some(yes),
                tell: Some(tell),
                seek: Some(seek),
                read: Some(read_header),
                read_at_offset: Some(mem::transmute::<Throwing, Read>(read_data)),
                write: None,
                label: Some(label),
                free: Some(free),
            };
            let reader = sys::mlx_io_reader_new(ptr::null_mut(), methods);
            let (mut array, stream) = (sys::mlx_array_new(), sys::mlx_default_cpu_stream_new());
            assert_eq!(sys::mlx_load_reader(&mut array, reader, stream), 0);
            sys::mlx_io_reader_free(reader);
            sys::mlx_stream_free(stream);
            Array::from_raw(array)?
        };
        loaded.negative()
    }

    pub fn wait_until_reached(&self) {
        drop(CHANGED.wait_while(STATE.lock().unwrap(), |state| !state.is_reached).unwrap());
    }

    pub fn open(&self) {
        self.fail("");
    }

    /// Opens the gate, and has the read fail with `message` unless that is empty.
    pub fn fail(&self, message: &'static str) {
        STATE.lock().unwrap().outcome = Some(message);
        CHANGED.notify_all();
    }
}
