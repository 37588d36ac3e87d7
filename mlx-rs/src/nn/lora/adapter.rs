//! A weight that may have a low-rank correction.

use super::LoraOptions;
use crate::error::{Result, ensure, invalid};
use crate::nn::support::{initial, widen};
use crate::nn::{Dropout, Weight};
use crate::{Array, Dtype, Tree, ops};

/// The part that linear, embedding and expert layers share.
#[derive(Clone, Debug, Tree)]
pub(in crate::nn) struct Adaptable {
    #[tree(flatten)]
    pub(in crate::nn) weight: Weight,
    #[tree(flatten)]
    pub(in crate::nn) adapter: Option<Adapter>,
    #[tree(constant)]
    pub(super) kind: Kind,
}

/// The kind of layer, which decides how the factors make up a correction of the weight's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// The transpose of `lora_a · lora_b`.
    Projection,
    /// `lora_a · lora_b`.
    Table,
    /// `lora_b · lora_a`, for each expert.
    Experts,
}

#[derive(Clone, Debug, Tree)]
pub(in crate::nn) struct Adapter {
    pub(super) lora_a: Array,
    pub(super) lora_b: Array,
    pub(super) scale: f64,
    pub(super) dropout: Dropout,
}

impl Adaptable {
    pub(in crate::nn) fn projection(weight: Weight) -> Result<Self> {
        Self::new("Linear", weight, Kind::Projection)
    }

    pub(in crate::nn) fn table(weight: Weight) -> Result<Self> {
        Self::new("Embedding", weight, Kind::Table)
    }

    pub(in crate::nn) fn experts(weight: Weight) -> Result<Self> {
        let shape = weight.shape();
        ensure!(shape.len() == 3, "SwitchLinear: {shape:?} is not [experts, output, input]");
        Ok(Self { weight, adapter: None, kind: Kind::Experts })
    }

    fn new(layer: &str, weight: Weight, kind: Kind) -> Result<Self> {
        let shape = weight.shape();
        ensure!(shape.len() == 2, "{layer}: the weight must be a matrix, not {shape:?}");
        Ok(Self { weight, adapter: None, kind })
    }

    /// Corrects `y`, the product of `x` with the weight's transpose.
    pub(in crate::nn) fn adapt_product(&self, x: &Array, y: Array) -> Result<Array> {
        let Some(Adapter { lora_a, lora_b, scale, dropout }) = &self.adapter else { return Ok(y) };
        let x = dropout.forward(x)?;
        let correction = if self.kind == Kind::Table {
            x.matmul(&lora_b.t()?)?.matmul(&lora_a.t()?)?
        } else {
            x.matmul(lora_a)?.matmul(lora_b)?
        };
        &y + (correction * *scale)?.astype(y.dtype())
    }

    /// Corrects `rows`, which `ids` chose from the table.
    pub(in crate::nn) fn adapt_rows(&self, ids: &Array, rows: Array) -> Result<Array> {
        let Some(Adapter { lora_a, lora_b, scale, dropout }) = &self.adapter else {
            return Ok(rows);
        };
        let correction = dropout.forward(&lora_a.take(ids, 0)?.matmul(lora_b)?)?;
        &rows + (correction * *scale)?.astype(rows.dtype())
    }

    /// The corrected product of `x` with the experts, where `product` multiplies each row by the
    /// transpose of its expert in a stack.
    pub(in crate::nn) fn expert_product(
        &self,
        x: &Array,
        product: impl Fn(&Array, &Weight) -> Result<Array>,
    ) -> Result<Array> {
        let y = product(x, &self.weight)?;
        let Some(Adapter { lora_a, lora_b, scale, dropout }) = &self.adapter else { return Ok(y) };
        let narrow = product(&dropout.forward(x)?, &lora_a.clone().into())?;
        let correction = product(&narrow, &lora_b.clone().into())?;
        &y + (correction * *scale)?.astype(y.dtype())
    }

    /// The shapes of `lora_a` and `lora_b`.
    fn factor_shapes(&self, rank: i32) -> Result<[Vec<i32>; 2]> {
        match (self.kind, &self.weight.shape()[..]) {
            (Kind::Projection, &[output, input]) | (Kind::Table, &[input, output]) => {
                Ok([vec![input, rank], vec![rank, output]])
            }
            (Kind::Experts, &[experts, output, input]) => {
                Ok([vec![experts, rank, input], vec![experts, output, rank]])
            }
            (_, shape) => Err(invalid!("the weight {shape:?} has the wrong number of axes")),
        }
    }

    /// Whether these can be the layer's factors, at any rank.
    pub(super) fn fits(&self, lora_a: &Array, lora_b: &Array) -> bool {
        let shapes = lora_a.dim(1).and_then(|rank| self.factor_shapes(rank));
        let are_floats = lora_a.dtype().is_float() && lora_b.dtype().is_float();
        are_floats && shapes.is_ok_and(|[a, b]| a == lora_a.shape() && b == lora_b.shape())
    }

    /// An adapter that changes nothing until it is trained.
    pub(super) fn fresh_adapter(&self, options: &LoraOptions) -> Result<Adapter> {
        let [a, b] = self.factor_shapes(options.rank)?;
        let input = if self.kind == Kind::Experts { a[2] } else { a[0] };
        Ok(Adapter {
            lora_a: initial(&a, input)?,
            lora_b: ops::zeros(&b[..], Dtype::Float32)?,
            scale: options.scale,
            dropout: Dropout::new(options.dropout)?,
        })
    }

    /// The layer with its adapter, if it has one, added into the weight.
    pub(super) fn fused(&self, dequantize: bool) -> Result<Option<Self>> {
        let Some(Adapter { lora_a, lora_b, scale, .. }) = &self.adapter else { return Ok(None) };
        let (lora_a, lora_b) = (widen(lora_a)?, widen(lora_b)?);
        let correction = match self.kind {
            Kind::Projection => (lora_a.matmul(&lora_b)? * *scale)?.t()?,
            Kind::Table => (lora_a.matmul(&lora_b)? * *scale)?,
            Kind::Experts => (lora_b.matmul(&lora_a)? * *scale)?,
        };
        let base = self.weight.to_dense()?;
        let mut sum = (widen(&base)? + correction)?.astype(base.dtype())?;
        sum.frozen = self.weight.dense().is_none_or(|dense| dense.frozen);
        let weight = match self.weight.quantized() {
            Some(packed) if !dequantize => {
                Weight::Dense(sum).to_quantized(packed.quantization())?
            }
            _ => Weight::Dense(sum),
        };
        Ok(Some(Self { weight, adapter: None, kind: self.kind }))
    }
}
