//! Evaluation, and the transforms: derivatives, vectorization, compilation and export.
//!
//! Each transform takes a closure from one [`Tree`](crate::Tree) to another, and they nest freely.
//! Pass several arguments as a tuple or a struct, and capture whatever is to be a constant.
//!
//! ```
//! use mlx_rs::prelude::*;
//!
//! // The derivative of sin at each of three points.
//! let points = Array::from_slice(&[0.0f32, 1.0, 2.0], [3])?;
//! let slopes = vmap(|x| grad(Array::sin, x), &points, ())?;
//! assert!((slopes.to_vec::<f32>()?[1] - 1.0f32.cos()).abs() < 1e-6);
//! # Ok::<(), Error>(())
//! ```
//!
//! # Inside the closure
//!
//! - It may take locks, print, and hand work to other threads. The crate holds no lock meanwhile.
//! - An `Err` or a panic comes out of the transform unchanged.
//! - Under the derivatives, arrays can be read. Under [`vmap`], [`compile`] and
//!   [`export_function`] they are placeholders, and reading one is an error.
//! - Under [`compile`] and [`export_function`], the longest chain of operations that it builds
//!   may be 400,000 long, on any thread.

mod autodiff;
mod compile;
mod custom;
mod eval;
mod export;
mod graph;
pub(crate) mod leaks;
mod mlxfn;
mod rules;
mod trace;
mod vmap;

pub use autodiff::{grad, jvp, value_and_grad, vjp};
pub use compile::{CompileMode, Compiled, CompiledMut, compile, compile_mut, set_compile_mode};
pub use custom::{CustomFunction, checkpoint};
pub use eval::{Event, async_eval, eval};
pub use export::{ExportOptions, ImportedFunction, export_function, import_function};
pub use graph::{graph_to_dot, graph_to_text};
pub use vmap::{VmapOptions, vmap};
