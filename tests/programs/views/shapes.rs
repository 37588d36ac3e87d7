//! Draws shapes, and views backwards: from the shape that a view must have to that of its source.

use super::THREADING_THRESHOLD;
use super::node::{Op, Span};
use super::operands::{Generator, Scale};
use super::tensor::{row_major, size};

const MAX_RANK: usize = 5;
const SHORT_LENGTHS: &[usize] = &[1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6];
/// On both sides of the vector widths and their unrolled multiples.
const VECTOR_LENGTHS: &[usize] = &[7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 129];

/// A view, and the shape to apply it to.
pub type Step = (Op, Vec<usize>);

impl Generator<'_> {
    pub fn short_length(&mut self) -> usize {
        self.pick(SHORT_LENGTHS)
    }

    pub fn vector_length(&mut self) -> usize {
        self.pick(VECTOR_LENGTHS)
    }

    pub fn shape(&mut self, min_rank: usize) -> Vec<usize> {
        let rank = self.pick(&[0, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 4]).max(min_rank);
        let mut shape: Vec<usize> = (1..rank).map(|_| self.short_length()).collect();
        match self.scale {
            Scale::Tiny if rank == 0 => {}
            Scale::Tiny => shape.push(self.short_length().min(48 / size(&shape)).max(1)),
            Scale::Vector => {
                shape.iter_mut().for_each(|length| *length = (*length).min(6 - rank));
                shape.push(self.vector_length());
            }
            Scale::Threaded => {
                if let Some(length) = shape.first_mut().filter(|_| self.percent(70)) {
                    *length = self.vector_length();
                }
                let total =
                    self.rng.usize(THREADING_THRESHOLD * 7 / 8..THREADING_THRESHOLD * 9 / 4);
                shape.push(total / size(&shape));
            }
        }
        if self.percent(60) {
            self.rng.shuffle(&mut shape);
        }
        shape
    }

    /// A shape that broadcasts to `shape`.
    pub fn collapsed(&mut self, shape: &[usize]) -> Vec<usize> {
        let first = if self.percent(60) { 0 } else { self.rng.usize(..=shape.len()) };
        shape[first..].iter().map(|&length| if self.percent(40) { 1 } else { length }).collect()
    }

    /// Some axes in order, and at least one.
    pub fn axes(&mut self, rank: usize) -> Vec<usize> {
        let sure = self.rng.usize(..rank);
        (0..rank).filter(|&axis| axis == sure || self.percent(30)).collect()
    }

    /// A view that gives `shape`. A reshape stands in for a kind that cannot.
    pub fn view_to(&mut self, shape: &[usize]) -> Step {
        let rank = shape.len();
        let (can_grow, can_add_axis) = (size(shape) <= self.max_size(), rank < MAX_RANK);
        let (axis, gap) = (self.rng.usize(..rank.max(1)), self.rng.usize(..=rank));
        let splice = |first, end, new: &[usize]| [&shape[..first], new, &shape[end..]].concat();
        match self.rng.u8(..100) {
            0..26 if rank > 1 => self.transpose_to(shape),
            26..41 if rank > 0 && can_grow => {
                let (spans, source) = self.slice_to(shape);
                (Op::Slice(spans), source)
            }
            41..45 if rank > 0 => (Op::Flip(self.axes(rank)), shape.to_vec()),
            45..49 if rank > 0 && can_grow => {
                let parts = self.rng.usize(2..4);
                let op = Op::Split { parts, axis, part: self.rng.usize(..parts) };
                (op, splice(axis, axis + 1, &[shape[axis] * parts]))
            }
            49..52 if rank > 0 => {
                let (other, part) = (self.rng.usize(1..3), self.rng.usize(..2));
                let op = Op::SplitAt { position: [shape[axis], other][part], axis, part };
                (op, splice(axis, axis + 1, &[shape[axis] + other]))
            }
            52..61 if can_grow && can_add_axis => {
                let (parts, axis) = (self.pick(&[1, 2, 2, 2, 3]), self.pick(&[0, gap]));
                (Op::Unstack { axis, part: self.rng.usize(..parts) }, splice(axis, axis, &[parts]))
            }
            61..66 => (Op::Broadcast(shape.to_vec()), self.collapsed(shape)),
            66..76 if can_grow => self.as_strided_to(shape),
            76..78
                if rank > 0 && can_add_axis && size(shape) * shape[rank - 1] <= self.max_size() =>
            {
                self.diagonal_to(shape)
            }
            78..80 if can_add_axis => (Op::Squeeze(gap), splice(gap, gap, &[1])),
            80..85 if shape.contains(&1) => {
                let axis = (axis..rank).chain(0..axis).find(|&at| shape[at] == 1).unwrap_or(axis);
                (Op::ExpandDims(axis), splice(axis, axis + 1, &[]))
            }
            85..89 if rank > 0 && can_add_axis => {
                let factors = self.factors(shape[axis], 2);
                (Op::Flatten { first: axis, last: axis + 1 }, splice(axis, axis + 1, &factors))
            }
            _ if axis + 1 < rank && self.percent(60) => {
                let merged = &shape[axis..self.rng.usize(axis + 2..=rank)];
                let op = match self.percent(30) {
                    true => Op::Unflatten { axis, shape: merged.to_vec() },
                    false => Op::Reshape(shape.to_vec()),
                };
                (op, splice(axis, axis + merged.len(), &[size(merged)]))
            }
            _ => {
                let count = self.rng.usize(1..5);
                (Op::Reshape(shape.to_vec()), self.factors(size(shape), count))
            }
        }
    }

    /// `count` lengths whose product is `total`.
    fn factors(&mut self, mut total: usize, count: usize) -> Vec<usize> {
        let mut lengths = vec![1; count];
        for prime in [2, 3, 5, 7] {
            while total.is_multiple_of(prime) {
                lengths[self.rng.usize(..count)] *= prime;
                total /= prime;
            }
        }
        lengths[self.rng.usize(..count)] *= total;
        lengths
    }

    fn transpose_to(&mut self, shape: &[usize]) -> Step {
        // A full reversal is the column-major layout, which has paths of its own.
        let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
        if shape.len() > 2 && self.percent(50) {
            self.rng.shuffle(&mut axes);
        }
        let mut source = shape.to_vec();
        axes.iter().zip(shape).for_each(|(&axis, &length)| source[axis] = length);
        (Op::Transpose(axes), source)
    }

    pub fn slice_to(&mut self, shape: &[usize]) -> (Vec<Span>, Vec<usize>) {
        let mut spans: Vec<_> =
            shape.iter().map(|&count| Span { start: 0, count, step: 1 }).collect();
        let mut source = shape.to_vec();
        // One axis, taken without a step, leaves the most of a layout intact.
        let is_plain = self.percent(40);
        let axes =
            if is_plain { vec![self.rng.usize(..shape.len())] } else { self.axes(shape.len()) };
        for axis in axes {
            let can_grow = size(&source) <= self.max_size();
            let step: i32 = match (is_plain, can_grow) {
                (true, _) => 1,
                (false, true) => self.pick(&[1, 1, 2, 2, 3, -1, -2, -3]),
                (false, false) => -1,
            };
            let reach = (shape[axis] - 1) * step.unsigned_abs() as usize;
            let (before, after) = (self.pick(&[0, 0, 1, 2]), self.pick(&[0, 1, 1]));
            spans[axis].start = if step > 0 { before } else { before + reach };
            spans[axis].step = step;
            source[axis] = before + reach + 1 + after;
        }
        (spans, source)
    }

    fn as_strided_to(&mut self, shape: &[usize]) -> Step {
        let mut strides = row_major(shape);
        let share = self.pick(&[40, 100, 100]);
        for stride in &mut strides {
            if self.percent(share) {
                *stride = self.pick(&[-3, -2, -1, 0, 1, 1, 1, 1, 2, 2, 3, 4, 5, 6]);
            }
        }
        let reaches = shape.iter().zip(&strides).map(|(&length, step)| (length as i64 - 1) * step);
        let back: i64 = reaches.clone().map(|reach| -reach.min(0)).sum();
        let forward: i64 = reaches.map(|reach| reach.max(0)).sum();
        let offset = back as usize + self.pick(&[0, 0, 1, 3]);
        let (total, rank) = (offset + forward as usize + self.pick(&[1, 1, 2]), self.pick(&[1, 2]));
        (Op::AsStrided { shape: shape.to_vec(), strides, offset }, self.factors(total, rank))
    }

    fn diagonal_to(&mut self, shape: &[usize]) -> Step {
        let (rank, offset) = (shape.len(), self.rng.i32(-1..=2));
        let length = shape[rank - 1];
        let mut sides = [length + (-offset).max(0) as usize, length + offset.max(0) as usize];
        sides[self.rng.usize(..2)] += self.rng.usize(..2);
        let (rows, columns) = (self.rng.usize(..rank), self.rng.usize(..=rank));
        let mut source = shape[..rank - 1].to_vec();
        source.insert(rows, sides[0]);
        source.insert(columns, sides[1]);
        (Op::Diagonal { offset, axes: [rows + usize::from(columns <= rows), columns] }, source)
    }
}
