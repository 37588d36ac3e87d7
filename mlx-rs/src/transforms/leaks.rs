//! Mending state that a traced function has changed through a shared reference.
//!
//! Under `vmap`, `compile` and export such state would be left holding placeholders.

use std::cell::RefCell;

use crate::array::Array;
use crate::error::Result;
use crate::ffi::{ArrayList, tracing};

/// Puts a state back if it holds a placeholder, and then says what happened.
type Repair = Box<dyn FnOnce() -> Result<()>>;

thread_local! {
    static REPAIRS: RefCell<Option<Vec<Repair>>> = const { RefCell::new(None) };
}

/// Has `repair` run when this thread's outermost such transform ends, if it is inside one.
pub(crate) fn after_trace(repair: impl FnOnce() -> Repair) {
    if REPAIRS.try_with(|repairs| repairs.borrow().is_some()).unwrap_or(false) {
        let repair = repair();
        REPAIRS.with_borrow_mut(|repairs| repairs.get_or_insert_default().push(repair));
    }
}

pub(crate) fn has_placeholder(array: &Array) -> Result<bool> {
    tracing::has_placeholder(&ArrayList::new([array])?, &ArrayList::empty()?)
}

/// Runs a transform, and then the repairs, however it ends.
pub(super) fn watching<R>(transform: impl FnOnce() -> Result<R>) -> Result<R> {
    struct OnFailure;
    impl Drop for OnFailure {
        fn drop(&mut self) {
            let _ = repair_all();
        }
    }
    if REPAIRS.try_with(|repairs| repairs.borrow().is_some()).unwrap_or(true) {
        return transform();
    }
    REPAIRS.set(Some(Vec::new()));
    let _on_exit = OnFailure;
    let result = transform()?;
    repair_all().and(Ok(result))
}

/// Latest first, so that a state that changed twice goes back to the start.
fn repair_all() -> Result<()> {
    let outcomes =
        Vec::from_iter(REPAIRS.take().into_iter().flatten().rev().map(|repair| repair()));
    outcomes.into_iter().collect()
}
