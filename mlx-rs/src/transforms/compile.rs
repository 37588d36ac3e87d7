//! Tracing a function once, and replaying its optimized graph.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ThreadId};
use std::{fmt, mem};

use parking_lot::Mutex;

use super::trace::{Flat, build_graph, hollow, rebuild, recursive_transform, with_closure};
use crate::array::Array;
use crate::backend::{self, Source};
use crate::device::{Device, DeviceKind};
use crate::error::{Result, ensure, invalid};
use crate::ffi::transforms::{self as raw, TraceCache};
use crate::ffi::{self, ArrayList};
use crate::random::state as random;
use crate::tree::{self, Tree};

/// How much [`compile`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompileMode {
    /// Merges repeated work and fuses element-wise operations. This is the default.
    Enabled,
    /// Merges repeated work, but generates no kernels.
    NoFuse,
    /// Fuses, but does not merge.
    NoSimplify,
    /// Runs the function itself on every call, so that arrays can be read and printed inside it.
    /// This is the default if `MLX_DISABLE_COMPILE` is set.
    Disabled,
}

static MODE: Mutex<Option<CompileMode>> = Mutex::new(None);

/// Sets the mode of the whole process. Existing traces are kept, though unused while disabled.
#[doc(alias = "disable_compile", alias = "enable_compile")]
pub fn set_compile_mode(mode: CompileMode) {
    *MODE.lock() = Some(mode);
}

fn mode() -> CompileMode {
    let mode = *MODE.lock().get_or_insert_with(|| match std::env::var_os("MLX_DISABLE_COMPILE") {
        Some(_) => CompileMode::Disabled,
        None => CompileMode::Enabled,
    });
    // Without our patch, MLX loads its CPU kernels from a folder that any user can write to.
    let shares_kernels =
        backend::source() == Source::Prebuilt && Device::current().kind() == DeviceKind::Cpu;
    if shares_kernels && mode != CompileMode::Disabled { CompileMode::NoFuse } else { mode }
}

/// Makes a function that is traced once for each signature, and then replayed with its
/// element-wise operations fused.
///
/// A signature is the input's structure, constants, shapes and dtypes, with the stream and the
/// thread. `function` does not run on a replay, so whatever it captures is fixed; random draws are
/// still fresh on every call. On the CPU, fusing runs `g++`, and is skipped if there is none.
///
/// ```
/// use mlx_rs::prelude::*;
///
/// let silu = compile(|x: &Array| x * x.sigmoid()?);
/// assert_eq!(silu.call(&Array::scalar(0.0f32)?)?.item::<f32>()?, 0.0);
/// # Ok::<(), Error>(())
/// ```
pub fn compile<'a, X, Y>(
    function: impl Fn(&X) -> Result<Y> + Send + Sync + 'a,
) -> Compiled<'a, X, Y> {
    Compiled(compile_mut(move |(), input| function(input)))
}

/// [`compile`] for a function that also updates a state, such as a model and its optimizer.
///
/// The function may replace the state's arrays. It is an error if it changes the state's structure
/// or constants, because a replay could not repeat that. After an error, the arrays that the state
/// still has are as they were before the call.
pub fn compile_mut<'a, S: ?Sized, X, Y>(
    function: impl Fn(&mut S, &X) -> Result<Y> + Send + Sync + 'a,
) -> CompiledMut<'a, S, X, Y> {
    CompiledMut { function: Box::new(function), shapeless: false, traces: Mutex::default() }
}

/// A function made by [`compile`]. Dropping it frees its traces.
pub struct Compiled<'a, X, Y>(CompiledMut<'a, (), X, Y>);

type Function<'a, S, X, Y> = dyn Fn(&mut S, &X) -> Result<Y> + Send + Sync + 'a;

/// A function made by [`compile_mut`]. Dropping it frees its traces.
pub struct CompiledMut<'a, S: ?Sized, X, Y> {
    function: Box<Function<'a, S, X, Y>>,
    shapeless: bool,
    traces: Mutex<HashMap<Vec<u8>, Arc<Entry<Y>>>>,
}

