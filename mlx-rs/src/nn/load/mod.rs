//! Putting a checkpoint's tensors into a model.

mod layout;

use std::collections::BTreeMap;

use super::conv::{ConvLayout, Kernel};
use super::parameters::replace_nodes;
use super::support::join;
use super::{QuantizedWeight, Weight, assign};
use crate::error::{Result, ensure};
use crate::options::options;
use crate::{Array, Tree, tree};

type Tensors = BTreeMap<String, Array>;

options! {
    /// Options of [`load`].
    pub struct LoadOptions {
        /// Lets a parameter that has no tensor keep its value.
        allow_missing: bool = false,
        /// Passes over a tensor that has no parameter.
        allow_unexpected: bool = false,
        /// How the checkpoint orders the axes of convolution weights. It is never guessed, because
        /// a shape often fits both ways. The default is MLX's own.
        conv_layout: ConvLayout = ConvLayout::Mlx,
        /// Lets each [`Weight`] become dense or quantized as it is stored. The format follows from
        /// the stored shapes and the layer's width, so the width has to be right.
        infer_quantization: bool = false,
        ties(manual): Vec<(String, String)> = Vec::new(),
        ignored(manual): Vec<String> = Vec::new(),
        transposed(manual): Vec<String> = Vec::new(),
        // Off where the caller has no options to set, so that an error suggests none.
        suggests_options(manual): bool = true,
    }
}

impl LoadOptions {
    /// Says that the layer or tensor `alias`, which the model lacks, is its `target` under another
    /// name, as a language model's head often is its embedding. The checkpoint may hold either, or
    /// both if they are equal.
    pub fn tie(mut self, alias: impl Into<String>, target: impl Into<String>) -> Self {
        self.ties.push((alias.into(), target.into()));
        self
    }

    /// Passes over the tensors that have no parameter and whose path includes `steps`, such as
    /// `pooler` or `num_batches_tracked`.
    pub fn ignore(mut self, steps: impl AsRef<str>) -> Self {
        self.ignored.push(format!(".{}.", steps.as_ref()));
        self
    }

    /// Says that the checkpoint has the last two axes of the parameter at `path` the other way
    /// round, as GPT-2's has. A step of `*` stands for any number: `h.*.attn.c_proj.weight`.
    ///
    /// It is never guessed, because a square matrix fits both ways. A `path` that names no matrix
    /// of the model is an error.
    pub fn transpose(mut self, path: impl Into<String>) -> Self {
        self.transposed.push(path.into());
        self
    }
}

/// What [`load`] was allowed to leave unmatched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unmatched {
    missing: Vec<String>,
    unexpected: Vec<String>,
}

impl Unmatched {
    /// The parameters that had no tensor.
    pub fn missing(&self) -> &[String] {
        &self.missing
    }

    /// The tensors that had no parameter.
    pub fn unexpected(&self) -> &[String] {
        &self.unexpected
    }
}

/// Replaces each array of `model` with the tensor of the same name.
///
/// If any is missing, unexpected or of the wrong shape, one error lists them all and the model is
/// unchanged. The error says so if tensors would fit [transposed](LoadOptions::transpose) or in
/// another [`conv_layout`](LoadOptions::conv_layout). A parameter takes its tensor's floating-point
/// dtype, and stays frozen if it was.
///
/// ```no_run
/// use mlx_rs::io;
/// use mlx_rs::nn::{self, Linear};
///
/// let mut model = Linear::new(784, 10, ())?;
/// nn::load(&mut model, io::load_weights("model.safetensors", ())?, ())?;
/// io::save_weights("copy.safetensors", &model, ())?;
/// # Ok::<(), mlx_rs::Error>(())
/// ```
#[doc(alias = "load_weights", alias = "load_state_dict")]
pub fn load(
    model: &mut dyn Tree,
    weights: impl IntoIterator<Item = (String, Array)>,
    options: impl Into<LoadOptions>,
) -> Result<Unmatched> {
    load_tensors(model, weights.into_iter().collect(), &options.into())
}

/// Every array of `model` by path, with convolution weights in `layout`, ready to be
/// [saved](crate::io::save_weights) for another framework.
#[doc(alias = "state_dict")]
pub fn export(model: &dyn Tree, layout: ConvLayout) -> Result<BTreeMap<String, Array>> {
    let mut tensors = Tensors::from_iter(tree::flatten(model));
    let mut kernels = Vec::new();
    tree::for_each_node(model, |layer, kernel: &Kernel| {
        kernels.push((join(layer, "weight"), kernel.export(layout)));
    });
    for (name, weight) in kernels {
        tensors.insert(name, weight?);
    }
    Ok(tensors)
}

