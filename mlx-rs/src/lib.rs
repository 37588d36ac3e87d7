//! Safe Rust bindings to [MLX](https://github.com/ml-explore/mlx), Apple's array framework.
//!
//! ```
//! use mlx_rs::prelude::*;
//!
//! let x = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
//! let w = ops::ones([3, 1], Dtype::Float32)?;
//! let (loss, gradient) = value_and_grad(|w| (x.matmul(w)? - 1.0)?.square()?.mean(..), &w)?;
//! assert_eq!(loss.item::<f32>()?, 110.5);
//! assert_eq!(gradient.to_vec::<f32>()?, [61.0, 80.0, 99.0]);
//! # Ok::<(), Error>(())
//! ```
//!
//! Start at [`Array`], whose methods are most of the operations; [`ops`] has the rest. Operations
//! are lazy, and run on the GPU if there is one, or where a [`Device`] or [`Stream`] scope says.
//! A [`Tree`](trait@Tree) of arrays is what [`transforms`], [`io`], [`nn`] and [`optim`] work on.
//!
//! Everything is `Send + Sync`. Calls into MLX take one process-wide lock, which is not held while
//! your code runs or a device works. An evaluation can be awaited as an [`Event`].

#![deny(unsafe_code)]

// Lets `derive(Tree)` name this crate from inside it.
extern crate self as mlx_rs;

mod array;
#[doc(hidden)]
pub mod atomic;
pub mod audio;
pub mod backend;
pub mod compare;
pub mod cpu;
#[doc(hidden)]
pub mod cuda;
mod device;
pub mod distributed;
mod dtype;
mod error;
pub mod fast;
mod ffi;
pub mod fft;
pub mod index;
pub mod io;
pub mod linalg;
pub mod memory;
#[cfg(feature = "ndarray")]
mod ndarray;
pub mod nn;
pub mod ops;
pub mod optim;
mod options;
pub mod prelude;
mod probe;
pub mod random;
mod stream;
pub mod transforms;
pub mod tree;

pub use array::{Array, IntoShape, ShapeLength};
pub use device::{Device, DeviceKind, Property};
pub use dtype::{Dtype, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{self, bf16, f16};
pub use mlx_derive::Tree;
pub use num_complex::{self, Complex32};
pub use stream::Stream;
pub use transforms::{Event, async_eval, eval};
pub use tree::Tree;
