//! MLX's start and exit, and the error that its last call reported.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Barrier, mpsc};
use std::time::Duration;
use std::{mem, process, ptr, thread};

use mlx_sys as sys;
use parking_lot::{Mutex, RwLock};

use super::lock::{self, Guard, lock};
use crate::error::{Error, ErrorKind};

/// By the time that this counts, only a thread that waits for other processes can still be in MLX.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the exiting thread meets the first one, before and after that stops MLX.
static EXIT: Barrier = Barrier::new(2);
/// Shared by the threads that wait inside MLX without its lock. Exit takes it for good.
pub(super) static WAITERS: RwLock<()> = RwLock::new(());
static STARTED_IN: AtomicU32 = AtomicU32::new(0);
static LAST_ERROR: Mutex<Option<Error>> = Mutex::new(None);

unsafe extern "C" {
    safe fn atexit(callback: extern "C" fn()) -> c_int;
    safe fn pthread_atfork(
        before: Option<extern "C" fn()>,
        in_parent: Option<extern "C" fn()>,
        in_child: Option<extern "C" fn()>,
    ) -> c_int;
}

/// The error of the call that has just failed under the lock.
#[cold]
pub(super) fn take_error() -> Error {
    let silent = || Error::new(ErrorKind::Backend, "MLX failed without giving a reason");
    LAST_ERROR.lock().take().unwrap_or_else(silent)
}

/// MLX raises the pending errors of a stream in the middle of scheduling on the first thread that
/// used it, which can lose a task and hang. So a thread that does nothing else takes that role.
#[cold]
pub(super) fn start(guard: &Guard) {
    STARTED_IN.store(process::id(), Ordering::Relaxed);
    // SAFETY: the callbacks have the expected signatures and use no data.
    unsafe {
        sys::mlx_set_error_handler(Some(record_error), ptr::null_mut(), None);
        sys::mlx_rs_set_host(host());
    }
    pthread_atfork(None, None, Some(lock::reset_after_fork));
    super::cpu::start();
    let metallib = super::device::install_metallib(sys::METALLIB);

    let (report, outcome) = mpsc::channel();
    let first = thread::Builder::new().name("mlx-first".into()).spawn(move || {
        // SAFETY: during each call, another thread holds the lock and waits for it to return.
        unsafe {
            let _ = report.send(sys::mlx_rs_start() == 0 && sys::mlx_rs_start_gpu() == 0);
            EXIT.wait();
            sys::mlx_rs_stop();
            EXIT.wait();
        }
        loop {
            thread::park();
        }
    });
    let has_first_thread = first.is_ok();
    let gpu = match (first, outcome.recv()) {
        (Err(error), _) => Err(error.into()),
        (_, Ok(true)) => Ok(()),
        _ => Err(take_error()),
    };
    guard.streams.start(metallib.and(gpu));

    // Registered after MLX's own statics exist, so it runs before they are destroyed.
    if has_first_thread {
        atexit(finish_pending_work);
    }
}

fn host() -> sys::mlx_rs_host {
    extern "C" fn take() {
        mem::forget(lock());
    }
    extern "C" fn give_up() {
        lock::suspend();
    }
    extern "C" fn suspend() -> usize {
        mem::forget(WAITERS.read_recursive());
        lock::suspend()
    }
    extern "C" fn resume(depth: usize) {
        // SAFETY: the shim pairs this with `suspend`, which left it locked.
        unsafe { WAITERS.force_unlock_read() };
        lock::resume(depth);
    }
    sys::mlx_rs_host {
        lock: Some(take),
        unlock: Some(give_up),
        suspend: Some(suspend),
        resume: Some(resume),
        end_thread: Some(super::context::end_thread),
    }
}

extern "C" fn finish_pending_work() {
    // A forked child has none of the threads that this would wait for.
    if process::id() != STARTED_IN.load(Ordering::Relaxed) {
        return;
    }
    // Threads that are still running must stay out of MLX while it is torn down.
    mem::forget(lock());
    // This thread's own thread-locals are already gone.
    EXIT.wait();
    EXIT.wait();
    mem::forget(WAITERS.try_write_for(EXIT_TIMEOUT));
    super::distributed::leave();
}

unsafe extern "C" fn record_error(message: *const c_char, _: *mut c_void) {
    // SAFETY: mlx-c passes a C string, and this is the handler that the class is meant for.
    let (message, class) = unsafe { (CStr::from_ptr(message), sys::mlx_rs_current_error_class()) };
    *LAST_ERROR.lock() = Some(classify(class, message.to_string_lossy().trim_end()));
}

fn classify(class: sys::mlx_rs_error_class, message: &str) -> Error {
    // The allocators of Metal and CUDA throw no type of their own.
    let is_from_gpu_allocator = message.starts_with("[metal::malloc] ")
        || message.starts_with("[malloc] Unable to allocate")
        || message.starts_with("cudaMalloc") && message.ends_with("out of memory");
    match class {
        sys::MLX_RS_INVALID_ARGUMENT => Error::new(ErrorKind::InvalidArgument, message),
        sys::MLX_RS_OUT_OF_MEMORY => Error::new(ErrorKind::OutOfMemory, message),
        _ if is_from_gpu_allocator => {
            Error::new(ErrorKind::OutOfMemory, format!("out of memory: {message}"))
        }
        _ => Error::new(ErrorKind::Backend, message),
    }
}

#[cfg(test)]
mod tests {
    use super::{ErrorKind, classify, sys};

    #[test]
    fn a_gpus_refusal_to_allocate_is_out_of_memory() {
        let classify = |message| classify(sys::MLX_RS_OTHER_FAILURE, message);
        for message in [
            "[metal::malloc] Attempting to allocate 99 bytes which is greater than the maximum",
            "[metal::malloc] Resource limit (499000) exceeded.",
            "[malloc] Unable to allocate 99 bytes.",
            "cudaMallocAsync(&data, size, stream) failed: out of memory",
        ] {
            let error = classify(message);
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{message}");
            assert_eq!(error.to_string(), format!("out of memory: {message}"));
        }
        let lost_device = "cudaMalloc(&data, size) failed: unspecified launch failure";
        assert_eq!(classify(lost_device).kind(), ErrorKind::Backend);
    }
}
