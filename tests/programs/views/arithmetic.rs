//! The model's operations on numbers, in `f64`.

use std::cmp::Ordering;
use std::rc::Rc;

use mlx_rs::Dtype;

use super::node::{Conv, Map, Op, Reduce, Scan};
use super::tensor::{Tensor, common_shape, exact_limit, require, size};

pub fn apply(op: &Op, inputs: &[Rc<Tensor>]) -> Option<Tensor> {
    let x = &*inputs[0];
    match *op {
        Op::Astype(dtype) => {
            let convert = |x: f64| if dtype == Dtype::Bool { truth(x != 0.0) } else { x };
            let values: Vec<f64> = x.exact_values()?.into_iter().map(convert).collect();
            Tensor::exact(dtype, x.shape.clone(), &values)
        }
        Op::Map(kind) => map(kind, inputs),
        Op::Reduce { kind, ref axes, keepdims } => reduce(kind, x, axes, keepdims),
        Op::Scan { kind, axis, reverse, inclusive } => scan(kind, x, axis, reverse, inclusive),
        Op::Sort(axis) => {
            let sorted = map_lanes(x, &[axis], |lane| {
                lane.sort_by(order);
                Some(())
            })?;
            Tensor::exact(x.dtype, x.shape.clone(), &sorted)
        }
        Op::Argsort(axis) => {
            let positions = map_lanes(x, &[axis], |lane| {
                let mut sorted: Vec<_> = lane.iter().copied().enumerate().collect();
                sorted.sort_by(|a, b| order(&a.1, &b.1));
                lane.iter_mut().zip(sorted).for_each(|(slot, (at, _))| *slot = at as f64);
                Some(())
            })?;
            Tensor::exact(Dtype::Uint32, x.shape.clone(), &positions)
        }
        Op::Matmul => matmul(x, &inputs[1], 1.0),
        Op::Addmm { alpha, beta } => {
            let product = matmul(&inputs[1], &inputs[2], alpha.into())?;
            let addend = x.broadcast(&product.shape)?.exact_values()?;
            let addend: Vec<f64> = addend.iter().map(|c| c * f64::from(beta)).collect();
            let addend = Tensor::exact(x.dtype, product.shape.clone(), &addend)?;
            map(Map::Add, &[product.into(), addend.into()])
        }
        Op::Conv1d(ref conv) | Op::Conv2d(ref conv) => convolve(x, &inputs[1], conv),
        _ => None,
    }
}

fn truth(condition: bool) -> f64 {
    condition.into()
}

/// Unlike `total_cmp`, it takes the two zeros as equal.
pub fn order(a: &f64, b: &f64) -> Ordering {
    (a + 0.0).total_cmp(&(b + 0.0))
}

pub fn largest_magnitude(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest, x| x.abs().max(largest))
}

/// Requires that every partial sum be exact in `dtype`.
pub fn require_exact_sum(lane: &[f64], dtype: Dtype) -> Option<()> {
    require(lane.iter().map(|x| x.abs()).sum::<f64>() <= exact_limit(dtype).into())
}

fn require_exact_product(lane: &[f64], dtype: Dtype) -> Option<()> {
    require(lane.iter().map(|x| x.abs().max(1.0)).product::<f64>() <= exact_limit(dtype).into())
}

fn map(kind: Map, inputs: &[Rc<Tensor>]) -> Option<Tensor> {
    use Map::*;
    let shape = common_shape(inputs.iter().map(|input| &input.shape[..]));
    let operands = inputs.iter().map(|input| input.broadcast(&shape)?.exact_values());
    let operands = operands.collect::<Option<Vec<_>>>()?;
    let dtype = inputs.last()?.dtype;
    require(inputs[usize::from(kind == Select)].dtype == dtype)?;
    let is_arithmetic = matches!(kind, Negative | Abs | Square | Add | Subtract | Multiply);
    require(!is_arithmetic || dtype != Dtype::Bool)?;

    let (first, last) = (&operands[0], operands.last()?);
    let element = |at: usize| {
        let (a, b) = (first[at], last[at]);
        match kind {
            Negative => -a,
            Abs => a.abs(),
            Square => a * a,
            LogicalNot => truth(a == 0.0),
            Add => a + b,
            Subtract => a - b,
            Multiply => a * b,
            Maximum => a.max(b),
            Minimum => a.min(b),
            Equal => truth(a == b),
            Less => truth(a < b),
            LogicalAnd => truth(a != 0.0 && b != 0.0),
            Select => operands[if a != 0.0 { 1 } else { 2 }][at],
        }
    };
    let values: Vec<f64> = (0..size(&shape)).map(element).collect();
    let is_logical = matches!(kind, LogicalNot | Equal | Less | LogicalAnd);
    Tensor::exact(if is_logical { Dtype::Bool } else { dtype }, shape, &values)
}

