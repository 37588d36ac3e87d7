//! Turns one line of data into tokens, and marks those to learn.

use std::ops::Range;

use mlx_rs::Result;
use serde::Deserialize;

use crate::error::{ensure, error};
use crate::fields::Fields;
use crate::tokenizer::{Message, Role, TemplateOptions, Tokenizer};

/// The conversation up to each learned reply is rendered anew, which takes quadratic time.
const MAX_REPLIES: usize = 1024;

/// One row of a batch.
#[derive(Debug)]
pub(super) struct Sequence {
    pub tokens: Vec<u32>,
    /// The tokens to predict, in order. The first token is never among them.
    pub targets: Vec<Range<usize>>,
}

impl Sequence {
    /// `tokens`, of which all that follow `given` are learned.
    fn after(given: &[u32], tokens: Vec<u32>) -> Result<Self> {
        // A token can span the end of the prompt.
        let first = given.iter().zip(&tokens).take_while(|(a, b)| a == b).count().max(1);
        ensure!(first < tokens.len(), InvalidFile, "the example has nothing to predict");
        let target = first..tokens.len();
        Ok(Self { tokens, targets: vec![target] })
    }

    pub fn target_count(&self) -> usize {
        self.targets.iter().map(Range::len).sum()
    }
}

pub(super) fn sequences(
    line: Fields,
    tokenizer: &Tokenizer,
    all_turns: bool,
) -> Result<Vec<Sequence>> {
    let whole = |text: &str| {
        let mut tokens = tokenizer.encode(text)?;
        tokens.extend(tokenizer.eos_token().filter(|eos| tokens.last() != Some(eos)));
        Ok::<_, mlx_rs::Error>(tokens)
    };
    let chat = |messages: &[Message]| {
        conversation(messages, &replies(messages, all_turns)?, template_options(line)?, tokenizer)
    };
    let pair = line.text("prompt")?.zip(line.text("completion")?);
    match (line.get("messages"), pair, line.text("text")?) {
        (Some(messages), ..) => chat(
            &Vec::<Message>::deserialize(messages)
                .map_err(|cause| error!(InvalidFile, "\"messages\": {cause}"))?,
        ),
        (_, Some((prompt, completion)), _) if tokenizer.has_chat_template() => {
            chat(&[Message::user(prompt), Message::assistant(completion)])
        }
        (_, Some((prompt, completion)), _) => {
            let tokens = whole(&format!("{prompt}{completion}"))?;
            Ok(vec![Sequence::after(&tokenizer.encode(prompt)?, tokens)?])
        }
        (.., Some(text)) => Ok(vec![Sequence::after(&[], whole(text)?)?]),
        _ => {
            let forms = r#""messages", "text", or "prompt" and "completion""#;
            Err(error!(InvalidFile, "an example needs {forms}"))
        }
    }
}

fn template_options(line: Fields) -> Result<TemplateOptions> {
    let Some(tools) = line.get("tools") else { return Ok(TemplateOptions::new()) };
    let is_list = tools.as_array().is_some_and(|list| list.iter().all(|tool| tool.is_object()));
    ensure!(is_list, InvalidFile, "\"tools\" must be a list of objects");
    Ok(TemplateOptions::new().tools(tools.clone()))
}

/// The indices of the messages to learn.
fn replies(messages: &[Message], all_turns: bool) -> Result<Vec<usize>> {
    let mut chosen = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let (number, is_reply) = (index + 1, index > 0 && message.role() == Role::Assistant);
        let is_learned = match message.field("weight").filter(|weight| !weight.is_null()) {
            None => is_reply && (all_turns || number == messages.len()),
            Some(weight) if weight.as_f64() == Some(0.0) => false,
            Some(weight) if weight.as_f64() == Some(1.0) => true,
            Some(_) => {
                return Err(error!(InvalidFile, "message {number}: \"weight\" must be 0 or 1"));
            }
        };
        ensure!(
            is_reply || !is_learned,
            InvalidFile,
            "message {number} has \"weight\": 1, but only the assistant's replies can be learned"
        );
        chosen.extend(is_learned.then_some(index));
    }
    let count = chosen.len();
    ensure!(
        count > 0,
        InvalidFile,
        "\"messages\" must {} a reply from the assistant whose \"weight\" is not 0",
        if all_turns { "have" } else { "end with" }
    );
    ensure!(count <= MAX_REPLIES, InvalidFile, "{count} replies are more than {MAX_REPLIES}");
    Ok(chosen)
}

/// Each reply follows the very prompt that it would be generated from. Replies share a sequence
/// unless the template rewrites earlier turns, as many do to drop their reasoning.
fn conversation(
    messages: &[Message],
    replies: &[usize],
    open: TemplateOptions,
    tokenizer: &Tokenizer,
) -> Result<Vec<Sequence>> {
    let finished = open.clone().generation_prompt(false);
    let mut sequences = Vec::<Sequence>::new();
    for &reply in replies {
        let given = tokenizer.encode_chat(&messages[..reply], open.clone())?;
        let tokens = tokenizer.encode_chat(&messages[..=reply], finished.clone())?;
        let mut next = Sequence::after(&given, tokens)?;
        let before = &next.tokens[..next.targets[0].start];
        if let Some(earlier) = sequences.pop_if(|earlier| before.starts_with(&earlier.tokens)) {
            next.targets.splice(..0, earlier.targets);
        }
        sequences.push(next);
    }
    Ok(sequences)
}
