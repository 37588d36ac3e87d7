//! Streams: queues of work on a device.

use std::{fmt, ptr};

use crate::device::{Device, DeviceKind};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::ffi::context::{self, Scope, Slot};
use crate::ffi::{self};

/// A queue of work on one device. Work on different streams may run at the same time, and MLX
/// orders whatever depends on another stream's results.
///
/// Clones are the same stream. When the last is dropped, the stream and its worker thread go back
/// to a pool; work already on it still runs.
pub struct Stream(&'static Slot);

impl Stream {
    /// A stream on `device` that nothing else is using.
    pub fn new(device: Device) -> Result<Self> {
        context::acquire(device).map(Self)
    }

    /// The stream that [`Device::scope`] uses, which all threads share.
    pub fn default_for(device: Device) -> Result<Self> {
        Ok(Self(context::default_of(device)?.retain()))
    }

    /// The stream that this thread's next operation would run on.
    pub fn current() -> Result<Self> {
        Ok(Self(context::current()?.retain()))
    }

    /// The device that runs this stream's work.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Runs `body`. The operations that it builds on this thread go to this stream, whenever and
    /// wherever they are evaluated.
    pub fn scope<R>(&self, body: impl FnOnce() -> R) -> R {
        context::with_scope(Scope::Stream(self.0), body)
    }

    /// Waits for all the work that has been scheduled on this stream.
    pub fn synchronize(&self) -> Result<()> {
        // MLX's own wait would hold the lock, so this waits for a marker at the end of the queue.
        self.scope(|| ffi::ops::zeros(&[], Dtype::Float32)?.eval())?;
        context::release_buffers(&self.0.handle)
    }

    /// Runs `body` while the stream is idle, and keeps it so. No other thread can use MLX meanwhile.
    pub(crate) fn while_idle<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<R> {
        self.synchronize()?;
        let _guard = ffi::lock();
        context::synchronize(&self.0.handle)?;
        body()
    }

    /// MLX's number for the stream.
    pub(crate) fn index(&self) -> Result<i32> {
        context::stream_index(&self.0.handle)
    }
}

/// Runs `body` on the current stream if that is on the CPU, and otherwise on the CPU's default one.
pub(crate) fn on_cpu<R>(body: impl FnOnce() -> R) -> R {
    match Device::current().kind() {
        DeviceKind::Cpu => body(),
        DeviceKind::Gpu => Device::cpu().scope(body),
    }
}

impl Clone for Stream {
    fn clone(&self) -> Self {
        Self(self.0.retain())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.release();
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({}, {})", self.device(), self.index().unwrap_or(-1))
    }
}
