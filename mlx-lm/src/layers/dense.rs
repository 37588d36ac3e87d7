//! The block of Llama and of the many models like it.

use mlx_rs::nn::Linear;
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
    const TAKES_FLAT_TOKENS: bool = true;

    fn memory(&self) -> Memory {
        self.self_attn.memory()
    }

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        // With more than two axes, each product and each of its gradients adds two reshapes.
        let (shape, x) = (x.shape(), x.flatten(0, -2)?);
        let Self { self_attn, post_attention_layernorm: second_norm, mlp, .. } = self;
        let mixed = self_attn.mix(&self.input_layernorm.forward(&x)?, pass)?;
        let Some(sandwich) = &self.sandwich else {
            let x = add_product(&x, &self_attn.o_proj, &mixed, pass)?;
            let expanded = mlp.expand(&second_norm.forward(&x)?, pass)?;
            return add_product(&x, &mlp.down_proj, &expanded, pass)?.reshape(shape);
        };
        let x = (x + second_norm.forward(&product(&self_attn.o_proj, &mixed, pass)?))?;
        let expanded = mlp.expand(&sandwich.pre_feedforward_layernorm.forward(&x)?, pass)?;
        let output = product(&mlp.down_proj, &expanded, pass)?;
        (x + sandwich.post_feedforward_layernorm.forward(&output))?.reshape(shape)
    }
}

fn product(layer: &Linear, x: &Array, pass: &Pass<'_>) -> Result<Array> {
    pass.factor(&[layer]).map_or_else(|| layer.forward(x), |factor| factor.apply(x))
}

fn add_product(residual: &Array, layer: &Linear, x: &Array, pass: &Pass<'_>) -> Result<Array> {
    match pass.factor(&[layer]) {
        Some(factor) => factor.add_to(residual, x),
        None => residual + layer.forward(x)?,
    }
}