impl<X: Tree + Clone, Y: Tree + Clone> Compiled<'_, X, Y> {
    /// Runs the function.
    pub fn call(&self, input: &X) -> Result<Y> {
        self.0.call(&mut (), input)
    }

    /// Reuses a trace for inputs of other shapes, as long as ranks and dtypes are the same.
    ///
    /// # Safety
    /// As for [`CompiledMut::shapeless`].
    #[allow(unsafe_code)]
    #[must_use]
    pub unsafe fn shapeless(mut self) -> Self {
        self.0.forget_shapes();
        self
    }
}

impl<S: Tree + ?Sized, X: Tree + Clone, Y: Tree + Clone> CompiledMut<'_, S, X, Y> {
    /// Runs the function, and leaves the new arrays in `state`.
    pub fn call(&self, state: &mut S, input: &X) -> Result<Y> {
        // An enclosing transform needs the operations themselves.
        if ffi::event::is_tracing() || mode() == CompileMode::Disabled {
            return (self.function)(state, input);
        }
        let _guard = ffi::lock();
        let mut signature = Signature::new(self.shapeless)?;
        signature.add(state)?;
        let state_count = signature.count;
        signature.add(input)?;
        signature.arrays.push(&random::state()?)?;
        let entry = self.traces.lock().entry(signature.key).or_default().clone();

        let mut traced = |mut arrays: Vec<Array>| {
            let key = arrays.pop().ok_or_else(|| invalid!("compile: the random key is missing"))?;
            let input = rebuild(input, arrays.split_off(state_count))?;
            let loan = StateLoan::new(&mut *state, arrays)?;
            let (output, draws) = random::drawing_from(key, || (self.function)(loan.state, &input));
            let output = output?;
            let mut outputs = loan.new_arrays()?;
            outputs.extend(tree::leaves(&output));
            *entry.output.lock() = Some((hollow(&output)?, draws));
            Ok(outputs)
        };
        let mut outputs = entry.trace.run(&mut traced, &signature.arrays, self.shapeless)?;

        let recorded = entry.output.lock().clone();
        let (mut output, draws) =
            recorded.ok_or_else(|| invalid!("compile: nothing was traced"))?;
        tree::set_leaves(&mut output, outputs.split_off(state_count))?;
        tree::set_leaves(state, outputs)?;
        random::advance(draws)?;
        Ok(output)
    }

    /// Reuses a trace for inputs of other shapes, as long as ranks and dtypes are the same.
    ///
    /// # Safety
    /// MLX does not check a replay's shapes, and this crate's guards keep the lengths that they saw
    /// in the trace. Every later input must have shapes that each operation accepts, and for which
    /// the function would have built the same graph. Element-wise functions meet this.
    #[allow(unsafe_code)]
    #[must_use]
    pub unsafe fn shapeless(mut self) -> Self {
        self.forget_shapes();
        self
    }

    fn forget_shapes(&mut self) {
        self.shapeless = true;
        self.traces.get_mut().clear();
    }
}

/// The inputs of one call, and the bytes that tell their trace from every other.
struct Signature {
    key: Vec<u8>,
    arrays: ArrayList,
    count: usize,
    shapeless: bool,
}

impl Signature {
    fn new(shapeless: bool) -> Result<Self> {
        let stream = std::ptr::from_ref(ffi::context::current()?).addr();
        Ok(Self {
            key: stream.to_ne_bytes().into(),
            arrays: ArrayList::empty()?,
            count: 0,
            shapeless,
        })
    }

    fn add(&mut self, part: &(impl Tree + ?Sized)) -> Result<()> {
        let (mut layouts, mut outcome) = (Vec::new(), Ok(()));
        tree::walk(part, Some(&mut self.key), |leaf| {
            let array = leaf.array();
            layouts.extend([array.dtype() as i32, array.ndim() as i32]);
            layouts.extend(if self.shapeless { &[] } else { array.shape() });
            self.count += 1;
            outcome = mem::replace(&mut outcome, Ok(())).and_then(|()| self.arrays.push(array));
        });
        self.key.extend_from_slice(bytemuck::cast_slice(&layouts));
        outcome
    }
}

