//! Reads a GGUF header by restating it as a `config.json`.

use mlx_rs::io::Checkpoint;
use mlx_rs::{Dtype, Result};
use serde_json::{Value, json};

use super::gguf::{EMBEDDING, HEAD, ROPE_FACTORS};
use crate::config::Config;
use crate::error::error;
use crate::fields::{Fields, missing};
use crate::files::Object;
use crate::models::FAMILIES;
use crate::tokenizer::turn_ends;

/// GGUF's keys below the architecture's name, and those of `config.json`.
const SETTINGS: &[(&str, &str)] = &[
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("rope.freq_base", "rope_theta"),
];
const SCALING: &[(&str, &str)] = &[
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
];
/// llama.cpp multiplies every layer's queries and keys by this, on top of YaRN's own magnitude.
const GAIN: &str = "rope.scaling.attn_factor";
const SCALAR: &str = "query_pre_attn_scalar";

/// `parse` reads a `config.json`.
pub(super) fn read(file: &Checkpoint, parse: impl Fn(&Object) -> Result<Config>) -> Result<Config> {
    let metadata = file.metadata();
    let name = metadata.get("general.architecture").and_then(|name| name.as_str());
    let name = name.ok_or_else(|| missing("general.architecture"))?;
    let stored = || FAMILIES.iter().filter_map(|(_, family)| Some((family, family.gguf.as_ref()?)));
    let (family, gguf) = stored().find(|(_, gguf)| gguf.architecture == name).ok_or_else(|| {
        let known = Vec::from_iter(stored().map(|(_, gguf)| gguf.architecture)).join(", ");
        error!(Unsupported, "the GGUF architecture {name:?} is not one of {known}")
    })?;

    let prefix = format!("{name}.");
    let own = metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, value)));
    let mut stated: Object = own.map(|(key, value)| (key.to_owned(), json!(value))).collect();
    let mut take = |keys: &[(&str, &str)]| -> Object {
        keys.iter().filter_map(|&(from, to)| Some((to.to_owned(), stated.remove(from)?))).collect()
    };
    let (mut settings, mut scaling) = (take(SETTINGS), take(SCALING));
    settings.extend(take(gguf.settings));
    if !scaling.is_empty() && scaling.entry("rope_type").or_insert(json!("linear")) != "none" {
        scaling.entry("factor").or_insert(json!(1));
        settings.insert("rope_scaling".into(), scaling.into());
    }
    let embedding = file.get(EMBEDDING).ok_or_else(|| missing(EMBEDDING))?;
    settings.extend([
        ("model_type".into(), json!(family.model_types[0])),
        ("vocab_size".into(), json!(embedding.shape().first())),
        ("tie_word_embeddings".into(), json!(file.get(HEAD).is_none())),
        ("attention_bias".into(), json!(file.get("blk.0.attn_output.bias").is_some())),
        ("mlp_bias".into(), json!(file.get("blk.0.ffn_up.bias").is_some())),
    ]);
    // Where these are missing, llama.cpp has the same defaults for every family.
    settings.entry("head_dim").or_insert(json!(null));
    settings.entry("num_key_value_heads").or_insert(json!(null));
    settings.entry("rope_theta").or_insert(json!(1e4));
    (gguf.adjust)(&mut settings);

    let number = |key| settings.get(key).and_then(Value::as_i64);
    let share = || number("hidden_size")?.checked_div(number("num_attention_heads")?);
    let head_dim = number("head_dim").or_else(share);
    if let Some(gain) = Fields(&stated).positive(GAIN)?
        && let Some(scalar) = number(SCALAR).or(head_dim)
    {
        // A score grows by the gain's square, and is divided by the scalar's root.
        settings.insert(SCALAR.into(), json!(scalar as f64 / gain.powi(4)));
    }

    let mut config = parse(&settings)?;
    if let Some((key, _)) = stated.iter().find(|(key, value)| !is_supported(key, value, head_dim)) {
        return Err(Fields(&stated).unsupported(key));
    }
    if file.get(ROPE_FACTORS).is_some() {
        config.rope_factors = Some(file.read_as(ROPE_FACTORS, Dtype::Float32)?.to_vec()?);
    }
    config.add_eos_tokens(turn_ends(metadata));
    Ok(config)
}

/// Whether a setting that has no key in `config.json` is one that we can serve.
fn is_supported(key: &str, value: &Value, head_dim: Option<i64>) -> bool {
    match key {
        GAIN | "vocab_size" | "tensor_data_layout" | "rope.scaling.finetuned" => true,
        // The converter writes this, but llama.cpp reads it only for other families.
        "rope.scaling.yarn_attn_factor" => true,
        "rope.dimension_count" | "attention.value_length" => value.as_i64() == head_dim,
        "rope.scaling.yarn_beta_fast" => *value == 32.0,
        "rope.scaling.yarn_beta_slow" => *value == 1.0,
        "attention.causal" => *value == true,
        _ => *value == 0,
    }
}
