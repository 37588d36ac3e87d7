//! BERT's encoder, with the names that transformers gives its weights.

use mlx_rs::compare::tapped;
use mlx_rs::nn::{Activation, Embedding, LayerNorm, LayerNormOptions, Linear};
use mlx_rs::prelude::*;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    vocab_size: i32,
    type_vocab_size: i32,
    max_position_embeddings: i32,
    hidden_size: i32,
    intermediate_size: i32,
    num_attention_heads: i32,
    num_hidden_layers: usize,
    layer_norm_eps: f32,
}

impl Config {
    fn norm(&self) -> Result<LayerNorm> {
        LayerNorm::new(self.hidden_size, LayerNormOptions::new().eps(self.layer_norm_eps))
    }
}

#[derive(Clone, Tree)]
pub struct Bert {
    embeddings: Embeddings,
    #[tree(rename = "encoder.layer")]
    layers: Vec<Layer>,
}

impl Bert {
    pub fn new(config: &Config) -> Result<Self> {
        let table = |count| Embedding::new(count, config.hidden_size);
        let embeddings = Embeddings {
            word_embeddings: table(config.vocab_size)?,
            position_embeddings: table(config.max_position_embeddings)?,
            token_type_embeddings: table(config.type_vocab_size)?,
            norm: config.norm()?,
        };
        let layers = (0..config.num_hidden_layers).map(|_| Layer::new(config));
        Ok(Self { embeddings, layers: layers.collect::<Result<_>>()? })
    }

    /// Maps `[batch, length]` ids to `[batch, length, hidden]`. `is_token` is false for padding.
    pub fn forward(&self, ids: &Array, is_token: &Array) -> Result<Array> {
        let mask = is_token.expand_dims([1, 2])?;
        let mut x = tapped("block.0", self.embeddings.forward(ids)?);
        for (number, layer) in (1..).zip(&self.layers) {
            x = tapped(format_args!("block.{number}"), layer.forward(&x, &mask)?);
        }
        Ok(x)
    }
}

#[derive(Clone, Tree)]
struct Embeddings {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    #[tree(rename = "LayerNorm")]
    norm: LayerNorm,
}

impl Embeddings {
    fn forward(&self, ids: &Array) -> Result<Array> {
        let positions = ops::arange(0, ids.dim(1)?, 1, Dtype::Int32)?;
        let words = self.word_embeddings.forward(ids)?;
        let first_segment = self.token_type_embeddings.forward(&Array::scalar(0)?)?;
        self.norm.forward(&(words + first_segment + self.position_embeddings.forward(&positions)?)?)
    }
}

#[derive(Clone, Tree)]
struct Layer {
    #[tree(rename = "attention.self")]
    attention: Attention,
    #[tree(rename = "attention.output")]
    attention_output: Output,
    #[tree(rename = "intermediate.dense")]
    intermediate: Linear,
    activation: Activation,
    output: Output,
}

impl Layer {
    fn new(config: &Config) -> Result<Self> {
        let Config { hidden_size: hidden, intermediate_size: wide, .. } = *config;
        let square = || Linear::new(hidden, hidden, ());
        let heads = config.num_attention_heads;
        Ok(Self {
            attention: Attention { query: square()?, key: square()?, value: square()?, heads },
            attention_output: Output { dense: square()?, norm: config.norm()? },
            intermediate: Linear::new(hidden, wide, ())?,
            activation: Activation::Gelu,
            output: Output { dense: Linear::new(wide, hidden, ())?, norm: config.norm()? },
        })
    }

    fn forward(&self, x: &Array, mask: &Array) -> Result<Array> {
        let x = self.attention_output.forward(&self.attention.forward(x, mask)?, x)?;
        self.output.forward(&self.activation.forward(&self.intermediate.forward(&x)?)?, &x)
    }
}

#[derive(Clone, Tree)]
struct Attention {
    query: Linear,
    key: Linear,
    value: Linear,
    heads: i32,
}

impl Attention {
    fn forward(&self, x: &Array, mask: &Array) -> Result<Array> {
        let heads = |p: &Linear| p.forward(x)?.unflatten(-1, [self.heads, -1])?.swapaxes(1, 2);
        let (q, k, v) = (heads(&self.query)?, heads(&self.key)?, heads(&self.value)?);
        let scale = (q.dim(-1)? as f32).sqrt().recip();
        fast::scaled_dot_product_attention(&q, &k, &v, scale, mask)?.swapaxes(1, 2)?.flatten(2, 3)
    }
}

#[derive(Clone, Tree)]
struct Output {
    dense: Linear,
    #[tree(rename = "LayerNorm")]
    norm: LayerNorm,
}

impl Output {
    fn forward(&self, x: &Array, residual: &Array) -> Result<Array> {
        self.norm.forward(&(residual + self.dense.forward(x))?)
    }
}
