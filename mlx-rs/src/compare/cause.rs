//! The usual mistakes in a port.

use std::fmt;

use crate::dtype::Dtype;
use crate::io::text::printable;

/// Why a tensor differs. One is named only if undoing it makes the tensor match.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Cause {
    /// The same values are in the same order, in another shape.
    Reshaped,
    /// The axes are in another order.
    #[non_exhaustive]
    Permuted {
        /// Transposing the actual tensor by these axes gives the expected one.
        axes: Vec<i32>,
    },
    /// `actual = expected * factor + offset`.
    #[non_exhaustive]
    Scaled {
        /// It is 1 if only an offset is needed.
        factor: f64,
        /// It is 0 if only a factor is needed.
        offset: f64,
    },
    /// One side keeps each rotary pair side by side, and the other half a head apart.
    #[non_exhaustive]
    RotaryLayout {
        /// The axis that the heads lie along.
        axis: i32,
        /// The length of one head.
        head_dim: i32,
        /// Whether the actual tensor is the one with its pairs side by side.
        actual_is_interleaved: bool,
    },
    /// RoPE was applied to the same input, but to the other kind of pairs.
    #[non_exhaustive]
    RotaryPairing {
        /// The axis that positions count along, from zero.
        position_axis: i32,
        /// The length of one head, on the last axis.
        head_dim: i32,
        /// The base of the frequencies.
        base: f64,
        /// Whether the actual tensor had neighbours rotated together, which is MLX's `traditional`.
        actual_is_interleaved: bool,
    },
    /// Only values that are too large for a dtype differ.
    #[non_exhaustive]
    Overflow {
        /// The dtype that cannot hold them.
        dtype: Dtype,
        /// How many there are.
        count: usize,
    },
    /// A norm adds another epsilon to the variance.
    #[non_exhaustive]
    Epsilon {
        /// The port's.
        actual: f64,
        /// One that fits the reference.
        expected: f64,
    },
    /// Another activation function was applied.
    #[non_exhaustive]
    Activation {
        /// The port's, by its name in [`nn`](crate::nn).
        actual: &'static str,
        /// The one that fits the reference.
        expected: &'static str,
    },
    /// Attention hides the wrong keys.
    #[non_exhaustive]
    Mask {
        /// The mask that fits the reference, in words.
        expected: String,
    },
    /// Attention's scores have the wrong scale.
    #[non_exhaustive]
    AttentionScale {
        /// What the port's scores must be multiplied by.
        factor: f64,
        /// The scale that fits, if the port gives one to `scaled_dot_product_attention`.
        scale: Option<f64>,
    },
    /// Positions count from the wrong number, in RoPE or in a table of embeddings.
    #[non_exhaustive]
    PositionOffset {
        /// What must be added to the port's positions.
        shift: i32,
    },
    /// RoPE has the wrong base.
    #[non_exhaustive]
    RotaryBase {
        /// The port's.
        actual: f64,
        /// One that fits the reference.
        expected: f64,
    },
    /// RoPE's `traditional` option, which pairs neighbouring features, is the wrong way round.
    #[non_exhaustive]
    RotaryTraditional {
        /// The value that fits the reference.
        expected: bool,
    },
    /// A square weight is transposed, or the spatial axes of a convolution's kernel are.
    #[non_exhaustive]
    TransposedWeight {
        /// Its path, or where it is used.
        weight: String,
    },
    /// A weight has the wrong values.
    #[non_exhaustive]
    WrongWeight {
        /// Its path, or where it is used.
        weight: String,
        /// The change to it that fits the reference, in words.
        remedy: String,
    },
    /// Each channel of the last axis is off by its own constant, as with a wrong bias.
    ChannelOffset,
    /// Each channel of the last axis is off by its own factor, as with a wrong weight in a norm.
    ChannelScale,
    /// The actual tensor is another one of the reference.
    #[non_exhaustive]
    SameAs {
        /// That tensor's name.
        name: String,
    },
}

