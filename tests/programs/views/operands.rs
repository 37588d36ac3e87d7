//! Draws an operand with a given shape, dtype and range of values, from its last operation back to
//! its inputs. So every draw fits its consumer, and none is thrown away.

use mlx_rs::Dtype::{self, *};

use super::node::{Map, Node, Op};
use super::tensor::{Tensor, encode, exact_limit, is_signed, size};

/// Those that our kernels take come up more often. `Float64` is last.
const DTYPES: &[Dtype] = &[
    Bool, Uint8, Uint16, Uint32, Uint64, Int8, Int16, Int32, Int32, Int64, Float16, Float16,
    Bfloat16, Bfloat16, Float32, Float32, Float32, Float32, Float64,
];
/// As part of a wider float, an integer below this never makes a NaN.
const MAX_BOUND: i32 = 30_000;

pub fn dtypes(on_gpu: bool) -> &'static [Dtype] {
    &DTYPES[..DTYPES.len() - usize::from(on_gpu)]
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Tiny,
    /// One axis is about as long as a vector register.
    Vector,
    /// About large enough for threads.
    Threaded,
}

/// What an operand must hold.
#[derive(Clone, Copy)]
pub struct Values {
    pub dtype: Dtype,
    /// The rest describes its bytes when read as this dtype. They differ below a `view`.
    pub content: Dtype,
    pub bound: i32,
    pub is_signed: bool,
    /// Roughly what share are zero, if not the usual one.
    pub zeros: Option<f32>,
}

impl Values {
    /// Integers whose magnitude is at most `bound`.
    pub fn up_to(dtype: Dtype, bound: i32) -> Self {
        let bound = bound.min(exact_limit(dtype)).min(MAX_BOUND);
        Self { dtype, content: dtype, bound, is_signed: is_signed(dtype), zeros: None }
    }

    pub fn any(dtype: Dtype) -> Self {
        Self::up_to(dtype, MAX_BOUND)
    }
}

pub struct Generator<'a> {
    pub rng: &'a mut fastrand::Rng,
    pub on_gpu: bool,
    pub scale: Scale,
}

