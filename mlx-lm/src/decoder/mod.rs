//! What an architecture has to provide.

mod factors;
mod mask;
mod pace;
mod pass;

use std::any::Any;
use std::panic::{RefUnwindSafe, UnwindSafe};

use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::prelude::*;

pub(crate) use self::factors::{Factors, identity};
pub use self::pass::Pass;
pub(crate) use self::pass::Purpose;
use crate::cache::Memory;

/// An architecture of causal language models.
///
/// Implement it, and name it with [`LoadOptions::architecture`](crate::LoadOptions::architecture).
/// The resulting [`Model`](crate::Model) generates, batches, reuses its cache, and can be verified,
/// quantized and fine-tuned. `examples/gpt2` is a whole one.
///
/// The type derives `Clone` and [`Tree`](macro@Tree), and its paths are the names of the weights.
/// The logits are `head(norm(layers(embed(tokens))))`.
pub trait Decoder: Tree + CloneDecoder + Any + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// What each block keeps from earlier positions. There is one entry for each call of
    /// [`Pass::block`].
    fn memory(&self) -> Vec<Memory>;

    /// Maps `[rows, count]` tokens to `[rows, count, hidden]`. Positions are added in
    /// [`layers`](Self::layers).
    fn embed(&self, tokens: &Array) -> Result<Array>;

    /// Runs each block, in order, through [`Pass::block`].
    fn layers(&self, x: Array, pass: &mut Pass<'_>) -> Result<Array>;

    /// The norm after the last block.
    fn norm(&self, x: &Array) -> Result<Array>;

    /// Maps `[..., hidden]` to the logits, `[..., vocabulary]`.
    fn head(&self, x: &Array) -> Result<Array>;

    /// The name under which a stored tensor is read, or `None` to leave it out. By default a
    /// tensor keeps its name.
    fn rename(&self, name: &str) -> Option<String> {
        Some(name.to_owned())
    }

    /// Changes stored tensors into the ones that the paths call for, by transposing, splitting or
    /// stacking them. By default it does nothing.
    ///
    /// A checkpoint is read in parts, and `tensors` is one of them. It has all of a block's tensors
    /// or none. `file` has the names and shapes of all parts.
    fn convert(&self, tensors: &mut Weights, file: &Checkpoint) -> Result<()> {
        let _ = (tensors, file);
        Ok(())
    }

    /// Whether the tensor at `path` is kept in `f32`, whatever type the model computes in. By
    /// default none is.
    fn stays_f32(&self, path: &str) -> bool {
        let _ = path;
        false
    }

    /// Whether the linear, embedding or expert layer at `path` may be quantized or given a LoRA
    /// adapter. By default all may; a router among experts should not.
    fn is_tunable(&self, path: &str) -> bool {
        let _ = path;
        true
    }

    /// The block that `path` is in. By default that is the first number among its steps, as the 3
    /// in `model.layers.3.mlp.up_proj`.
    fn block_of(&self, path: &str) -> Option<usize> {
        path.split('.').find_map(|step| step.parse().ok())
    }
}

/// Lets a [`Model`](crate::Model) be cloned. Every [`Decoder`] that is `Clone` has it.
pub trait CloneDecoder {
    /// A clone, in a box.
    fn clone_decoder(&self) -> Box<dyn Decoder>;
}

impl<D: Decoder + Clone> CloneDecoder for D {
    fn clone_decoder(&self) -> Box<dyn Decoder> {
        Box::new(self.clone())
    }
}
