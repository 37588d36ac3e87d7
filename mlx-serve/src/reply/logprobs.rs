//! Log probabilities, in the shape of each endpoint.

use mlx_lm::{Token, Tokenizer};
use serde::{Serialize, Serializer};

/// OpenAI's stand-in for minus infinity, which JSON lacks.
const IMPOSSIBLE: f32 = -9999.0;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat {
        content: Vec<Entry>,
        refusal: (),
    },
    Completion {
        tokens: Vec<String>,
        token_logprobs: Vec<f32>,
        top_logprobs: Vec<Ranking>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize)]
pub struct Entry {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry>>,
}

/// Written as an object, with the likeliest token first.
pub struct Ranking(Vec<(String, f32)>);

impl Serialize for Ranking {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

impl Logprobs {
    pub fn chat(tokenizer: &Tokenizer, tokens: &[Token]) -> Self {
        let entry = |token: &Token| {
            let top = token.top_logprobs().iter().map(|&pair| Entry::new(tokenizer, pair));
            Entry { top_logprobs: Some(top.collect()), ..Entry::new(tokenizer, chosen(token)) }
        };
        Self::Chat { content: tokens.iter().map(entry).collect(), refusal: () }
    }

    /// `offset` counts the characters of the tokens so far.
    pub fn completion(tokenizer: &Tokenizer, tokens: &[Token], offset: &mut usize) -> Self {
        let entries = Vec::from_iter(tokens.iter().map(|it| Entry::new(tokenizer, chosen(it))));
        let start = |entry: &Entry| {
            let characters = entry.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
            std::mem::replace(offset, *offset + characters)
        };
        let ranking = |token: &Token| {
            let mut ranking: Vec<(String, f32)> = Vec::new();
            // This endpoint always lists the chosen token. Two ids can also have one text.
            for pair in token.top_logprobs().iter().copied().chain([chosen(token)]) {
                let entry = Entry::new(tokenizer, pair);
                if ranking.iter().all(|(text, _)| *text != entry.token) {
                    ranking.push((entry.token, entry.logprob));
                }
            }
            Ranking(ranking)
        };
        Self::Completion {
            text_offset: entries.iter().map(start).collect(),
            token_logprobs: entries.iter().map(|entry| entry.logprob).collect(),
            tokens: entries.into_iter().map(|entry| entry.token).collect(),
            top_logprobs: tokens.iter().map(ranking).collect(),
        }
    }
}

impl Entry {
    fn new(tokenizer: &Tokenizer, (id, logprob): (u32, f32)) -> Self {
        // A model may have more logits than its tokenizer has tokens.
        let bytes = tokenizer.token_bytes(id).unwrap_or_default();
        let token = match str::from_utf8(bytes) {
            Ok(text) => text.into(),
            Err(_) => format!("bytes:{}", bytes.escape_ascii()),
        };
        Self { token, logprob: logprob.max(IMPOSSIBLE), bytes: bytes.into(), top_logprobs: None }
    }
}

fn chosen(token: &Token) -> (u32, f32) {
    (token.id(), token.logprob().expect("the request asked for logprobs"))
}
