//! Rotary position embedding.

use crate::array::Array;
use crate::error::{Result, invalid};
use crate::ffi;
use crate::options::options;
use crate::probe::{self, Knob};

/// The position of the first token: an `i32`, a `usize`, or an integer array that holds either one
/// position or one for each sequence of the batch.
///
/// Inside a compiled function use an array, because a number becomes a constant of the graph.
#[derive(Clone, Copy, Debug)]
pub struct Offset<'a>(Position<'a>);

#[derive(Clone, Copy, Debug)]
enum Position<'a> {
    Number(i32),
    Count(usize),
    Array(&'a Array),
}

impl From<i32> for Offset<'_> {
    fn from(position: i32) -> Self {
        Self(Position::Number(position))
    }
}

impl From<usize> for Offset<'_> {
    fn from(position: usize) -> Self {
        Self(Position::Count(position))
    }
}

impl<'a> From<&'a Array> for Offset<'a> {
    fn from(positions: &'a Array) -> Self {
        Self(Position::Array(positions))
    }
}

options! {
    /// Options of [`rope`].
    pub struct RopeOptions<'a> {
        /// Pair `i` turns by one radian every `base^(2i / dims)` positions. The default is 10,000.
        base: f32 = 10_000.0,
        /// The positions per radian of each of the `dims / 2` pairs, used in place of `base`.
        freqs: &'a Array,
        /// Pairs neighbouring features. By default feature `i` is paired with `i + dims / 2`.
        traditional: bool = false,
        /// Multiplies every position. The default is 1.
        scale: f32 = 1.0,
    }
}

/// Rotates pairs among the first `dims` features by angles that grow with the position.
///
/// `x` is `[batch, ..., positions, features]`, and its positions count up from `offset`.
pub fn rope<'a>(
    x: &Array,
    dims: i32,
    offset: impl Into<Offset<'a>>,
    options: impl Into<RopeOptions<'a>>,
) -> Result<Array> {
    let RopeOptions { base, freqs, traditional, scale } = options.into();
    let base = freqs.is_none().then(|| probe::number(Knob::RopeBase, base));
    let traditional = probe::rope_is_traditional(traditional);
    let first = match offset.into().0 {
        Position::Number(first) => first,
        Position::Count(first) => i32::try_from(first)
            .map_err(|_| invalid!("rope: the offset {first} does not fit an i32"))?,
        Position::Array(firsts) => {
            return ffi::fast::rope_dynamic(x, dims, traditional, base, scale, firsts, freqs);
        }
    };
    ffi::fast::rope(x, dims, traditional, base, scale, probe::rope_offset(first), freqs)
}
