//! Starting computation, and waiting for it.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::error::Result;
use crate::ffi::event::{self, Pending};
use crate::tree::{TreeRefs, collect_arrays};

/// Computes every array in `trees`, and waits. Other threads can use MLX during the wait.
///
/// An array that fails gives its error every time that it, or anything built on it, is evaluated.
pub fn eval(trees: impl TreeRefs) -> Result<()> {
    event::evaluate(&collect_arrays(&trees)?)
}

/// Starts computing every array in `trees`, so that the device works while the caller builds the
/// next graph. Reading one of the arrays waits for it.
///
/// It does wait inside a transform, for all but the last part of a graph that is long or allocates
/// much, and for the few operations whose failure depends on their values: matrix inverses and
/// factorizations, and `masked_scatter`. [`Event::start`] never waits.
pub fn async_eval(trees: impl TreeRefs) -> Result<()> {
    Event::schedule(trees).map(drop)
}

/// The completion of one evaluation, to wait on, poll or `await` from any thread.
///
/// As a future it works on any executor, and needs no thread of its own.
///
/// ```
/// use mlx_rs::{Array, Event, Result};
///
/// async fn square(x: &Array) -> Result<f32> {
///     let y = x.square()?;
///     Event::start(&y)?.await?;
///     y.item()
/// }
///
/// let event = Event::schedule(&Array::scalar(2.0f32)?)?;
/// event.wait()?;
/// assert!(event.is_ready()?);
/// # Ok::<(), mlx_rs::Error>(())
/// ```
pub struct Event(Pending);

impl Event {
    /// Does what [`async_eval`] does, and returns its completion.
    pub fn schedule(trees: impl TreeRefs) -> Result<Self> {
        Pending::schedule(&collect_arrays(&trees)?).map(Self)
    }

    /// Starts computing every array in `trees`, and never waits for a device.
    ///
    /// The device is given the first part of a large graph now, and the others as the event is
    /// awaited, waited on or polled. Dropping the event leaves those unevaluated.
    pub fn start(trees: impl TreeRefs) -> Result<Self> {
        let event = Self(Pending::new(&collect_arrays(&trees)?)?);
        event.is_ready().and(Ok(event))
    }

    /// Waits for these arrays, but not for work scheduled after them.
    pub fn wait(&self) -> Result<()> {
        self.0.wait()
    }

    /// Whether the arrays have been computed, or the error if that failed.
    pub fn is_ready(&self) -> Result<bool> {
        Ok(self.0.poll(None)?.is_ready())
    }
}

impl Future for Event {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll(Some(context.waker().clone()))?.map(Ok)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").finish_non_exhaustive()
    }
}
