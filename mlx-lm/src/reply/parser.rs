//! Follows a reply from one part to the next.

use std::mem;

use serde_json::Value;

use super::ReplyFormat::{self, Gemma4, GptOss, Llama3, Mistral, Plain, Qwen};
use super::draft::{Draft, Step};
use super::lexer::Atom::{self, Character, Marker};
use super::{PYTHON_TAG, Piece, gemma, harmony, lexer, mistral, qwen};

/// Splits a reply into [`Piece`]s as it arrives.
///
/// The result does not depend on how the reply is cut. A call that is malformed or unfinished
/// comes out as text, just as it was written.
///
/// ```
/// use mlx_lm::{Piece, ReplyFormat, ReplyParser};
///
/// let mut parser = ReplyParser::new(ReplyFormat::Qwen, "", &serde_json::Value::Null);
/// assert_eq!(parser.push("<think>\nEasy.\n</th"), [Piece::Reasoning("Easy.".into())]);
/// assert_eq!(parser.push("ink>\n\nFour."), [Piece::Text("Four.".into())]);
/// assert_eq!(parser.finish(), []);
/// ```
#[derive(Clone, Debug)]
pub struct ReplyParser {
    format: ReplyFormat,
    tools: Vec<Value>,
    state: State,
    /// What may be the start of a marker.
    unread: String,
    /// What is dropped if a marker comes next: white space, or a header.
    held: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug)]
enum State {
    /// Only white space has come.
    Start,
    /// Reasoning has opened, and is still empty.
    BeforeReasoning,
    Reasoning,
    /// Reasoning has closed, and no text has followed.
    AfterReasoning,
    Text,
    Call(Draft),
    /// Only separators have followed a call.
    AfterCall,
    /// In the header of a gpt-oss message.
    Header,
}

impl ReplyParser {
    /// A parser for the reply to `prompt`, whose end may already have opened the reasoning.
    ///
    /// `tools` is the list that the chat template was given, or null. Without tools nothing is a
    /// call, except a gpt-oss message that has a recipient.
    pub fn new(format: ReplyFormat, prompt: &str, tools: &Value) -> Self {
        // Only the very end counts, because a template closes every message before it.
        let ends_with = |marker| prompt.trim_end().ends_with(marker);
        let state = match format {
            Plain => State::Text,
            Qwen if ends_with(qwen::THINK) => State::BeforeReasoning,
            Mistral if ends_with(mistral::THINK) => State::BeforeReasoning,
            Gemma4 if ends_with(gemma::THOUGHT) => State::BeforeReasoning,
            GptOss if ends_with(harmony::ANALYSIS) => State::Reasoning,
            GptOss if ends_with(harmony::FINAL) => State::Text,
            GptOss => State::Header,
            Qwen | Llama3 | Mistral | Gemma4 => State::Start,
        };
        let tools = tools.as_array().cloned().unwrap_or_default();
        Self { format, tools, state, unread: String::new(), held: String::new(), pieces: vec![] }
    }

