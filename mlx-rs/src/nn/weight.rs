//! A layer's matrix, dense or quantized.

use super::support::affine;
use crate::error::Result;
use crate::ops::{self, Quantization, QuantizationMode};
use crate::{Array, Dtype, Tree};

/// The matrix of a linear, embedding or expert layer, with one row for each output.
///
/// [`quantize`](super::quantize) finds every `Weight` in a model, so a layer of your own becomes
/// quantizable by holding one in a `#[tree(flatten)]` field.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub enum Weight {
    /// An ordinary array, at the path `weight`.
    Dense(#[tree(rename = "weight")] Array),
    /// Packed values, at the paths `weight`, `scales` and `biases`.
    Quantized(QuantizedWeight),
}

impl Weight {
    /// The array, unless it is quantized.
    pub fn dense(&self) -> Option<&Array> {
        if let Self::Dense(array) = self { Some(array) } else { None }
    }

    /// The packed form, unless it is dense.
    pub fn quantized(&self) -> Option<&QuantizedWeight> {
        if let Self::Quantized(packed) = self { Some(packed) } else { None }
    }

    /// The shape of the dense form.
    pub fn shape(&self) -> Vec<i32> {
        match self {
            Self::Dense(array) => array.shape().to_vec(),
            Self::Quantized(QuantizedWeight { scales, quantization, .. }) => {
                let mut shape = scales.shape().to_vec();
                if let Some(groups) = shape.last_mut() {
                    *groups = groups.saturating_mul(quantization.group_size());
                }
                shape
            }
        }
    }

    /// The values, in the dtype of affine scales or, for the other quantized modes, in `bfloat16`.
    pub fn to_dense(&self) -> Result<Array> {
        self.decode(|part| Ok(part.clone()))
    }

    /// The values rounded to `quantization`. One that is in that format already is left alone.
    pub fn to_quantized(&self, quantization: impl Into<Quantization>) -> Result<Self> {
        let quantization = quantization.into();
        if self.quantized().is_some_and(|packed| packed.quantization == quantization) {
            return Ok(self.clone());
        }
        let (packed, scales, biases) = ops::quantize(&self.to_dense()?, quantization)?;
        QuantizedWeight::new(packed, scales, biases, quantization).map(Self::Quantized)
    }

    /// `x` times the transpose of the matrix.
    pub fn project(&self, x: &Array) -> Result<Array> {
        match self {
            Self::Dense(array) => affine(x, array, None),
            Self::Quantized(QuantizedWeight { packed, scales, biases, quantization }) => {
                ops::quantized_matmul(x, packed, scales, biases.as_ref(), *quantization)
            }
        }
    }

    /// The dense rows that `indices` name. Only those rows are dequantized.
    pub fn rows(&self, indices: &Array) -> Result<Array> {
        if self.dense().is_some() || indices.ndim() > 0 {
            return self.decode(|part| part.take(indices, 0));
        }
        // Only a matrix can be dequantized.
        self.rows(&indices.expand_dims(0)?)?.squeeze(0)
    }

    fn decode(&self, pick: impl Fn(&Array) -> Result<Array>) -> Result<Array> {
        match self {
            Self::Dense(array) => pick(array),
            Self::Quantized(QuantizedWeight { packed, scales, biases, quantization }) => {
                let biases = biases.as_ref().map(&pick).transpose()?;
                ops::dequantize(&pick(packed)?, &pick(scales)?, biases.as_ref(), *quantization)
            }
        }
    }
}

impl From<Array> for Weight {
    fn from(array: Array) -> Self {
        Self::Dense(array)
    }
}

impl From<QuantizedWeight> for Weight {
    fn from(packed: QuantizedWeight) -> Self {
        Self::Quantized(packed)
    }
}

/// The results of [`ops::quantize`], with their format. The scales and biases start frozen.
#[derive(Clone, Debug, Tree)]
pub struct QuantizedWeight {
    #[tree(rename = "weight")]
    packed: Array,
    scales: Array,
    biases: Option<Array>,
    #[tree(constant)]
    quantization: Quantization,
}

impl QuantizedWeight {
    /// Checks that the parts belong together.
    pub fn new(
        packed: Array,
        scales: Array,
        biases: Option<Array>,
        quantization: Quantization,
    ) -> Result<Self> {
        quantization.dense_shape("QuantizedWeight", &packed, &scales, biases.as_ref())?;
        let mut weight = Self { packed, scales, biases, quantization };
        super::freeze(&mut weight);
        Ok(weight)
    }

    /// The only format in which these parts have `columns` values in a row, if there is one.
    pub(super) fn infer(
        packed: &Array,
        scales: &Array,
        biases: Option<&Array>,
        columns: i32,
    ) -> Option<Self> {
        let group_size = columns.checked_div(*scales.shape().last()?)?;
        let bits = packed.shape().last()?.checked_mul(32)?.checked_div(columns)?;
        let is_affine = scales.dtype() != Dtype::Uint8;
        let quantization = (QuantizationMode::ALL.iter())
            .filter(|&&mode| (mode == QuantizationMode::Affine) == is_affine)
            .find_map(|&mode| Quantization::new(mode, group_size, bits).ok())?;
        Self::new(packed.clone(), scales.clone(), biases.cloned(), quantization).ok()
    }

    /// The codes, packed into `uint32` along each row.
    pub fn packed(&self) -> &Array {
        &self.packed
    }

    /// One scale for each group.
    pub fn scales(&self) -> &Array {
        &self.scales
    }

    /// One offset for each group, in the affine mode.
    pub fn biases(&self) -> Option<&Array> {
        self.biases.as_ref()
    }

    /// The mode, group size and width.
    pub fn quantization(&self) -> Quantization {
        self.quantization
    }
}
