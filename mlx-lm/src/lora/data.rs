//! Files of training examples.

use std::path::Path;
use std::sync::Arc;

use mlx_rs::Result;
use ring::digest::{Context, SHA256};

use super::example::{self, Sequence};
use crate::error::{ensure, error, in_file};
use crate::fields::Fields;
use crate::files::{self, Object};
use crate::model::Model;
use crate::tokenizer::Tokenizer;

/// Tokenized examples, from JSON Lines in any mix of three forms.
///
/// | Line | What is learned |
/// |---|---|
/// | `{"messages": [{"role": "user", "content": ..}, ..]}` | the last message, the assistant's |
/// | `{"prompt": .., "completion": ..}` | the completion, as a reply if there is a chat template |
/// | `{"text": ..}` | all of it, and the end of the text |
///
/// The chat template gets a line's `tools`, and every field of its messages. A reply with
/// `"weight": 1` is learned wherever it stands, and one with `"weight": 0` is not.
#[derive(Clone, Debug)]
pub struct Dataset {
    pub(super) examples: Arc<[Example]>,
    /// Of the lines and the options. The tokens would not do, since a template may write the date.
    pub(super) digest: String,
}

#[derive(Debug)]
pub(super) struct Example {
    line: usize,
    pub sequences: Vec<Sequence>,
}

/// Options of [`Dataset::load_with`] and [`Dataset::parse_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DataOptions {
    all_turns: bool,
}

impl DataOptions {
    /// The defaults, for which `()` also stands.
    pub fn new() -> Self {
        Self::default()
    }

    /// Learns every reply of the assistant that has no `weight`. By default only the last is.
    pub fn all_turns(mut self, all_turns: bool) -> Self {
        self.all_turns = all_turns;
        self
    }
}

impl From<()> for DataOptions {
    fn from((): ()) -> Self {
        Self::new()
    }
}

impl Dataset {
    /// Reads a file of JSON Lines, or the `train.jsonl` in a folder.
    pub fn load(path: impl AsRef<Path>, tokenizer: &Tokenizer) -> Result<Self> {
        Self::load_with(path, tokenizer, ())
    }

    /// [`load`](Self::load), with options.
    pub fn load_with(
        path: impl AsRef<Path>,
        tokenizer: &Tokenizer,
        options: impl Into<DataOptions>,
    ) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() { path.join("train.jsonl") } else { path.to_owned() };
        Self::parse_with(&files::read_text(&path)?, tokenizer, options).map_err(in_file(&path))
    }

    /// Parses JSON Lines. Blank lines are skipped, and an error names its line.
    pub fn parse(lines: &str, tokenizer: &Tokenizer) -> Result<Self> {
        Self::parse_with(lines, tokenizer, ())
    }

    /// [`parse`](Self::parse), with options.
    pub fn parse_with(
        lines: &str,
        tokenizer: &Tokenizer,
        options: impl Into<DataOptions>,
    ) -> Result<Self> {
        let DataOptions { all_turns } = options.into();
        let mut digest = Context::new(&SHA256);
        digest.update(&[all_turns.into()]);
        let mut read = |text: &str| {
            digest.update(text.as_bytes());
            example::sequences(Fields(&parse_line(text)?), tokenizer, all_turns)
        };
        let mut examples = Vec::new();
        for (text, line) in lines.lines().flat_map(|text| text.split('\r')).zip(1..) {
            // Joining files leaves their byte-order marks at the starts of lines.
            let text = text.trim_start_matches('\u{feff}').trim();
            if !text.is_empty() {
                let sequences =
                    read(text).map_err(|error| error.context(format_args!("line {line}")))?;
                examples.push(Example { line, sequences });
            }
        }
        ensure!(!examples.is_empty(), InvalidFile, "there are no examples");
        let digest = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self { examples: examples.into(), digest })
    }

    /// The number of examples, which is at least one.
    pub fn example_count(&self) -> usize {
        self.examples.len()
    }

    /// Fails unless `model` can read every example. `name` is what an error calls one.
    pub(super) fn check_fit(&self, model: &Model, name: &str) -> Result<()> {
        for Example { line, sequences } in self.examples.iter() {
            for Sequence { tokens, .. } in sequences {
                let checked =
                    model.check_length(tokens.len()).and_then(|()| model.check_ids(tokens));
                checked
                    .map_err(|error| error.context(format_args!("the {name} on line {line}")))?;
            }
        }
        Ok(())
    }
}

fn parse_line(text: &str) -> Result<Object> {
    let hint = "each line is one example";
    ensure!(
        !text.starts_with('['),
        InvalidFile,
        "{hint}: not a JSON object, but a list; write each of its items on a line of its own"
    );
    serde_json::from_str(text).map_err(|cause| {
        // The parser sees one line, so its number for it would contradict ours.
        let cause = cause.to_string().replace(" at line 1 column ", " at column ");
        error!(InvalidFile, "{hint}: not a JSON object: {cause}")
    })
}