impl Cause {
    /// The name of this kind of mistake, as in JSON.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Reshaped => "reshaped",
            Self::Permuted { .. } => "permuted",
            Self::Scaled { factor: 1.0, .. } => "offset",
            Self::Scaled { .. } => "scaled",
            Self::RotaryLayout { .. } => "rotary_layout",
            Self::RotaryPairing { .. } | Self::RotaryTraditional { .. } => "rotary_pairing",
            Self::Overflow { .. } => "overflow",
            Self::Epsilon { .. } => "epsilon",
            Self::Activation { .. } => "activation",
            Self::Mask { .. } => "mask",
            Self::AttentionScale { .. } => "attention_scale",
            Self::PositionOffset { .. } => "position_offset",
            Self::RotaryBase { .. } => "rotary_base",
            Self::TransposedWeight { .. } => "transposed_weight",
            Self::WrongWeight { .. } => "wrong_weight",
            Self::ChannelOffset => "channel_offset",
            Self::ChannelScale => "channel_scale",
            Self::SameAs { .. } => "same_as",
        }
    }

    /// Whether this says how the values differ and not why, so that a deeper cause may be found.
    pub(super) fn is_symptom(&self) -> bool {
        matches!(
            self,
            Self::Scaled { .. } | Self::ChannelOffset | Self::ChannelScale | Self::SameAs { .. }
        )
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layouts = |actual_is_interleaved| match actual_is_interleaved {
            true => ("interleaved", "half-split"),
            false => ("half-split", "interleaved"),
        };
        match *self {
            Self::Reshaped => f.write_str("reshaped: the same values in another shape"),
            Self::Permuted { ref axes } if axes == &[1, 0] => f.write_str("transposed"),
            Self::Permuted { ref axes } => write!(f, "permuted axes: transpose actual by {axes:?}"),
            Self::Scaled { factor, offset } => {
                let sign = if offset < 0.0 { '-' } else { '+' };
                match (rounded(factor), rounded(offset.abs())) {
                    (factor, 0.0) => write!(f, "constant scale: actual = expected * {factor}"),
                    (1.0, size) => write!(f, "constant offset: actual = expected {sign} {size}"),
                    (factor, size) => {
                        write!(
                            f,
                            "constant scale and offset: actual = expected * {factor} {sign} {size}"
                        )
                    }
                }
            }
            Self::RotaryLayout { axis, head_dim, actual_is_interleaved } => {
                let (actual, expected) = layouts(actual_is_interleaved);
                write!(f, "rotary layout: actual is {actual} and expected is {expected}, ")?;
                write!(f, "in heads of {head_dim} along axis {axis}")
            }
            Self::RotaryPairing { head_dim, base, actual_is_interleaved, .. } => {
                let (actual, expected) = layouts(actual_is_interleaved);
                write!(
                    f,
                    "rotary layout: actual rotated {actual} pairs and expected {expected} ones, "
                )?;
                write!(f, "in heads of {head_dim} with base {base}")
            }
            Self::Overflow { dtype, count } => {
                write!(f, "overflow: {dtype} cannot hold {count} of the expected values")
            }
            Self::Epsilon { actual, expected } => {
                let (actual, expected) = (rounded(actual), rounded(expected));
                write!(f, "norm epsilon: the port has {actual:e}, and {expected:e} fits")
            }
            Self::Activation { actual, expected } => {
                write!(f, "activation: the port has {actual}, and {expected} fits")
            }
            Self::Mask { ref expected } => write!(f, "attention mask: {expected} fits"),
            Self::AttentionScale { factor, scale: Some(scale) } => {
                let (actual, expected) = (rounded(scale / factor), rounded(scale));
                write!(f, "attention scale: the port has {actual}, and {expected} fits")
            }
            Self::AttentionScale { factor, scale: None } => {
                write!(f, "attention scale: multiplying the scores by {} fits", rounded(factor))
            }
            Self::PositionOffset { shift } => {
                write!(f, "position offset: moving the port's positions by {shift:+} fits")
            }
            Self::RotaryBase { actual, expected } => {
                let (actual, expected) = (rounded(actual), rounded(expected));
                write!(f, "RoPE base: the port has {actual}, and {expected} fits")
            }
            Self::RotaryTraditional { expected } => {
                write!(f, "rotary layout: RoPE with `traditional({expected})` fits")
            }
            Self::TransposedWeight { ref weight } => {
                write!(f, "transposed weight: {}", printable(weight))
            }
            Self::WrongWeight { ref weight, ref remedy } => {
                write!(f, "wrong weight: {} fits when {}", printable(weight), printable(remedy))
            }
            Self::ChannelOffset => {
                f.write_str("each channel is off by a constant, as with a missing or wrong bias")
            }
            Self::ChannelScale => {
                f.write_str("each channel is off by a factor, as with a norm's wrong weight")
            }
            Self::SameAs { ref name } => write!(
                f,
                "it equals the reference's {name:?}: names or weights are swapped, or a step is \
                 missing"
            ),
        }
    }
}

/// To five significant digits.
fn rounded(value: f64) -> f64 {
    format!("{value:.4e}").parse().unwrap_or(value)
}
