//! The process-wide lock. It guards MLX's own code, and is never held while a caller's code runs or
//! a device is waited for.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::Deref;

use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;

use super::context::Streams;
use super::{disposal, runtime};

struct Lock {
    /// In a cell so that a forked child can replace it.
    mutex: UnsafeCell<RawMutex>,
    state: State,
}

// SAFETY: the state is reached only through a `Guard`.
unsafe impl Sync for Lock {}

static LOCK: Lock = Lock {
    mutex: UnsafeCell::new(RawMutex::INIT),
    state: State { started: Cell::new(false), streams: Streams::new() },
};

thread_local! {
    /// How many times over this thread holds the lock.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct State {
    started: Cell<bool>,
    pub(super) streams: Streams,
}

/// One hold of the lock. It must not be used inside [`unlocked`].
pub(crate) struct Guard(PhantomData<*const State>);

/// Takes the lock, which a thread may hold several times over.
#[inline]
pub(crate) fn lock() -> Guard {
    if DEPTH.get() == 0 {
        mutex().lock();
    }
    enter()
}

/// The lock, unless another thread holds it.
#[inline]
pub(super) fn try_lock() -> Option<Guard> {
    (is_held() || mutex().try_lock()).then(enter)
}

#[inline]
pub(super) fn is_held() -> bool {
    DEPTH.get() > 0
}

/// Runs `body` without the lock, however often this thread holds it.
pub(crate) fn unlocked<R>(body: impl FnOnce() -> R) -> R {
    struct Resume(usize);
    impl Drop for Resume {
        fn drop(&mut self) {
            resume(self.0);
        }
    }
    let _on_exit = Resume(suspend());
    body()
}

/// Releases the lock, and returns what [`resume`] needs to undo that.
pub(super) fn suspend() -> usize {
    let depth = DEPTH.get();
    if depth > 0 {
        release();
    }
    depth
}

pub(super) fn resume(depth: usize) {
    if depth > 0 {
        let guard = lock();
        // Another thread may have changed MLX's default device. A failure is met again later.
        let _ = super::context::current_raw(&guard);
        DEPTH.set(DEPTH.get() + depth);
    }
}

/// Frees the lock in the child of a fork, where the thread that held it does not exist.
pub(super) extern "C" fn reset_after_fork() {
    if !is_held() {
        // SAFETY: this is the process's only thread, and it is not using the mutex.
        unsafe { LOCK.mutex.get().write(RawMutex::INIT) };
    }
}

#[inline]
fn mutex() -> &'static RawMutex {
    // SAFETY: it is written only while nothing refers to it.
    unsafe { &*LOCK.mutex.get() }
}

#[inline]
fn enter() -> Guard {
    let depth = DEPTH.replace(DEPTH.get() + 1);
    let guard = Guard(PhantomData);
    if depth == 0 {
        if !guard.started.replace(true) {
            runtime::start(&guard);
        }
        disposal::free_deferred(&guard);
    }
    guard
}

#[inline]
fn release() {
    DEPTH.set(0);
    // SAFETY: this thread holds it.
    unsafe { mutex().unlock() };
    if disposal::has_deferred() {
        free_leftovers();
    }
}

/// What was dropped meanwhile must not stay until somebody next uses MLX.
#[cold]
fn free_leftovers() {
    while disposal::has_deferred() && mutex().try_lock() {
        std::mem::forget(enter());
        DEPTH.set(0);
        // SAFETY: this thread has just taken it.
        unsafe { mutex().unlock() };
    }
}

impl Deref for Guard {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &LOCK.state
    }
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        match DEPTH.get() {
            1 => {
                release();
                disposal::drop_captures();
            }
            depth => DEPTH.set(depth - 1),
        }
    }
}
