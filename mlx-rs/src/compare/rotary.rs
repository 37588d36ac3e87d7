//! The mistakes in rotary position embeddings that two tensors show by themselves.

use super::Cause;
use super::diagnose::Mismatch;

const LONGEST_HEAD: usize = 512;
/// The frequency bases of well-known models.
pub(super) const BASES: [f64; 9] = [1e4, 1e5, 5e5, 1e6, 5e6, 1e7, 5e4, 1.5e5, 100.0];

/// How far off a first position usually is.
pub(super) const SHIFTS: [i32; 4] = [1, -1, 2, -2];

#[derive(Clone, Copy)]
struct Head {
    length: usize,
    is_interleaved: bool,
}

impl Head {
    /// Each head that an axis could be made of, the longest first.
    fn candidates(axis_length: usize) -> impl Iterator<Item = Self> {
        let lengths = (4..=axis_length.min(LONGEST_HEAD)).rev();
        lengths
            .filter(move |length| length % 2 == 0 && axis_length.is_multiple_of(*length))
            .flat_map(|length| [true, false].map(|is_interleaved| Self { length, is_interleaved }))
    }

    fn opposite(self) -> Self {
        Self { is_interleaved: !self.is_interleaved, ..self }
    }

    /// Which pair an element is in, and which of its two members it is.
    fn split(self, index: usize) -> (usize, usize) {
        let half = self.length / 2;
        if self.is_interleaved { (index / 2, index % 2) } else { (index % half, index / half) }
    }

    fn join(self, pair: usize, member: usize) -> usize {
        if self.is_interleaved { 2 * pair + member } else { pair + member * self.length / 2 }
    }

    /// One element of the head `values` after RoPE at `position`. A negative position undoes it.
    fn rotated(self, values: impl Fn(usize) -> f64, index: usize, position: f64, base: f64) -> f64 {
        let (pair, member) = self.split(index);
        let (sin, cos) = (position * base.powf(-2.0 * pair as f64 / self.length as f64)).sin_cos();
        let (first, second) = (values(self.join(pair, 0)), values(self.join(pair, 1)));
        if member == 0 { first * cos - second * sin } else { first * sin + second * cos }
    }
}

/// Tries reordering each head, along the last axis as in activations and the first as in weights.
pub(super) fn layout(mismatch: &Mismatch) -> Option<Cause> {
    let shape = &mismatch.actual.shape;
    let last = shape.len().checked_sub(1)?;
    [last, 0].into_iter().take(shape.len()).find_map(|axis| {
        let stride = mismatch.actual.stride(axis);
        let head = Head::candidates(shape[axis]).find(|head| {
            mismatch.is_cured_by(|position| {
                let index = position / stride % head.length;
                let (pair, member) = head.opposite().split(index);
                mismatch.actual.at(position - index * stride + head.join(pair, member) * stride)
            })
        })?;
        Some(Cause::RotaryLayout {
            axis: axis as i32,
            head_dim: head.length as i32,
            actual_is_interleaved: head.is_interleaved,
        })
    })
}

/// Tries undoing RoPE with one pairing and doing it again with the other.
pub(super) fn pairing(mismatch: &Mismatch) -> Option<Cause> {
    let (&width, outer) = mismatch.actual.shape.split_last()?;
    let mut axes = (0..outer.len()).rev().filter(|&axis| outer[axis] > 1).take(3);
    axes.find_map(|axis| {
        let stride = mismatch.actual.stride(axis);
        let mut guesses = Head::candidates(width).flat_map(|head| BASES.map(|base| (head, base)));
        let (head, base) = guesses.find(|&(head, base)| {
            mismatch.is_cured_by(|position| {
                let (index, time) =
                    (position % head.length, (position / stride % outer[axis]) as f64);
                let output = |other| mismatch.actual.at(position - index + other);
                let input = |other| head.rotated(output, other, -time, base);
                head.opposite().rotated(input, index, time, base)
            })
        })?;
        Some(Cause::RotaryPairing {
            position_axis: axis as i32,
            head_dim: head.length as i32,
            base,
            actual_is_interleaved: head.is_interleaved,
        })
    })
}

/// Tries turning every head on by a position or two.
pub(super) fn offset(mismatch: &Mismatch) -> Option<Cause> {
    let mut guesses = Head::candidates(*mismatch.actual.shape.last()?)
        .flat_map(|head| BASES.map(|base| (head, base)));
    guesses.find_map(|(head, base)| {
        let shift = SHIFTS.into_iter().find(|&shift| {
            mismatch.is_cured_by(|position| {
                let index = position % head.length;
                let output = |other| mismatch.actual.at(position - index + other);
                head.rotated(output, index, shift.into(), base)
            })
        })?;
        Some(Cause::PositionOffset { shift })
    })
}
