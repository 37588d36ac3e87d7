//! Every call into C. A function here takes the lock, checks the status and owns what it returns.
//!
//! The tables do not check argument values: the public functions above them hold the guards for
//! the values that would crash MLX.

#![allow(unsafe_code)]

pub(crate) mod array;
mod bind;
pub(crate) mod blank;
pub(crate) mod closure;
pub(crate) mod context;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod device;
mod disposal;
pub(crate) mod distributed;
pub(crate) mod event;
pub(crate) mod fast;
pub(crate) mod fft;
pub(crate) mod kernel;
pub(crate) mod linalg;
mod lock;
pub(crate) mod memory;
pub(crate) mod ops;
pub(crate) mod random;
mod runtime;
pub(crate) mod tracing;
pub(crate) mod transforms;
mod values;
mod waker;

pub(crate) use array::ArrayList;
pub(crate) use lock::{lock, unlocked};
