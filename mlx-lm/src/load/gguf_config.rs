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
const GAIN: &str = "rope.scaling.attn_factor";
/// Files often name just one of the tokens that end a turn.
const TURN_ENDS: &[&str] = &["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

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
        if let Some(gain) = stated.get(GAIN).and_then(Value::as_f64).filter(|&gain| gain != 1.0)
            && let Some(factor) = scaling["factor"].as_f64()
            && scaling["rope_type"] == "yarn"
        {
            // llama.cpp multiplies YaRN's own magnitude by this.
            scaling.insert("attention_factor".into(), json!(gain * (1.0 + 0.1 * factor.ln())));
            stated.remove(GAIN);
        }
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
    settings.entry("head_dim").or_insert(json!(null));

    (gguf.adjust)(&mut settings);

    let mut config = parse(&settings)?;
    let number = |key| settings.get(key).and_then(Value::as_i64);
    let share =
        number("num_attention_heads").and_then(|n| i64::from(config.hidden_size).checked_div(n));
    let head_dim = number("head_dim").or(share);
    if let Some((key, _)) = stated.iter().find(|(key, value)| !is_neutral(key, value, head_dim)) {
        return Err(Fields(&stated).unsupported(key));
    }
    if file.get(ROPE_FACTORS).is_some() {
        config.rope_factors = Some(file.read_as(ROPE_FACTORS, Dtype::Float32)?.to_vec()?);
    }
    config.add_eos_tokens(eos_tokens(file));
    Ok(config)
}

/// Whether a setting that is not read leaves the output as it is.
fn is_neutral(key: &str, value: &Value, head_dim: Option<i64>) -> bool {
    match key {
        "vocab_size" | "tensor_data_layout" | "rope.scaling.finetuned" => true,
        // The converter copies this from `attn_factor`, which no library reads.
        "rope.scaling.yarn_attn_factor" => true,
        "rope.dimension_count" | "attention.value_length" => value.as_i64() == head_dim,
        GAIN => *value == 1.0,
        "attention.causal" => *value == true,
        _ => *value == 0,
    }
}

fn eos_tokens(file: &Checkpoint) -> impl Iterator<Item = u32> {
    let get = |key: &str| file.metadata().get(&format!("tokenizer.ggml.{key}"));
    let stated = ["eos_token_id", "eot_token_id", "eom_token_id"].map(|key| get(key)?.as_i64());
    let tokens = get("tokens").and_then(|tokens| tokens.as_list()).unwrap_or_default();
    let known = tokens.iter().zip(0..).filter_map(|(token, id)| {
        token.as_str().is_some_and(|text| TURN_ENDS.contains(&text)).then_some(id)
    });
    stated.into_iter().flatten().filter_map(|id| id.try_into().ok()).chain(known)
}
