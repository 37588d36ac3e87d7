//! The pool of streams, and which of them each thread's operations go to.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::LocalKey;

use mlx_sys as sys;

use super::bind::{bind, handle};
use super::device::{Device, DeviceHandle, DeviceKind};
use super::lock::{Guard, lock};
use crate::error::{Error, ErrorKind, Result};

handle!(StreamHandle(mlx_stream), freed by mlx_stream_free);

/// An MLX stream. It is never freed, because MLX never ends a stream's thread; it is reused.
pub(crate) struct Slot {
    pub(crate) handle: StreamHandle,
    pub(crate) device: Device,
    /// The count of `Stream` values, plus one for a device's default stream.
    users: AtomicUsize,
}

impl Slot {
    pub(crate) fn retain(&'static self) -> &'static Self {
        self.users.fetch_add(1, Ordering::Relaxed);
        self
    }

    pub(crate) fn release(&self) {
        self.users.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Where a thread's operations go.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    Default,
    Device(Device),
    Stream(&'static Slot),
}

thread_local! {
    static SCOPE: Cell<Scope> = const { Cell::new(Scope::Default) };
    /// What `SCOPE` resolved to, and the epoch in which it did.
    static RESOLVED: Cell<Option<(&'static Slot, u64)>> = const { Cell::new(None) };
    static HAS_ENDED: Cell<bool> = const { Cell::new(false) };
}

/// Keeps this thread's later destructors away from MLX's thread-locals, which are about to go.
pub(super) extern "C" fn end_thread() {
    HAS_ENDED.set(true);
    RESOLVED.set(None);
}

/// Process-wide state, kept under the lock.
pub(crate) struct Streams {
    /// Advances when a process-wide default changes, ours or MLX's.
    epoch: Cell<u64>,
    default_device: Cell<Device>,
    mlx_default_device: Cell<Option<Device>>,
    gpu_failure: OnceCell<String>,
    defaults: RefCell<Vec<&'static Slot>>,
    pool: RefCell<Vec<&'static Slot>>,
}

impl Streams {
    pub(super) const fn new() -> Self {
        Self {
            epoch: Cell::new(0),
            default_device: Cell::new(Device::CPU),
            mlx_default_device: Cell::new(None),
            gpu_failure: OnceCell::new(),
            defaults: RefCell::new(Vec::new()),
            pool: RefCell::new(Vec::new()),
        }
    }

    pub(super) fn start(&self, gpu: Result<()>) {
        match gpu {
            Ok(()) => self.default_device.set(Device { kind: DeviceKind::Gpu, index: 0 }),
            Err(error) => drop(self.gpu_failure.set(error.to_string())),
        }
        // Creates MLX's stream tables before the exit handler is registered. A failure here is
        // met again, and reported, by the first operation.
        let _ = (self.default_of(Device::CPU), self.default_of(self.default_device.get()));
    }

    fn acquire(&self, device: Device) -> Result<&'static Slot> {
        let mut pool = self.pool.borrow_mut();
        let idle = |slot: &&&Slot| slot.device == device && slot.users.load(Ordering::Relaxed) == 0;
        if let Some(slot) = pool.iter().find(idle) {
            return Ok(slot.retain());
        }
        let handle = new_stream(&device.handle()?)?;
        let slot = Box::leak(Box::new(Slot { handle, device, users: AtomicUsize::new(1) }));
        pool.push(slot);
        Ok(slot)
    }

    fn default_of(&self, device: Device) -> Result<&'static Slot> {
        let mut defaults = self.defaults.borrow_mut();
        if let Some(slot) = defaults.iter().find(|slot| slot.device == device) {
            return Ok(slot);
        }
        let slot = self.acquire(device)?;
        defaults.push(slot);
        Ok(slot)
    }

    #[inline]
    fn current(&self) -> Result<&'static Slot> {
        match RESOLVED.get() {
            Some((slot, epoch)) if epoch == self.epoch.get() => Ok(slot),
            _ => self.resolve(),
        }
    }

    #[cold]
    fn resolve(&self) -> Result<&'static Slot> {
        if HAS_ENDED.get() {
            let message = "MLX cannot compute in the destructor of a thread-local";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let slot = match SCOPE.get() {
            Scope::Default => self.default_of(self.default_device.get())?,
            Scope::Device(device) => self.default_of(device)?,
            Scope::Stream(slot) => slot,
        };
        adopt_streams(&slot.handle, &self.default_of(Device::CPU)?.handle)?;
        if self.mlx_default_device.replace(Some(slot.device)) != Some(slot.device) {
            self.advance();
        }
        RESOLVED.set(Some((slot, self.epoch.get())));
        Ok(slot)
    }

    fn advance(&self) {
        self.epoch.set(self.epoch.get() + 1);
    }
}

/// The stream for this thread's next operation, which is also made MLX's default.
#[inline]
pub(super) fn current_raw(guard: &Guard) -> Result<sys::mlx_stream> {
    Ok(guard.streams.current()?.handle.0)
}

/// Takes the lock, and makes this thread's stream MLX's default, which its evaluator and its
/// transforms read.
pub(crate) fn enter() -> Result<Guard> {
    let guard = lock();
    current_raw(&guard)?;
    Ok(guard)
}

pub(crate) fn current() -> Result<&'static Slot> {
    lock().streams.current()
}

pub(crate) fn current_device() -> Device {
    match SCOPE.get() {
        Scope::Default => lock().streams.default_device.get(),
        Scope::Device(device) => device,
        Scope::Stream(slot) => slot.device,
    }
}

/// A stream that nobody else is using, already retained.
pub(crate) fn acquire(device: Device) -> Result<&'static Slot> {
    lock().streams.acquire(device)
}

pub(crate) fn default_of(device: Device) -> Result<&'static Slot> {
    lock().streams.default_of(device)
}

pub(crate) fn set_default_device(device: Device) {
    let guard = lock();
    guard.streams.default_device.set(device);
    guard.streams.advance();
}

/// Why no GPU can be used, if none can.
pub(crate) fn gpu_failure() -> Option<String> {
    lock().streams.gpu_failure.get().cloned()
}

pub(crate) fn with_scope<R>(scope: Scope, body: impl FnOnce() -> R) -> R {
    struct Unresolve;
    impl Drop for Unresolve {
        fn drop(&mut self) {
            RESOLVED.set(None);
        }
    }
    RESOLVED.set(None);
    let _on_exit = Unresolve;
    with_local(&SCOPE, scope, body)
}

/// Gives a thread-local another value while `body` runs, even if it panics.
pub(crate) fn with_local<T: Copy, R>(
    local: &'static LocalKey<Cell<T>>,
    value: T,
    body: impl FnOnce() -> R,
) -> R {
    struct Restore<T: Copy + 'static>(&'static LocalKey<Cell<T>>, T);
    impl<T: Copy> Drop for Restore<T> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _on_exit = Restore(local, local.replace(value));
    body()
}

bind! { returning:
    fn new_stream = mlx_stream_new_thread_unsafe(device: &DeviceHandle) -> StreamHandle;
}

bind! { plain:
    fn adopt_streams = mlx_rs_adopt_streams(current: &StreamHandle, cpu: &StreamHandle) -> ();
    fn stream_index = mlx_stream_get_index(stream: &StreamHandle) -> i32;
    fn synchronize = mlx_synchronize(stream: &StreamHandle) -> ();
    fn release_buffers = mlx_rs_release_buffers(stream: &StreamHandle) -> ();
}
