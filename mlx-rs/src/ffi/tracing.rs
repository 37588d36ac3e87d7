//! Whether operations are being built for a transform.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::bind::bind;
use super::{ArrayList, context};
use crate::array::Array;
use crate::error::Result;

thread_local! {
    static IS_TRACING: Cell<bool> = const { Cell::new(false) };
}

/// The transforms that are running, on all threads.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// Runs a transform.
pub(crate) fn tracing<R>(transform: impl FnOnce() -> R) -> R {
    struct Finish;
    impl Drop for Finish {
        fn drop(&mut self) {
            RUNNING.fetch_sub(1, Ordering::Relaxed);
        }
    }
    RUNNING.fetch_add(1, Ordering::Relaxed);
    let _on_exit = Finish;
    context::with_local(&IS_TRACING, true, transform)
}

/// Whether this thread is inside a transform.
pub(crate) fn is_tracing() -> bool {
    IS_TRACING.get()
}

/// Whether a transform may see what is built from `arrays`. It may be another thread's, whose
/// closure has handed work to this one.
pub(crate) fn is_traced(arrays: impl IntoIterator<Item = impl AsRef<Array>>) -> Result<bool> {
    Ok(is_tracing() || (is_any_running() && has_tracer(&ArrayList::new(arrays)?)?))
}

pub(crate) fn is_any_running() -> bool {
    RUNNING.load(Ordering::Relaxed) > 0
}

bind! { plain:
    fn is_only_compiling = mlx_rs_is_only_compiling() -> bool;
    fn has_tracer = mlx_rs_graph_has_tracer(arrays: &ArrayList) -> bool;
    fn has_placeholder = mlx_rs_graph_has_placeholder(
        arrays: &ArrayList, ignored: &ArrayList
    ) -> bool;
}
