//! Freeing a handle without waiting for the lock, and dropping what a closure captured outside it.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{self, AtomicBool, Ordering};
use std::sync::{LazyLock, mpsc};
use std::thread;

use parking_lot::Mutex;

use super::closure::Callback;
use super::context::with_local;
use super::lock::{Guard, is_held, try_lock};

/// A handle that was dropped while another thread held the lock.
struct Deferred(*mut c_void, unsafe fn(*mut c_void));

// SAFETY: any thread may free a handle under the lock.
unsafe impl Send for Deferred {}

static DEFERRED: Mutex<Vec<Deferred>> = Mutex::new(Vec::new());
static HAS_DEFERRED: AtomicBool = AtomicBool::new(false);

// None of these has a destructor, so they outlast every thread-local that does.
thread_local! {
    static CAPTURES: RefCell<ManuallyDrop<Vec<Callback>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    static HAS_CAPTURES: Cell<bool> = const { Cell::new(false) };
    static IS_DROPPING: Cell<bool> = const { Cell::new(false) };
    static FREES_FOR_OTHERS: Cell<bool> = const { Cell::new(false) };
}

/// Calls `free` under the lock: now, or else as its holder lets go.
///
/// # Safety
/// `free` must be right to call once with `handle`, on any thread.
#[inline]
pub(super) unsafe fn free(handle: *mut c_void, free: unsafe fn(*mut c_void)) {
    match try_lock() {
        // SAFETY: the lock is held.
        Some(_guard) => unsafe { free(handle) },
        None => defer(Deferred(handle, free)),
    }
}

#[cold]
fn defer(handle: Deferred) {
    DEFERRED.lock().push(handle);
    HAS_DEFERRED.store(true, Ordering::SeqCst);
    // The holder may have left, and have looked, before the flag was set.
    atomic::fence(Ordering::SeqCst);
    drop(try_lock());
}

#[inline]
pub(super) fn has_deferred() -> bool {
    HAS_DEFERRED.load(Ordering::SeqCst)
}

#[inline]
pub(super) fn free_deferred(_: &Guard) {
    #[cold]
    fn free_all() {
        HAS_DEFERRED.store(false, Ordering::SeqCst);
        let handles = mem::take(&mut *DEFERRED.lock());
        with_local(&FREES_FOR_OTHERS, true, || {
            // SAFETY: the lock is held, and each was given up by its owner.
            handles.into_iter().for_each(|Deferred(handle, free)| unsafe { free(handle) });
        });
    }
    if has_deferred() {
        free_all();
    }
}

/// Takes a callback that MLX has finished with. Its captures' `Drop` is the caller's code, so it
/// runs once this thread has left MLX.
pub(super) fn retire(callback: Callback) {
    if is_held() && !FREES_FOR_OTHERS.get() {
        CAPTURES.with_borrow_mut(|captures| captures.push(callback));
        return HAS_CAPTURES.set(true);
    }
    // This thread is a stream's, or is a stranger that may hold a lock which the `Drop` needs.
    static DROPPER: LazyLock<mpsc::Sender<Callback>> = LazyLock::new(|| {
        let (sender, callbacks) = mpsc::channel();
        let serve = move || callbacks.into_iter().for_each(drop_quietly);
        let _ = thread::Builder::new().name("mlx-drops".into()).spawn(serve);
        sender
    });
    // If no thread could be started, a leak is all that is safe.
    let _ = DROPPER.send(callback).map_err(mem::forget);
}

/// Drops the retired callbacks in a loop, since each may retire another.
#[inline]
pub(super) fn drop_captures() {
    #[cold]
    fn drop_all() {
        with_local(&IS_DROPPING, true, || {
            while HAS_CAPTURES.replace(false) {
                ManuallyDrop::into_inner(CAPTURES.take()).into_iter().for_each(drop_quietly);
            }
        });
    }
    if HAS_CAPTURES.get() && !IS_DROPPING.get() {
        drop_all();
    }
}

/// A panic here belongs to no call that could report it.
fn drop_quietly(callback: Callback) {
    let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(callback)));
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use crate::transforms::checkpoint;
    use crate::{Array, Result, ffi};

    /// Says on which thread it is dropped.
    struct Witness(mpsc::Sender<Option<String>>);

    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.send(thread::current().name().map(String::from)).unwrap();
        }
    }

    #[test]
    fn dropping_and_cloning_do_not_wait_for_the_lock() -> Result<()> {
        const DEADLINE: Duration = Duration::from_secs(600);
        let ((report, dropped_on), (finish, finished)) = (mpsc::channel(), mpsc::channel());
        let witness = Witness(report);
        let negate = move |x: &Array| {
            let _captured = &witness;
            -x
        };
        let array = checkpoint(negate, &Array::from_slice(&[1, 2], 2)?)?;
        let guard = ffi::lock();
        thread::spawn(move || {
            let size = array.clone().shape()[0];
            drop(array);
            finish.send(size)
        });
        assert_eq!(finished.recv_timeout(DEADLINE), Ok(2));
        assert!(dropped_on.try_recv().is_err());
        drop(guard);
        assert_eq!(dropped_on.recv_timeout(DEADLINE), Ok(Some("mlx-drops".into())));
        Ok(())
    }
}
