//! GPT-2 as an architecture for mlx-lm, through the public API alone.

use mlx_lm::{Config, Decoder, Memory, Pass};
use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::nn::{Embedding, LayerNorm, LayerNormOptions, Linear};
use mlx_rs::prelude::*;

#[derive(serde::Deserialize)]
struct Settings {
    n_head: i32,
    layer_norm_epsilon: f32,
}

#[derive(Clone, Tree)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
}

#[derive(Clone, Tree)]
struct Block {
    ln_1: LayerNorm,
    #[tree(rename = "attn.c_attn")]
    qkv: Linear,
    #[tree(rename = "attn.c_proj")]
    out: Linear,
    ln_2: LayerNorm,
    #[tree(rename = "mlp.c_fc")]
    up: Linear,
    #[tree(rename = "mlp.c_proj")]
    down: Linear,
    heads: i32,
}

impl Gpt2 {
    pub fn new(config: &Config) -> Result<Self> {
        let Settings { n_head: heads, layer_norm_epsilon } = config.settings()?;
        let width = config.hidden_size() as i32;
        let norm = || LayerNorm::new(width, LayerNormOptions::new().eps(layer_norm_epsilon));
        let linear = |from: i32, to: i32| Linear::new(from * width, to * width, ());
        let block = |_| {
            let (qkv, out, up, down) = (linear(1, 3)?, linear(1, 1)?, linear(1, 4)?, linear(4, 1)?);
            Ok(Block { ln_1: norm()?, qkv, out, ln_2: norm()?, up, down, heads })
        };
        Ok(Self {
            wte: Embedding::new(config.vocab_size() as i32, width)?,
            wpe: Embedding::new(config.context_length() as i32, width)?,
            h: (0..config.layer_count()).map(block).collect::<Result<_>>()?,
            ln_f: norm()?,
        })
    }
}

impl Block {
    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array> {
        let qkv = self.qkv.forward(&self.ln_1.forward(x)?)?.unflatten(-1, [3, self.heads, -1])?;
        let part = |index: i32| qkv.get((.., .., index))?.swapaxes(1, 2);
        let scale = (qkv.dim(-1)? as f32).sqrt().recip();
        let attended = pass.attend(&part(0)?, part(1)?, part(2)?, scale, ())?;
        let x = (x + self.out.forward(&attended.swapaxes(1, 2)?.flatten(2, 3)?))?;
        &x + self.down.forward(&nn::gelu_approx(&self.up.forward(&self.ln_2.forward(&x)?)?)?)
    }
}

impl Decoder for Gpt2 {
    fn memory(&self) -> Vec<Memory> {
        vec![Memory::Attention; self.h.len()]
    }

    fn embed(&self, tokens: &Array) -> Result<Array> {
        self.wte.forward(tokens)
    }

    fn layers(&self, x: Array, pass: &mut Pass<'_>) -> Result<Array> {
        let x = (x + self.wpe.forward(&pass.positions()?))?;
        self.h.iter().try_fold(x, |x, block| pass.block(block, x, Block::forward))
    }

    fn norm(&self, x: &Array) -> Result<Array> {
        self.ln_f.forward(x)
    }

    fn head(&self, x: &Array) -> Result<Array> {
        self.wte.as_linear(x)
    }

    /// Some checkpoints have a prefix, a copy of the embedding, or a causal mask in each block.
    fn rename(&self, name: &str) -> Option<String> {
        let is_spare =
            [".attn.bias", ".masked_bias", "lm_head.weight"].map(|end| name.ends_with(end));
        (!is_spare.contains(&true)).then(|| name.trim_start_matches("transformer.").to_owned())
    }

    /// The original's matrices are `[input, output]`. Those of a folder that we quantized are not.
    fn convert(&self, tensors: &mut Weights, file: &Checkpoint) -> Result<()> {
        let is_wide = |shape: &[i32]| shape.first() < shape.last();
        if file.get("h.0.attn.c_attn.weight").is_some_and(|qkv| is_wide(qkv.shape())) {
            for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.starts_with("h.")) {
                *tensor = tensor.t()?;
            }
        }
        Ok(())
    }
}
