//! Evaluations. The shim releases the lock whenever one waits.

use std::task::{Poll, Waker};

use mlx_sys as sys;

use super::bind::{Output, bind, handle};
use super::runtime::WAITERS;
use super::tracing::is_tracing;
use super::{ArrayList, context, waker};
use crate::error::Result;

handle!(Pending(mlx_rs_event), freed by mlx_rs_event_free);

/// Computes the arrays, and waits.
pub(crate) fn evaluate(arrays: &ArrayList) -> Result<()> {
    let _guard = context::enter()?;
    eval(arrays)
}

impl Pending {
    /// An evaluation of which nothing has been handed to a device.
    pub(crate) fn new(arrays: &ArrayList) -> Result<Self> {
        event_new(arrays)
    }

    /// One of which everything has.
    pub(crate) fn schedule(arrays: &ArrayList) -> Result<Self> {
        let _guard = context::enter()?;
        schedule(arrays, is_tracing())
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let _guard = context::enter()?;
        wait(self)
    }

    /// Does what can be done without waiting. If more is left, `waker` is told when to try again.
    pub(crate) fn poll(&self, waker: Option<Waker>) -> Result<Poll<()>> {
        let guard = context::enter()?;
        let Progress { is_over, obstacle } = poll(self)?;
        match (waker, obstacle) {
            _ if is_over => return Ok(Poll::Ready(())),
            // Under the lock, which keeps a stream's obstacles in order.
            (Some(waker), Some((stream, obstacle))) => waker::wake_after(stream, obstacle, waker)?,
            (Some(waker), None) => {
                drop(guard);
                waker.wake();
            }
            (None, _) => {}
        }
        Ok(Poll::Pending)
    }
}

/// Work on one stream that has to end before an evaluation can go on.
pub(super) struct Obstacle(Pending);

impl Obstacle {
    pub(super) fn wait(&self) {
        let _inside = WAITERS.read();
        // SAFETY: an obstacle's events are its own copies, and waiting on one is thread-safe.
        unsafe { sys::mlx_rs_event_wait(self.0.0) };
    }
}

pub(crate) struct Progress {
    is_over: bool,
    obstacle: Option<(i32, Obstacle)>,
}

impl Output for Progress {
    type Raw = sys::mlx_rs_progress;

    unsafe fn adopt(raw: Self::Raw) -> Result<Self> {
        let obstacle = || (raw.stream, Obstacle(Pending(raw.obstacle)));
        Ok(Self { is_over: raw.is_over, obstacle: (!raw.obstacle.ctx.is_null()).then(obstacle) })
    }
}

bind! { plain:
    fn event_new = mlx_rs_event_new(arrays: &ArrayList) -> Pending;
    fn eval = mlx_rs_evaluate(arrays: &ArrayList) -> ();
    fn schedule = mlx_rs_schedule(arrays: &ArrayList, finish: bool) -> Pending;
    fn wait = mlx_rs_event_finish(event: &Pending) -> ();
    fn poll = mlx_rs_event_poll(event: &Pending) -> Progress;
}
