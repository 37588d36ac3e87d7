//! What all transforms share: room to recurse, and the passage between trees and lists of arrays.

use crate::array::Array;
use crate::error::{Error, ErrorKind, Result, ensure, invalid};
use crate::ffi::closure::{self, Closure};
use crate::ffi::{self, ArrayList};
use crate::tree::{self, Tree};

/// MLX walks a traced graph recursively, with up to 700 bytes of stack for each level.
const DEEPEST_GRAPH: usize = 400_000;
const STACK_FOR_MLX: usize = DEEPEST_GRAPH * 1024;
const STACK_FOR_CLOSURES: usize = 64 << 20;

/// A function from a list of arrays to another.
pub(super) type Flat<'a> = &'a mut dyn FnMut(Vec<Array>) -> Result<Vec<Array>>;

/// Runs a transform. Its closure releases the lock again.
pub(super) fn transform<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
    let _guard = ffi::context::enter()?;
    ffi::tracing::tracing(body)
}

/// [`transform`] for those that MLX runs. The large stack is address space; only what is used is
/// memory.
pub(super) fn recursive_transform<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
    const STACK: usize = STACK_FOR_MLX + STACK_FOR_CLOSURES;
    if stacker::remaining_stack().is_some_and(|left| left >= STACK_FOR_MLX) {
        return transform(body);
    }
    // `stacker` would panic. An allocator is no way to ask, because one may fill what it gives.
    memmap2::MmapMut::map_anon(STACK).map_err(|_| {
        let message = format!("cannot reserve {} MiB of address space for a stack", STACK >> 20);
        Error::new(ErrorKind::OutOfMemory, message)
    })?;
    stacker::grow(STACK, || transform(body))
}

pub(super) fn check_depth(outputs: &ArrayList, inputs: &ArrayList) -> Result<()> {
    let depth = ffi::transforms::graph_depth(outputs, inputs)?;
    ensure!(
        depth <= DEEPEST_GRAPH,
        "a chain of {depth} operations is too deep to transform; the limit is {DEEPEST_GRAPH}"
    );
    Ok(())
}

/// Calls `function` without the lock, has `prepare` adjust the graph that it builds, and checks that
/// MLX can walk it.
pub(super) fn build_graph(
    inputs: Vec<Array>,
    function: impl FnOnce(Vec<Array>) -> Result<Vec<Array>>,
    prepare: fn(&ArrayList) -> Result<()>,
) -> Result<Vec<Array>> {
    let start = ArrayList::new(&inputs)?;
    let outputs = ArrayList::new(ffi::unlocked(|| function(inputs))?)?;
    ensure!(
        !ffi::tracing::has_placeholder(&outputs, &start)?,
        "the function captures a placeholder of another vmap, compile or export, which has no \
         value; pass that array as an input, or do not keep it after its transform has returned"
    );
    prepare(&outputs)?;
    check_depth(&outputs, &start)?;
    outputs.to_vec()
}

/// Lends `function` to `lend`, as a closure that MLX can call and that runs without the lock.
pub(super) fn with_closure<R>(
    function: Flat<'_>,
    lend: impl FnOnce(&Closure) -> Result<R>,
) -> Result<R> {
    with_locked_closure(&mut |inputs| ffi::unlocked(|| function(inputs)), lend)
}

/// The same for a function that calls [`build_graph`], whose work must reach MLX unchanged.
pub(super) fn with_locked_closure<R>(
    function: Flat<'_>,
    lend: impl FnOnce(&Closure) -> Result<R>,
) -> Result<R> {
    closure::scoped(&mut |call| function(call.inputs), |callback| lend(&Closure::new(callback)?))
}

/// A closure over trees that runs once, and the shape of what it returned.
pub(super) struct Once<F, Y> {
    function: Option<F>,
    output: Option<Y>,
}

impl<F, Y: Tree> Once<F, Y> {
    pub(super) fn new(function: F) -> Self {
        Self { function: Some(function), output: None }
    }

    pub(super) fn call<X>(&mut self, input: &X) -> Result<Vec<Array>>
    where
        F: FnOnce(&X) -> Result<Y>,
    {
        let function = self.function.take().ok_or_else(|| invalid!("the function ran twice"))?;
        Ok(tree::leaves(self.output.insert(function(input)?)))
    }

    /// The function's result, with `arrays` in place of the traced ones.
    pub(super) fn finish(self, arrays: Vec<Array>) -> Result<Y> {
        let mut output = self.output.ok_or_else(|| invalid!("the function did not run"))?;
        tree::set_leaves(&mut output, arrays)?;
        Ok(output)
    }
}

/// A copy of `model` that holds `arrays`.
pub(super) fn rebuild<T: Tree + Clone>(model: &T, arrays: Vec<Array>) -> Result<T> {
    let mut copy = model.clone();
    tree::set_leaves(&mut copy, arrays)?;
    Ok(copy)
}

/// A copy of `tree` to [`rebuild`] from, which keeps none of its arrays or their graphs alive.
pub(super) fn hollow<T: Tree + Clone>(tree: &T) -> Result<T> {
    let nothing = Array::scalar(false)?;
    tree::map(tree, |_| Ok(nothing.clone()))
}

/// Checks that `found` has one array of the same shape for each of `expected`.
pub(super) fn check_shapes(what: &str, found: &[Array], expected: &[Array]) -> Result<()> {
    let (count, needed) = (found.len(), expected.len());
    ensure!(count == needed, "{what} has {count} arrays, but needs {needed}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let (found, needed) = (found.shape(), expected.shape());
        ensure!(found == needed, "array {index} of {what} has the shape {found:?}, not {needed:?}");
    }
    Ok(())
}