    /// Takes more of the reply. Returns the text that is now certain, and the calls that are now
    /// whole. No piece is empty.
    ///
    /// The text must keep the format's markers, even those that are special tokens, and leave out
    /// the token that ends generation.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.unread += text;
        self.read(false);
        mem::take(&mut self.pieces)
    }

    /// Ends the reply, and returns what was held back.
    pub fn finish(&mut self) -> Vec<Piece> {
        self.read(true);
        match &self.state {
            State::Call(_) => self.abandon_call(),
            State::Header => self.abandon_header(),
            State::AfterCall => self.held.clear(),
            _ => self.release(),
        }
        mem::take(&mut self.pieces)
    }

    /// The strings with a meaning in this format.
    pub(crate) fn markers(&self) -> &'static [&'static str] {
        self.format.markers()
    }

    /// What to append to the prompt so that the model is at the start of its answer.
    pub(crate) fn answer_opening(&self) -> &'static str {
        match (self.format, self.is_reasoning()) {
            (Qwen, true) => "\n</think>\n\n",
            (Mistral, true) => mistral::THINK_END,
            (Gemma4, true) => gemma::CHANNEL_END,
            (GptOss, true) => harmony::NEXT_FINAL,
            _ if matches!(self.state, State::Header) => harmony::FINAL,
            _ => "",
        }
    }

    fn is_reasoning(&self) -> bool {
        matches!(self.state, State::BeforeReasoning | State::Reasoning)
    }

    fn read(&mut self, is_last: bool) {
        let unread = mem::take(&mut self.unread);
        let mut rest = unread.as_str();
        while let Some(atom) = lexer::next(&mut rest, self.markers(), is_last) {
            self.take(atom);
        }
        self.unread = rest.into();
    }

    fn take(&mut self, atom: Atom) {
        match &mut self.state {
            State::Call(draft) => match draft.push(atom) {
                Step::Continues => {}
                Step::Ends => match draft.read(&self.tools) {
                    Some(calls) => {
                        self.pieces.extend(calls.into_iter().map(Piece::ToolCall));
                        self.state = State::AfterCall;
                    }
                    None => self.abandon_call(),
                },
                Step::Breaks => {
                    self.abandon_call();
                    self.take_text(atom);
                }
            },
            State::Header => self.take_header(atom),
            State::BeforeReasoning | State::Reasoning => self.take_reasoning(atom),
            _ => self.take_text(atom),
        }
    }

    /// A call in the reasoning is only thought about, so it stays there.
    fn take_reasoning(&mut self, atom: Atom) {
        let is_empty = matches!(self.state, State::BeforeReasoning);
        match atom {
            Marker(qwen::THINK_END | mistral::THINK_END | gemma::CHANNEL_END) => {
                self.enter(State::AfterReasoning);
            }
            Marker(harmony::END | harmony::START | harmony::CHANNEL) => self.open_header(atom),
            // Some models open it again, although the prompt has.
            Marker(qwen::THINK | mistral::THINK | gemma::THOUGHT) if is_empty => {}
            Character('\n') if matches!(self.format, Qwen | Gemma4) => {
                self.held.extend((!is_empty).then_some('\n'));
            }
            _ => {
                self.state = State::Reasoning;
                self.give(atom);
            }
        }
    }

    fn take_text(&mut self, atom: Atom) {
        let has_tools = !self.tools.is_empty();
        let is_start = matches!(self.state, State::Start);
        let is_after_call = matches!(self.state, State::AfterCall);
        match (self.format, atom) {
            // Qwen thinks only before it answers. Later, it is writing about the tag.
            (_, Marker(qwen::THINK)) if is_start => self.enter(State::BeforeReasoning),
            (_, Marker(mistral::THINK | gemma::THOUGHT | gemma::CHANNEL)) => {
                self.enter(State::BeforeReasoning);
            }
            (_, Marker(harmony::END | harmony::START | harmony::CHANNEL)) => self.open_header(atom),
            (_, Marker(qwen::CALL | PYTHON_TAG | mistral::CALLS | gemma::CALL)) if has_tools => {
                atom.write(&mut self.held);
                self.open_call();
            }
            (Llama3, Character('{' | '[')) if has_tools && (is_start || is_after_call) => {
                self.open_call();
                self.take(atom);
            }
            (Llama3, Character(';' | ',')) if is_after_call => atom.write(&mut self.held),
            (Qwen, Character('\n')) if matches!(self.state, State::AfterReasoning) => {}
            (Qwen, Character('\n')) if has_tools => self.held.push('\n'),
            (_, Character(space)) if space.is_whitespace() && (is_start || is_after_call) => {
                self.held.push(space);
            }
            _ => {
                self.state = State::Text;
                self.give(atom);
            }
        }
    }

    fn take_header(&mut self, atom: Atom) {
        let has_recipient = || harmony::recipient(&self.held).is_some();
        match atom {
            Marker(harmony::MESSAGE) if has_recipient() => {
                atom.write(&mut self.held);
                self.open_call();
            }
            Marker(harmony::MESSAGE) if harmony::is_reasoning(&self.held) => {
                self.enter(State::Reasoning);
            }
            Marker(harmony::MESSAGE) => self.enter(State::Text),
            Marker(harmony::CHANNEL) if has_recipient() => atom.write(&mut self.held),
            Marker(harmony::END | harmony::START | harmony::CHANNEL) => {
                self.abandon_header();
                self.open_header(atom);
            }
            _ => atom.write(&mut self.held),
        }
        if self.held.len() > harmony::MAX_HEADER_BYTES {
            self.abandon_header();
        }
    }

    fn enter(&mut self, state: State) {
        self.held.clear();
        self.state = state;
    }

    fn open_header(&mut self, marker: Atom) {
        self.enter(State::Header);
        if marker != Marker(harmony::END) {
            marker.write(&mut self.held);
        }
    }

    fn abandon_header(&mut self) {
        if !harmony::is_routine(&self.held) {
            self.release();
        }
        self.enter(State::Text);
    }

    fn open_call(&mut self) {
        self.state = State::Call(Draft::new(self.format, mem::take(&mut self.held)));
    }

    fn abandon_call(&mut self) {
        if let State::Call(draft) = mem::replace(&mut self.state, State::Text) {
            self.held = draft.text;
            self.release();
        }
    }

    fn give(&mut self, atom: Atom) {
        atom.write(&mut self.held);
        self.release();
    }

    /// Gives out what was held, as part of the last piece if that is of the same kind.
    fn release(&mut self) {
        match (self.is_reasoning(), self.pieces.last_mut()) {
            _ if self.held.is_empty() => {}
            (true, Some(Piece::Reasoning(text))) | (false, Some(Piece::Text(text))) => {
                *text += &self.held;
            }
            (true, _) => self.pieces.push(Piece::Reasoning(self.held.clone())),
            (false, _) => self.pieces.push(Piece::Text(self.held.clone())),
        }
        self.held.clear();
    }
}