/// One result for each lane along `axes`, and the shape that they form.
pub fn fold_lanes(
    x: &Tensor,
    axes: &[usize],
    keepdims: bool,
    fold: impl Fn(&[f64]) -> Option<f64>,
) -> Option<(Vec<usize>, Vec<f64>)> {
    let ((positions, length), values) = (x.lanes(axes)?, x.exact_values()?);
    let ordered: Vec<f64> = positions.iter().map(|&position| values[position]).collect();
    let kept = |axis| if axes.contains(&axis) { keepdims.then_some(1) } else { x.length(axis) };
    let shape = (0..x.shape.len()).filter_map(kept).collect();
    Some((shape, ordered.chunks(length).map(fold).collect::<Option<_>>()?))
}

/// The values after `change` has rewritten each lane along `axes`.
pub fn map_lanes(
    x: &Tensor,
    axes: &[usize],
    change: impl Fn(&mut [f64]) -> Option<()>,
) -> Option<Vec<f64>> {
    let ((positions, length), mut values) = (x.lanes(axes)?, x.exact_values()?);
    let mut ordered: Vec<f64> = positions.iter().map(|&position| values[position]).collect();
    ordered.chunks_mut(length).try_for_each(change)?;
    positions.into_iter().zip(ordered).for_each(|(position, value)| values[position] = value);
    Some(values)
}

/// The dtype of a sum or product.
pub fn widened(dtype: Dtype) -> Dtype {
    match dtype {
        Dtype::Bool | Dtype::Int8 | Dtype::Int16 => Dtype::Int32,
        Dtype::Uint8 | Dtype::Uint16 => Dtype::Uint32,
        _ => dtype,
    }
}

fn reduce(kind: Reduce, x: &Tensor, axes: &[usize], keepdims: bool) -> Option<Tensor> {
    use Reduce::*;
    let dtype = match kind {
        Sum | Prod => widened(x.dtype),
        Any | All => Dtype::Bool,
        Argmax | Argmin => {
            require(axes.len() == 1 || axes.len() == x.shape.len())?;
            Dtype::Uint32
        }
        _ => x.dtype,
    };
    let (shape, values) = fold_lanes(x, axes, keepdims, |lane| {
        let values = || lane.iter().copied();
        let first = |wanted: f64| values().position(|x| x == wanted).map(|at| at as f64);
        match kind {
            Sum => require_exact_sum(lane, dtype).map(|()| values().sum()),
            Prod => require_exact_product(lane, dtype).map(|()| values().product()),
            Max => values().reduce(f64::max),
            Min => values().reduce(f64::min),
            Any => Some(truth(values().any(|x| x != 0.0))),
            All => Some(truth(values().all(|x| x != 0.0))),
            Argmax => first(values().reduce(f64::max)?),
            Argmin => first(values().reduce(f64::min)?),
            Mean | Logsumexp => None,
        }
    })?;
    Tensor::exact(dtype, shape, &values)
}

fn scan(kind: Scan, x: &Tensor, axis: usize, reverse: bool, inclusive: bool) -> Option<Tensor> {
    let dtype = if (kind, x.dtype) == (Scan::Sum, Dtype::Bool) { Dtype::Int32 } else { x.dtype };
    let values = map_lanes(x, &[axis], |lane| {
        let (mut total, combine): (f64, fn(f64, f64) -> f64) = match kind {
            Scan::Sum => (require_exact_sum(lane, dtype).and(Some(0.0))?, |a, b| a + b),
            Scan::Prod => (require_exact_product(lane, dtype).and(Some(1.0))?, |a, b| a * b),
            Scan::Max => (f64::NEG_INFINITY, f64::max),
            Scan::Min => (f64::INFINITY, f64::min),
        };
        for step in 0..lane.len() {
            let at = if reverse { lane.len() - 1 - step } else { step };
            let before = total;
            total = combine(total, lane[at]);
            lane[at] = if inclusive { total } else { before };
        }
        Some(())
    })?;
    Tensor::exact(dtype, x.shape.clone(), &values)
}

