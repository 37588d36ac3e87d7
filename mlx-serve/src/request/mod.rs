//! Turns a body into the scheduler's requests. It runs on a blocking thread, and never uses MLX.

mod chat;
mod completion;
mod fields;
mod messages;
mod sampling;
mod tools;

use std::sync::Arc;

use axum::http::StatusCode;
use mlx_lm::{Request, TemplateOptions, Tokenizer};

pub use self::chat::read as chat;
pub use self::completion::read as completion;
use self::fields::Fields;
use crate::error::{ApiError, Result, require};
use crate::queue::{Place, Queue};
use crate::reply::Format;

const MAX_CHOICES: usize = 128;

/// Reads the fields of one endpoint. It is given the place of the first choice.
pub type Reader = fn(&Context, Fields, Place) -> Result<Plan>;

/// What a request asks for.
pub struct Plan {
    /// The choices of each prompt are adjacent.
    pub choices: Vec<(Request, Place)>,
    pub format: Format,
    /// The field that holds the prompt.
    pub param: &'static str,
}

/// What requests are checked against.
pub struct Context {
    pub model_name: String,
    pub tokenizer: Arc<Tokenizer>,
    pub template: TemplateOptions,
    pub vocab_size: usize,
    pub context_length: usize,
    pub queue: Queue,
}

impl Context {
    pub fn plan(&self, body: &[u8], place: Place, reader: Reader) -> Result<Plan> {
        let mut fields = Fields::parse(body)?;
        fields.take::<String>("model")?.iter().try_for_each(|name| self.check_model(name))?;
        reader(self, fields, place)
    }

    pub fn check_model(&self, name: &str) -> Result<()> {
        if name == self.model_name {
            return Ok(());
        }
        let message = format!("this server has only {:?}, not {name:?}", self.model_name);
        let error = ApiError::invalid("model", message);
        Err(error.status(StatusCode::NOT_FOUND).code("model_not_found"))
    }

    /// A place for each of `n` choices of each prompt.
    fn places(&self, first: Place, prompts: usize, n: usize) -> Result<Vec<Place>> {
        let (count, most) = (prompts * n, MAX_CHOICES.min(self.queue.capacity()));
        let param = if prompts > most { "prompt" } else { "n" };
        require!(count <= most, param, "{count} choices are over the limit of {most}");
        [Ok(first)].into_iter().chain((1..count).map(|_| self.queue.enter())).collect()
    }

    fn check_token(&self, param: &str, token: u32) -> Result<()> {
        let size = self.vocab_size;
        require!((token as usize) < size, param, "token {token} is not among the model's {size}");
        Ok(())
    }

    /// The length beyond which [`check_start`](Self::check_start) has work to do.
    fn long_text_bytes(&self) -> usize {
        self.context_length.saturating_mul(16)
    }

    /// Refuses a text whose start alone is far beyond the context, without tokenizing the rest.
    fn check_start(&self, param: &str, text: &str) -> Result<()> {
        let cut = (self.long_text_bytes()..text.len()).find(|&at| text.is_char_boundary(at));
        let Some(cut) = cut else { return Ok(()) };
        let start = self.tokenizer.encode(&text[..cut]);
        let count = start.map_err(|error| ApiError::from_library(param, &error))?.len();
        // The margin is for the tokens at the cut, which the whole text might not have.
        if count > self.context_length + 256 {
            return Err(self.too_long(param, format!("the prompt has over {count} tokens")));
        }
        Ok(())
    }

    /// Checks that the prompt leaves room for a reply, of `limit` tokens if that field was given.
    fn check_length(
        &self,
        param: &str,
        prompt: &[u32],
        limit: Option<(&str, usize)>,
    ) -> Result<()> {
        let count = prompt.len();
        require!(count > 0, param, "the prompt has no tokens");
        match limit {
            _ if count >= self.context_length => {
                Err(self.too_long(param, format!("the prompt has {count} tokens")))
            }
            Some((param, new)) if new > self.context_length - count => {
                Err(self.too_long(param, format!("it asks for {new} tokens after {count}")))
            }
            _ => Ok(()),
        }
    }

    fn too_long(&self, param: &str, problem: String) -> ApiError {
        let most = self.context_length;
        let message = format!("{problem}, but the maximum context length is {most} with the reply");
        ApiError::invalid(param, message).code("context_length_exceeded")
    }
}
