//! A decoder with no weights but its embedding, whose layers a test writes.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use mlx_lm::{Decoder, LoadOptions, Memory, Model, Pass, Source};
use mlx_rs::nn::Embedding;
use mlx_rs::prelude::*;

use crate::fixtures::path;

type Layers = dyn Fn(Array, &mut Pass<'_>) -> Result<Array> + Send + Sync + RefUnwindSafe;

#[derive(Clone, Tree)]
struct Toy {
    #[tree(rename = "model.embed_tokens")]
    table: Embedding,
    #[tree(skip)]
    memory: Vec<Memory>,
    #[tree(skip)]
    layers: Arc<Layers>,
}

impl Decoder for Toy {
    fn memory(&self) -> Vec<Memory> {
        self.memory.clone()
    }

    fn embed(&self, tokens: &Array) -> Result<Array> {
        self.table.forward(tokens)
    }

    fn layers(&self, x: Array, pass: &mut Pass<'_>) -> Result<Array> {
        (self.layers)(x, pass)
    }

    fn norm(&self, x: &Array) -> Result<Array> {
        Ok(x.clone())
    }

    fn head(&self, x: &Array) -> Result<Array> {
        self.table.as_linear(x)
    }

    fn rename(&self, name: &str) -> Option<String> {
        name.contains("embed_tokens").then(|| name.to_owned())
    }
}

/// Loads a model of two blocks, in place of the built-in Llama.
pub fn toy(
    memory: &[Memory],
    options: LoadOptions<'_>,
    layers: impl Fn(Array, &mut Pass<'_>) -> Result<Array> + Send + Sync + RefUnwindSafe + 'static,
) -> Result<Model> {
    let toy =
        Toy { table: Embedding::new(384, 64)?, memory: memory.into(), layers: Arc::new(layers) };
    Model::load(
        &Source::open(path("llama3"))?,
        options.architecture("llama", move |_| Ok(toy.clone())),
    )
}

/// A block that does nothing.
pub fn idle((): &(), x: &Array, _: &mut Pass<'_>) -> Result<Array> {
    Ok(x.clone())
}
