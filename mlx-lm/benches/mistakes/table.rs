//! The mistakes. Each is in one layer, unless its name says otherwise.

use mlx_lm::Model;
use mlx_rs::nn::{Activation, MaxPool2d, Mode, PoolOptions, RmsNorm};
use mlx_rs::prelude::*;
use serde_json::json;

use crate::plant::{self, activation, copy, parts, swap, weight};
use crate::ports::{MiniLm, reconfigure};
use crate::resnet::ResNet;
use crate::whisper::{Attention, Whisper};

pub struct Mistake<P> {
    pub name: &'static str,
    /// The tensor that must be the first suspect.
    pub layer: &'static str,
    /// The kinds of cause that describe it truly. With none, any confirmed cause is false.
    pub kinds: &'static [&'static str],
    pub plant: fn(&mut P) -> Result<()>,
}

/// Each row is: the name, its layer, [the right kinds], how it is planted.
macro_rules! mistakes {
    ($($name:literal, $layer:literal, [$($kind:ident),*], $plant:expr;)+) => {
        &[$(Mistake { name: $name, layer: $layer, kinds: &[$(stringify!($kind)),*], plant: $plant }),+]
    };
}

pub const SMOLLM2: &[Mistake<Model>] = mistakes! {
    "RMS norm epsilon 1e-6, in every layer", "model.layers.0", [epsilon],
        |m| reconfigure(m, json!({ "rms_norm_eps": 1e-6 }));
    "RMS norm epsilon 1e-3", "model.layers.6", [epsilon],
        |m| parts(m, "model.layers.6", |old: &RmsNorm| RmsNorm::from_weight(old.weight().clone(), 1e-3));
    "GELU for SiLU", "model.layers.14", [activation],
        |m| activation(m, "model.layers.14", Activation::GeluApprox);
    "a sliding window of 8", "model.layers.9", [mask],
        |m| {
            let mut types = ["full_attention"; 30];
            types[9] = "sliding_attention";
            reconfigure(m, json!({ "sliding_window": 8, "layer_types": types[..] }))
        };
    "attention scaled by the model's width, in every layer", "model.layers.0", [attention_scale],
        |m| reconfigure(m, json!({ "query_pre_attn_scalar": 576 }));
    "RoPE base 10,000 for 100,000", "model.layers.17", [rotary_base],
        |m| plant::rope(m, "model.layers.17", 1e4, false);
    "RoPE on neighbouring pairs", "model.layers.5", [rotary_pairing],
        |m| plant::rope(m, "model.layers.5", 1e5, true);
    "the query weight transposed", "model.layers.20", [transposed_weight],
        |m| weight(m, "model.layers.20.self_attn.q_proj.weight", |w| w.swapaxes(0, 1));
    "key and value weights swapped", "model.layers.8", [wrong_weight],
        |m| swap(m, "model.layers.8.self_attn", ["k_proj", "v_proj"]);
    "gate and up weights swapped", "model.layers.15", [wrong_weight],
        |m| swap(m, "model.layers.15.mlp", ["gate_proj", "up_proj"]);
    "the last norm's weight off by one", "model.norm", [channel_scale, wrong_weight],
        |m| weight(m, "model.norm.weight", |w| w + 1.0);
};

