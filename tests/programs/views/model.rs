//! What a program gives, and the operations that only move elements. `None` means that the program
//! is invalid, or that rounding or overflow could change its result.

use std::rc::Rc;

use mlx_rs::Dtype;

use super::arithmetic;
use super::node::{Map, Node, Op, Span};
use super::tensor::{Tensor, encode, positions, require, row_major, size};

pub fn evaluate(node: &Node) -> Option<Rc<Tensor>> {
    match &node.op {
        Op::Input(tensor) => Some(tensor.clone()),
        Op::Contiguous | Op::Eval | Op::Hold => evaluate(&node.inputs[0]),
        op => {
            apply(op, &node.inputs.iter().map(evaluate).collect::<Option<Vec<_>>>()?).map(Rc::new)
        }
    }
}

fn apply(op: &Op, inputs: &[Rc<Tensor>]) -> Option<Tensor> {
    let x = &*inputs[0];
    // The same elements, with some axes replaced by others.
    let splice = |x: &Tensor, first: usize, end: usize, lengths: &[usize]| {
        x.reshape([x.shape.get(..first)?, lengths, x.shape.get(end..)?].concat())
    };
    match *op {
        Op::Transpose(ref axes) => x.transpose(axes),
        Op::Reshape(ref shape) => x.reshape(shape.clone()),
        Op::Flatten { first, last } => {
            splice(x, first, last + 1, &[size(x.shape.get(first..=last)?)])
        }
        Op::Unflatten { axis, ref shape } => splice(x, axis, axis + 1, shape),
        Op::Squeeze(axis) => splice(x, axis, axis + 1, &[]),
        Op::ExpandDims(axis) => splice(x, axis, axis, &[1]),
        Op::Slice(ref spans) => slice(x, spans),
        Op::Flip(ref axes) => {
            let mut spans = whole(&x.shape);
            for &axis in axes {
                let count = x.length(axis)?;
                spans[axis] = Span { start: count - 1, count, step: -1 };
            }
            slice(x, &spans)
        }
        Op::Split { parts, axis, part } => {
            let count = x.length(axis)? / parts;
            require(count * parts == x.shape[axis])?;
            narrow(x, axis, part * count, count)
        }
        Op::SplitAt { position, axis, part } => {
            let rest = x.length(axis)?.checked_sub(position)?;
            if part == 0 { narrow(x, axis, 0, position) } else { narrow(x, axis, position, rest) }
        }
        Op::Unstack { axis, part } => splice(&narrow(x, axis, part, 1)?, axis, axis + 1, &[]),
        Op::Broadcast(ref shape) => x.broadcast(shape),
        Op::View(dtype) => view(x, dtype),
        Op::AsStrided { ref shape, ref strides, offset } => {
            x.strided(shape.clone(), strides, offset as i64)
        }
        Op::Diagonal { offset, axes } => diagonal(x, offset, axes),
        Op::Concatenate(axis) => concatenate(inputs, axis),
        Op::Pad { ref widths, value } => pad(x, widths, value),
        Op::Take(axis) => take(x, &inputs[1], axis),
        Op::SliceSet(ref spans) => overwrite(x, spans, &inputs[1]),
        Op::SliceAdd(ref spans) => {
            let addends = [Rc::new(slice(x, spans)?), inputs[1].clone()];
            require(inputs[1].shape.len() <= spans.len())?;
            overwrite(x, spans, &arithmetic::apply(&Op::Map(Map::Add), &addends)?)
        }
        _ => arithmetic::apply(op, inputs),
    }
}

fn whole(shape: &[usize]) -> Vec<Span> {
    shape.iter().map(|&count| Span { start: 0, count, step: 1 }).collect()
}

/// The shape of a slice, and where its elements lie.
fn locate(shape: &[usize], spans: &[Span]) -> Option<(Vec<usize>, Vec<usize>)> {
    require(spans.len() == shape.len())?;
    let (mut strides, mut offset) = (row_major(shape), 0);
    for ((span, &length), stride) in spans.iter().zip(shape).zip(&mut strides) {
        let last = span.start as i64 + (span.count as i64 - 1) * i64::from(span.step);
        require(span.count > 0 && span.start < length && (0..length as i64).contains(&last))?;
        offset += span.start as i64 * *stride;
        *stride *= i64::from(span.step);
    }
    let counts: Vec<usize> = spans.iter().map(|span| span.count).collect();
    let positions = positions(&counts, &strides, offset);
    Some((counts, positions))
}

fn slice(x: &Tensor, spans: &[Span]) -> Option<Tensor> {
    let (shape, positions) = locate(&x.shape, spans)?;
    x.gather(shape, &positions)
}

