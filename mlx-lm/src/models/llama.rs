//! Llama.

use mlx_rs::prelude::*;

use super::{Built, Family, Gguf};
use crate::config::{Config, MAX_HEADS};
use crate::layers::{DenseBlock, Settings};

pub(super) const FAMILY: Family = Family {
    gguf: Some(Gguf { restore: separate_pairs, ..Gguf::new("llama") }),
    ..Family::new(&["llama"], r#"{"max_position_embeddings": 2048}"#, build)
};

fn build(config: &Config) -> Result<Built> {
    let (mut settings, fields) = (Settings::read(config, &[])?, config.fields());
    settings.slide(fields, Settings::stated_window(fields)?, |_| true)?;
    if settings.window.is_some() && fields.get("layer_types").is_none() {
        // Libraries disagree on whether it applies.
        return Err(fields.unsupported("sliding_window").context("without \"layer_types\""));
    }
    Built::transformer(config, &settings, DenseBlock::new)
}

/// GGUF stores a Llama's queries and keys with each rotating pair side by side. This puts the
/// pairs half a head apart again, so that an adapter fits whichever format the model came from.
///
/// Rows are quantized separately, so it serves packed weights and their scales too.
fn separate_pairs(config: &Config, name: &str, array: Array) -> Result<Array> {
    let fields = config.fields();
    let usual = config.hidden_size / fields.size("num_attention_heads", MAX_HEADS)?;
    let head_dim = fields.integer("head_dim", 1, MAX_HEADS)?.unwrap_or(usual);
    let rotates = name.contains(".q_proj.") || name.contains(".k_proj.");
    match array.shape().first() {
        Some(&rows) if rotates && rows > 0 && rows % head_dim == 0 => {
            let pairs = array.reshape([rows / head_dim, head_dim / 2, 2, -1])?;
            pairs.swapaxes(1, 2)?.reshape(array.shape())
        }
        _ => Ok(array),
    }
}
