//! Gemma 3: four norms in a block, and sliding layers that have a RoPE of their own.

use mlx_rs::Result;
use serde_json::{Value, json};

use super::{Built, Family, Gguf};
use crate::config::{Config, RopeConfig};
use crate::files::Object;
use crate::layers::{DenseBlock, Settings, Transformer};

/// The larger models' files state only what differs from these.
const DEFAULTS: &str = r#"{
    "max_position_embeddings": 131072, "vocab_size": 262208, "hidden_size": 2304,
    "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "tie_word_embeddings": true, "rope_theta": 1e6,
    "hidden_activation": "gelu_pytorch_tanh"
}"#;

pub(super) const FAMILY: Family = Family {
    prefers_stored_head: true,
    gguf: Some(GGUF),
    ..Family::new(&["gemma3_text", "gemma3"], DEFAULTS, build)
};

const GGUF: Gguf = Gguf {
    settings: &[
        ("attention.sliding_window", "sliding_window"),
        ("attention.sliding_window_pattern", "sliding_window_pattern"),
        ("rope.freq_base_swa", "rope_local_base_freq"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ],
    adjust: infer_as_llama_cpp,
    layers: &[
        ("post_attention_norm", "post_attention_layernorm"),
        ("ffn_norm", "pre_feedforward_layernorm"),
        ("post_ffw_norm", "post_feedforward_layernorm"),
    ],
    // The converter adds the one that the norms lack.
    restore: |_, name, x| if name.ends_with("norm.weight") { x - 1.0 } else { Ok(x) },
    overflows_f16: true,
    ..Gguf::new("gemma3")
};

/// llama.cpp knows the 27B model by its depth.
const LAYERS_OF_27B: i64 = 62;

fn infer_as_llama_cpp(settings: &mut Object) {
    // No file states the scalar. It is the size of a head, except in the 27B model.
    let number = |key| settings.get(key)?.as_i64();
    let share = || number("hidden_size")?.checked_div(number("num_attention_heads")?);
    let scalar = share().filter(|_| number("num_hidden_layers") == Some(LAYERS_OF_27B));
    settings.insert("query_pre_attn_scalar".into(), json!(scalar));

    for key in ["sliding_window", "final_logit_softcapping"] {
        if settings.get(key).is_none_or(|value| *value == 0.0) {
            settings.insert(key.into(), Value::Null);
        }
    }
}

fn build(config: &Config) -> Result<Built> {
    let (mut settings, fields) = (Settings::read(config, &[])?, config.fields());
    settings.has_head_norms = true;
    let period = fields.integer("sliding_window_pattern", 1, i32::MAX)?.unwrap_or(6);
    settings.slide(fields, Settings::stated_window(fields)?, |layer| (layer + 1) % period != 0)?;
    let base = fields.positive("rope_local_base_freq")?.unwrap_or(1e4);
    let own = RopeConfig::parameters(fields, "sliding_attention")?;
    settings.sliding_rope = RopeConfig::parse(config, base, &[own], settings.head_dim, &[])?;

    let mut built = gemma(config, &mut settings)?;
    let first_full = settings.slides.iter().position(|slides| !slides);
    built.for_mlx_lm.extend([
        ("sliding_window_pattern".into(), json!(first_full.unwrap_or(config.layer_count()) + 1)),
        ("rope_local_base_freq".into(), json!(settings.sliding_rope.base)),
    ]);
    Ok(built)
}

/// What Gemma 2 and 3 share.
pub(super) fn gemma(config: &Config, settings: &mut Settings) -> Result<Built> {
    (settings.has_zero_centered_norms, settings.has_sandwich_norms) = (true, true);
    let norm = settings.norm(config.hidden_size)?;
    let mut model = Transformer::new(config, norm, |layer| DenseBlock::new(settings, layer))?;
    model.embedding_scale = Some(f64::from(config.hidden_size).sqrt());
    let mut built = Built::new(model, settings);
    built.for_mlx_lm.extend([
        ("sliding_window".into(), json!(settings.window.unwrap_or(settings.context_length))),
        ("query_pre_attn_scalar".into(), json!(settings.query_pre_attn_scalar)),
    ]);
    Ok(built)
}