pub const WHISPER: &[Mistake<Whisper>] = mistakes! {
    "tanh GELU for exact, in every layer", "encoder.embed", [activation],
        |m| activation(m, "", Activation::GeluApprox);
    "sigmoid GELU for exact", "decoder.layers.2", [activation],
        |m| activation(m, "model.decoder.layers.2", Activation::GeluFastApprox);
    "layer norm epsilon 1e-6", "encoder.layers.1", [epsilon],
        |m| plant::layer_norm_eps(m, "model.encoder.layers.1", 1e-6);
    "no causal mask", "decoder.layers.1", [mask],
        |m| attention(m, "model.decoder.layers.1.self_attn", |a| a.is_causal = false);
    "a needless causal mask", "encoder.layers.2", [mask],
        |m| attention(m, "model.encoder.layers.2.self_attn", |a| a.is_causal = true);
    "no attention scale", "encoder.layers.1", [attention_scale],
        |m| attention(m, "model.encoder.layers.1.self_attn", |a| a.scale = 1.0);
    "cross-attention scaled twice", "decoder.layers.2", [attention_scale],
        |m| attention(m, "model.decoder.layers.2.encoder_attn", |a| a.scale *= a.scale);
    "position embeddings off by one", "decoder.embed", [position_offset],
        |m| weight(m, "model.decoder.embed_positions.weight", |w| w.roll(-1, 0));
    "a missing bias", "encoder.layers.2", [channel_offset],
        |m| weight(m, "model.encoder.layers.2.fc2.bias", Array::zeros_like);
    "a convolution kernel reversed", "encoder.embed", [transposed_weight, wrong_weight],
        |m| weight(m, "model.encoder.conv2.weight", |w| w.flip(1));
};

fn attention(model: &mut Whisper, path: &str, change: fn(&mut Attention)) -> Result<()> {
    parts(model, path, |old: &Attention| {
        let mut changed = old.clone();
        change(&mut changed);
        Ok(changed)
    })
}

pub const MINILM: &[Mistake<MiniLm>] = mistakes! {
    "layer norm epsilon 1e-5 for 1e-12, in every layer", "block.0", [epsilon],
        |m| plant::layer_norm_eps(m, "", 1e-5);
    "tanh GELU for exact", "block.3", [activation],
        |m| activation(m, "encoder.layer.2", Activation::GeluApprox);
    "ReLU for GELU", "block.4", [activation],
        |m| activation(m, "encoder.layer.3", Activation::Relu);
    "no padding mask, in every layer", "block.1", [mask],
        |m| m.is_token.ones_like().map(|all| m.is_token = all);
    "attention's output weight transposed", "block.3", [transposed_weight],
        |m| weight(m, "encoder.layer.2.attention.output.dense.weight", |w| w.swapaxes(0, 1));
    "another layer's weight", "block.4", [wrong_weight],
        |m| copy(m, "encoder.layer.2.output.dense.weight", "encoder.layer.3.output.dense.weight");
    "a missing query bias", "block.2", [channel_offset],
        |m| weight(m, "encoder.layer.1.attention.self.query.bias", Array::zeros_like);
    "a norm's weight off by one", "block.3", [channel_scale, wrong_weight],
        |m| weight(m, "encoder.layer.2.output.LayerNorm.weight", |w| w + 1.0);
    "no token type embedding", "block.0", [channel_offset, wrong_weight],
        |m| weight(m, "embeddings.token_type_embeddings.weight", Array::zeros_like);
};

pub const RESNET: &[Mistake<ResNet>] = mistakes! {
    "batch norm epsilon 1e-3", "block.4", [epsilon],
        |m| plant::batch_norm_eps(m, "layer2.1", 1e-3);
    "batch norm left in training mode", "block.6", [training_mode],
        |m| parts(m, "layer3.1", |_| Ok(Mode::Train));
    "a kernel's height and width swapped", "block.5", [transposed_weight],
        |m| weight(m, "layer3.0.conv2.weight", |w| w.swapaxes(1, 2));
    "max pooling over 2 by 2 for 3 by 3", "block.0", [],
        |m| MaxPool2d::new(2, ()).map(|pool| m.maxpool = pool);
    "max pooling without padding", "block.0", [],
        |m| MaxPool2d::new(3, PoolOptions::new().stride(2)).map(|pool| m.maxpool = pool);
    // A shortcut whose norm gives zeros adds nothing.
    "a missing residual", "block.3", [],
        |m| {
            weight(m, "layer2.0.downsample.1.weight", Array::zeros_like)?;
            weight(m, "layer2.0.downsample.1.bias", Array::zeros_like)
        };
};