/// The values of both sides, if any sum of `terms` of their products is exact.
fn factors(a: &Tensor, b: &Tensor, terms: f64) -> Option<(Vec<f64>, Vec<f64>)> {
    require(a.dtype == b.dtype && a.dtype.is_float())?;
    let (left, right) = (a.exact_values()?, b.exact_values()?);
    require_exact_sum(&[terms * largest_magnitude(&left) * largest_magnitude(&right)], a.dtype)?;
    Some((left, right))
}

fn matmul(a: &Tensor, b: &Tensor, scale: f64) -> Option<Tensor> {
    let (&depth, before) = a.shape.split_last()?;
    let (rows, batch_a) = before.split_last().map_or((None, before), |(&n, rest)| (Some(n), rest));
    let (batch_b, inner, columns) = match b.shape[..] {
        [] => return None,
        [inner] => (&[][..], inner, None),
        [ref batch @ .., inner, columns] => (batch, inner, Some(columns)),
    };
    require(inner == depth)?;
    let batch = common_shape([batch_a, batch_b].into_iter());
    let a = a.broadcast(&[&batch, rows.as_slice(), &[depth]].concat())?;
    let b = b.broadcast(&[&batch, &[depth][..], columns.as_slice()].concat())?;
    let (left, right) = factors(&a, &b, depth as f64 * scale)?;

    let shape = [&batch, rows.as_slice(), columns.as_slice()].concat();
    let (rows, columns) = (rows.unwrap_or(1), columns.unwrap_or(1));
    let mut values = vec![0.0; size(&shape)];
    for (row, sums) in values.chunks_mut(columns).enumerate() {
        let matrix = &right[row / rows * depth * columns..];
        for (x, line) in left[row * depth..][..depth].iter().zip(matrix.chunks(columns)) {
            sums.iter_mut().zip(line).for_each(|(sum, y)| *sum += scale * x * y);
        }
    }
    Tensor::exact(a.dtype, shape, &values)
}

fn convolve(x: &Tensor, weight: &Tensor, conv: &Conv) -> Option<Tensor> {
    let rank = conv.stride.len() + 2;
    require(x.shape.len() == rank && weight.shape.len() == rank)?;
    let (filters, depth, channels) = (weight.shape[0], weight.shape[rank - 1], x.shape[rank - 1]);
    require(channels == depth * conv.groups && filters.is_multiple_of(conv.groups))?;
    let filter_size = size(&weight.shape[1..]);
    let (image, kernel) = factors(x, weight, filter_size as f64)?;

    // For each output pixel, the pairs of an input pixel and a tap that meet in it.
    let mut windows: Vec<Vec<(usize, usize)>> = (0..x.shape[0]).map(|n| vec![(n, 0)]).collect();
    let mut shape = vec![x.shape[0]];
    for axis in 0..rank - 2 {
        let (length, taps) = (x.shape[axis + 1], weight.shape[axis + 1]);
        let (stride, padding, dilation) =
            (conv.stride[axis], conv.padding[axis], conv.dilation[axis]);
        let outputs = (length + 2 * padding).checked_sub((taps - 1) * dilation + 1)? / stride + 1;
        let extend = |window: &[(usize, usize)], output: usize| {
            let mut pairs = Vec::new();
            for tap in 0..taps {
                let at = (output * stride + tap * dilation).wrapping_sub(padding);
                if at < length {
                    pairs.extend(window.iter().map(|&(p, t)| (p * length + at, t * taps + tap)));
                }
            }
            pairs
        };
        let along = windows.iter().flat_map(|window| (0..outputs).map(|at| extend(window, at)));
        windows = along.collect();
        shape.push(outputs);
    }
    shape.push(filters);

    let mut values = Vec::with_capacity(size(&shape));
    for window in &windows {
        for filter in 0..filters {
            let first_channel = filter / (filters / conv.groups) * depth;
            let term = |&(pixel, tap): &(usize, usize)| -> f64 {
                let inputs = &image[pixel * channels + first_channel..][..depth];
                let weights = &kernel[filter * filter_size + tap * depth..];
                inputs.iter().zip(weights).map(|(x, w)| x * w).sum()
            };
            values.push(window.iter().map(term).sum());
        }
    }
    Tensor::exact(x.dtype, shape, &values)
}