struct Entry<Y> {
    trace: Trace,
    /// The form of the result, and how many random keys a call uses.
    output: Mutex<Option<(Y, usize)>>,
}

impl<Y> Default for Entry<Y> {
    fn default() -> Self {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { trace: Trace { id, threads: Mutex::default() }, output: Mutex::new(None) }
    }
}

/// One signature's graph, of which MLX keeps a copy for each thread. An id is never used twice.
struct Trace {
    id: usize,
    threads: Mutex<HashMap<ThreadId, TraceCache>>,
}

impl Trace {
    fn run(&self, function: Flat<'_>, inputs: &ArrayList, shapeless: bool) -> Result<Vec<Array>> {
        raw::set_compile_mode(match mode() {
            CompileMode::Enabled => raw::MODE_ENABLED,
            CompileMode::NoFuse => raw::MODE_NO_FUSE,
            CompileMode::NoSimplify => raw::MODE_NO_SIMPLIFY,
            CompileMode::Disabled => raw::MODE_DISABLED,
        })?;
        let mut traced = |inputs| build_graph(inputs, &mut *function, raw::prepare_fusion);
        let mut apply = || {
            with_closure(&mut traced, |closure| {
                ffi::closure::apply(&raw::compile(closure, self.id, shapeless, &[])?, inputs)
            })
        };
        let thread = thread::current().id();
        if self.threads.lock().contains_key(&thread) {
            // A replay does not recurse, so it needs no large stack.
            return ffi::event::tracing(apply);
        }
        let mut attempt = Attempt { id: self.id, cache: Some(TraceCache::of_this_thread()?) };
        let outputs = recursive_transform(&mut apply)?;
        self.threads.lock().extend(attempt.cache.take().map(|cache| (thread, cache)));
        Ok(outputs)
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        for (_, cache) in self.threads.get_mut().drain() {
            drop(Attempt { id: self.id, cache: Some(cache) });
        }
    }
}

/// Erases a trace from one thread's cache, unless the cache is taken out first.
struct Attempt {
    id: usize,
    cache: Option<TraceCache>,
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(cache) = &self.cache {
            let _ = raw::erase_trace(cache, self.id);
        }
    }
}

/// A state that holds placeholders during a trace, and gets its arrays back however that ends.
struct StateLoan<'a, S: Tree + ?Sized> {
    state: &'a mut S,
    structure: Vec<u8>,
    arrays: Vec<(String, Array)>,
}

impl<'a, S: Tree + ?Sized> StateLoan<'a, S> {
    fn new(state: &'a mut S, placeholders: Vec<Array>) -> Result<Self> {
        let loan = Self { structure: structure(state), arrays: tree::flatten(state), state };
        tree::set_leaves(loan.state, placeholders)?;
        Ok(loan)
    }

    fn new_arrays(&self) -> Result<Vec<Array>> {
        ensure!(
            structure(self.state) == self.structure,
            "compile_mut: the function changed the structure of its state, or a constant in it; \
             keep counters in arrays, and create all state before the first call"
        );
        Ok(tree::leaves(self.state))
    }
}

impl<S: Tree + ?Sized> Drop for StateLoan<'_, S> {
    fn drop(&mut self) {
        // By path, in case the structure has changed, and in order among equal paths.
        let mut by_path: HashMap<_, Vec<_>> = HashMap::new();
        for (path, array) in self.arrays.drain(..).rev() {
            by_path.entry(path).or_default().push(array);
        }
        let _ = tree::for_each_mut(self.state, |mut leaf| {
            if let Some(array) = by_path.get_mut(leaf.path()).and_then(Vec::pop) {
                leaf.set_frozen(array.frozen);
                leaf.set(array);
            }
            Ok(())
        });
    }
}

fn structure(state: &(impl Tree + ?Sized)) -> Vec<u8> {
    let mut key = Vec::new();
    tree::walk(state, Some(&mut key), |_| {});
    key
}

impl<X, Y> fmt::Debug for Compiled<'_, X, Y> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled").finish_non_exhaustive()
    }
}

impl<S: ?Sized, X, Y> fmt::Debug for CompiledMut<'_, S, X, Y> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompiledMut").finish_non_exhaustive()
    }
}
