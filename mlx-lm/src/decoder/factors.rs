//! The matrices of linear layers, in the form that takes a GPU's host the fewest nodes.

use std::collections::HashMap;
use std::ptr;

use mlx_rs::nn::Linear;
use mlx_rs::prelude::*;

use crate::device::is_on_cuda;

/// The factors of a model, each under the [`identity`] of its first part.
#[derive(Clone, Default)]
pub(crate) struct Factors(HashMap<usize, Factor>);

/// One matrix for one or more layers with the same input. Their outputs come end to end.
#[derive(Clone)]
pub(crate) struct Factor {
    pub whole: Linear,
    /// A quantized matrix has none.
    transposed: Option<Array>,
    /// The layers' own arrays. Holding them keeps their identities from being used again.
    parts: Vec<Array>,
    /// MLX's quick CUDA kernel for one row has no addend, and cuBLAS costs more than a sum.
    adds_to_one_row: bool,
}

impl Factors {
    /// `whole` must compute what `layers` do.
    pub fn insert(&mut self, layers: &[&Linear], whole: &Linear) -> Result<()> {
        let transposed = whole.weight().dense().map(|dense| dense.swapaxes(0, 1)).transpose()?;
        // If a pass computed it and then failed, it would stay failed.
        eval(&transposed)?;
        let parts: Vec<_> = arrays_of(layers).cloned().collect();
        let (whole, adds_to_one_row) = (whole.clone(), !is_on_cuda());
        self.0.insert(identity(&parts[0]), Factor { whole, transposed, parts, adds_to_one_row });
        Ok(())
    }

    /// `None` if any of the layers has an adapter, or an array that was replaced or is traced.
    pub fn find(&self, layers: &[&Linear]) -> Option<&Factor> {
        let factor = self.0.get(&identity(arrays_of(layers).next()?))?;
        let is_current = factor.parts.iter().map(identity).eq(arrays_of(layers).map(identity));
        (is_current && layers.iter().all(|layer| layer.is_plain())).then_some(factor)
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Drops the factors that have a part whose identity is not `held`.
    pub fn retain(&mut self, held: impl Fn(usize) -> bool) {
        self.0.retain(|_, factor| factor.parts.iter().map(identity).all(&held));
    }
}

impl Factor {
    pub fn apply(&self, x: &Array) -> Result<Array> {
        match (&self.transposed, self.whole.bias()) {
            (Some(matrix), None) => x.matmul(matrix),
            (Some(matrix), Some(bias)) => ops::addmm(bias, x, matrix, ()),
            (None, _) => self.whole.forward(x),
        }
    }

    /// `residual + apply(x)`, for `x` of `[tokens, features]`.
    pub fn add_to(&self, residual: &Array, x: &Array) -> Result<Array> {
        match (&self.transposed, self.whole.bias()) {
            (Some(matrix), None) if self.adds_to_one_row || x.dim(0)? > 1 => {
                ops::addmm(residual, x, matrix, ())
            }
            _ => residual + self.apply(x)?,
        }
    }
}

/// A number that an array shares only with its clones, for as long as it exists.
pub(crate) fn identity(array: &Array) -> usize {
    ptr::from_ref(array.shape()).addr()
}

fn arrays_of<'a>(layers: &'a [&Linear]) -> impl Iterator<Item = &'a Array> {
    let own = |layer: &'a &Linear| match layer.weight().quantized() {
        Some(it) => [Some(it.packed()), Some(it.scales()), it.biases(), layer.bias()],
        None => [layer.weight().dense(), None, None, layer.bias()],
    };
    layers.iter().flat_map(own).flatten()
}
