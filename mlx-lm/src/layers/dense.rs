//! The block of Llama and of the many models like it.

use mlx_rs::prelude::*;

use super::{Attention, Block, Mlp, Norm, Settings};
use crate::cache::Memory;
use crate::decoder::Pass;

#[derive(Clone, Debug, Tree)]
pub(crate) struct DenseBlock {
    pub input_layernorm: Norm,
    pub self_attn: Attention,
    pub post_attention_layernorm: Norm,
    pub mlp: Mlp,
    #[tree(flatten)]
    pub sandwich: Option<Sandwich>,
}

/// Gemma's two further norms. With them, `post_attention_layernorm` acts before the residual sum.
#[derive(Clone, Debug, Tree)]
pub(crate) struct Sandwich {
    pub pre_feedforward_layernorm: Norm,
    pub post_feedforward_layernorm: Norm,
}

impl DenseBlock {
    pub fn new(settings: &Settings, layer: usize) -> Result<Self> {
        let norm = || settings.norm(settings.hidden_size);
        let sandwich = || {
            Ok::<_, Error>(Sandwich {
                pre_feedforward_layernorm: norm()?,
                post_feedforward_layernorm: norm()?,
            })
        };
        Ok(Self {
            input_layernorm: norm()?,
            self_attn: Attention::new(settings, layer)?,
            post_attention_layernorm: norm()?,
            mlp: Mlp::new(settings, settings.intermediate_size)?,
            sandwich: settings.has_sandwich_norms.then(sandwich).transpose()?,
        })
    }
}

impl Block for DenseBlock {
    fn memory(&self) -> Memory {
        self.self_attn.memory()
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let attended = self.self_attn.forward(&self.input_layernorm.forward(x)?, pass)?;
        let Some(sandwich) = &self.sandwich else {
            let x = (x + attended)?;
            return &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x)?);
        };
        let x = (x + self.post_attention_layernorm.forward(&attended))?;
        let mixed = self.mlp.forward(&sandwich.pre_feedforward_layernorm.forward(&x)?)?;
        x + sandwich.post_feedforward_layernorm.forward(&mixed)
    }
}
