//! The `quantization` object of an MLX folder: a default, and exceptions by layer.

use std::collections::BTreeMap;

use mlx_rs::Result;
use mlx_rs::ops::{Quantization, QuantizationMode};
use serde_json::{Value, json};

use crate::fields::Fields;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct QuantizationPlan {
    default: Option<Quantization>,
    /// `None` keeps a layer dense.
    exceptions: BTreeMap<String, Option<Quantization>>,
    /// If the matrices are 8-bit floats, the rows and columns that share a scale.
    pub fp8_block: Option<[i32; 2]>,
}

impl QuantizationPlan {
    pub fn parse(config: Fields) -> Result<Self> {
        let Some(fields) = config.object("quantization")? else {
            // On its own, this key describes another library's packing, such as GPTQ.
            return match config.object("quantization_config")? {
                Some(other) if other.get("quant_method").is_some() => {
                    Self::foreign(other).map_err(|error| error.context("quantization_config"))
                }
                Some(_) => Err(config.unsupported("quantization_config")),
                None => Ok(Self::default()),
            };
        };
        let default = Some(settings(fields).map_err(|error| error.context("quantization"))?);
        let mut exceptions = BTreeMap::new();
        for (layer, value) in fields.0 {
            let chosen = match value {
                Value::Bool(quantized) => default.filter(|_| *quantized),
                Value::Object(own) => Some(settings(Fields(own)).map_err(|e| e.context(layer))?),
                _ => continue,
            };
            exceptions.insert(layer.clone(), chosen);
        }
        Ok(Self { default, exceptions, fp8_block: None })
    }

    /// The two packings of transformers that are read.
    fn foreign(fields: Fields) -> Result<Self> {
        match fields.text("quant_method")? {
            Some("mxfp4") => Ok(Self::default()),
            Some("fp8") => {
                let block = fields.integers("weight_block_size", 1, i32::MAX)?;
                let block = block.map_or(Ok([i32::MAX; 2]), TryFrom::try_from);
                let block = block.map_err(|_| fields.unsupported("weight_block_size"))?;
                Ok(Self { fp8_block: Some(block), ..Self::default() })
            }
            _ => Err(fields.unsupported("quant_method")),
        }
    }

    pub fn of(&self, layer: &str) -> Option<Quantization> {
        self.exceptions.get(layer).copied().unwrap_or(self.default)
    }
}

pub(crate) fn to_json(quantization: Quantization) -> Value {
    json!({
        "group_size": quantization.group_size(),
        "bits": quantization.bits(),
        "mode": quantization.mode().name(),
    })
}

fn settings(fields: Fields) -> Result<Quantization> {
    let mode = fields.text("mode")?.map_or(Ok(QuantizationMode::Affine), str::parse)?;
    let usual = Quantization::from(mode);
    let group_size = fields.integer("group_size", 1, 1024)?.unwrap_or(usual.group_size());
    Quantization::new(mode, group_size, fields.integer("bits", 1, 32)?.unwrap_or(usual.bits()))
}
