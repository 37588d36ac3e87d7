//! Draws a whole program: a consumer, and operands whose values keep it exact.

use mlx_rs::Dtype::{self, *};

use super::arithmetic::widened;
use super::compare::{MAX_EXPONENT, floating};
use super::node::{Conv, Node, Op, Reduce, Scan};
use super::operands::{Generator, Scale, Values};
use super::tensor::{exact_limit, size};

/// Small enough for a GPU that rounds `f32` factors to 11 bits.
const MAX_FACTOR: i32 = 11;

impl Generator<'_> {
    pub fn program(&mut self) -> Node {
        match self.rng.u8(..100) {
            0..8 => {
                let (shape, values) = (self.shape(0), self.movable());
                self.operand(&shape, values)
            }
            8..36 => {
                let dtype = if self.percent(12) { Bool } else { self.dtype() };
                let shape = self.shape(0);
                self.elementwise(&shape, Values::any(dtype), None)
            }
            36..63 => self.reduction(),
            63..66 => {
                let (shape, dtype) = (self.shape(1), self.dtype());
                let op = Op::Softmax(self.axes(shape.len()));
                op.of([self.operand(&shape, Values::up_to(dtype, MAX_EXPONENT))])
            }
            66..72 => self.scan(),
            72..78 => self.sort(),
            78..86 => self.product(),
            86..89 => self.convolution(),
            89..92 => self.concatenation(),
            92..94 => self.padding(),
            94..97 => self.take(),
            _ => self.slice_update(),
        }
    }

    /// Values for a consumer that only moves them, and so can take any bits.
    fn movable(&mut self) -> Values {
        let (dtype, content) = (self.dtype(), self.pick(&[Uint8, Uint16]));
        if dtype.size() > content.size() && self.percent(30) {
            let bound = if content == Uint8 { 100 } else { i32::MAX };
            return Values { dtype, ..Values::up_to(content, bound) };
        }
        Values::any(dtype)
    }

    fn reduction(&mut self) -> Node {
        use Reduce::*;
        let (shape, dtype) = (self.shape(1), self.dtype());
        let kind = self.pick(&[
            Sum, Sum, Sum, Sum, Prod, Max, Max, Min, Any, All, Argmax, Argmin, Mean, Logsumexp,
        ]);
        let axes = match (kind, self.rng.u8(..100)) {
            (_, 0..10) => (0..shape.len()).collect(),
            (Argmax | Argmin, _) => vec![self.rng.usize(..shape.len())],
            (_, 10) => Vec::new(),
            _ => self.axes(shape.len()),
        };
        let terms: usize = axes.iter().map(|&axis| shape[axis]).product();
        // About half of the lanes then hold one exception.
        let rarely = 0.6 / terms as f32;
        let values = match kind {
            Sum => addends(dtype, widened(dtype), terms),
            Mean => addends(dtype, floating(dtype), terms),
            Prod => multiplicands(dtype, widened(dtype), terms),
            Any => Values { zeros: Some(1.0 - rarely), ..Values::any(dtype) },
            All => Values { zeros: Some(rarely), ..Values::any(dtype) },
            // Only the CPU promises to add up half precision in `f32`.
            Logsumexp if self.on_gpu && dtype.is_float() => Values::up_to(Float32, MAX_EXPONENT),
            Logsumexp => Values::up_to(dtype, MAX_EXPONENT),
            Max | Min | Argmax | Argmin => self.comparable(dtype),
        };
        Op::Reduce { kind, axes, keepdims: self.percent(30) }.of([self.operand(&shape, values)])
    }

    /// Values that are mostly distinct, or else full of ties.
    fn comparable(&mut self, dtype: Dtype) -> Values {
        if self.percent(75) { Values::any(dtype) } else { Values::up_to(dtype, 2) }
    }

    fn scan(&mut self) -> Node {
        use Scan::*;
        let (shape, dtype) = (self.shape(1), self.dtype());
        let (kind, axis) = (self.pick(&[Sum, Sum, Prod, Max, Min]), self.rng.usize(..shape.len()));
        let values = match kind {
            Sum => addends(dtype, if dtype == Bool { Int32 } else { dtype }, shape[axis]),
            Prod => multiplicands(dtype, dtype, shape[axis]),
            Max | Min => Values::any(dtype),
        };
        // An exclusive extreme starts with a value that is not documented.
        let (reverse, inclusive) =
            (self.percent(40), matches!(kind, Max | Min) || self.percent(60));
        Op::Scan { kind, axis, reverse, inclusive }.of([self.operand(&shape, values)])
    }

    fn sort(&mut self) -> Node {
        let (shape, dtype) = (self.shape(1), self.dtype());
        let (axis, values) = (self.rng.usize(..shape.len()), self.comparable(dtype));
        let op = match self.rng.u8(..3) {
            0 => Op::Sort(axis),
            1 => Op::Argsort(axis),
            _ => Op::Partition { kth: self.rng.usize(..shape[axis]), axis },
        };
        op.of([self.operand(&shape, values)])
    }

    /// Floats of which any `terms` products add up exactly.
    fn dot_factors(&mut self, terms: usize) -> Values {
        let dtype = self.dtype_where(Dtype::is_float);
        let Values { dtype, bound, .. } = addends(dtype, dtype, terms);
        Values::up_to(dtype, bound.isqrt().min(MAX_FACTOR))
    }

    fn product(&mut self) -> Node {
        let mut lengths = [(); 3].map(|()| self.short_length());
        match self.scale {
            Scale::Tiny => {}
            Scale::Vector => {
                lengths[0] = self.vector_length();
                lengths[1] = self.pick(&[lengths[1], 9, 16, 17]);
            }
            Scale::Threaded => {
                let thin = self.pick(&[1, 2, 7, 17, 33]);
                lengths = [thin, self.rng.usize(110..180), self.rng.usize(110..180)];
            }
        }
        self.rng.shuffle(&mut lengths);
        let [rows, depth, columns] = lengths;
        let batch_rank = self.pick(&[0, 0, 0, 1, 1, 2]);
        let longest = if self.scale == Scale::Tiny { 3 } else { 2 };
        let batch: Vec<usize> = (0..batch_rank).map(|_| self.rng.usize(1..=longest)).collect();
        let mut batches = [batch.clone(), batch.clone()];
        if self.percent(50) {
            batches[self.rng.usize(..2)] = self.collapsed(&batch);
        }
        let mut a = [&batches[0][..], &[rows, depth]].concat();
        let mut b = [&batches[1][..], &[depth, columns]].concat();

        if self.percent(30) {
            // Each side of the sum gets half of the range, and may be doubled.
            let values = self.dot_factors(4 * depth);
            let mut c = [&batch[..], &[rows, columns]].concat();
            if self.percent(50) {
                c = self.collapsed(&c);
            }
            let addend = Values::up_to(values.dtype, exact_limit(values.dtype) / 4);
            let [alpha, beta] = [(); 2].map(|()| self.pick(&[1.0, 1.0, -1.0, 2.0]));
            let operands = [(c, addend), (a, values), (b, values)];
            let operands = operands.map(|(shape, values)| self.short_operand(&shape, values));
            return Op::Addmm { alpha, beta }.of(operands);
        }
        for side in [&mut a, &mut b] {
            if self.percent(8) {
                *side = vec![depth];
            }
        }
        let values = self.dot_factors(depth);
        Op::Matmul.of([a, b].map(|shape| self.short_operand(&shape, values)))
    }

    fn convolution(&mut self) -> Node {
        let (axes, groups) = (self.rng.usize(1..=2), self.pick(&[1, 1, 1, 2, 2, 3]));
        let (depth, slack) = match self.scale {
            Scale::Tiny => (self.rng.usize(1..=3), 0..[6, 3][axes - 1]),
            Scale::Vector => (self.vector_length().min(17), 0..3),
            Scale::Threaded => (16 / groups, [900..1200, 28..36][axes - 1].clone()),
        };
        let mut input = vec![self.rng.usize(1..=2)];
        let mut weight = vec![groups * self.rng.usize(1..=3)];
        let mut conv = Conv { stride: vec![], padding: vec![], dilation: vec![], groups };
        for _ in 0..axes {
            let (taps, dilation) = (self.rng.usize(1..=3), self.pick(&[1, 1, 1, 2, 3]));
            let padding = self.pick(&[0, 0, 1, 1, 2, 3]);
            let shortest = ((taps - 1) * dilation + 1usize).saturating_sub(2 * padding).max(1);
            input.push(shortest + self.rng.usize(slack.clone()));
            weight.push(taps);
            conv.stride.push(self.pick(&[1, 1, 1, 2, 2, 3]));
            conv.padding.push(padding);
            conv.dilation.push(dilation);
        }
        input.push(groups * depth);
        weight.push(depth);
        let values = self.dot_factors(size(&weight[1..]));
        let op = if axes == 1 { Op::Conv1d(conv) } else { Op::Conv2d(conv) };
        op.of([input, weight].map(|shape| self.short_operand(&shape, values)))
    }

    fn concatenation(&mut self) -> Node {
        let (mut shape, values) = (self.shape(1), self.movable());
        let (axis, count) = (self.rng.usize(..shape.len()), self.pick(&[2, 2, 3]));
        let part = |_| {
            let part = self.short_operand(&shape, values);
            shape[axis] = self.rng.usize(1..=shape[axis].max(3));
            part
        };
        Op::Concatenate(axis).of((0..count).map(part).collect::<Vec<_>>())
    }

    fn padding(&mut self) -> Node {
        let (shape, values) = (self.shape(1), self.movable());
        let mut widths = vec![(0, 0); shape.len()];
        for axis in self.axes(shape.len()) {
            widths[axis] = (self.rng.usize(..3), self.rng.usize(..3));
        }
        let value = self.pick(&[None, Some(0), Some(if values.dtype == Bool { 0 } else { 7 })]);
        Op::Pad { widths, value }.of([self.operand(&shape, values)])
    }

    fn take(&mut self) -> Node {
        let (shape, values) = (self.shape(1), self.movable());
        let (axis, rank) = (self.rng.usize(..shape.len()), self.pick(&[0, 1, 1, 2]));
        let picks: Vec<usize> = (0..rank).map(|_| self.rng.usize(1..=3)).collect();
        let indices = Values::up_to(self.dtype_where(Dtype::is_integer), shape[axis] as i32);
        Op::Take(axis).of([self.short_operand(&shape, values), self.short_operand(&picks, indices)])
    }

    fn slice_update(&mut self) -> Node {
        let mut shape = self.shape(1);
        let (spans, target) = self.slice_to(&shape);
        if self.percent(30) {
            shape = self.collapsed(&shape);
        }
        let (op, values) = if self.percent(70) {
            (Op::SliceSet(spans), self.movable())
        } else {
            let dtype = self.dtype_where(|dtype| dtype != Bool);
            (Op::SliceAdd(spans), addends(dtype, dtype, 2))
        };
        op.of([target, shape].map(|shape| self.short_operand(&shape, values)))
    }
}

/// Values of which any `terms` add up exactly in `total`. They are `f32` if `dtype` is too narrow.
fn addends(dtype: Dtype, total: Dtype, terms: usize) -> Values {
    match exact_limit(total) / terms as i32 {
        0 => addends(Float32, Float32, terms),
        bound => Values::up_to(dtype, bound),
    }
}

/// Values of which any `terms` multiply exactly in `total`, and seldom to zero.
fn multiplicands(dtype: Dtype, total: Dtype, terms: usize) -> Values {
    let fits = |bound: &i32| bound.saturating_pow(terms as u32) <= exact_limit(total);
    let bound = (1..=MAX_FACTOR).take_while(fits).last().unwrap_or(1);
    Values { zeros: Some(0.2 / terms as f32), ..Values::up_to(dtype, bound) }
}
