//! Gemma 4's per-layer embeddings, which give each block a short vector of its own for a token.

use std::f64::consts::FRAC_1_SQRT_2;

use mlx_rs::nn::{Activation, Embedding, Linear};
use mlx_rs::prelude::*;

use super::{Norm, Settings, embedding, linear, split_heads};

/// Makes the vectors of all blocks.
#[derive(Clone, Debug, Tree)]
pub(crate) struct PerLayerEmbedding {
    embed_tokens_per_layer: Embedding,
    per_layer_model_projection: Linear,
    per_layer_projection_norm: Norm,
    width: i32,
}

impl PerLayerEmbedding {
    pub fn new(settings: &Settings, vocab_size: i32, layers: i32, width: i32) -> Result<Self> {
        Ok(Self {
            embed_tokens_per_layer: embedding(vocab_size, layers * width)?,
            per_layer_model_projection: linear(settings.hidden_size, layers * width, false)?,
            per_layer_projection_norm: settings.norm(width)?,
            width,
        })
    }

    /// `[rows, count, layers, width]`, from the tokens and their usual embedding `x`.
    pub fn forward(&self, tokens: &Array, x: &Array) -> Result<Array> {
        let stored = self.embed_tokens_per_layer.forward(tokens)?.astype(x.dtype())?;
        let stored = split_heads(&(stored * f64::from(self.width).sqrt())?, self.width)?;
        let shrink = f64::from(x.dim(-1)?).sqrt().recip();
        let projected = (self.per_layer_model_projection.forward(x)? * shrink)?;
        let projected = split_heads(&projected, self.width)?;
        (self.per_layer_projection_norm.forward(&projected)? + stored)? * FRAC_1_SQRT_2
    }
}

/// Turns one block's vector into an addition to its output.
#[derive(Clone, Debug, Tree)]
pub(crate) struct PerLayerGate {
    per_layer_input_gate: Linear,
    per_layer_projection: Linear,
    post_per_layer_input_norm: Norm,
    activation: Activation,
}

impl PerLayerGate {
    pub fn new(settings: &Settings, width: i32) -> Result<Self> {
        let Settings { hidden_size, activation, .. } = *settings;
        Ok(Self {
            per_layer_input_gate: linear(hidden_size, width, false)?,
            per_layer_projection: linear(width, hidden_size, false)?,
            post_per_layer_input_norm: settings.norm(hidden_size)?,
            activation,
        })
    }

    pub fn forward(&self, x: &Array, vector: &Array) -> Result<Array> {
        let gate = self.activation.forward(&self.per_layer_input_gate.forward(x)?)?;
        let projected = self.per_layer_projection.forward(&(gate * vector)?)?;
        self.post_per_layer_input_norm.forward(&projected)
    }
}
