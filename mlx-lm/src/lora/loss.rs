//! The mean loss over the tokens that some examples teach, computed a batch at a time.

use std::collections::HashSet;

use mlx_rs::prelude::*;
use mlx_rs::transforms::Compiled;
use mlx_rs::tree;

use super::batch::{Batch, Sizes};
use super::data::Example;
use super::stacks::Stacking;
use crate::decoder::Purpose;
use crate::memory::release_freed_buffers;
use crate::model::Model;

/// Each trace keeps a graph of the whole model. Batches of further shapes are not compiled.
const MAX_TRACES: usize = 64;

type Outcome = (Array, nn::Gradients);

/// The stacks of adapters, and a batch.
type Input = (Vec<Array>, Batch);

/// The loss of a model as a function of its stacks of adapters.
pub(super) struct Objective {
    function: Function,
    compiled: Option<Compiled<'static, Input, Outcome>>,
    traced_shapes: HashSet<Vec<Vec<i32>>>,
    /// Those of the model, from its first block to its last.
    paths: Vec<String>,
    batch_size: usize,
    sizes: Sizes,
}

#[derive(Clone)]
struct Function {
    model: Model,
    stacking: Stacking,
    purpose: Purpose,
}

impl Function {
    fn call(&self, (stacks, batch): &Input) -> Result<Outcome> {
        let mut model = self.model.clone();
        self.stacking.fill(&mut model, stacks)?;
        // With respect to the stacks, the gradient of each view would be as large as its stack.
        nn::value_and_grad(&mut model, |model| batch.loss(model, self.purpose))
    }
}

impl Objective {
    /// With [`Sizes::Rounded`] it is compiled, if the model and the purpose allow that.
    pub fn new(
        model: &Model,
        stacking: &Stacking,
        purpose: Purpose,
        (batch_size, sizes): (usize, Sizes),
    ) -> Self {
        let function = Function { model: model.clone(), stacking: stacking.clone(), purpose };
        // A user's decoder may expect to be run for each batch.
        let can_compile =
            sizes == Sizes::Rounded && purpose != Purpose::Checkpointing && !model.config.is_custom;
        let compiled = can_compile.then(|| function.clone());
        let compiled = compiled.map(|function| compile(move |input| function.call(input)));
        let paths = tree::flatten(model).into_iter().map(|(path, _)| path).collect();
        Self { function, compiled, traced_shapes: HashSet::new(), paths, batch_size, sizes }
    }

    /// The loss alone, of `model` as it is.
    pub fn mean(&self, model: &Model, examples: &[Example]) -> Result<f32> {
        let mut total = 0.0;
        for batch in Batch::all(model, examples.iter(), self.batch_size, self.sizes) {
            total += f64::from(batch?.loss(model, Purpose::Generation)?.item::<f32>()?);
            release_freed_buffers()?;
        }
        Ok(total as f32)
    }

    /// The loss, and its gradient for each stack. The last batch may still be running, so that the
    /// update can follow it without a wait.
    pub fn mean_and_gradients<'a>(
        &mut self,
        stacks: &[Array],
        examples: impl Iterator<Item = &'a Example>,
    ) -> Result<(Array, Vec<Array>)> {
        let batches = Batch::all(&self.function.model, examples, self.batch_size, self.sizes);
        let mut sums: Option<(Array, Vec<Array>)> = None;
        for batch in batches.collect::<Result<Vec<_>>>()? {
            if sums.is_some() {
                // This frees a batch's activations before the next one makes its own.
                eval(&sums)?;
                release_freed_buffers()?;
            }
            let (loss, gradients) = self.of_batch(&(stacks.to_vec(), batch))?;
            // Once no queued work reads the logits, their gradient can take over their buffer.
            loss.eval()?;
            // MLX computes the last of these first. In any other order, a gradient that is put off
            // keeps its block's activations alive.
            let in_order = self.paths.iter().filter_map(|path| gradients.get(path).cloned());
            async_eval(&in_order.collect::<Vec<_>>())?;
            let gradients = self.function.stacking.join(&gradients)?;
            sums = Some(match sums {
                None => (loss, gradients),
                Some((total, sums)) => {
                    let added = sums.iter().zip(gradients).map(|(sum, gradient)| sum + gradient);
                    ((total + loss)?, added.collect::<Result<_>>()?)
                }
            });
        }
        sums.ok_or_else(|| Error::other("there are no examples to learn from"))
    }

    fn of_batch(&mut self, input: &Input) -> Result<Outcome> {
        let shapes = tree::leaves(&input.1).iter().map(|array| array.shape().to_vec()).collect();
        let has_room =
            self.traced_shapes.len() < MAX_TRACES || self.traced_shapes.contains(&shapes);
        if let Some(compiled) = self.compiled.as_ref().filter(|_| has_room) {
            self.traced_shapes.insert(shapes);
            match compiled.call(input) {
                Ok(outcome) => return Ok(outcome),
                // Its graph may be too deep to trace. Any other error comes again below.
                Err(_) => self.compiled = None,
            }
        }
        self.function.call(input)
    }
}

#[cfg(test)]
impl Objective {
    /// How many shapes the compiled function has served, unless there is none or it was given up.
    pub fn traces(&self) -> Option<usize> {
        self.compiled.as_ref().map(|_| self.traced_shapes.len())
    }
}
