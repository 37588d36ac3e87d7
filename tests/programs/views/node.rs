//! A program, as a tree of operations.

use std::rc::Rc;

use mlx_rs::Dtype;

use super::tensor::Tensor;

#[derive(Clone)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Node>,
}

impl Node {
    /// This node and all below it, parents first.
    pub fn nodes(&self) -> Vec<&Node> {
        let (mut nodes, mut next) = (Vec::with_capacity(16), 0);
        nodes.push(self);
        while let Some(&node) = nodes.get(next) {
            nodes.extend(&node.inputs);
            next += 1;
        }
        nodes
    }

    pub fn input_tensors(&self) -> Vec<&Tensor> {
        let tensors = self.nodes().into_iter().filter_map(|node| match &node.op {
            Op::Input(tensor) => Some(&**tensor),
            _ => None,
        });
        tensors.collect()
    }
}

impl From<Tensor> for Node {
    fn from(tensor: Tensor) -> Self {
        Op::Input(Rc::new(tensor)).of([])
    }
}

/// An enum whose variants have names, which `NAMES` lists.
macro_rules! named {
    ($(#[$meta:meta])* $type:ident {
        $($(#[$doc:meta])* $variant:ident $(($($tuple:tt)*))? $({$($fields:tt)*})? = $name:literal,)+
    }) => {
        $(#[$meta])*
        pub enum $type {
            $($(#[$doc])* $variant $(($($tuple)*))? $({$($fields)*})?,)+
        }

        impl $type {
            const NAMES: &[&str] = &[$($name),+];

            fn own_name(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $name,)+
                }
            }
        }
    };
}

named! {
    #[derive(Clone)]
    Op {
        Input(Rc<Tensor>) = "input",
        Transpose(Vec<usize>) = "transpose",
        Reshape(Vec<usize>) = "reshape",
        Flatten { first: usize, last: usize } = "flatten",
        Unflatten { axis: usize, shape: Vec<usize> } = "unflatten",
        Squeeze(usize) = "squeeze",
        ExpandDims(usize) = "expand_dims",
        Slice(Vec<Span>) = "get",
        Flip(Vec<usize>) = "flip",
        Split { parts: usize, axis: usize, part: usize } = "split",
        SplitAt { position: usize, axis: usize, part: usize } = "split_at",
        Unstack { axis: usize, part: usize } = "unstack",
        Broadcast(Vec<usize>) = "broadcast_to",
        View(Dtype) = "view",
        AsStrided { shape: Vec<usize>, strides: Vec<i64>, offset: usize } = "as_strided",
        Diagonal { offset: i32, axes: [usize; 2] } = "diagonal",
        Contiguous = "contiguous",
        Eval = "eval",
        /// Keeps a handle, so that the buffer cannot be donated.
        Hold = "hold",
        Astype(Dtype) = "astype",
        Map(Map) = "",
        Reduce { kind: Reduce, axes: Vec<usize>, keepdims: bool } = "",
        Softmax(Vec<usize>) = "softmax",
        Scan { kind: Scan, axis: usize, reverse: bool, inclusive: bool } = "",
        Sort(usize) = "sort",
        Argsort(usize) = "argsort",
        Partition { kth: usize, axis: usize } = "partition",
        Matmul = "matmul",
        /// The addend is the first input.
        Addmm { alpha: f32, beta: f32 } = "addmm",
        Conv1d(Conv) = "conv1d",
        Conv2d(Conv) = "conv2d",
        Concatenate(usize) = "concatenate",
        /// With no value, it repeats the edge.
        Pad { widths: Vec<(usize, usize)>, value: Option<i32> } = "pad",
        Take(usize) = "take",
        SliceSet(Vec<Span>) = "set",
        SliceAdd(Vec<Span>) = "at_add",
    }
}

named! {
    #[derive(Clone, Copy, PartialEq)]
    Map {
        Negative = "negative",
        Abs = "abs",
        Square = "square",
        LogicalNot = "logical_not",
        Add = "add",
        Subtract = "subtract",
        Multiply = "multiply",
        Maximum = "maximum",
        Minimum = "minimum",
        Equal = "equal",
        Less = "less",
        LogicalAnd = "logical_and",
        Select = "select",
    }
}

named! {
    #[derive(Clone, Copy, PartialEq)]
    Reduce {
        Sum = "sum",
        Prod = "prod",
        Max = "max",
        Min = "min",
        Any = "any",
        All = "all",
        Argmax = "argmax",
        Argmin = "argmin",
        Mean = "mean",
        Logsumexp = "logsumexp",
    }
}

named! {
    #[derive(Clone, Copy, PartialEq)]
    Scan {
        Sum = "cumsum",
        Prod = "cumprod",
        Max = "cummax",
        Min = "cummin",
    }
}

impl Op {
    pub fn of(self, inputs: impl Into<Vec<Node>>) -> Node {
        Node { op: self, inputs: inputs.into() }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Map(kind) => kind.own_name(),
            Self::Reduce { kind, .. } => kind.own_name(),
            Self::Scan { kind, .. } => kind.own_name(),
            _ => self.own_name(),
        }
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        let all = [Self::NAMES, Map::NAMES, Reduce::NAMES, Scan::NAMES];
        all.into_iter().flatten().copied().filter(|name| !name.is_empty())
    }

    pub fn is_view(&self) -> bool {
        use Op::*;
        matches!(self, Transpose(_) | Reshape(_) | Flatten { .. } | Unflatten { .. })
            || matches!(self, Squeeze(_) | ExpandDims(_) | Slice(_) | Flip(_) | Broadcast(_))
            || matches!(self, Split { .. } | SplitAt { .. } | Unstack { .. })
            || matches!(self, View(_) | AsStrided { .. } | Diagonal { .. })
    }
}

/// The elements that a slice takes from one axis.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: usize,
    pub count: usize,
    pub step: i32,
}

impl Span {
    /// Where the slice stops, or `None` if it runs back to the first element.
    pub fn stop(self) -> Option<i32> {
        let last = self.start as i32 + (self.count as i32 - 1) * self.step;
        Some(last + self.step.signum()).filter(|&stop| stop >= 0)
    }
}

/// The lists have an item for each spatial axis.
#[derive(Clone, Debug)]
pub struct Conv {
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    pub dilation: Vec<usize>,
    pub groups: usize,
}
