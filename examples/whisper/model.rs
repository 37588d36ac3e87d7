//! Whisper's encoder and decoder, with the names that transformers gives their weights.

use mlx_rs::compare::tapped;
use mlx_rs::nn::{
    Activation, Conv1d, ConvOptions, Embedding, KvCache, LayerNorm, Linear, LinearOptions,
};
use mlx_rs::prelude::*;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    pub num_mel_bins: i32,
    vocab_size: i32,
    d_model: i32,
    max_source_positions: i32,
    encoder_layers: usize,
    encoder_attention_heads: i32,
    encoder_ffn_dim: i32,
    max_target_positions: i32,
    decoder_layers: usize,
    decoder_attention_heads: i32,
    decoder_ffn_dim: i32,
}

#[derive(Clone, Tree)]
pub struct Whisper {
    #[tree(rename = "model.encoder")]
    pub encoder: Encoder,
    #[tree(rename = "model.decoder")]
    pub decoder: Decoder,
}

impl Whisper {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self { encoder: Encoder::new(config)?, decoder: Decoder::new(config)? })
    }
}

#[derive(Clone, Tree)]
pub struct Encoder {
    conv1: Conv1d,
    conv2: Conv1d,
    activation: Activation,
    embed_positions: Embedding,
    layers: Vec<EncoderLayer>,
    layer_norm: LayerNorm,
}

impl Encoder {
    fn new(config: &Config) -> Result<Self> {
        let (width, padded) = (config.d_model, ConvOptions::new().padding(1));
        let layers = (0..config.encoder_layers).map(|_| EncoderLayer::new(config));
        Ok(Self {
            conv1: Conv1d::new(config.num_mel_bins, width, 3, padded.clone())?,
            conv2: Conv1d::new(width, width, 3, padded.stride(2))?,
            activation: Activation::Gelu,
            embed_positions: Embedding::new(config.max_source_positions, width)?,
            layers: layers.collect::<Result<_>>()?,
            layer_norm: LayerNorm::new(width, ())?,
        })
    }

    /// Maps `[batch, frames, mels]` to `[batch, frames / 2, width]`.
    pub fn forward(&self, features: &Array) -> Result<Array> {
        let x = self.activation.forward(&self.conv1.forward(features)?)?;
        let x = self.activation.forward(&self.conv2.forward(&x)?)?;
        let positions = ops::arange(0, x.dim(1)?, 1, Dtype::Int32)?;
        let mut x = tapped("encoder.embed", (x + self.embed_positions.forward(&positions))?);
        for (index, layer) in self.layers.iter().enumerate() {
            x = tapped(format_args!("encoder.layers.{index}"), layer.forward(&x)?);
        }
        Ok(tapped("encoder.layer_norm", self.layer_norm.forward(&x)?))
    }
}

#[derive(Clone, Tree)]
struct EncoderLayer {
    self_attn_layer_norm: LayerNorm,
    self_attn: Attention,
    #[tree(flatten)]
    feed_forward: FeedForward,
}

impl EncoderLayer {
    fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            self_attn_layer_norm: LayerNorm::new(config.d_model, ())?,
            self_attn: Attention::new(config.d_model, config.encoder_attention_heads)?,
            feed_forward: FeedForward::new(config.d_model, config.encoder_ffn_dim)?,
        })
    }

    fn forward(&self, x: &Array) -> Result<Array> {
        let y = self.self_attn_layer_norm.forward(x)?;
        let x = (x + self.self_attn.forward(&y, &self.self_attn.keys_and_values(&y)?))?;
        &x + self.feed_forward.forward(&x)
    }
}

#[derive(Clone, Tree)]
pub struct Decoder {
    embed_tokens: Embedding,
    embed_positions: Embedding,
    layers: Vec<DecoderLayer>,
    layer_norm: LayerNorm,
}

/// One decoder layer's keys and values: those of the audio, and those of the tokens so far.
pub struct LayerCache {
    audio: (Array, Array),
    tokens: KvCache,
}

impl Decoder {
    fn new(config: &Config) -> Result<Self> {
        let layers = (0..config.decoder_layers).map(|_| DecoderLayer::new(config));
        Ok(Self {
            embed_tokens: Embedding::new(config.vocab_size, config.d_model)?,
            embed_positions: Embedding::new(config.max_target_positions, config.d_model)?,
            layers: layers.collect::<Result<_>>()?,
            layer_norm: LayerNorm::new(config.d_model, ())?,
        })
    }

