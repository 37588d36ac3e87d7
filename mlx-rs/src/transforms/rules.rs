//! How a custom or checkpointed function answers each transform, over lists of arrays.

use std::sync::Arc;

use super::autodiff::{jvp_flat, vjp_flat};
use super::vmap::map_first_axis;
use crate::array::Array;
use crate::error::{Result, ensure};
use crate::ffi::closure::Closure;
use crate::ffi::{self, ArrayList};
use crate::ops;

pub(super) type Rule = dyn Fn(Vec<Array>) -> Result<Vec<Array>> + Send + Sync;
type VmapRule = dyn Fn(Vec<Array>, &[bool]) -> Result<Vec<Array>> + Send + Sync;

/// A function and its rules. Where one is absent, the transform runs the function again.
pub(super) struct Rules {
    pub(super) forward: Arc<Rule>,
    /// From the inputs, the cotangents and the outputs, to the inputs' cotangents.
    pub(super) vjp: Option<Arc<Rule>>,
    /// From the inputs and their tangents, to the outputs' tangents.
    pub(super) jvp: Option<Arc<Rule>>,
    /// From the inputs, and which have a mapped first axis, to the outputs with that axis.
    pub(super) vmap: Option<Arc<VmapRule>>,
}

impl Rules {
    /// Copies of `outputs`, which the function gave for `inputs`, that follow these rules.
    pub(super) fn attach(self, inputs: &[Array], outputs: &[Array]) -> Result<Vec<Array>> {
        let ranks = inputs.iter().chain(outputs).map(Array::ndim).collect();
        let node = Arc::new(Node { rules: self, ranks, input_count: inputs.len() });
        let [vjp, jvp, vmap] = [Node::vjp, Node::jvp, Node::vmap].map(|rule| {
            let node = node.clone();
            Closure::new(Box::new(move |call| ffi::unlocked(|| rule(&node, call.inputs))))
        });
        let (inputs, outputs) = (ArrayList::new(inputs)?, ArrayList::new(outputs)?);
        let _guard = ffi::context::enter()?;
        ffi::transforms::custom_function(&inputs, &outputs, &vjp?, &jvp?, &vmap?)
    }

    /// The rules of the function over a batch, in which the inputs that are not `mapped` are shared.
    fn batched(&self, mapped: &[bool], output_count: usize) -> Self {
        let over = |rule: &Arc<Rule>, rest: &[bool]| -> Arc<Rule> {
            let (rule, mapped) = (rule.clone(), [mapped, rest].concat());
            Arc::new(move |arrays| {
                ensure!(mapped.contains(&true), "vmap maps an array that a function captured");
                map_first_axis(&mut |slices| rule(slices), &arrays, &mapped)
            })
        };
        let forward = match self.vmap.clone() {
            Some(rule) if mapped.contains(&true) => {
                let mapped = mapped.to_vec();
                Arc::new(move |inputs| rule(inputs, &mapped))
            }
            _ => over(&self.forward, &[]),
        };
        let vjp = self.vjp.as_ref().map(|rule| -> Arc<Rule> {
            let (rule, mapped) = (over(rule, &vec![true; 2 * output_count]), mapped.to_vec());
            Arc::new(move |arrays| {
                let products = rule(arrays)?.into_iter().zip(&mapped);
                products
                    .map(|(each, &mapped)| if mapped { Ok(each) } else { each.sum(0) })
                    .collect()
            })
        });
        Self { forward, vjp, jvp: self.jvp.as_ref().map(|rule| over(rule, mapped)), vmap: None }
    }
}

/// One call, which lives in the graph.
struct Node {
    rules: Rules,
    /// Of the inputs and then the outputs. An array that `vmap` maps has one more axis.
    ranks: Vec<usize>,
    input_count: usize,
}

impl Node {
    fn vjp(&self, arrays: Vec<Array>) -> Result<Vec<Array>> {
        if let Some(rule) = &self.rules.vjp {
            return rule(arrays);
        }
        let (inputs, rest) = arrays.split_at(self.input_count);
        let (cotangents, outputs) = rest.split_at(rest.len() / 2);
        // Otherwise the second run could come first, or `compile` could merge the two.
        let outputs = outputs.iter().map(Array::stop_gradient).collect::<Result<Vec<_>>>()?;
        let inputs = ops::depends(inputs, outputs)?;
        Ok(vjp_flat(&mut |inputs| (self.rules.forward)(inputs), &inputs, cotangents)?.1)
    }

    fn jvp(&self, arrays: Vec<Array>) -> Result<Vec<Array>> {
        if let Some(rule) = &self.rules.jvp {
            return rule(arrays);
        }
        let (inputs, tangents) = arrays.split_at(self.input_count);
        Ok(jvp_flat(&mut |inputs| (self.rules.forward)(inputs), inputs, tangents)?.1)
    }

    fn vmap(&self, arrays: Vec<Array>) -> Result<Vec<Array>> {
        let mapped =
            Vec::from_iter(arrays.iter().zip(&self.ranks).map(|(a, &rank)| a.ndim() > rank));
        let batch = mapped.iter().position(|&mapped| mapped).map(|first| arrays[first].shape()[0]);
        let (inputs, traced) = arrays.split_at(self.input_count);
        let (mapped, mapped_outputs) = mapped.split_at(self.input_count);
        let rules = self.rules.batched(mapped, traced.len());
        let outputs = if self.rules.vmap.is_some() && mapped.contains(&true) {
            (rules.forward)(inputs.to_vec())?
        } else {
            let spread = |(output, &mapped): (&Array, _)| match mapped {
                true => Ok(output.clone()),
                false => output.broadcast_to(&[batch.as_slice(), output.shape()].concat()[..]),
            };
            traced.iter().zip(mapped_outputs).map(spread).collect::<Result<_>>()?
        };
        rules.attach(inputs, &outputs)
    }
}