fn narrow(x: &Tensor, axis: usize, start: usize, count: usize) -> Option<Tensor> {
    let mut spans = whole(&x.shape);
    *spans.get_mut(axis)? = Span { start, count, step: 1 };
    slice(x, &spans)
}

fn overwrite(x: &Tensor, spans: &[Span], update: &Tensor) -> Option<Tensor> {
    require(x.dtype == update.dtype)?;
    let (shape, positions) = locate(&x.shape, spans)?;
    let mut result = x.clone();
    for (position, bits) in positions.into_iter().zip(update.broadcast(&shape)?.bits) {
        result.bits[position] = bits;
    }
    Some(result)
}

fn view(x: &Tensor, dtype: Dtype) -> Option<Tensor> {
    let mut shape = x.shape.clone();
    if dtype.size() != x.dtype.size() {
        let last = shape.last_mut()?;
        let bytes = *last * x.dtype.size();
        require(bytes.is_multiple_of(dtype.size()))?;
        *last = bytes / dtype.size();
    }
    let mut result = Tensor::from_bytes(dtype, shape, &x.bytes());
    if dtype == Dtype::Bool {
        result.bits.iter_mut().for_each(|bits| *bits = u64::from(*bits != 0));
    }
    Some(result)
}

fn diagonal(x: &Tensor, offset: i32, [rows, columns]: [usize; 2]) -> Option<Tensor> {
    let (row, column) = ((-offset).max(0) as usize, offset.max(0) as usize);
    let count = x.length(rows)?.checked_sub(row)?.min(x.length(columns)?.checked_sub(column)?);
    let own = row_major(&x.shape);
    let others = (0..own.len()).filter(|&axis| axis != rows && axis != columns);
    let axes = others.map(|axis| (x.shape[axis], own[axis]));
    let (shape, strides): (_, Vec<_>) = axes.chain([(count, own[rows] + own[columns])]).unzip();
    x.strided(shape, &strides, row as i64 * own[rows] + column as i64 * own[columns])
}

fn concatenate(parts: &[Rc<Tensor>], axis: usize) -> Option<Tensor> {
    let (dtype, mut shape) = (parts[0].dtype, parts[0].shape.clone());
    let mut total = 0;
    for part in parts {
        *shape.get_mut(axis)? = part.length(axis)?;
        require(part.shape == shape && part.dtype == dtype)?;
        total += shape[axis];
    }
    shape[axis] = total;
    let mut bits = Vec::with_capacity(size(&shape));
    for row in 0..size(&shape[..axis]) {
        for part in parts {
            let width = size(&part.shape[axis..]);
            bits.extend_from_slice(&part.bits[row * width..][..width]);
        }
    }
    Some(Tensor { dtype, shape, bits })
}

fn pad(x: &Tensor, widths: &[(usize, usize)], value: Option<i32>) -> Option<Tensor> {
    require(widths.len() == x.shape.len())?;
    let mut padded = x.clone();
    let Some(value) = value else {
        for (axis, (&length, &(before, after))) in x.shape.iter().zip(widths).enumerate() {
            let nearest = |at: usize| at.saturating_sub(before).min(length - 1);
            let picks: Vec<usize> = (0..before + length + after).map(nearest).collect();
            padded = pick(&padded, axis, &picks, &[picks.len()]);
        }
        return Some(padded);
    };
    let mut spans = whole(&x.shape);
    for (axis, &(before, after)) in widths.iter().enumerate() {
        spans[axis].start = before;
        padded.shape[axis] += before + after;
    }
    require(x.dtype != Dtype::Bool || value == 0)?;
    padded.bits = vec![encode(x.dtype, value.into()); size(&padded.shape)];
    overwrite(&padded, &spans, x)
}

fn take(x: &Tensor, indices: &Tensor, axis: usize) -> Option<Tensor> {
    require(indices.dtype.is_integer())?;
    let length = x.length(axis)? as f64;
    let clamp = |at: f64| (if at < 0.0 { at + length } else { at }).clamp(0.0, length - 1.0);
    let picks: Vec<_> = indices.exact_values()?.into_iter().map(|at| clamp(at) as usize).collect();
    Some(pick(x, axis, &picks, &indices.shape))
}

/// The elements at `picks` on `axis`, which becomes axes of these `lengths`.
fn pick(x: &Tensor, axis: usize, picks: &[usize], lengths: &[usize]) -> Tensor {
    let shape = [&x.shape[..axis], lengths, &x.shape[axis + 1..]].concat();
    let (width, mut bits) = (size(&x.shape[axis + 1..]), Vec::with_capacity(size(&shape)));
    for block in x.bits.chunks(x.shape[axis] * width) {
        picks.iter().for_each(|pick| bits.extend_from_slice(&block[pick * width..][..width]));
    }
    Tensor { dtype: x.dtype, shape, bits }
}
