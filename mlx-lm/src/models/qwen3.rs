//! Dense Qwen3: Llama with norms on queries and keys.

use mlx_rs::Result;

use super::{Built, Family, Gguf, qwen2};
use crate::config::Config;
use crate::layers::{DenseBlock, Settings};

const DEFAULTS: &str =
    r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128}"#;

pub(super) const FAMILY: Family =
    Family { gguf: Some(Gguf::new("qwen3")), ..Family::new(&["qwen3"], DEFAULTS, build) };

fn build(config: &Config) -> Result<Built> {
    let mut settings = Settings { has_head_norms: true, ..Settings::read(config, &[])? };
    qwen2::slide(&mut settings, config.fields())?;
    Built::transformer(config, &settings, DenseBlock::new)
}
