//! The body of `/v1/completions`.

use mlx_lm::Request;
use serde_json::Value;

use super::fields::{Fields, convert};
use super::sampling::{Grammar, MAX_TOP_LOGPROBS, Sampling, delivery};
use super::{Context, Plan};
use crate::error::{ApiError, Result, require};
use crate::queue::Place;
use crate::reply::{Endpoint, Format};

const PARAM: &str = "prompt";
/// OpenAI's default for this endpoint.
const DEFAULT_MAX_TOKENS: usize = 16;

enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

pub fn read(context: &Context, mut fields: Fields, place: Place) -> Result<Plan> {
    let prompts = prompts(fields.required(PARAM)?)?;
    let mut sampling = Sampling::read(context, &mut fields)?;
    let limit = fields.take("max_tokens")?;
    sampling.max_tokens = limit.unwrap_or(DEFAULT_MAX_TOKENS);
    sampling.logprobs = fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    let (n, has_logprobs) = (sampling.n, sampling.logprobs.is_some());
    let is_echoed = fields.take("echo")?.unwrap_or(false);
    require!(!(is_echoed && has_logprobs), "echo", "a prompt's logprobs are not supported");
    let (grammar, delivery) = (Grammar::read(&mut fields)?, delivery(&mut fields)?);
    fields.only("best_of", n)?;
    fields.only("suffix", "")?;
    fields.finish()?;

    let places = context.places(place, prompts.len(), n)?;
    let (mut requests, mut echoes) = (Vec::new(), Vec::new());
    for prompt in prompts {
        let tokens = prompt.tokens(context)?;
        context.check_length(PARAM, &tokens, limit.map(|count| ("max_tokens", count)))?;
        requests.push(Request::new(tokens));
        if is_echoed {
            echoes.push(prompt.into_text(context)?);
        }
    }
    sampling.constraint = grammar.map(|it| it.compile(&context.tokenizer)).transpose()?;
    let choices = requests.into_iter().flat_map(|it| sampling.choices(it)).zip(places).collect();
    let format = Format { endpoint: Endpoint::Completion { echoes }, delivery, n, has_logprobs };
    Ok(Plan { choices, format, param: PARAM })
}

/// A text, a list of tokens, or a list of either.
fn prompts(value: Value) -> Result<Vec<Prompt>> {
    Ok(match &value[0] {
        Value::String(_) => {
            convert::<Vec<_>>(PARAM, value)?.into_iter().map(Prompt::Text).collect()
        }
        Value::Array(_) => {
            convert::<Vec<_>>(PARAM, value)?.into_iter().map(Prompt::Tokens).collect()
        }
        _ if value.is_array() => vec![Prompt::Tokens(convert(PARAM, value)?)],
        _ => vec![Prompt::Text(convert(PARAM, value)?)],
    })
}

impl Prompt {
    fn tokens(&self, context: &Context) -> Result<Vec<u32>> {
        match self {
            Self::Text(text) => {
                context.check_start(PARAM, text)?;
                context.tokenizer.encode(text).map_err(blame)
            }
            Self::Tokens(tokens) => {
                tokens.iter().try_for_each(|&token| context.check_token(PARAM, token))?;
                Ok(tokens.clone())
            }
        }
    }

    fn into_text(self, context: &Context) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Tokens(tokens) => context.tokenizer.decode(&tokens).map_err(blame),
        }
    }
}

fn blame(error: mlx_rs::Error) -> ApiError {
    ApiError::from_library(PARAM, &error)
}
