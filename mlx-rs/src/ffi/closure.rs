//! Rust closures that C can call. A panic or an `Err` is parked, and resumed once C has returned.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use mlx_sys::{self as sys, mlx_vector_array};
use parking_lot::Mutex;

use super::array::{Array, ArrayList, Arrays};
use super::bind::{Output, bind, handle};
use super::disposal;
use super::lock::lock;
use super::transforms::{Keywords, keyword_get};
use crate::error::{Error, Result, invalid};

/// What MLX passes to a callback.
pub(crate) struct Call<'a> {
    pub(crate) inputs: Arrays,
    keywords: Option<&'a Keywords>,
}

impl Call<'_> {
    pub(crate) fn keyword(&self, name: &str) -> Result<Array> {
        keyword_get(self.keywords.ok_or_else(|| invalid!("no keywords were passed"))?, name)
    }
}

/// It is called under the lock, and has to release that around any code of the crate's caller.
pub(crate) type Callback = Box<dyn Fn(Call<'_>) -> Result<Arrays> + Send + Sync>;

enum Failure {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

/// Set and taken within one hold of the lock.
static PARKED: Mutex<Option<Failure>> = Mutex::new(None);

/// The error of the callback that made the last call fail, if one did. A panic continues here.
pub(super) fn resume_failure() -> Option<Error> {
    let parked = PARKED.lock().take();
    match parked? {
        Failure::Error(error) => Some(error),
        Failure::Panic(payload) => panic::resume_unwind(payload),
    }
}

/// Lends `body` to `lend` as a callback, which fails if MLX calls it after `lend` has returned.
/// `lend` must not put it where another thread can call it, as in a graph.
pub(crate) fn scoped<R>(
    mut body: &mut dyn FnMut(Call<'_>) -> Result<Arrays>,
    lend: impl FnOnce(Callback) -> R,
) -> R {
    struct Loan(Arc<AtomicPtr<c_void>>);
    impl Drop for Loan {
        fn drop(&mut self) {
            self.0.store(ptr::null_mut(), Ordering::Relaxed);
        }
    }
    let loan = Loan(Arc::new(AtomicPtr::new(ptr::from_mut(&mut body).cast())));
    let borrowed = loan.0.clone();
    lend(Box::new(move |call| {
        let address = borrowed.swap(ptr::null_mut(), Ordering::Relaxed);
        // SAFETY: a non-null address means that the loan lasts and that no other call has `body`.
        // Only the lending thread has the callback.
        let body = unsafe { address.cast::<&mut dyn FnMut(Call<'_>) -> Result<Arrays>>().as_mut() };
        let result = body.ok_or_else(|| invalid!("a traced function was called again"))?(call);
        borrowed.store(address, Ordering::Relaxed);
        result
    }))
}

macro_rules! closures {
    ($($name:ident($raw:ident) = $new:ident($trampoline:ident), freed by $free:ident;)+) => {$(
        handle!($name($raw), freed by $free);

        impl $name {
            pub(crate) fn new(callback: Callback) -> Result<Self> {
                let _guard = lock();
                let payload = Box::into_raw(Box::new(callback)).cast();
                // SAFETY: the lock is held, and mlx-c owns the payload until it calls `release`.
                unsafe { Self::adopt(sys::$new(Some($trampoline), payload, Some(release))) }
            }
        }
    )+};
}

closures! {
    Closure(mlx_closure) = mlx_closure_new_func_payload(positional), freed by mlx_closure_free;
    KeywordClosure(mlx_closure_kwargs) = mlx_closure_kwargs_new_func_payload(with_keywords),
        freed by mlx_closure_kwargs_free;
}

unsafe extern "C" fn release(payload: *mut c_void) {
    // SAFETY: this is the box that `new` gave away, and mlx-c releases it once.
    disposal::retire(*unsafe { Box::from_raw(payload.cast::<Callback>()) });
}

/// Stores the callback's outputs in `result`, or parks its failure. Returns mlx-c's status.
///
/// # Safety
/// The arguments are those that mlx-c gave to a trampoline, and are borrowed for this call.
unsafe fn dispatch(
    result: *mut mlx_vector_array,
    inputs: mlx_vector_array,
    keywords: Option<sys::mlx_map_string_to_array>,
    payload: *mut c_void,
) -> c_int {
    let run = || {
        let inputs = ManuallyDrop::new(ArrayList(inputs)).to_vec()?;
        let keywords = keywords.map(|map| ManuallyDrop::new(Keywords(map)));
        // SAFETY: the payload is our callback.
        let callback = unsafe { &*payload.cast::<Callback>() };
        let mut list = ArrayList::new(callback(Call { inputs, keywords: keywords.as_deref() })?)?;
        // SAFETY: `result` points to an empty handle, which we free in exchange for ours.
        mem::swap(unsafe { &mut *result }, &mut list.0);
        Ok(())
    };
    *PARKED.lock() = Some(match panic::catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) => Failure::Error(error),
        Err(payload) => Failure::Panic(payload),
    });
    1
}

unsafe extern "C" fn positional(
    result: *mut mlx_vector_array,
    inputs: mlx_vector_array,
    payload: *mut c_void,
) -> c_int {
    // SAFETY: the arguments are passed on as mlx-c gave them.
    unsafe { dispatch(result, inputs, None, payload) }
}

unsafe extern "C" fn with_keywords(
    result: *mut mlx_vector_array,
    inputs: mlx_vector_array,
    keywords: sys::mlx_map_string_to_array,
    payload: *mut c_void,
) -> c_int {
    // SAFETY: the arguments are passed on as mlx-c gave them.
    unsafe { dispatch(result, inputs, Some(keywords), payload) }
}

bind! { plain:
    fn apply = mlx_closure_apply(function: &Closure, inputs: &ArrayList) -> Arrays;
}
