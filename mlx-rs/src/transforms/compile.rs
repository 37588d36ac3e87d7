//! Tracing a function once, and replaying its optimized graph.

use std::collections::HashMap;
use std::sync::Arc;
use std::{fmt, mem};

use parking_lot::Mutex;

use super::leaks;
use super::trace::{build_graph, hollow, rebuild, recursive_transform, with_locked_closure};
use crate::array::Array;
use crate::error::{Result, ensure, invalid};
use crate::ffi::closure::Closure;
use crate::ffi::{self, ArrayList, tracing, transforms as raw};
use crate::io::text::Few;
use crate::random::state as random;
use crate::tree::{self, Outline, Tree};

/// How much [`compile`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompileMode {
    /// Merges repeated work and fuses element-wise operations. This is the default.
    Enabled,
    /// Merges repeated work, but fuses nothing.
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
    *MODE.lock().get_or_insert_with(|| match std::env::var_os("MLX_DISABLE_COMPILE") {
        Some(_) => CompileMode::Disabled,
        None => CompileMode::Enabled,
    })
}

/// Makes a function that is traced once for each signature, and then replayed with its
/// element-wise operations fused.
///
/// A signature is the input's structure, constants, shapes and dtypes, with the stream. All threads
/// share the traces. `function` does not run on a replay, so whatever it captures is fixed; random
/// draws are still fresh on every call. On the CPU, operations are fused only where
/// [our kernels](crate::cpu) run, and that needs no compiler.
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
/// The function may replace the state's arrays; a new shape or dtype has the next call traced
/// again. It is an error, which names the paths, if it changes the state's structure or constants,
/// because a replay could not repeat that. After an error, the arrays that the state still has are
/// as they were before the call.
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
    traces: Mutex<HashMap<Vec<u8>, Arc<Trace<Y>>>>,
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
        match self.replay(state, input)? {
            Some(output) => Ok(output),
            None => (self.function)(state, input),
        }
    }

    /// Runs a trace, unless the function has to run itself.
    fn replay(&self, state: &mut S, input: &X) -> Result<Option<Y>> {
        // An enclosing transform needs the operations themselves.
        if tracing::is_tracing() || mode() == CompileMode::Disabled {
            return Ok(None);
        }
        let mut signature = Signature::new(self.shapeless)?;
        signature.add(state)?;
        let state_count = signature.count;
        signature.add(input)?;
        let Signature { key: signature, mut arrays, .. } = signature;
        if tracing::is_any_running() && tracing::has_tracer(&arrays)? {
            return Ok(None);
        }
        let known = self.traces.lock().get(&signature).cloned();
        let trace = match known {
            Some(trace) => trace,
            None if ffi::context::enter().and_then(|_guard| raw::can_compile())? => {
                // Two threads may both trace. Waiting for the other's closure could deadlock.
                let trace = leaks::watching(|| self.trace(state, input, &arrays, state_count))?;
                let trace = Arc::new(trace);
                self.traces.lock().entry(signature).or_insert_with(|| trace.clone());
                trace
            }
            None => return Ok(None),
        };
        let Some(key) = random::reserve(trace.draws)? else { return Ok(None) };
        arrays.push(&key)?;

        let mut outputs = ffi::closure::apply(&trace.program, &arrays)?;
        let mut output = trace.output.lock().clone();
        tree::set_leaves(&mut output, outputs.split_off(state_count))?;
        tree::set_leaves(state, outputs)?;
        Ok(Some(output))
    }

    fn trace(
        &self,
        state: &mut S,
        input: &X,
        arrays: &ArrayList,
        state_count: usize,
    ) -> Result<Trace<Y>> {
        let mut recorded = None;
        let mut function = |mut arrays: Vec<Array>| {
            let key = arrays.pop().ok_or_else(|| invalid!("compile: the random key is missing"))?;
            let input = rebuild(input, arrays.split_off(state_count))?;
            let loan = StateLoan::new(&mut *state, arrays)?;
            let (output, draws) = random::drawing_from(key, || (self.function)(loan.state, &input));
            let output = output?;
            let mut outputs = loan.new_arrays()?;
            outputs.extend(tree::leaves(&output));
            recorded = Some((hollow(&output)?, draws));
            Ok(outputs)
        };
        let mut examples = ArrayList::new(arrays.to_vec()?)?;
        examples.push(&Array::from_slice(&[0u32; 2], 2)?)?;
        let mode = match mode() {
            CompileMode::Enabled => raw::MODE_ENABLED,
            CompileMode::NoSimplify => raw::MODE_NO_SIMPLIFY,
            CompileMode::NoFuse | CompileMode::Disabled => raw::MODE_NO_FUSE,
        };
        let program = recursive_transform(|| {
            let traced = &mut |inputs| build_graph(inputs, &mut function, raw::prepare_fusion);
            with_locked_closure(traced, |f| raw::compile(f, &examples, self.shapeless, mode))
        })?;
        let (output, draws) = recorded.ok_or_else(|| invalid!("compile: nothing was traced"))?;
        Ok(Trace { program, output: Mutex::new(output), draws })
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

/// One signature's graph. Its inputs are the state's arrays, the input's, and a random key.
struct Trace<Y> {
    program: Closure,
    /// The form of the result.
    output: Mutex<Y>,
    /// How many random keys a call uses.
    draws: usize,
}

/// A state that holds placeholders during a trace, and gets its arrays back however that ends.
struct StateLoan<'a, S: Tree + ?Sized> {
    state: &'a mut S,
    structure: Vec<u8>,
    outline: Outline,
    arrays: Vec<(String, Array)>,
}

impl<'a, S: Tree + ?Sized> StateLoan<'a, S> {
    fn new(state: &'a mut S, placeholders: Vec<Array>) -> Result<Self> {
        let (outline, arrays) = (Outline::of(state), tree::flatten(state));
        let loan = Self { structure: structure(state), outline, arrays, state };
        tree::set_leaves(loan.state, placeholders)?;
        Ok(loan)
    }

    fn new_arrays(&self) -> Result<Vec<Array>> {
        ensure!(
            structure(self.state) == self.structure,
            "compile_mut: the function changed the structure of its state, or a constant in it{}; \
             keep counters in arrays, and create state, freeze and set modes outside the function",
            self.changes()
        );
        Ok(tree::leaves(self.state))
    }

    fn changes(&self) -> String {
        let (now, mut clauses) = (Outline::of(self.state), Vec::new());
        for (verb, paths) in self.outline.changes(&now) {
            clauses.push(match paths[..] {
                [""] => format!("{verb} the state itself"),
                _ => format!("{verb} {}", Few(&paths)),
            });
        }
        // Parts that only changed places have no path to blame.
        if clauses.is_empty() { String::new() } else { format!(": it {}", clauses.join(", and ")) }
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
