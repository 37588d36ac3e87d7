//! Turns tokens into text as they arrive.

use mlx_rs::Result;

use super::Tokenizer;

/// Enough tokens for any one character.
const CONTEXT: usize = 4;

/// Gives out text once it is certain: it holds back part of a character, and whatever may be the
/// start of a stop string.
#[derive(Debug)]
pub(crate) struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// A token's text depends on those before it, so the last decoded ones are decoded again.
    tokens: Vec<u32>,
    decoded: usize,
    stops: Vec<String>,
    shows_special_tokens: bool,
    /// The special tokens that are shown in any case.
    markers: &'static [&'static str],
    held: Vec<Unit>,
    plain_text: String,
    stopped: bool,
}

/// What a stop string matches whole or not at all. So `]` does not stop at the token `[THINK]`.
#[derive(Debug)]
enum Unit {
    Character(char),
    Special(String),
}

impl<'a> TextStream<'a> {
    /// The text will continue that of `before`.
    pub fn new(
        tokenizer: &'a Tokenizer,
        before: &[u32],
        stops: &[String],
        shows_special_tokens: bool,
    ) -> Self {
        let tokens = before[before.len().saturating_sub(CONTEXT)..].to_vec();
        Self {
            tokenizer,
            decoded: tokens.len(),
            tokens,
            stops: stops.to_vec(),
            shows_special_tokens,
            markers: &[],
            held: Vec::new(),
            plain_text: String::new(),
            stopped: false,
        }
    }

    /// Shows these special tokens, even if it leaves the others out.
    pub fn showing(self, markers: &'static [&'static str]) -> Self {
        Self { markers, ..self }
    }

    /// Whether a stop string has come.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// All that was given out, without special tokens.
    pub fn plain_text(&self) -> &str {
        &self.plain_text
    }

    pub fn push(&mut self, token: u32) -> Result<String> {
        let special = self.tokenizer.special_text(token);
        match &special {
            None => self.tokens.push(token),
            Some(text) if self.shows(text) || self.is_in_a_stop(text) => {}
            Some(_) => return Ok(String::new()),
        }
        let text = self.undecoded_text()?;
        if special.is_none() && text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        if !text.is_empty() {
            self.tokens.drain(..self.decoded);
            self.decoded = self.tokens.len();
        }
        self.held.extend(text.chars().map(Unit::Character).chain(special.map(Unit::Special)));
        Ok(self.release())
    }

    /// Whatever was held back, but for a last character that was never completed.
    pub fn finish(&mut self) -> Result<String> {
        let text = self.undecoded_text()?;
        self.decoded = self.tokens.len();
        let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        self.held.extend(whole.chars().map(Unit::Character));
        Ok(self.release() + &self.take(self.held.len()))
    }

    fn shows(&self, special: &str) -> bool {
        self.shows_special_tokens || self.markers.contains(&special)
    }

    fn is_in_a_stop(&self, text: &str) -> bool {
        self.stops.iter().any(|stop| stop.contains(text))
    }

    fn undecoded_text(&self) -> Result<String> {
        let (old, new) = self.tokens.split_at(self.decoded);
        match self.tokenizer.decode(&self.tokens)?.strip_prefix(&self.tokenizer.decode(old)?) {
            Some(text) if !text.contains(char::REPLACEMENT_CHARACTER) => Ok(text.to_owned()),
            // One stray byte spoils a whole run of byte tokens, so leave the old ones out of it.
            _ => self.tokenizer.decode(new),
        }
    }

    fn release(&mut self) -> String {
        let first = |is_wanted: fn(&str) -> bool| {
            (0..self.held.len()).find(|&at| {
                self.stops
                    .iter()
                    .any(|stop| unmatched(stop, &self.held[at..]).is_some_and(is_wanted))
            })
        };
        if let Some(start) = first(str::is_empty) {
            self.stopped = true;
            self.held.truncate(start);
            return self.take(start);
        }
        self.take(first(|_| true).unwrap_or(self.held.len()))
    }

    fn take(&mut self, count: usize) -> String {
        let mut text = String::new();
        for unit in self.held.drain(..count).collect::<Vec<_>>() {
            match unit {
                Unit::Character(character) => {
                    text.push(character);
                    self.plain_text.push(character);
                }
                Unit::Special(token) if self.shows(&token) => text += &token,
                Unit::Special(_) => {}
            }
        }
        text
    }
}

/// The part of `stop` that has yet to come after `units`, or `None` if they cannot start it. A
/// special token in the middle that `stop` does not name is passed over.
fn unmatched<'a>(mut stop: &'a str, units: &[Unit]) -> Option<&'a str> {
    for (index, unit) in units.iter().enumerate() {
        stop = match unit {
            _ if stop.is_empty() => break,
            Unit::Character(character) => stop.strip_prefix(*character)?,
            Unit::Special(token) => stop.strip_prefix(token).or((index > 0).then_some(stop))?,
        };
    }
    Some(stop)
}
