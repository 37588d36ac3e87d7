//! The model's array: always row-major, with no notion of a layout.

use mlx_rs::{Dtype, bf16, f16};

#[derive(Clone, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Bits, not numbers, because a view as another dtype can make any pattern.
    pub bits: Vec<u64>,
}

/// Every integer up to this size is exact in `dtype`, and in `f32`.
pub fn exact_limit(dtype: Dtype) -> i32 {
    match dtype {
        Dtype::Bool => 1,
        Dtype::Int8 => i8::MAX.into(),
        Dtype::Uint8 => u8::MAX.into(),
        Dtype::Int16 => i16::MAX.into(),
        Dtype::Uint16 => u16::MAX.into(),
        Dtype::Bfloat16 => 1 << bf16::MANTISSA_DIGITS,
        Dtype::Float16 => 1 << f16::MANTISSA_DIGITS,
        _ => 1 << f32::MANTISSA_DIGITS,
    }
}

pub fn is_signed(dtype: Dtype) -> bool {
    dtype.is_float() || dtype.is_signed_integer()
}

pub fn encode(dtype: Dtype, value: f64) -> u64 {
    match dtype {
        Dtype::Float64 => value.to_bits(),
        Dtype::Float32 => (value as f32).to_bits().into(),
        Dtype::Float16 => f16::from_f64_const(value).to_bits().into(),
        Dtype::Bfloat16 => bf16::from_f64_const(value).to_bits().into(),
        _ => value as i64 as u64 & mask(dtype),
    }
}

pub fn decode(dtype: Dtype, bits: u64) -> f64 {
    match dtype {
        Dtype::Float64 => f64::from_bits(bits),
        Dtype::Float32 => f32::from_bits(bits as u32).into(),
        Dtype::Float16 => f16::from_bits(bits as u16).to_f64_const(),
        Dtype::Bfloat16 => bf16::from_bits(bits as u16).to_f64_const(),
        Dtype::Int8 => (bits as i8).into(),
        Dtype::Int16 => (bits as i16).into(),
        Dtype::Int32 => (bits as i32).into(),
        Dtype::Int64 => bits as i64 as f64,
        _ => bits as f64,
    }
}

fn mask(dtype: Dtype) -> u64 {
    u64::MAX >> (64 - 8 * dtype.size())
}

pub fn size(shape: &[usize]) -> usize {
    shape.iter().product()
}

pub fn row_major(shape: &[usize]) -> Vec<i64> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as i64;
    }
    strides
}

/// `offset + i * strides[0] + j * strides[1] + ..` for each index of `shape`, in row-major order.
pub fn positions(shape: &[usize], strides: &[i64], offset: i64) -> Vec<usize> {
    let mut positions = Vec::with_capacity(size(shape));
    positions.push(offset as usize);
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        let block = positions.len();
        for at in 0..block * (length - 1) {
            positions.push(positions[at].wrapping_add_signed(stride as isize));
        }
    }
    positions
}

/// `Some` if the condition holds, for use with `?`.
pub fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

impl Tensor {
    /// `None` unless every value is an integer within the dtype's [`exact_limit`].
    pub fn exact(dtype: Dtype, shape: Vec<usize>, values: &[f64]) -> Option<Self> {
        require(are_exact(dtype, values))?;
        Some(Self { dtype, shape, bits: values.iter().map(|&x| encode(dtype, x)).collect() })
    }

    /// 0, 1, 2 and so on.
    pub fn count(dtype: Dtype, shape: Vec<usize>) -> Option<Self> {
        let values: Vec<f64> = (0..size(&shape)).map(|value| value as f64).collect();
        Self::exact(dtype, shape, &values)
    }

    pub fn from_bytes(dtype: Dtype, shape: Vec<usize>, bytes: &[u8]) -> Self {
        let join =
            |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| (bits << 8) | u64::from(byte));
        Self { dtype, shape, bits: bytes.chunks_exact(dtype.size()).map(join).collect() }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let width = self.dtype.size();
        let mut bytes = Vec::with_capacity(self.bits.len() * width);
        self.bits.iter().for_each(|bits| bytes.extend_from_slice(&bits.to_le_bytes()[..width]));
        bytes
    }

    pub fn values(&self) -> Vec<f64> {
        self.bits.iter().map(|&bits| decode(self.dtype, bits)).collect()
    }

    /// The values, if arithmetic on them is predictable.
    pub fn exact_values(&self) -> Option<Vec<f64>> {
        Some(self.values()).filter(|values| are_exact(self.dtype, values))
    }

    pub fn length(&self, axis: usize) -> Option<usize> {
        self.shape.get(axis).copied()
    }

    pub fn gather(&self, shape: Vec<usize>, positions: &[usize]) -> Option<Self> {
        require(positions.iter().all(|&position| position < self.bits.len()))?;
        let bits = positions.iter().map(|&position| self.bits[position]).collect();
        Some(Self { dtype: self.dtype, shape, bits })
    }

    pub fn strided(&self, shape: Vec<usize>, strides: &[i64], offset: i64) -> Option<Self> {
        require(shape.len() == strides.len() && size(&shape) > 0)?;
        let positions = positions(&shape, strides, offset);
        self.gather(shape, &positions)
    }

    pub fn reshape(&self, shape: Vec<usize>) -> Option<Self> {
        require(size(&shape) == self.bits.len())?;
        Some(Self { dtype: self.dtype, shape, bits: self.bits.clone() })
    }

    pub fn transpose(&self, axes: &[usize]) -> Option<Self> {
        require(axes.len() == self.shape.len())?;
        let own = row_major(&self.shape);
        let strides: Vec<i64> = axes.iter().map(|&axis| own[axis]).collect();
        self.strided(axes.iter().map(|&axis| self.shape[axis]).collect(), &strides, 0)
    }

    pub fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        if self.shape == shape {
            return Some(self.clone());
        }
        let mut strides = vec![0; shape.len().checked_sub(self.shape.len())?];
        for (&length, stride) in self.shape.iter().zip(row_major(&self.shape)) {
            require(length == 1 || length == shape[strides.len()])?;
            strides.push(if length == 1 { 0 } else { stride });
        }
        self.strided(shape.to_vec(), &strides, 0)
    }

    /// The positions of the elements, in an order that has `axes` varying fastest, and how many
    /// elements those axes hold.
    pub fn lanes(&self, axes: &[usize]) -> Option<(Vec<usize>, usize)> {
        let rank = self.shape.len();
        require(axes.iter().all(|&axis| axis < rank))?;
        let order = (0..rank).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied());
        let own = row_major(&self.shape);
        let (shape, strides): (Vec<_>, Vec<_>) = order.map(|at| (self.shape[at], own[at])).unzip();
        Some((positions(&shape, &strides, 0), size(&shape[rank - axes.len()..])))
    }
}

fn are_exact(dtype: Dtype, values: &[f64]) -> bool {
    let high = f64::from(exact_limit(dtype));
    let low = if is_signed(dtype) { -high } else { 0.0 };
    values.iter().all(|&x| low <= x && x <= high && f64::from(x as i32) == x)
}

/// The shape that `shapes` broadcast to, if they do; [`Tensor::broadcast`] checks that.
pub fn common_shape<'a>(shapes: impl Iterator<Item = &'a [usize]>) -> Vec<usize> {
    let mut common = Vec::new();
    for shape in shapes {
        common.resize(common.len().max(shape.len()), 1);
        let pairs = common.iter_mut().zip(shape.iter().rev());
        pairs.for_each(|(longest, &length)| *longest = length.max(*longest));
    }
    common.reverse();
    common
}
