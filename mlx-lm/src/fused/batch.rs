//! The blocks of a pass with one token in each row, in few operations.
//!
//! The matrix products are MLX's, which use the tensor cores. The host's time is saved around them:
//! the activations keep two axes, the weights are transposed once, projections of one input are one
//! product, and a product adds its own residual.

use mlx_rs::nn::{RmsNorm, Weight};
use mlx_rs::prelude::*;
use mlx_rs::tree;

use super::pointwise::{SplitHeads, Swiglu};
use super::products::{Matrix, Recipe};
use super::steps;
use crate::cache::in_place::{InPlace, Store};
use crate::cuda::{Float, is_enabled};
use crate::model::Model;

pub(crate) struct FusedBatch<'a> {
    model: &'a Model,
    blocks: Vec<Block<'a>>,
    swiglu: Swiglu,
}

struct Block<'a> {
    /// Query, key and value; attention output; gate and up; down.
    products: [Products<'a>; 4],
    split: SplitHeads,
    scale: f32,
}

/// A [`Recipe`]'s norm, and its matrices with their results end to end.
pub(super) struct Products<'a> {
    norm: Option<&'a RmsNorm>,
    pub(super) matrices: Vec<(Factor<'a>, Option<&'a Array>)>,
}

pub(super) enum Factor<'a> {
    Transposed(Array),
    Quantized(&'a Weight),
}

impl<'a> FusedBatch<'a> {
    /// `None` for a model or device that the kernels do not serve.
    pub(crate) fn new(model: &'a Model) -> Result<Option<Self>> {
        let float = Float::of(model.dtype()).filter(|_| is_enabled());
        let Some((float, steps)) = float.zip(steps(model)) else { return Ok(None) };
        let mut blocks: Vec<Block<'_>> = Vec::new();
        for (recipes, settings) in steps.products.as_chunks::<4>().0.iter().zip(steps.attention) {
            let split = SplitHeads::new(float, settings, blocks.last().map(|block| &block.split))?;
            let keeps_dtype = recipes.iter().all(|recipe| has_only(recipe, float.dtype));
            let Some(split) = split.filter(|_| keeps_dtype) else { return Ok(None) };
            let [qkv, output, gated, down] = recipes.each_ref().map(|it| Products::new(it, model));
            let products = [qkv?, output?, gated?, down?];
            blocks.push(Block { products, split, scale: settings.scale });
        }
        // If a pass computed these and then failed, they would stay failed.
        let factors = blocks.iter().flat_map(|block| &block.products).flat_map(|it| &it.matrices);
        let transposed = factors.filter_map(|(factor, _)| match factor {
            Factor::Transposed(weight) => Some(weight.clone()),
            Factor::Quantized(_) => None,
        });
        eval(&transposed.collect::<Vec<_>>())?;
        Ok(Some(Self { model, blocks, swiglu: Swiglu::new(float)? }))
    }

    /// The output of the last block, `[tokens, hidden]`.
    ///
    /// # Safety
    /// Nothing else may share the buffers of `pass`, and the result's evaluation must be started
    /// before they are used again.
    pub(crate) unsafe fn hidden(&self, tokens: &Array, mut pass: impl InPlace) -> Result<Array> {
        let mut x = self.model.decoder.embed(tokens)?;
        for (index, Block { products, split, scale }) in self.blocks.iter().enumerate() {
            let [qkv, output, gated, down] = products;
            // SAFETY: The attention depends on the queries, and by the caller's promise every other
            // reader comes later.
            let store: &Store<'_> =
                &|qkv, positions, to| unsafe { split.apply(qkv, positions, to) };
            let attended = pass.attend_in_place(index, &qkv.apply(&x, None)?, *scale, store)?;
            x = output.apply(&attended, Some(&x))?;
            x = down.apply(&self.swiglu.apply(&gated.apply(&x, None)?)?, Some(&x))?;
        }
        Ok(x)
    }
}

impl<'a> Products<'a> {
    pub(super) fn new(recipe: &Recipe<'a>, model: &'a Model) -> Result<Self> {
        let (norm, given) = recipe.parts();
        let arrays = arrays_of(given);
        let joined = model.joined.iter().find(|joined| joined.has_parts(&arrays));
        let whole = joined.and_then(|joined| Matrix::of(&joined.whole));
        let prepare = |&Matrix { weight, bias }: &Matrix<'a>| match weight.dense() {
            Some(dense) => Ok((Factor::Transposed(dense.swapaxes(0, 1)?), bias)),
            None => Ok((Factor::Quantized(weight), bias)),
        };
        let matrices = if whole.is_some() { whole.as_slice() } else { given };
        Ok(Self { norm, matrices: matrices.iter().map(prepare).collect::<Result<_>>()? })
    }

    /// `residual` is for [`Recipe::Residual`].
    pub(super) fn apply(&self, x: &Array, residual: Option<&Array>) -> Result<Array> {
        let normed = self.norm.map(|norm| norm.forward(x)).transpose()?;
        let x = normed.as_ref().unwrap_or(x);
        let product = |(factor, bias): &(Factor<'_>, Option<&Array>)| {
            let mut addends = residual.into_iter().chain(*bias);
            let product = match factor {
                Factor::Quantized(weight) => weight.project(x),
                Factor::Transposed(weight) => match addends.next() {
                    Some(addend) => ops::addmm(addend, x, weight, ()),
                    None => x.matmul(weight),
                },
            };
            addends.try_fold(product?, |sum, addend| sum + addend)
        };
        match &self.matrices[..] {
            [only] => product(only),
            all => ops::concatenate(all.iter().map(product).collect::<Result<Vec<_>>>()?, 1),
        }
    }
}

fn arrays_of(matrices: &[Matrix<'_>]) -> Vec<Array> {
    let own = |matrix: &Matrix<'_>| tree::leaves(&(matrix.weight.clone(), matrix.bias.cloned()));
    matrices.iter().flat_map(own).collect()
}

/// Whether a recipe has no floats of another type, which its result would take.
fn has_only(recipe: &Recipe<'_>, dtype: Dtype) -> bool {
    let (norm, matrices) = recipe.parts();
    let mut arrays = arrays_of(matrices).into_iter().chain(norm.map(|it| it.weight().clone()));
    arrays.all(|array| !array.dtype().is_float() || array.dtype() == dtype)
}