impl<'a> Generator<'a> {
    pub fn new(rng: &'a mut fastrand::Rng, on_gpu: bool) -> Self {
        let scale = match rng.u32(..1000) {
            0..2 => Scale::Threaded,
            2..70 => Scale::Vector,
            _ => Scale::Tiny,
        };
        Self { rng, on_gpu, scale }
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn percent(&mut self, chance: u8) -> bool {
        self.rng.u8(..100) < chance
    }

    pub fn dtype(&mut self) -> Dtype {
        self.pick(dtypes(self.on_gpu))
    }

    pub fn dtype_where(&mut self, is_allowed: impl Fn(Dtype) -> bool) -> Dtype {
        let allowed = dtypes(self.on_gpu).iter().copied().filter(|&dtype| is_allowed(dtype));
        self.pick(&allowed.collect::<Vec<_>>())
    }

    /// An array with more elements than this gets no larger source.
    pub fn max_size(&self) -> usize {
        match self.scale {
            Scale::Tiny => 100,
            Scale::Vector => 500,
            Scale::Threaded => 40_000,
        }
    }

    /// The only operand of a consumer.
    pub fn operand(&mut self, shape: &[usize], values: Values) -> Node {
        let depth = self.pick(&[1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 6]);
        self.chain(shape, values, depth)
    }

    /// One of several operands.
    pub fn short_operand(&mut self, shape: &[usize], values: Values) -> Node {
        let depth = self.pick(&[0, 0, 1, 1, 1, 1, 2, 2, 2, 3, 3]);
        self.chain(shape, values, depth)
    }

    pub fn chain(&mut self, shape: &[usize], values: Values, depth: usize) -> Node {
        let Some(depth) = depth.checked_sub(1) else { return self.input(shape, values) };
        let op = match self.rng.u8(..100) {
            0 => Op::Eval,
            1 => Op::Hold,
            2 => Op::Contiguous,
            3..9 => return self.reinterpreted(shape, values, depth),
            9..17 if values.dtype == values.content => {
                return self.elementwise(shape, values, Some(depth));
            }
            _ => {
                let (op, source) = self.view_to(shape);
                return op.of([self.chain(&source, values, depth)]);
            }
        };
        op.of([self.chain(shape, values, depth)])
    }

    fn input(&mut self, shape: &[usize], values: Values) -> Node {
        let Values { dtype, content, bound, is_signed, zeros } = values;
        let zeros = zeros.unwrap_or(1.0 / (bound + 1) as f32);
        let draw = |_| {
            let magnitude = if self.rng.f32() < zeros { 0 } else { self.rng.i32(1..=bound) };
            let value = if is_signed && self.rng.bool() { -magnitude } else { magnitude };
            encode(content, value.into())
        };
        let bits = (0..size(shape) * dtype.size() / content.size()).map(draw).collect();
        let tensor = Tensor { dtype: content, shape: shape.to_vec(), bits };
        match dtype == content {
            true => tensor.into(),
            false => Tensor::from_bytes(dtype, shape.to_vec(), &tensor.bytes()).into(),
        }
    }

    /// A `view` of another dtype.
    fn reinterpreted(&mut self, shape: &[usize], mut values: Values, depth: usize) -> Node {
        let (dtype, content) = (values.dtype, values.content);
        let row_bytes = shape.last().map(|length| length * dtype.size());
        let can_grow = size(shape) <= self.max_size();
        values.dtype = self.dtype_where(|source| {
            let divides = row_bytes.is_some_and(|bytes| bytes.is_multiple_of(source.size()));
            let fits = source.size() == dtype.size() || divides && can_grow;
            source != dtype && fits && (source != Bool || matches!(content, Bool | Uint8))
        });
        if values.dtype == Bool {
            values = Values::any(Bool);
        } else if dtype == Bool {
            let zeros = values.zeros.or(Some(0.5));
            values = Values { dtype: values.dtype, zeros, ..Values::up_to(Uint8, 100) };
        }
        let mut source = shape.to_vec();
        if let Some(last) = source.last_mut() {
            *last = *last * dtype.size() / values.dtype.size();
        }
        // Moving the pieces of a number about would make another, of any size.
        let depth = if values.dtype.size() < content.size() { 0 } else { depth };
        Op::View(dtype).of([self.chain(&source, values, depth)])
    }

    /// An element-wise operation. In mid-chain, `depth` is what is left for its main operand.
    pub fn elementwise(&mut self, shape: &[usize], values: Values, depth: Option<usize>) -> Node {
        use Map::*;
        let Values { dtype, bound, .. } = values;
        let within = |bound| Values { bound, ..values };
        let (halves, roots) = (within(bound / 2), within(bound.isqrt()));
        let (other, truths) = (self.dtype(), Values::any(Bool));
        let (op, operands) = match (dtype, self.rng.u8(..20)) {
            (_, 0..3) => {
                let source = Values::up_to(other, if dtype == Bool { 2 } else { bound });
                let is_signed = source.is_signed && (values.is_signed || dtype == Bool);
                (Op::Astype(dtype), vec![Values { is_signed, zeros: values.zeros, ..source }])
            }
            (_, 3..6) => (Op::Map(Select), vec![truths, values, values]),
            (Bool, ..13) => (Op::Map(Equal), vec![Values::up_to(other, 1); 2]),
            (Bool, ..17) => (Op::Map(Less), vec![Values::any(other); 2]),
            (Bool, ..19) => (Op::Map(LogicalNot), vec![truths]),
            (Bool, _) => (Op::Map(LogicalAnd), vec![truths; 2]),
            (_, ..8) if values.is_signed => (Op::Map(Negative), vec![values]),
            (_, ..9) => (Op::Map(Abs), vec![Values { is_signed: is_signed(dtype), ..values }]),
            (_, ..11) => (Op::Map(Square), vec![roots]),
            (_, ..13) if values.is_signed && bound > 1 => (Op::Map(Subtract), vec![halves; 2]),
            (_, ..16) if bound > 1 => (Op::Map(Add), vec![halves; 2]),
            (_, ..18) => (Op::Map(Multiply), vec![roots; 2]),
            _ => (Op::Map(self.pick(&[Maximum, Minimum])), vec![values; 2]),
        };
        let (count, main) = (operands.len(), self.rng.usize(..operands.len()));
        let draw = |(at, values)| {
            let collapsed = (at != main && self.percent(25)).then(|| self.collapsed(shape));
            let shape = collapsed.as_deref().unwrap_or(shape);
            match depth {
                Some(depth) => {
                    self.chain(shape, values, if at == main { depth } else { depth / 2 })
                }
                None if count == 1 => self.operand(shape, values),
                None => self.short_operand(shape, values),
            }
        };
        op.of(operands.into_iter().enumerate().map(draw).collect::<Vec<_>>())
    }
}
