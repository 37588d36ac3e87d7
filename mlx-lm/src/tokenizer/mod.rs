//! Text to tokens and back.

mod gguf;
mod message;
mod stream;
mod template;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use mlx_rs::{ErrorKind, Result};
use serde_json::Value;

pub use self::message::{Message, Role};
pub(crate) use self::stream::TextStream;
pub use self::template::TemplateOptions;
use crate::error::{ensure, error, in_file};
use crate::files::{self, Object};
use crate::source::{Source, Storage};

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<String>,
    /// The texts of `bos_token`, `eos_token` and the like, which templates use.
    special_tokens: Object,
}

impl Tokenizer {
    /// Reads a folder's `tokenizer.json` and its companions, or a GGUF file's header.
    pub fn load(source: &Source) -> Result<Self> {
        match source.storage() {
            Storage::Folder(folder) => Self::from_folder(folder),
            Storage::Gguf(file) => gguf::read(file.metadata()).map_err(in_file(source.path())),
        }
    }

    /// The tokens of a plain prompt, after the start-of-text token if the model has one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_text(text, true)
    }

    /// The tokens of a conversation, as the model's chat template lays it out.
    pub fn encode_chat(
        &self,
        messages: &[Message],
        options: impl Into<TemplateOptions>,
    ) -> Result<Vec<u32>> {
        // The template writes the start-of-text token itself.
        self.encode_text(&self.render_chat(messages, options)?, false)
    }

    /// The text of a conversation, as the model's chat template lays it out.
    pub fn render_chat(
        &self,
        messages: &[Message],
        options: impl Into<TemplateOptions>,
    ) -> Result<String> {
        let absent = || error!(Unsupported, "this model has no chat template");
        let source = self.template.as_deref().ok_or_else(absent)?;
        template::render(source, messages, &self.special_tokens, &options.into())
    }

    /// Whether the model has a chat template. One that only continues text has none.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The text of `tokens`, leaving out special tokens and ids that have no text.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        guarded(ErrorKind::InvalidArgument, || self.inner.decode(tokens, true))
    }

    /// The id of the token with exactly this text in the vocabulary, such as `<|im_end|>`.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The token that ends a text or a turn.
    pub fn eos_token(&self) -> Option<u32> {
        self.token_id(self.special_tokens.get("eos_token")?.as_str()?)
    }

    fn encode_text(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encode = || self.inner.encode_fast(text, add_special_tokens);
        Ok(guarded(ErrorKind::InvalidArgument, encode)?.get_ids().to_vec())
    }

    fn parse(json: &str) -> Result<tokenizers::Tokenizer> {
        guarded(ErrorKind::InvalidFile, || {
            let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
            // Some files keep these from training, and would silently cut or pad a prompt.
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(tokenizer)
        })
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        ensure!(
            path.exists(),
            NotFound,
            "{} has no tokenizer.json; `save_pretrained` on a transformers tokenizer writes one",
            folder.display()
        );
        let inner = Self::parse(&files::read_text(&path)?).map_err(in_file(&path))?;

        let mut settings = files::read_optional_object(&folder.join("special_tokens_map.json"))?;
        for name in ["chat_template.json", "tokenizer_config.json"] {
            let more = files::read_optional_object(&folder.join(name))?;
            settings.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
        }
        let template = match folder.join("chat_template.jinja") {
            path if path.exists() => Some(files::read_text(&path)?),
            _ => settings.get("chat_template").and_then(default_template).map(str::to_owned),
        };
        let tokens = settings.iter().filter(|(key, _)| key.ends_with("_token"));
        let special_tokens = tokens.filter_map(|(key, token)| {
            let text = token.get("content").unwrap_or(token).as_str()?;
            Some((key.clone(), text.into()))
        });
        Ok(Self { inner, template, special_tokens: special_tokens.collect() })
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("special_tokens", &self.special_tokens)
            .finish_non_exhaustive()
    }
}

/// `chat_template` is one template, or a list of named ones.
fn default_template(value: &Value) -> Option<&str> {
    match value {
        Value::Array(named) => {
            named.iter().find(|one| one["name"] == "default")?["template"].as_str()
        }
        single => single.as_str(),
    }
}

/// The tokenizers crate panics on some damaged files, while loading them or later.
fn guarded<T>(kind: ErrorKind, call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| mlx_rs::Error::new(kind, error).context("tokenizer")),
        Err(_) => Err(error!(InvalidFile, "the tokenizer's parts do not fit together")),
    }
}
