//! SmolLM3: Llama with some layers that have no RoPE.

use mlx_rs::Result;
use serde_json::json;

use super::{Built, Family, qwen2};
use crate::config::{Config, MAX_LAYERS};
use crate::error::ensure;
use crate::layers::{DenseBlock, Settings};

const DEFAULTS: &str = r#"{
    "max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6,
    "tie_word_embeddings": true
}"#;

/// Despite its name, it has a 1 for each layer that does have RoPE.
const ROPE_LAYERS: &str = "no_rope_layers";

pub(super) const FAMILY: Family = Family::new(&["smollm3"], DEFAULTS, build);

fn build(config: &Config) -> Result<Built> {
    let (mut settings, fields) = (Settings::read(config, &[ROPE_LAYERS])?, config.fields());
    let has_rope = rope_layers(config)?;
    settings.slide(fields, qwen2::window(fields)?, |layer| has_rope[layer as usize] == 0)?;
    let mut built = Built::transformer(config, &settings, |settings, layer| {
        let mut block = DenseBlock::new(settings, layer)?;
        if has_rope[layer] == 0 {
            block.self_attn.rope = None;
            // YaRN's magnitude goes with the rotation.
            block.self_attn.scale = settings.query_pre_attn_scalar.sqrt().recip() as f32;
        }
        Ok(block)
    })?;
    built.for_mlx_lm.insert(ROPE_LAYERS.into(), json!(has_rope));
    Ok(built)
}

fn rope_layers(config: &Config) -> Result<Vec<i32>> {
    let (fields, count) = (config.fields(), config.layer_count());
    let Some(listed) = fields.integers(ROPE_LAYERS, 0, 1)? else {
        let interval = fields.integer("no_rope_layer_interval", 1, MAX_LAYERS)?.unwrap_or(4);
        return Ok((1..=config.layer_count).map(|n| i32::from(n % interval != 0)).collect());
    };
    let found = listed.len();
    ensure!(found >= count, InvalidFile, "\"{ROPE_LAYERS}\" lists {found} of {count} layers");
    Ok(listed[..count].to_vec())
}
