//! A program, run by the library.

use mlx_rs::index::Index;
use mlx_rs::ops::{AddmmOptions, ConvOptions, DiagonalOptions, PadMode, PadOptions};
use mlx_rs::ops::{ReduceAxes, ScanOptions};
use mlx_rs::prelude::*;

use super::node::{Conv, Map, Node, Op, Reduce, Scan, Span};

/// Builds the graph. Only the arrays in `held` keep a handle, so MLX may donate any other's buffer.
pub fn build(node: &Node, held: &mut Vec<Array>) -> Result<Array> {
    if let Op::Input(tensor) = &node.op {
        return Array::from_bytes(&tensor.bytes(), &tensor.shape, tensor.dtype);
    }
    let inputs = node.inputs.iter().map(|input| build(input, held)).collect::<Result<Vec<_>>>()?;
    let x = &inputs[0];
    let pick = |parts: Result<Vec<Array>>, part: usize| Ok(parts?.swap_remove(part));
    match node.op {
        Op::Input(_) => unreachable!(),
        Op::Transpose(ref axes) => x.transpose(axes),
        Op::Reshape(ref shape) => x.reshape(shape),
        Op::Flatten { first, last } => x.flatten(first as i32, last as i32),
        Op::Unflatten { axis, ref shape } => x.unflatten(axis as i32, shape),
        Op::Squeeze(axis) => x.squeeze(axis),
        Op::ExpandDims(axis) => x.expand_dims(axis),
        Op::Slice(ref spans) => x.get(index(spans)),
        Op::Flip(ref axes) => x.flip(axes),
        Op::Split { parts, axis, part } => pick(x.split(parts as i32, axis as i32), part),
        Op::SplitAt { position, axis, part } => pick(x.split_at(position, axis as i32), part),
        Op::Unstack { axis, part } => pick(x.unstack(axis as i32), part),
        Op::Broadcast(ref shape) => x.broadcast_to(shape),
        Op::View(dtype) => x.view(dtype),
        Op::AsStrided { ref shape, ref strides, offset } => x.as_strided(shape, strides, offset),
        Op::Diagonal { offset, axes: [rows, columns] } => {
            let options = DiagonalOptions::new().offset(offset);
            x.diagonal(options.axis1(rows as i32).axis2(columns as i32))
        }
        Op::Contiguous => x.contiguous(),
        Op::Eval => x.eval().map(|()| x.clone()),
        Op::Hold => {
            held.push(x.clone());
            Ok(x.clone())
        }
        Op::Astype(dtype) => x.astype(dtype),
        Op::Map(kind) => map(kind, &inputs),
        Op::Reduce { kind, ref axes, keepdims: true } => reduce(kind, x, keepdims(axes)),
        Op::Reduce { kind, ref axes, keepdims: false } => reduce(kind, x, axes),
        Op::Softmax(ref axes) => x.softmax(axes),
        Op::Scan { kind, axis, reverse, inclusive } => {
            let options = ScanOptions::new().reverse(reverse).inclusive(inclusive);
            match kind {
                Scan::Sum => x.cumsum(axis, options),
                Scan::Prod => x.cumprod(axis, options),
                Scan::Max => x.cummax(axis, options),
                Scan::Min => x.cummin(axis, options),
            }
        }
        Op::Sort(axis) => x.sort(axis),
        Op::Argsort(axis) => x.argsort(axis),
        Op::Partition { kth, axis } => x.partition(kth as i32, axis),
        Op::Matmul => x.matmul(&inputs[1]),
        Op::Addmm { alpha, beta } => {
            ops::addmm(x, &inputs[1], &inputs[2], AddmmOptions::new().alpha(alpha).beta(beta))
        }
        Op::Conv1d(ref conv) => ops::conv1d(x, &inputs[1], conv_options(conv)),
        Op::Conv2d(ref conv) => ops::conv2d(x, &inputs[1], conv_options(conv)),
        Op::Concatenate(axis) => ops::concatenate(&inputs, axis),
        Op::Pad { ref widths, value } => {
            let widths: Vec<_> = widths.iter().map(|&(a, b)| (a as i32, b as i32)).collect();
            match value {
                None => x.pad(widths, PadMode::Edge),
                Some(0) => x.pad(widths, ()),
                Some(value) => x.pad(widths, PadOptions::new().value(value)),
            }
        }
        Op::Take(axis) => x.take(&inputs[1], axis),
        Op::SliceSet(ref spans) => x.at(index(spans)).set(&inputs[1]),
        Op::SliceAdd(ref spans) => x.at(index(spans)).add(&inputs[1]),
    }
}

fn index<'a>(spans: &[Span]) -> Vec<Index<'a>> {
    spans.iter().map(|span| slice(span.start as i32, span.stop()).step(span.step).into()).collect()
}

fn map(kind: Map, inputs: &[Array]) -> Result<Array> {
    let (a, b) = (&inputs[0], &inputs[inputs.len() - 1]);
    match kind {
        Map::Negative => a.negative(),
        Map::Abs => a.abs(),
        Map::Square => a.square(),
        Map::LogicalNot => a.logical_not(),
        Map::Add => a.add(b),
        Map::Subtract => a.subtract(b),
        Map::Multiply => a.multiply(b),
        Map::Maximum => a.maximum(b),
        Map::Minimum => a.minimum(b),
        Map::Equal => a.equal(b),
        Map::Less => a.less(b),
        Map::LogicalAnd => a.logical_and(b),
        Map::Select => ops::select(a, &inputs[1], b),
    }
}

fn reduce(kind: Reduce, x: &Array, axes: impl ReduceAxes) -> Result<Array> {
    match kind {
        Reduce::Sum => x.sum(axes),
        Reduce::Prod => x.prod(axes),
        Reduce::Max => x.max(axes),
        Reduce::Min => x.min(axes),
        Reduce::Any => x.any(axes),
        Reduce::All => x.all(axes),
        Reduce::Argmax => x.argmax(axes),
        Reduce::Argmin => x.argmin(axes),
        Reduce::Mean => x.mean(axes),
        Reduce::Logsumexp => x.logsumexp(axes),
    }
}

fn conv_options(conv: &Conv) -> ConvOptions {
    let list = |values: &[usize]| values.iter().map(|&value| value as i32).collect::<Vec<_>>();
    let options = ConvOptions::new().groups(conv.groups as i32).stride(list(&conv.stride));
    options.padding(list(&conv.padding)).dilation(list(&conv.dilation))
}
