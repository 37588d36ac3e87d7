//! An embedding, a stack of one type of block, a norm and a head.

use std::panic::{RefUnwindSafe, UnwindSafe};

use mlx_rs::compare;
use mlx_rs::io::{Checkpoint, Weights};
use mlx_rs::nn::{Embedding, Linear};
use mlx_rs::prelude::*;
use mlx_rs::tree::{Visitor, VisitorMut};

use super::{Norm, embedding, linear};
use crate::cache::Memory;
use crate::config::Config;
use crate::decoder::{Decoder, Pass};

/// One block of a [`Transformer`]. The functions with defaults are those of [`Decoder`].
pub(crate) trait Block:
    Tree + Clone + Send + Sync + UnwindSafe + RefUnwindSafe + 'static
{
    /// The paths of the embedding, the blocks and the last norm.
    const PATHS: [&str; 3] = ["model.embed_tokens", "model.layers", "model.norm"];

    /// The path of a head that is not tied to the embedding.
    const HEAD: &str = "lm_head";

    /// Whether `forward` also takes its tokens along one axis.
    const TAKES_FLAT_TOKENS: bool = false;

    fn memory(&self) -> Memory;

    fn forward(&self, x: &Array, pass: &mut Pass<'_>) -> Result<Array>;

    fn rename(_model: &Transformer<Self>, name: &str) -> Option<String> {
        Some(name.to_owned())
    }

    fn convert(_model: &Transformer<Self>, _: &mut Weights, _file: &Checkpoint) -> Result<()> {
        Ok(())
    }

    fn stays_f32(_path: &str) -> bool {
        false
    }

    fn is_tunable(_path: &str) -> bool {
        true
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Transformer<B> {
    pub embed_tokens: Embedding,
    pub layers: Vec<B>,
    pub norm: Norm,
    /// Absent if the embedding serves as the head.
    pub lm_head: Option<Linear>,
    pub embedding_scale: Option<f64>,
    pub logit_softcap: Option<f64>,
}

impl<B> Transformer<B> {
    pub fn new(config: &Config, norm: Norm, block: impl Fn(usize) -> Result<B>) -> Result<Self> {
        let Config { vocab_size, hidden_size, tied_head, .. } = *config;
        Ok(Self {
            embed_tokens: embedding(vocab_size, hidden_size)?,
            layers: (0..config.layer_count()).map(block).collect::<Result<_>>()?,
            norm,
            lm_head: (!tied_head).then(|| linear(hidden_size, vocab_size, false)).transpose()?,
            embedding_scale: None,
            logit_softcap: config.fields().positive("final_logit_softcapping")?,
        })
    }
}

impl<B: Block> Tree for Transformer<B> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let [embedding, layers, norm] = B::PATHS;
        visitor.child(embedding, &self.embed_tokens);
        visitor.child(layers, &self.layers);
        visitor.child(norm, &self.norm);
        visitor.child(B::HEAD, &self.lm_head);
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) {
        let [embedding, layers, norm] = B::PATHS;
        visitor.child(embedding, &mut self.embed_tokens);
        visitor.child(layers, &mut self.layers);
        visitor.child(norm, &mut self.norm);
        visitor.child(B::HEAD, &mut self.lm_head);
    }
}

impl<B: Block> Decoder for Transformer<B> {
    fn memory(&self) -> Vec<Memory> {
        self.layers.iter().map(B::memory).collect()
    }

    fn embed(&self, tokens: &Array) -> Result<Array> {
        // An embedding in a block-float format has no dtype of its own.
        let x = self.embed_tokens.forward(tokens)?.astype(self.norm.rms.weight().dtype())?;
        match self.embedding_scale {
            Some(scale) => x * scale,
            None => Ok(x),
        }
    }

    fn layers(&self, x: Array, pass: &mut Pass<'_>) -> Result<Array> {
        // That spares each block two reshapes, but a tap must see the rows.
        let is_flat = B::TAKES_FLAT_TOKENS && pass.takes_shortcuts() && !compare::is_recording();
        let input = if is_flat { x.flatten(0, 1)? } else { x.clone() };
        let output =
            self.layers.iter().try_fold(input, |x, block| pass.block(block, x, B::forward))?;
        if is_flat { output.reshape(x.shape()) } else { Ok(output) }
    }

    fn norm(&self, x: &Array) -> Result<Array> {
        self.norm.forward(x)
    }

    fn head(&self, x: &Array) -> Result<Array> {
        let logits = match &self.lm_head {
            Some(head) => head.forward(x)?,
            None => self.embed_tokens.as_linear(x)?,
        };
        match self.logit_softcap {
            Some(cap) => (logits / cap)?.tanh()? * cap,
            None => Ok(logits),
        }
    }

    fn rename(&self, name: &str) -> Option<String> {
        B::rename(self, name)
    }

    fn convert(&self, tensors: &mut Weights, file: &Checkpoint) -> Result<()> {
        B::convert(self, tensors, file)
    }

    fn stays_f32(&self, path: &str) -> bool {
        B::stays_f32(path)
    }

    fn is_tunable(&self, path: &str) -> bool {
        B::is_tunable(path)
    }
}
