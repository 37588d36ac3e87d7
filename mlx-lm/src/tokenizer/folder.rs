//! Reads `tokenizer.json` and the files beside it, as transformers combines them.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use mlx_rs::{ErrorKind, Result};
use serde_json::Value;
use tokenizers::AddedToken;

use super::template::Templates;
use super::{Tokenizer, guarded};
use crate::error::{ensure, error, in_file};
use crate::files::{self, Object};
use crate::source::TOOL_TEMPLATE;

const CONFIG: &str = "tokenizer_config.json";
const DECODER: &str = "added_tokens_decoder";
/// In the order in which transformers gives ids to those that the vocabulary lacks.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(super) fn read(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    ensure!(
        path.exists(),
        NotFound,
        "{} has no tokenizer.json; `save_pretrained` on a transformers tokenizer writes one",
        folder.display()
    );
    let mut inner = Tokenizer::parse(&files::read_text(&path)?).map_err(in_file(&path))?;
    let settings = settings(folder)?;

    let listed = listed_tokens(folder, &settings, &inner)?;
    guarded(ErrorKind::InvalidFile, || inner.add_tokens(listed))?;
    let named = named_tokens(&settings);
    let added = inner.get_added_vocabulary().get_vocab();
    let unlisted = named.values().chain(unnamed_tokens(&settings)).filter_map(|token| {
        let text = content(token).filter(|text| !added.contains_key(*text))?;
        Some(added_token(text, token, true))
    });
    let unlisted: Vec<_> = unlisted.collect();
    guarded(ErrorKind::InvalidFile, || inner.add_tokens(unlisted))?;

    // Some copies of a model do not list this token as an end, and would invent the tool's result.
    let templates = templates(folder, &settings)?;
    let call_end = templates.reply_format().call_end().and_then(|text| inner.token_to_id(text));

    let texts = named.iter().filter_map(|(key, token)| Some((key.clone(), content(token)?.into())));
    Ok(Tokenizer {
        inner,
        templates,
        special_tokens: texts.collect(),
        turn_ends: call_end.into_iter().collect(),
        vocabulary: Default::default(),
    })
}

fn settings(folder: &Path) -> Result<Object> {
    let read = |name| files::read_optional_object(&folder.join(name));
    let (config, map) = (read(CONFIG)?, read("special_tokens_map.json")?);
    // The map is the older file, and wins only in a folder of its own age.
    let (weaker, stronger) =
        if config.contains_key(DECODER) { (map, config) } else { (config, map) };
    let all = [read("chat_template.json")?, weaker, stronger].into_iter().flatten();
    Ok(all.filter(|(_, value)| !value.is_null()).collect())
}

fn templates(folder: &Path, settings: &Object) -> Result<Templates> {
    let read = |file: &str, name: &str| {
        let path = folder.join(file);
        if path.exists() {
            return files::read_text(&path).map(Some);
        }
        // The setting is one template, or a list of named ones.
        let source = match settings.get("chat_template") {
            Some(Value::Array(named)) => {
                named.iter().find(|one| one["name"] == name).map(|one| &one["template"])
            }
            single => single.filter(|_| name == "default"),
        };
        Ok(source.and_then(Value::as_str).map(str::to_owned))
    };
    Ok(Templates {
        default: read("chat_template.jinja", "default")?,
        tool_use: read(TOOL_TEMPLATE, "tool_use")?,
    })
}

/// The tokens that the settings list by id, in order. `tokenizer.json` may lack some of them.
fn listed_tokens(
    folder: &Path,
    settings: &Object,
    tokenizer: &tokenizers::Tokenizer,
) -> Result<Vec<AddedToken>> {
    let mut tokens = BTreeMap::new();
    if let Some(listed) = settings.get(DECODER).and_then(Value::as_object) {
        for (id, token) in listed {
            let (Ok(number), Some(text)) = (id.parse::<u64>(), content(token)) else {
                let error = error!(InvalidFile, "{DECODER} needs an id and a content at {id:?}");
                return Err(in_file(&folder.join(CONFIG))(error));
            };
            tokens.insert(number, added_token(text, token, token["special"] == true));
        }
        return Ok(tokens.into_values().collect());
    }
    let (path, named) = (folder.join("added_tokens.json"), named_tokens(settings));
    let special: HashSet<_> =
        named.values().chain(unnamed_tokens(settings)).filter_map(content).collect();
    for (text, id) in files::read_optional_object(&path)? {
        let id = id.as_u64().ok_or_else(|| error!(InvalidFile, "the id of {text:?} is {id}"));
        let id = id.map_err(in_file(&path))?;
        if !tokenizer.get_added_vocabulary().get_vocab().contains_key(&text) {
            tokens.insert(id, AddedToken::from(&text, special.contains(&*text)));
        }
    }
    Ok(tokens.into_values().collect())
}

/// The special tokens that templates know by name, such as `eos_token`.
fn named_tokens(settings: &Object) -> Object {
    let usual = NAMED_TOKENS.iter().filter_map(|name| settings.get_key_value(*name));
    let others = settings.iter().filter(|(key, _)| key.ends_with("_token"));
    let extra = settings.get("extra_special_tokens").and_then(Value::as_object);
    let all = usual.chain(others).chain(extra.into_iter().flatten());
    all.map(|(key, token)| (key.clone(), token.clone())).collect()
}

fn unnamed_tokens(settings: &Object) -> impl Iterator<Item = &Value> {
    let keys = ["extra_special_tokens", "additional_special_tokens"];
    keys.into_iter().filter_map(|key| settings.get(key)?.as_array()).flatten()
}

/// A token is written as its text, or as an object with its text and its flags.
fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

fn added_token(text: &str, flags: &Value, is_special: bool) -> AddedToken {
    AddedToken::from(text, is_special)
        .single_word(flags["single_word"] == true)
        .lstrip(flags["lstrip"] == true)
        .rstrip(flags["rstrip"] == true)
        .normalized(flags["normalized"].as_bool().unwrap_or(!is_special))
}
