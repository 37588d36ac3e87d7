//! A program as text, close to the calls that it makes.

use super::node::{Node, Op, Span};
use super::tensor::Tensor;

pub const MAX_VALUES: usize = 36;

/// One line for each operand of the consumer, and one for the consumer.
pub fn program(root: &Node) -> String {
    if root.inputs.len() < 2 {
        return format!("    {}", expression(root));
    }
    let names: Vec<String> = ('a'..).take(root.inputs.len()).map(String::from).collect();
    let bind = |(name, input)| format!("    let {name} = {};\n", expression(input));
    names.iter().zip(&root.inputs).map(bind).collect::<String>() + "    " + &call(&root.op, &names)
}

pub fn values(values: &[f64]) -> String {
    let show = |x: &f64| format!("{x:?}").trim_end_matches(".0").to_owned();
    let shown: Vec<String> = values.iter().take(MAX_VALUES).map(show).collect();
    format!("[{}{}]", shown.join(", "), if values.len() > MAX_VALUES { ", .." } else { "" })
}

fn expression(node: &Node) -> String {
    call(&node.op, &node.inputs.iter().map(expression).collect::<Vec<_>>())
}

fn call(op: &Op, inputs: &[String]) -> String {
    let name = op.name();
    let method = |arguments: String| {
        let all = inputs[1..].iter().cloned().chain(Some(arguments).filter(|a| !a.is_empty()));
        format!("{}.{name}({})", inputs[0], all.collect::<Vec<_>>().join(", "))
    };
    match op {
        Op::Input(tensor) => input(tensor),
        Op::Transpose(list) | Op::Reshape(list) | Op::Flip(list) => method(format!("{list:?}")),
        Op::Broadcast(list) | Op::Softmax(list) => method(format!("{list:?}")),
        Op::Squeeze(axis) | Op::ExpandDims(axis) | Op::Take(axis) => method(axis.to_string()),
        Op::Sort(axis) | Op::Argsort(axis) => method(axis.to_string()),
        Op::Flatten { first, last } => method(format!("{first}, {last}")),
        Op::Unflatten { axis, shape } => method(format!("{axis}, {shape:?}")),
        Op::Slice(spans) => method(index(spans)),
        Op::Split { parts: cut, axis, part } | Op::SplitAt { position: cut, axis, part } => {
            format!("{}[{part}]", method(format!("{cut}, {axis}")))
        }
        Op::Unstack { axis, part } => format!("{}[{part}]", method(axis.to_string())),
        Op::View(dtype) | Op::Astype(dtype) => method(dtype.to_string()),
        Op::AsStrided { shape, strides, offset } => {
            method(format!("{shape:?}, {strides:?}, {offset}"))
        }
        Op::Diagonal { offset, axes } => method(format!("offset: {offset}, axes: {axes:?}")),
        Op::Contiguous | Op::Eval | Op::Hold | Op::Map(_) | Op::Matmul => method(String::new()),
        Op::Reduce { axes, keepdims: true, .. } => method(format!("keepdims({axes:?})")),
        Op::Reduce { axes, .. } => method(format!("{axes:?}")),
        Op::Scan { axis, reverse, inclusive, .. } => {
            method(format!("{axis}, reverse: {reverse}, inclusive: {inclusive}"))
        }
        Op::Partition { kth, axis } => method(format!("{kth}, {axis}")),
        Op::Addmm { alpha, beta } => {
            format!("{name}({}, alpha: {alpha}, beta: {beta})", inputs.join(", "))
        }
        Op::Conv1d(conv) | Op::Conv2d(conv) => format!("{name}({}, {conv:?})", inputs.join(", ")),
        Op::Concatenate(axis) => format!("{name}([{}], {axis})", inputs.join(", ")),
        Op::Pad { widths, value: Some(value) } => method(format!("{widths:?}, value: {value}")),
        Op::Pad { widths, value: None } => method(format!("{widths:?}, Edge")),
        Op::SliceSet(spans) => format!("{}.at({}).set({})", inputs[0], index(spans), inputs[1]),
        Op::SliceAdd(spans) => format!("{}.at({}).add({})", inputs[0], index(spans), inputs[1]),
    }
}

fn input(tensor: &Tensor) -> String {
    let Tensor { dtype, shape, .. } = tensor;
    match Tensor::count(*dtype, shape.clone()) {
        Some(count) if count == *tensor => format!("count({dtype}, {shape:?})"),
        _ => format!("array({dtype}, {shape:?}, {})", values(&tensor.values())),
    }
}

fn index(spans: &[Span]) -> String {
    let show = |span: &Span| {
        let stop = span.stop().map_or(String::new(), |stop| stop.to_string());
        let step = if span.step == 1 { String::new() } else { format!(":{}", span.step) };
        format!("{}:{stop}{step}", span.start)
    };
    spans.iter().map(show).collect::<Vec<_>>().join(", ")
}