fn load_tensors(
    model: &mut dyn Tree,
    weights: Vec<(String, Array)>,
    options: &LoadOptions,
) -> Result<Unmatched> {
    let mut parameters = Tensors::from_iter(tree::flatten(model));
    let (mut tensors, mut problems) = (Tensors::new(), Vec::new());
    for (name, tensor) in weights {
        if tensors.insert(name.clone(), tensor).is_some() {
            problems.push(format!("repeated: {name:?}"));
        }
    }
    for (alias, target) in &options.ties {
        problems.extend(merge_tied(&mut tensors, &parameters, alias, target)?);
    }
    problems.extend(layout::unused_transposes(&parameters, options));
    let layouts = layout::Layouts::rearrange(model, &mut tensors, options)?;
    let mut reformed = BTreeMap::new();
    if options.infer_quantization {
        tree::for_each_node(model, |layer, weight: &Weight| {
            if let Some(stored) = stored_form(layer, weight, &tensors) {
                tree::for_each(weight, |leaf| drop(parameters.remove(&join(layer, leaf.path()))));
                tree::for_each(&stored, |leaf| drop(tensors.remove(&join(layer, leaf.path()))));
                reformed.insert(layer.to_owned(), stored);
            }
        });
    }

    let unmatched = compare(&parameters, &tensors, &layouts, options, &mut problems);
    if !problems.is_empty() && options.suggests_options {
        problems.extend(layouts.hints(&parameters, &tensors, options));
    }
    let problems = problems.join("\n  ");
    ensure!(problems.is_empty(), "the weights do not fit the model:\n  {problems}");
    replace_nodes(model, &mut |layer, _: &Weight| Ok(reformed.remove(layer)))?;
    assign(model, &tensors);
    Ok(unmatched)
}

fn compare(
    parameters: &Tensors,
    tensors: &Tensors,
    layouts: &layout::Layouts,
    options: &LoadOptions,
    problems: &mut Vec<String>,
) -> Unmatched {
    let mut unmatched = Unmatched::default();
    for (name, parameter) in parameters {
        match tensors.get(name) {
            None if options.allow_missing => unmatched.missing.push(name.clone()),
            None => problems.push(format!("missing: {name:?}")),
            Some(tensor) if can_replace(tensor, parameter) => {}
            Some(tensor) => {
                let (found, wanted) = (layouts.describe(name, tensor), parameter.summary());
                problems
                    .push(format!("misshapen: {name:?} is {found}, and the model has {wanted}"));
            }
        }
    }
    for name in tensors.keys().filter(|&name| !parameters.contains_key(name)) {
        let dotted = format!(".{name}.");
        if options.allow_unexpected || options.ignored.iter().any(|steps| dotted.contains(steps)) {
            unmatched.unexpected.push(name.clone());
        } else {
            problems.push(format!("unexpected: {name:?}"));
        }
    }
    unmatched
}

fn can_replace(tensor: &Array, parameter: &Array) -> bool {
    let (found, wanted) = (tensor.dtype(), parameter.dtype());
    tensor.shape() == parameter.shape()
        && (found == wanted || found.is_float() && wanted.is_float())
}

/// Files the tensors below `alias` under `target`, and describes those that contradict it.
fn merge_tied(
    tensors: &mut Tensors,
    parameters: &Tensors,
    alias: &str,
    target: &str,
) -> Result<Vec<String>> {
    let retarget = |name: &String| {
        let rest =
            name.strip_prefix(alias).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
        let twin = format!("{target}{rest}");
        let is_known = parameters.contains_key(&twin) || tensors.contains_key(&twin);
        (is_known && !parameters.contains_key(name)).then(|| (name.clone(), twin))
    };
    let mut problems = Vec::new();
    for (name, twin) in tensors.keys().filter_map(retarget).collect::<Vec<_>>() {
        let Some(tensor) = tensors.remove(&name) else { continue };
        match tensors.get(&twin) {
            None => drop(tensors.insert(twin, tensor)),
            Some(other) if other.array_equal(&tensor, ())?.item()? => {}
            Some(_) => problems.push(format!("not tied: {name:?} differs from {twin:?}")),
        }
    }
    Ok(problems)
}

/// The layer's weight as the checkpoint has it, if loading it array by array might not do.
fn stored_form(layer: &str, weight: &Weight, tensors: &Tensors) -> Option<Weight> {
    let part = |name| tensors.get(&join(layer, name));
    let (values, shape) = (part("weight")?, weight.shape());
    let stored: Weight = match part("scales") {
        Some(scales) => {
            QuantizedWeight::infer(values, scales, part("biases"), *shape.last()?)?.into()
        }
        None if weight.quantized().is_some() && values.dtype().is_float() => values.clone().into(),
        None => return None,
    };
    (stored.shape() == shape).then_some(stored)
}
