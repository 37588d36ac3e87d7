//! Text to tokens and back.

mod folder;
mod gguf;
mod message;
mod stream;
mod template;
mod vocabulary;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx_rs::{ErrorKind, Result};

pub(crate) use self::gguf::turn_ends;
pub use self::message::{Message, Role};
pub(crate) use self::stream::TextStream;
pub use self::template::TemplateOptions;
use self::template::Templates;
use self::vocabulary::Vocabulary;
use crate::error::{error, in_file};
use crate::files::Object;
use crate::reply::ReplyFormat;
use crate::source::{Source, Storage};

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    templates: Templates,
    /// The texts of `bos_token`, `eos_token` and the like, which templates use.
    special_tokens: Object,
    /// The tokens that end a turn, besides `eos_token`.
    turn_ends: Vec<u32>,
    vocabulary: Vocabulary,
}

impl Tokenizer {
    /// Reads a folder's `tokenizer.json` and its companions, or a GGUF file's header.
    pub fn load(source: &Source) -> Result<Self> {
        match source.storage() {
            Storage::Folder(folder) => folder::read(folder),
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
        self.templates.render(messages, &self.special_tokens, &options.into())
    }

    /// Whether the model has a chat template. One that only continues text has none.
    pub fn has_chat_template(&self) -> bool {
        self.templates.default.is_some()
    }

    /// How the model marks its reasoning and its tool calls, going by its chat template.
    pub fn reply_format(&self) -> ReplyFormat {
        self.templates.reply_format()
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

    /// Every token that ends generation.
    pub(crate) fn end_tokens(&self) -> impl Iterator<Item = u32> {
        self.eos_token().into_iter().chain(self.turn_ends.iter().copied())
    }

    /// The text of a token that [`decode`](Self::decode) leaves out.
    fn special_text(&self, token: u32) -> Option<String> {
        let added = self.inner.get_added_vocabulary();
        self.inner.id_to_token(token).filter(|text| added.is_special_token(text))
    }

    pub(crate) fn encode_text(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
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
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("special_tokens", &self.special_tokens)
            .finish_non_exhaustive()
    }
}

/// The tokenizers crate panics on some damaged files, while loading them or later.
fn guarded<T>(kind: ErrorKind, call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| mlx_rs::Error::new(kind, error).context("tokenizer")),
        Err(_) => Err(error!(InvalidFile, "the tokenizer's parts do not fit together")),
    }
}
