//! Qwen2: Llama with biases on queries, keys and values, and perhaps a window in the later layers.

use mlx_rs::Result;

use super::{Built, Family, Gguf};
use crate::config::Config;
use crate::fields::Fields;
use crate::layers::{DenseBlock, Settings};

const DEFAULTS: &str = r#"{"max_position_embeddings": 32768, "sliding_window": 4096}"#;

pub(super) const FAMILY: Family =
    Family { gguf: Some(Gguf::new("qwen2")), ..Family::new(&["qwen2"], DEFAULTS, build) };

fn build(config: &Config) -> Result<Built> {
    let mut settings = Settings::read(config, &[])?;
    (settings.qkv_bias, settings.output_bias) = (true, false);
    slide(&mut settings, config.fields())?;
    Built::transformer(config, &settings, DenseBlock::new)
}

pub(super) fn slide(settings: &mut Settings, fields: Fields) -> Result<()> {
    let first = fields.integer("max_window_layers", 0, i32::MAX)?.unwrap_or(28);
    settings.slide(fields, window(fields)?, |layer| layer >= first)
}

/// The files state a window whether or not they use it.
pub(super) fn window(fields: Fields) -> Result<Option<i32>> {
    let is_used = fields.flag("use_sliding_window")? == Some(true);
    if is_used { Settings::stated_window(fields) } else { Ok(None) }
}
