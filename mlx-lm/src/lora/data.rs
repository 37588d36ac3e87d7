//! Training examples.

use std::path::Path;

use mlx_rs::{Array, Result};
use serde::Deserialize;

use crate::error::{ensure, error, in_file};
use crate::fields::Fields;
use crate::files;
use crate::tokenizer::{Message, Role, TemplateOptions, Tokenizer};

/// Tokenized examples, from JSON Lines in any mix of three forms.
///
/// | Line | What is learned |
/// |---|---|
/// | `{"messages": [{"role": "user", "content": ..}, ..]}` | the last message, the assistant's |
/// | `{"prompt": .., "completion": ..}` | the completion, as a reply if there is a chat template |
/// | `{"text": ..}` | all of it, and the end of the text |
#[derive(Clone, Debug)]
pub struct Dataset {
    pub(super) examples: Vec<Example>,
}

#[derive(Clone, Debug)]
pub(super) struct Example {
    pub line: usize,
    pub tokens: Vec<u32>,
    /// The index of the first token to predict.
    first_target: usize,
}

impl Dataset {
    /// Reads a file of JSON Lines.
    pub fn load(path: impl AsRef<Path>, tokenizer: &Tokenizer) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(&files::read_text(path)?, tokenizer).map_err(in_file(path))
    }

    /// Parses JSON Lines. Blank lines are skipped, and an error names its line.
    pub fn parse(lines: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let examples = lines.lines().zip(1..).filter(|(text, _)| !text.trim().is_empty());
        let examples = examples.map(|(text, line)| {
            Example::parse(text, line, tokenizer)
                .map_err(|error| error.context(format_args!("line {line}")))
        });
        let examples: Vec<_> = examples.collect::<Result<_>>()?;
        ensure!(!examples.is_empty(), InvalidFile, "there are no examples");
        Ok(Self { examples })
    }

    /// The number of examples, which is at least one.
    pub fn example_count(&self) -> usize {
        self.examples.len()
    }

    pub(super) fn batch(&self, indices: &[u32]) -> Result<Batch> {
        let examples = || indices.iter().map(|&index| &self.examples[index as usize]);
        let width = examples().map(|example| example.tokens.len() - 1).max().unwrap_or(0);
        let (mut inputs, mut places, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for Example { tokens, first_target, .. } in examples() {
            let (start, read) = (inputs.len(), tokens.len() - 1);
            places.extend((start + first_target - 1..start + read).map(|place| place as u64));
            targets.extend_from_slice(&tokens[*first_target..]);
            inputs.extend_from_slice(&tokens[..read]);
            inputs.resize(start + width, 0);
        }
        Ok(Batch {
            inputs: Array::from_slice(&inputs, [indices.len(), width])?,
            places: Array::from_slice(&places, places.len())?,
            targets: Array::from_slice(&targets, targets.len())?,
        })
    }
}

pub(super) struct Batch {
    /// `[rows, width]`, filled out on the right, where no real token can see the filler.
    pub inputs: Array,
    /// The indices into the flattened `inputs` after which `targets` are to be predicted.
    pub places: Array,
    pub targets: Array,
}

impl Example {
    fn parse(text: &str, line: usize, tokenizer: &Tokenizer) -> Result<Self> {
        let object =
            files::parse_object(text).map_err(|error| error.context("each line is one example"))?;
        let fields = Fields(&object);
        let whole = |text: &str| {
            let mut tokens = tokenizer.encode(text)?;
            tokens.extend(tokenizer.eos_token().filter(|eos| tokens.last() != Some(eos)));
            Ok::<_, mlx_rs::Error>(tokens)
        };
        let pair = fields.text("prompt")?.zip(fields.text("completion")?);
        let (given, tokens) = match (fields.get("messages"), pair, fields.text("text")?) {
            (Some(_), ..) if fields.get("tools").is_some() => {
                return Err(fields.unsupported("tools"));
            }
            (Some(messages), ..) => {
                let messages = Vec::<Message>::deserialize(messages);
                reply(
                    &messages.map_err(|cause| error!(InvalidFile, "\"messages\": {cause}"))?,
                    tokenizer,
                )?
            }
            (_, Some((prompt, completion)), _) if tokenizer.has_chat_template() => {
                reply(&[Message::user(prompt), Message::assistant(completion)], tokenizer)?
            }
            (_, Some((prompt, completion)), _) => {
                (tokenizer.encode(prompt)?, whole(&format!("{prompt}{completion}"))?)
            }
            (.., Some(text)) => (Vec::new(), whole(text)?),
            _ => {
                let forms = r#""messages", "text", or "prompt" and "completion""#;
                return Err(error!(InvalidFile, "an example needs {forms}"));
            }
        };
        // A token can span the end of the prompt.
        let first_target = given.iter().zip(&tokens).take_while(|(a, b)| a == b).count().max(1);
        ensure!(first_target < tokens.len(), InvalidFile, "the example has nothing to predict");
        Ok(Self { line, tokens, first_target })
    }
}

/// The tokens of a conversation without its last message, and with it.
fn reply(messages: &[Message], tokenizer: &Tokenizer) -> Result<(Vec<u32>, Vec<u32>)> {
    match messages {
        [before @ .., last] if last.role() == Role::Assistant && !before.is_empty() => {
            let finished = TemplateOptions::new().generation_prompt(false);
            Ok((tokenizer.encode_chat(before, ())?, tokenizer.encode_chat(messages, finished)?))
        }
        _ => Err(error!(InvalidFile, "\"messages\" must end with a reply from the assistant")),
    }
}
