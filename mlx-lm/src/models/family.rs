//! What a family's file provides.

use mlx_rs::{Array, Result};

use crate::config::Config;
use crate::decoder::Decoder;
use crate::files::Object;
use crate::layers::{Block, Settings, Transformer};

pub(crate) struct Family {
    /// The text model's `model_type`, and then any that mean the same or wrap it.
    pub model_types: &'static [&'static str],
    /// As a JSON object: what transformers takes for the keys that a file leaves out.
    pub defaults: &'static str,
    /// Restates a file's settings under the usual keys, before any is read.
    pub respell: fn(&mut Object) -> Result<()>,
    pub build: fn(&Config) -> Result<Built>,
    /// Whether a stored head that differs from the embedding is used although the two are tied.
    pub prefers_stored_head: bool,
    pub gguf: Option<Gguf>,
}

impl Family {
    pub const fn new(
        model_types: &'static [&'static str],
        defaults: &'static str,
        build: fn(&Config) -> Result<Built>,
    ) -> Self {
        let respell = |_: &mut Object| Ok(());
        Self { model_types, defaults, respell, build, prefers_stored_head: false, gguf: None }
    }
}

/// A decoder with placeholders for weights, and what its settings imply.
pub(crate) struct Built {
    pub decoder: Box<dyn Decoder>,
    pub context_length: i32,
    /// What a quantized folder's `config.json` must state for Python's mlx-lm to read it rightly.
    pub for_mlx_lm: Object,
    /// A text longer than this has other keys at every position, so it must be read again.
    pub length_threshold: Option<i32>,
}

impl Built {
    pub fn new(decoder: impl Decoder, settings: &Settings) -> Self {
        Self {
            decoder: Box::new(decoder),
            context_length: settings.context_length,
            for_mlx_lm: settings.spelled_for_mlx_lm(),
            length_threshold: None,
        }
    }

    /// A [`Transformer`] of the blocks that `block` makes from each layer's number.
    pub fn transformer<B: Block>(
        config: &Config,
        settings: &Settings,
        block: impl Fn(&Settings, usize) -> Result<B>,
    ) -> Result<Self> {
        let norm = settings.norm(config.hidden_size)?;
        Ok(Self::new(Transformer::new(config, norm, |layer| block(settings, layer))?, settings))
    }
}

/// How a family is stored in GGUF, beyond what all are.
pub(crate) struct Gguf {
    /// Its `general.architecture`.
    pub architecture: &'static str,
    /// Keys below that name, each with its key in `config.json`.
    pub settings: &'static [(&'static str, &'static str)],
    /// Mends the `config.json` that was made from the header.
    pub adjust: fn(&mut Object),
    /// The layers of a block, each with its path in ours. These overrule the usual names.
    pub layers: &'static [(&'static str, &'static str)],
    /// Undoes what the converter did to a tensor, which has our name by now.
    pub restore: fn(&Config, &str, Array) -> Result<Array>,
    /// Whether its activations are too large for `f16`.
    pub overflows_f16: bool,
}

impl Gguf {
    pub const fn new(architecture: &'static str) -> Self {
        Self {
            architecture,
            settings: &[],
            adjust: |_| {},
            layers: &[],
            restore: |_, _, x| Ok(x),
            overflows_f16: false,
        }
    }
}
