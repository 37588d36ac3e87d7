//! Scheduling under the lock, and waiting outside it.

use std::cell::Cell;

use super::bind::{bind, handle};
use super::{ArrayList, context, lock};
use crate::error::Result;

thread_local! {
    static TRACING: Cell<bool> = const { Cell::new(false) };
}

/// Runs a transform. Inside it MLX evaluates only synchronously.
pub(crate) fn tracing<R>(transform: impl FnOnce() -> R) -> R {
    context::with_local(&TRACING, true, transform)
}

pub(crate) fn is_tracing() -> bool {
    TRACING.get()
}

handle!(Pending(mlx_rs_event), freed by mlx_rs_event_free);

impl Pending {
    pub(crate) fn schedule(arrays: &ArrayList) -> Result<Self> {
        let guard = lock();
        // MLX's evaluator reads this thread's default stream.
        context::current_raw(&guard)?;
        eval(arrays, is_tracing())
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the events are our own copies, and waiting on one is thread-safe.
        unsafe { mlx_sys::mlx_rs_event_wait(self.0) };
        wait(self)
    }
}

bind! { plain:
    fn eval = mlx_rs_schedule(arrays: &ArrayList, tracing: bool) -> Pending;
    fn is_signaled = mlx_rs_event_is_signaled(event: &Pending) -> bool;
    fn wait = mlx_rs_event_check(event: &Pending) -> ();
}
