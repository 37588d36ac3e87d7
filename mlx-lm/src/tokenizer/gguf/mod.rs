//! Reads a GGUF vocabulary by restating it as a `tokenizer.json`.

mod pre_tokenizers;
mod turn_ends;

use std::collections::HashMap;

use mlx_rs::Result;
use mlx_rs::io::{Metadata, Value as Entry};
use serde_json::{Value, json};

use self::pre_tokenizers::{PreTokenizer, bytes};
pub(crate) use self::turn_ends::turn_ends;
use self::turn_ends::{CONTROL, TURN_ENDS};
use super::Tokenizer;
use super::template::Templates;
use crate::error::{ensure, error};
use crate::fields::missing;
use crate::files::Object;

// The numbers in `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const USER_DEFINED: i64 = 4;

/// How SentencePiece writes a space.
const SPACE: &str = "\u{2581}";

struct Vocabulary<'a> {
    metadata: &'a Metadata,
    tokens: Vec<&'a str>,
    kinds: Vec<i64>,
    ids: HashMap<&'a str, usize>,
}

pub(super) fn read(metadata: &Metadata) -> Result<Tokenizer> {
    let (mut vocabulary, turn_ends) = (Vocabulary::new(metadata)?, turn_ends(metadata));
    // Some converters leave these as ordinary tokens, which a template's text would not become.
    for &id in &turn_ends {
        if vocabulary.tokens.get(id as usize).is_some_and(|text| TURN_ENDS.contains(text)) {
            vocabulary.kinds[id as usize] = CONTROL;
        }
    }
    let (mut json, adds_bos) = match vocabulary.get("model").and_then(Entry::as_str) {
        Some("gpt2") => vocabulary.byte_level()?,
        Some("llama") => (vocabulary.sentence_pieces()?, true),
        Some(other) => return Err(error!(Unsupported, "the {other:?} tokenizer is not supported")),
        None => return Err(missing("tokenizer.ggml.model")),
    };
    json["model"]["type"] = json!("BPE");
    json["model"]["vocab"] = json!(vocabulary.ids);
    json["added_tokens"] = vocabulary.added_tokens();
    let marker = |name, default| {
        vocabulary.special(name).filter(|_| vocabulary.flag(&format!("add_{name}_token"), default))
    };
    json["post_processor"] = vocabulary.surround(marker("bos", adds_bos), marker("eos", false));

    let names = [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")];
    let special_tokens = names.into_iter().filter_map(|(name, variable)| {
        Some((format!("{variable}_token"), vocabulary.special(name)?.into()))
    });
    let template = |key| metadata.get(key).and_then(Entry::as_str).map(str::to_owned);
    Ok(Tokenizer {
        inner: Tokenizer::parse(&json.to_string())?,
        templates: Templates {
            default: template("tokenizer.chat_template"),
            tool_use: template("tokenizer.chat_template.tool_use"),
        },
        turn_ends,
        vocabulary: Default::default(),
        special_tokens: special_tokens.collect(),
    })
}

impl<'a> Vocabulary<'a> {
    fn new(metadata: &'a Metadata) -> Result<Self> {
        let mut this = Self { metadata, tokens: vec![], kinds: vec![], ids: HashMap::new() };
        this.tokens = this.list("tokens", Entry::as_str)?;
        this.kinds = this.for_each_token("token_type", Entry::as_i64)?;
        this.ids = this.tokens.iter().copied().zip(0..).collect();
        Ok(this)
    }

    fn get(&self, key: &str) -> Option<&'a Entry> {
        self.metadata.get(&format!("tokenizer.ggml.{key}"))
    }

    fn flag(&self, key: &str, default: bool) -> bool {
        self.get(key).and_then(Entry::as_bool).unwrap_or(default)
    }

    fn list<T>(&self, key: &str, read: fn(&'a Entry) -> Option<T>) -> Result<Vec<T>> {
        let entries = self.get(key).and_then(Entry::as_list);
        (entries.and_then(|entries| entries.iter().map(read).collect())).ok_or_else(|| {
            error!(InvalidFile, "tokenizer.ggml.{key} is missing or of another type")
        })
    }

    fn for_each_token<T>(&self, key: &str, read: fn(&'a Entry) -> Option<T>) -> Result<Vec<T>> {
        let list = self.list(key, read)?;
        let (found, count) = (list.len(), self.tokens.len());
        ensure!(
            found == count,
            InvalidFile,
            "tokenizer.ggml.{key} covers {found} of {count} tokens"
        );
        Ok(list)
    }

    fn special(&self, name: &str) -> Option<&'a str> {
        let id = self.get(&format!("{name}_token_id"))?.as_i64()?;
        self.tokens.get(usize::try_from(id).ok()?).copied()
    }

    /// The tokens that are matched whole before the text is split.
    fn added_tokens(&self) -> Value {
        let tokens = self.tokens.iter().zip(&self.kinds).enumerate();
        let added = tokens.filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        let describe = |(id, (token, &kind))| {
            json!({
                "id": id, "content": token, "special": kind != USER_DEFINED,
                "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
            })
        };
        added.map(describe).collect()
    }

    fn surround(&self, before: Option<&str>, after: Option<&str>) -> Value {
        let marker = |token| json!({ "SpecialToken": { "id": token, "type_id": 0 } });
        let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
        let parts: Value =
            before.map(marker).into_iter().chain([text]).chain(after.map(marker)).collect();
        let describe = |token: &str| {
            (token.to_owned(), json!({ "id": token, "ids": [self.ids[token]], "tokens": [token] }))
        };
        let tokens: Object = before.into_iter().chain(after).map(describe).collect();
        json!({ "type": "TemplateProcessing", "single": parts, "pair": parts, "special_tokens": tokens })
    }

    /// The tokenizer, and whether its family starts a text with a token.
    fn byte_level(&self) -> Result<(Value, bool)> {
        let name = self.get("pre").and_then(Entry::as_str);
        let rule = PreTokenizer::named(name.ok_or_else(|| missing("tokenizer.ggml.pre"))?)?;
        let merges = self.list("merges", Entry::as_str)?;
        let tokenizer = json!({
            "normalizer": rule.normalizer,
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": rule.steps },
            "decoder": bytes(true),
            "model": { "merges": merges, "ignore_merges": rule.ignore_merges },
        });
        Ok((tokenizer, rule.adds_bos))
    }

    fn sentence_pieces(&self) -> Result<Value> {
        let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut decoders =
            vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if self.flag("add_space_prefix", true) {
            normalizers.push(json!({ "type": "Prepend", "prepend": SPACE }));
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        Ok(json!({
            "normalizer": { "type": "Sequence", "normalizers": normalizers },
            "decoder": { "type": "Sequence", "decoders": decoders },
            "model": {
                "merges": self.merges_by_score()?, "unk_token": self.special("unknown"),
                "byte_fallback": true, "fuse_unk": true,
            },
        }))
    }

    /// SentencePiece joins whichever neighbours make the token with the highest score.
    fn merges_by_score(&self) -> Result<Vec<(&'a str, &'a str)>> {
        const MAX_TOKEN_BYTES: usize = 1024;
        let scores = self.for_each_token("scores", Entry::as_f64)?;
        let mut order: Vec<_> = (0..scores.len()).filter(|&id| self.kinds[id] == NORMAL).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let tokens = order.into_iter().map(|id| self.tokens[id]);
        let is_short = tokens.clone().all(|token| token.len() <= MAX_TOKEN_BYTES);
        ensure!(is_short, InvalidFile, "a token is longer than {MAX_TOKEN_BYTES} bytes");
        let splits =
            tokens.flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
        Ok(splits.filter(|(a, b)| self.ids.contains_key(a) && self.ids.contains_key(b)).collect())
    }
}
