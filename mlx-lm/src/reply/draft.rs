//! Finds where a call ends. It looks at each atom once, and the call is read only when it is whole.

use serde_json::Value;

use super::call::{self, ToolCall};
use super::lexer::Atom::{self, Character, Marker};
use super::{ReplyFormat, gemma, harmony, mistral, qwen};

/// A call that is still being written.
#[derive(Clone, Debug)]
pub(super) struct Draft {
    /// All of it, with its opening, to be given out as text if it proves to be no call.
    pub text: String,
    format: ReplyFormat,
    /// Where the opening ends.
    start: usize,
    stage: Stage,
}

#[derive(Clone, Debug)]
enum Stage {
    Opened,
    /// Mistral's name and id.
    Name,
    Json(Json),
    /// Qwen's closing tag is due.
    Closing,
    /// Qwen's `<function=..>`.
    Tags,
    Gemma {
        is_quoted: bool,
    },
}

/// What an atom does to a draft.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    Continues,
    Ends,
    /// It cannot be part of a call, and is left out.
    Breaks,
}

impl Draft {
    pub fn new(format: ReplyFormat, opening: String) -> Self {
        Self { start: opening.len(), text: opening, format, stage: Stage::Opened }
    }

    pub fn push(&mut self, atom: Atom) -> Step {
        let step = self.step(atom);
        if step != Step::Breaks {
            atom.write(&mut self.text);
        }
        step
    }

    fn step(&mut self, atom: Atom) -> Step {
        use ReplyFormat::{Gemma4, Mistral, Qwen};
        match (&mut self.stage, self.format, atom) {
            (Stage::Opened | Stage::Closing, _, Character(space)) if space.is_whitespace() => {}
            (Stage::Opened, Gemma4, Character('c')) => {
                self.stage = Stage::Gemma { is_quoted: false };
            }
            (Stage::Opened, Gemma4, _) => return Step::Breaks,
            (Stage::Opened, Qwen, Marker(qwen::FUNCTION)) => self.stage = Stage::Tags,
            (Stage::Opened | Stage::Name, _, Character('{' | '[')) => {
                self.stage = Stage::Json(Json { depth: 1, is_quoted: false, is_escaped: false });
            }
            (Stage::Opened, Mistral, Character(_)) => self.stage = Stage::Name,
            (Stage::Name, _, Character(_) | Marker(mistral::ID | mistral::ARGUMENTS)) => {}
            (Stage::Json(json), format, _) => match json.step(atom) {
                Step::Ends if format == Qwen => self.stage = Stage::Closing,
                step => return step,
            },
            (Stage::Closing, _, Marker(qwen::CALL_END)) => return Step::Ends,
            (Stage::Tags, _, Marker(qwen::CALL_END)) if qwen::is_outside_value(&self.text) => {
                return Step::Ends;
            }
            (Stage::Gemma { is_quoted }, _, Marker(gemma::QUOTE)) => *is_quoted ^= true,
            (Stage::Tags, ..)
            | (Stage::Gemma { is_quoted: true }, ..)
            | (Stage::Gemma { .. }, _, Character(_)) => {}
            (Stage::Gemma { .. }, _, Marker(gemma::CALL_END)) => return Step::Ends,
            _ => return Step::Breaks,
        }
        Step::Continues
    }

    /// The calls of a draft that has ended, or `None` if it is malformed.
    pub fn read(&self, tools: &[Value]) -> Option<Vec<ToolCall>> {
        let (opening, body) = self.text.split_at(self.start);
        match self.format {
            ReplyFormat::Plain => None,
            ReplyFormat::Qwen => qwen::read(body, tools),
            // Unmarked JSON may just as well be the answer, so it must name a tool.
            ReplyFormat::Llama3 => call::read_json(body).filter(|calls| {
                opening.ends_with(super::PYTHON_TAG)
                    || calls.iter().all(|call| call::find_tool(tools, call.name()).is_some())
            }),
            ReplyFormat::Mistral => mistral::read(body),
            ReplyFormat::Gemma4 => Some(vec![gemma::read(body)?]),
            ReplyFormat::GptOss => Some(vec![harmony::read(opening, body)?]),
        }
    }
}

/// A place inside a JSON object or list.
#[derive(Clone, Debug)]
struct Json {
    depth: usize,
    is_quoted: bool,
    is_escaped: bool,
}

impl Json {
    /// Breaks at what JSON never has, so that prose or a lost quote does not hold back the rest.
    fn step(&mut self, atom: Atom) -> Step {
        let is_escaped = std::mem::take(&mut self.is_escaped);
        match atom {
            Character('\n') if self.is_quoted => return Step::Breaks,
            Character('"') if !is_escaped => self.is_quoted ^= true,
            _ if self.is_quoted => self.is_escaped = atom == Character('\\') && !is_escaped,
            Character('{' | '[') => self.depth += 1,
            Character('}' | ']') => self.depth -= 1,
            Character(other) if ",: \t\r\n0123456789+-.E true false null".contains(other) => {}
            _ => return Step::Breaks,
        }
        if self.depth == 0 { Step::Ends } else { Step::Continues }
    }
}
