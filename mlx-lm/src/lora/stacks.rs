//! Adapters of one shape, laid end to end so that an update takes a few kernels for them all.

use std::collections::BTreeMap;

use mlx_rs::optim::Adam;
use mlx_rs::prelude::*;
use mlx_rs::tree;

use crate::error::error;
use crate::layers::ALIGNMENT;
use crate::model::Model;

type Named = BTreeMap<String, Array>;

/// What an update changes.
#[derive(Clone, Tree)]
pub(super) struct Learned {
    pub stacks: Vec<Array>,
    /// Its parameters are the stacks.
    pub optimizer: Adam,
}

/// The paths of the parameters in each stack, which follow each other along the first axis.
#[derive(Clone)]
pub(super) struct Stacking(Vec<Vec<String>>);

impl Stacking {
    pub fn of(model: &Model) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (path, array) in nn::trainable_parameters(model) {
            let alone = (!array.nbytes().is_multiple_of(ALIGNMENT)).then(|| path.clone());
            let kind = (array.shape().to_vec(), array.dtype().to_string(), alone);
            groups.entry(kind).or_default().push(path);
        }
        Self(groups.into_values().collect())
    }

    /// The stacks of parameters or gradients that are named by their paths.
    pub fn join(&self, arrays: &Named) -> Result<Vec<Array>> {
        self.0.iter().map(|paths| join(paths, "", arrays)).collect()
    }

    /// Stacks the parameters of `model`, and the slots that `optimizer` has for them.
    pub fn stack(&self, model: &Model, optimizer: &Adam) -> Result<Learned> {
        let stacks = self.join(&nn::trainable_parameters(model))?;
        let mut stacked = like(optimizer, &stacks)?;
        let mut arrays = Named::from_iter(tree::flatten(optimizer));
        for (index, paths) in self.0.iter().enumerate() {
            for slot in SLOTS {
                arrays.insert(format!("{index}{slot}"), join(paths, slot, &arrays)?);
            }
        }
        assign(&mut stacked, arrays)?;
        Ok(Learned { stacks, optimizer: stacked })
    }

    /// Makes the parameters of `model` views of `stacks`.
    pub fn fill(&self, model: &mut Model, stacks: &[Array]) -> Result<()> {
        let mut arrays = Named::new();
        for (paths, stack) in self.0.iter().zip(stacks) {
            arrays.extend(part(paths, "", stack)?);
        }
        assign(model, arrays)
    }

    /// `stacked` as an optimizer of `model`, which is how a run is stored.
    pub fn unstack(&self, model: &Model, stacked: &Adam) -> Result<Adam> {
        let mut arrays = Named::from_iter(tree::flatten(stacked));
        for (index, paths) in self.0.iter().enumerate() {
            for slot in SLOTS {
                arrays.extend(part(paths, slot, &named(&arrays, &format!("{index}{slot}"))?)?);
            }
        }
        let mut optimizer = like(stacked, model)?;
        assign(&mut optimizer, arrays).map(|()| optimizer)
    }
}

/// What follows a parameter's path in the paths of Adam's arrays for it.
const SLOTS: [&str; 2] = [".m", ".v"];

/// A new optimizer of `parameters`. Its rate is an array, which [`assign`] replaces.
fn like(optimizer: &Adam, parameters: &dyn Tree) -> Result<Adam> {
    Adam::new(parameters, 0.0, optimizer.rule().clone())
}

fn named(arrays: &Named, path: &str) -> Result<Array> {
    arrays.get(path).cloned().ok_or_else(|| error!(InvalidArgument, "the run has no {path}"))
}

fn join(paths: &[String], suffix: &str, arrays: &Named) -> Result<Array> {
    let parts = paths.iter().map(|path| named(arrays, &format!("{path}{suffix}")));
    ops::concatenate(parts.collect::<Result<Vec<_>>>()?, 0)
}

fn part(paths: &[String], suffix: &str, stack: &Array) -> Result<Named> {
    let parts = stack.split(paths.len() as i32, 0)?;
    Ok(paths.iter().map(|path| format!("{path}{suffix}")).zip(parts).collect())
}

fn assign(tree: &mut impl Tree, mut arrays: Named) -> Result<()> {
    tree::for_each_mut(tree, |mut leaf| {
        if let Some(array) = arrays.remove(leaf.path()) {
            leaf.set(array);
        }
        Ok(())
    })
}