    /// A cache that holds the encoder's output, and no tokens yet.
    pub fn new_cache(&self, audio: &Array) -> Result<Vec<LayerCache>> {
        let start = |layer: &DecoderLayer| {
            let audio = layer.encoder_attn.keys_and_values(audio)?;
            Ok(LayerCache { audio, tokens: KvCache::new() })
        };
        self.layers.iter().map(start).collect()
    }

    /// The logits after each of `[batch, count]` tokens, which follow those in `cache`.
    pub fn forward(&self, tokens: &Array, cache: &mut [LayerCache]) -> Result<Array> {
        let seen = cache.first().map_or(0, |layer| layer.tokens.len());
        let positions = ops::arange(seen, seen + tokens.dim(1)?, 1, Dtype::Int32)?;
        let x = (self.embed_tokens.forward(tokens)? + self.embed_positions.forward(&positions))?;
        let mut x = tapped("decoder.embed", x);
        for (index, (layer, cache)) in self.layers.iter().zip(cache).enumerate() {
            x = tapped(format_args!("decoder.layers.{index}"), layer.forward(&x, cache)?);
        }
        let x = tapped("decoder.layer_norm", self.layer_norm.forward(&x)?);
        Ok(tapped("logits", self.embed_tokens.as_linear(&x)?))
    }
}

#[derive(Clone, Tree)]
struct DecoderLayer {
    self_attn_layer_norm: LayerNorm,
    self_attn: Attention,
    encoder_attn_layer_norm: LayerNorm,
    encoder_attn: Attention,
    #[tree(flatten)]
    feed_forward: FeedForward,
}

impl DecoderLayer {
    fn new(config: &Config) -> Result<Self> {
        let attention = || Attention::new(config.d_model, config.decoder_attention_heads);
        Ok(Self {
            self_attn_layer_norm: LayerNorm::new(config.d_model, ())?,
            self_attn: Attention { is_causal: true, ..attention()? },
            encoder_attn_layer_norm: LayerNorm::new(config.d_model, ())?,
            encoder_attn: attention()?,
            feed_forward: FeedForward::new(config.d_model, config.decoder_ffn_dim)?,
        })
    }

    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Result<Array> {
        let y = self.self_attn_layer_norm.forward(x)?;
        let (keys, values) = self.self_attn.keys_and_values(&y)?;
        let x = (x + self.self_attn.forward(&y, &cache.tokens.append(keys, values)?))?;
        let y = self.encoder_attn_layer_norm.forward(&x)?;
        let x = (x + self.encoder_attn.forward(&y, &cache.audio))?;
        &x + self.feed_forward.forward(&x)
    }
}

#[derive(Clone, Tree)]
pub struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    out_proj: Linear,
    heads: i32,
    pub scale: f32,
    pub is_causal: bool,
}

impl Attention {
    fn new(width: i32, heads: i32) -> Result<Self> {
        let square = |bias| Linear::new(width, width, LinearOptions::new().bias(bias));
        Ok(Self {
            q_proj: square(true)?,
            k_proj: square(false)?,
            v_proj: square(true)?,
            out_proj: square(true)?,
            heads,
            scale: (heads as f32 / width as f32).sqrt(),
            is_causal: false,
        })
    }

    fn project(&self, projection: &Linear, x: &Array) -> Result<Array> {
        projection.forward(x)?.unflatten(-1, [self.heads, -1])?.swapaxes(1, 2)
    }

    fn keys_and_values(&self, x: &Array) -> Result<(Array, Array)> {
        Ok((self.project(&self.k_proj, x)?, self.project(&self.v_proj, x)?))
    }

    fn forward(&self, x: &Array, (keys, values): &(Array, Array)) -> Result<Array> {
        let queries = self.project(&self.q_proj, x)?;
        let mask = if self.is_causal { Mask::Causal } else { Mask::None };
        let y = fast::scaled_dot_product_attention(&queries, keys, values, self.scale, mask)?;
        self.out_proj.forward(&y.swapaxes(1, 2)?.flatten(2, 3)?)
    }
}

#[derive(Clone, Tree)]
struct FeedForward {
    final_layer_norm: LayerNorm,
    fc1: Linear,
    activation: Activation,
    fc2: Linear,
}

impl FeedForward {
    fn new(width: i32, hidden: i32) -> Result<Self> {
        Ok(Self {
            final_layer_norm: LayerNorm::new(width, ())?,
            fc1: Linear::new(width, hidden, ())?,
            activation: Activation::Gelu,
            fc2: Linear::new(hidden, width, ())?,
        })
    }

    fn forward(&self, x: &Array) -> Result<Array> {
        let hidden = self.fc1.forward(&self.final_layer_norm.forward(x)?)?;
        self.fc2.forward(&self.activation.forward(&hidden)?)
    }
}
