//! Saving a traced function to a file that any MLX program can run.

use std::fmt;
use std::fs::File;
use std::path::Path;

use super::trace::{build_graph, rebuild, recursive_transform, with_locked_closure};
use super::{leaks, mlxfn};
use crate::array::Array;
use crate::backend;
use crate::device::Device;
use crate::error::{Error, Result, ensure, invalid};
use crate::ffi::closure::{self, Call, KeywordClosure};
use crate::ffi::transforms::{self as raw, Imported, Keywords};
use crate::ffi::{self, ArrayList};
use crate::options::options;
use crate::tree::{self, Tree, TreeRefs, collect_arrays};

options! {
    /// Options for [`export_function`].
    pub struct ExportOptions {
        /// Lets the function be called with other shapes of the same ranks.
        shapeless: bool = false,
        /// Makes each input array a keyword argument named by its path. It allows one example.
        keywords: bool = false,
    }
}

/// Traces `function` on each of `examples`, and writes the graphs to `path` in MLX's `.mlxfn`
/// format, which Python's `mx.import_function` reads. The file is replaced atomically.
///
/// The exported function takes the input's arrays in order and returns the output's. What it
/// captures is stored in the file, and so are the keys of any random draws.
///
/// ```
/// use mlx_rs::prelude::*;
/// use mlx_rs::transforms::{export_function, import_function};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("square.mlxfn");
/// export_function(&path, Array::square, &[Array::scalar(0.0f32)?], ())?;
/// // SAFETY: we have just written the file, and it is not shapeless.
/// let square = unsafe { import_function(&path) }?;
/// assert_eq!(square.call(&Array::scalar(3.0f32)?)?[0].item::<f32>()?, 9.0);
/// # Ok::<(), Error>(())
/// ```
pub fn export_function<X: Tree + Clone, Y: Tree>(
    path: impl AsRef<Path>,
    mut function: impl FnMut(&X) -> Result<Y>,
    examples: &[X],
    options: impl Into<ExportOptions>,
) -> Result<()> {
    let path = path.as_ref();
    let named: Vec<_> = examples.iter().map(tree::flatten).collect();
    let mut flat = |example: usize, arrays| {
        let traced = |arrays| Ok(tree::leaves(&function(&rebuild(&examples[example], arrays)?)?));
        build_graph(arrays, traced, raw::prepare_export)
    };
    let options = options.into();
    crate::atomic::replace(path, |draft| {
        leaks::watching(|| write(draft.path(), &mut flat, &named, &options))
    })
}

fn write(
    path: &Path,
    function: &mut dyn FnMut(usize, Vec<Array>) -> Result<Vec<Array>>,
    examples: &[Vec<(String, Array)>],
    options: &ExportOptions,
) -> Result<()> {
    ensure!(!examples.is_empty(), "export_function needs an example input");
    if !options.keywords {
        let mut order = 0..;
        let mut next = |arrays| function(order.next().unwrap_or_default(), arrays);
        return recursive_transform(|| {
            with_locked_closure(&mut next, |closure| {
                let exporter = raw::exporter(path, closure, options.shapeless)?;
                examples.iter().try_for_each(|example| {
                    raw::export(&exporter, &ArrayList::new(example.iter().map(|(_, array)| array))?)
                })
            })
        });
    }
    let [example] = examples else {
        return Err(invalid!("export_function takes one example when it uses keywords"));
    };
    let keywords = Keywords::new(example.iter().map(|(name, array)| (name.as_str(), array)))?;
    let mut by_name = |call: Call<'_>| {
        let inputs = example.iter().map(|(name, _)| call.keyword(name)).collect::<Result<_>>()?;
        function(0, inputs)
    };
    recursive_transform(|| {
        closure::scoped(&mut by_name, |callback| {
            let (closure, none) = (KeywordClosure::new(callback)?, ArrayList::empty()?);
            raw::export_with_keywords(path, &closure, &none, &keywords, options.shapeless)
        })
    })
}

/// Loads a function that [`export_function`] or Python's `mx.export_function` wrote. It runs on the
/// devices that it was traced on. A file from another version of MLX, from 0.32.2 to 0.32.5, is
/// converted through a temporary copy if its layout differs.
///
/// # Safety
/// The file is a program, which MLX runs unchecked: it must be whole, trusted, and unchanged while
/// the function lives. One from Python has none of this crate's guards, so its inputs must be valid
/// for every operation in it, indices included. So must their shapes, if it is shapeless.
#[allow(unsafe_code)]
pub unsafe fn import_function(path: impl AsRef<Path>) -> Result<ImportedFunction> {
    let path = path.as_ref();
    let import = || {
        // MLX keeps the copy open, so it can go at once.
        let converted = mlxfn::convert(File::open(path)?, &backend::mlx_version()?)?;
        // The function is given existing streams, so each device needs one that any thread may use.
        for device in Device::all() {
            device.scope(ffi::context::current)?;
        }
        let _guard = ffi::context::enter()?;
        raw::import(converted.as_ref().map_or(path, |copy| copy.path())).map(ImportedFunction)
    };
    import().map_err(|error: Error| error.context(format_args!("importing {}", path.display())))
}

/// A function loaded by [`import_function`].
pub struct ImportedFunction(Imported);

impl ImportedFunction {
    /// Runs the graph that was traced for the shapes and dtypes of the arrays in `inputs`.
    pub fn call(&self, inputs: impl TreeRefs) -> Result<Vec<Array>> {
        self.call_with_keywords(inputs, &[])
    }

    /// [`call`](Self::call) with keyword arguments too. `&()` stands for no positional ones.
    pub fn call_with_keywords(
        &self,
        inputs: impl TreeRefs,
        keywords: &[(&str, &Array)],
    ) -> Result<Vec<Array>> {
        let keywords = Keywords::new(keywords.iter().copied())?;
        raw::imported_function(&self.0, &collect_arrays(&inputs)?, &keywords)
    }
}

impl fmt::Debug for ImportedFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImportedFunction").finish_non_exhaustive()
    }
}
