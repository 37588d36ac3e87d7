//! A conversation that keeps its cache from turn to turn.

use std::iter::FusedIterator;

use mlx_rs::Result;

use crate::cache::Cache;
use crate::generate::{GenerateOptions, Summary, Text};
use crate::model::Model;
use crate::tokenizer::{Message, TemplateOptions, Tokenizer};

/// A conversation. Each turn reads only the tokens that the earlier turns did not.
#[derive(Clone, Debug)]
pub struct Chat<'a> {
    model: &'a Model,
    tokenizer: &'a Tokenizer,
    template: TemplateOptions,
    messages: Vec<Message>,
    cache: Cache,
}

impl<'a> Chat<'a> {
    /// A conversation with no messages.
    pub fn new(model: &'a Model, tokenizer: &'a Tokenizer) -> Self {
        let (template, cache) = (TemplateOptions::new(), model.new_cache());
        Self { model, tokenizer, template, messages: Vec::new(), cache }
    }

    /// Renders the chat template with these options.
    #[must_use]
    pub fn with_template_options(self, template: TemplateOptions) -> Self {
        Self { template, ..self }
    }

    /// The messages so far.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The messages, to add a system message or to edit. The cache follows any change.
    pub fn messages_mut(&mut self) -> &mut Vec<Message> {
        &mut self.messages
    }

    /// Adds a message from the user, and streams the reply. If it returns an error, the
    /// conversation is unchanged.
    pub fn send(
        &mut self,
        text: impl Into<String>,
        options: impl Into<GenerateOptions>,
    ) -> Result<Reply<'_>> {
        let mut messages = self.messages.clone();
        messages.push(Message::user(text));
        let prompt = self.tokenizer.encode_chat(&messages, self.template.clone())?;
        let tokens = self.model.generate_cached(&prompt, &mut self.cache, options)?;
        let last = messages.len();
        messages.push(Message::assistant(""));
        self.messages = messages;
        Ok(Reply {
            text: tokens.separate_text(self.tokenizer),
            kept: self.messages[last].content_mut(),
        })
    }
}

/// The pieces of a reply. The conversation keeps those that were taken, even if it is dropped early.
#[derive(Debug)]
#[must_use = "nothing is generated until the iterator advances"]
pub struct Reply<'a> {
    text: Text<'a>,
    kept: &'a mut String,
}

impl Reply<'_> {
    /// What has been done so far.
    pub fn summary(&self) -> &Summary {
        self.text.summary()
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let piece = self.text.next()?;
        // A template writes the special tokens itself, and some refuse a message that has them.
        Some(piece.inspect(|_| self.kept.push_str(&self.text.plain_text()[self.kept.len()..])))
    }
}

impl FusedIterator for Reply<'_> {}
