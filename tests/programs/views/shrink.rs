//! Simpler versions of a program. Many are invalid, which the model notices.

use std::collections::BTreeSet;
use std::rc::Rc;

use mlx_rs::Dtype;

use super::model;
use super::node::{Node, Op};
use super::tensor::{Tensor, size};

/// The dtypes to move towards, the plainest first.
const PLAIN: [Dtype; 2] = [Dtype::Int32, Dtype::Float32];

pub fn simpler(root: &Node) -> Vec<Node> {
    let mut candidates = anywhere(root, &|node| node.inputs.clone());
    candidates.extend(anywhere(root, &|node| {
        let value = (!node.inputs.is_empty()).then(|| model::evaluate(node)).flatten();
        value.map(|value| Op::Input(value).of([])).into_iter().collect()
    }));

    let inputs = root.input_tensors();
    let lengths: BTreeSet<usize> = inputs.iter().flat_map(|input| input.shape.clone()).collect();
    for &length in lengths.iter().rev() {
        for new in shorter(length) {
            candidates.push(everywhere(root, &|op| replace_length(op, length, new)));
        }
    }
    candidates.extend(anywhere(root, &shorten_one_axis));
    for input in &inputs {
        let retyped = |new| everywhere(root, &|op| replace_dtype(op, input.dtype, new));
        candidates.extend(PLAIN.map(retyped));
    }
    candidates.extend(anywhere(root, &|node| match &node.op {
        Op::Input(x) => Vec::from_iter(Tensor::count(x.dtype, x.shape.clone()).map(Node::from)),
        _ => Vec::new(),
    }));

    let limit = complexity(root);
    candidates.retain(|candidate| complexity(candidate) < limit);
    candidates
}

/// It falls with each step, so shrinking ends.
fn complexity(root: &Node) -> [usize; 4] {
    let inputs = root.input_tensors();
    let total = |measure: fn(&Tensor) -> usize| inputs.iter().map(|input| measure(input)).sum();
    [
        root.nodes().len(),
        total(|x| x.bits.len()),
        total(|x| PLAIN.iter().take_while(|&&plain| plain != x.dtype).count()),
        total(|x| (Tensor::count(x.dtype, x.shape.clone()).as_ref() != Some(x)).into()),
    ]
}

/// Every tree that has one node replaced by one of its `variants`.
fn anywhere(node: &Node, variants: &dyn Fn(&Node) -> Vec<Node>) -> Vec<Node> {
    let mut trees = variants(node);
    for (at, input) in node.inputs.iter().enumerate() {
        trees.extend(anywhere(input, variants).into_iter().map(|variant| {
            let mut tree = node.clone();
            tree.inputs[at] = variant;
            tree
        }));
    }
    trees
}

fn everywhere(node: &Node, change: &dyn Fn(&mut Op)) -> Node {
    let mut op = node.op.clone();
    change(&mut op);
    op.of(node.inputs.iter().map(|input| everywhere(input, change)).collect::<Vec<_>>())
}

fn shorter(length: usize) -> BTreeSet<usize> {
    [1, 2, length / 2, length - 1].into_iter().filter(|new| (1..length).contains(new)).collect()
}

fn truncated(x: &Tensor, shape: Vec<usize>) -> Tensor {
    Tensor { dtype: x.dtype, bits: x.bits[..size(&shape)].to_vec(), shape }
}

fn shorten_one_axis(node: &Node) -> Vec<Node> {
    let Op::Input(x) = &node.op else { return Vec::new() };
    let with_length = |axis: usize, length| {
        let mut shape = x.shape.clone();
        shape[axis] = length;
        Node::from(truncated(x, shape))
    };
    let along = |axis| shorter(x.shape[axis]).into_iter().map(move |new| with_length(axis, new));
    (0..x.shape.len()).flat_map(along).collect()
}

fn replace_length(op: &mut Op, old: usize, new: usize) {
    let replace = |length: &mut usize| *length = if *length == old { new } else { *length };
    match op {
        Op::Input(x) => {
            let mut shape = x.shape.clone();
            shape.iter_mut().for_each(replace);
            *x = Rc::new(truncated(x, shape));
        }
        Op::Reshape(shape)
        | Op::Broadcast(shape)
        | Op::Unflatten { shape, .. }
        | Op::AsStrided { shape, .. } => shape.iter_mut().for_each(replace),
        Op::Slice(spans) | Op::SliceSet(spans) | Op::SliceAdd(spans) => {
            spans.iter_mut().for_each(|span| replace(&mut span.count));
        }
        _ => {}
    }
}

fn replace_dtype(op: &mut Op, old: Dtype, new: Dtype) {
    match op {
        Op::Input(x) if x.dtype == old => {
            let converted = Tensor::exact(new, x.shape.clone(), &x.values());
            if let Some(converted) = converted.or_else(|| Tensor::count(new, x.shape.clone())) {
                *x = Rc::new(converted);
            }
        }
        Op::Astype(dtype) | Op::View(dtype) if *dtype == old => *dtype = new,
        _ => {}
    }
}
