//! The fields that both endpoints have.

use std::collections::BTreeMap;

use mlx_lm::{Constraint, GenerateOptions, Request, Tokenizer};
use serde_json::{Value, json};

use super::fields::{Fields, check_range, convert};
use super::{Context, MAX_CHOICES};
use crate::error::{ApiError, Result, require};
use crate::reply::Delivery;

pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
const MAX_BIASES: usize = 1024;

/// These concern accounting, storage or speed, and never the reply.
const IGNORED: [&str; 9] = [
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// How the tokens of each choice are chosen.
pub struct Sampling {
    pub n: usize,
    pub max_tokens: usize,
    pub logprobs: Option<usize>,
    pub constraint: Option<Constraint>,
    options: GenerateOptions,
    seed: Option<u64>,
    presence_penalty: f64,
    frequency_penalty: f64,
    biases: Vec<(u32, f64)>,
}

impl Sampling {
    /// Leaves `max_tokens`, `logprobs` and `constraint` to the endpoint.
    pub fn read(context: &Context, fields: &mut Fields) -> Result<Self> {
        IGNORED.iter().for_each(|name| drop(fields.value(name)));
        let temperature = fields.within("temperature", 0.0..=2.0)?.unwrap_or(1.0);
        let mut options = GenerateOptions::new().temperature(temperature);
        // Clients send the values that filter nothing, and a filter costs time.
        if let Some(p) = fields.within("top_p", 0.0..=1.0)?.filter(|&p| p < 1.0) {
            options = options.top_p(p);
        }
        if let Some(p) = fields.within("min_p", 0.0..=1.0)?.filter(|&p| p > 0.0) {
            options = options.min_p(p);
        }
        if let Some(k) = fields.within("top_k", -1..=i32::MAX)?.filter(|&k| k > 0) {
            options = options.top_k(k as usize);
        }
        let penalty = fields.within("repetition_penalty", 1e-3..=1e3)?.unwrap_or(1.0);
        options = options.repetition_penalty(penalty);
        options = options.ignore_eos(fields.take("ignore_eos")?.unwrap_or(false));
        Ok(Self {
            n: fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            max_tokens: usize::MAX,
            logprobs: None,
            constraint: None,
            options: stops(fields)?.into_iter().fold(options, GenerateOptions::stop),
            // A negative seed stands for the same 64 bits.
            seed: fields.take::<i128>("seed")?.map(|seed| seed as u64),
            presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            biases: biases(context, fields)?,
        })
    }

    /// The `n` requests for one prompt.
    pub fn choices(&self, prompt: Request) -> impl Iterator<Item = Request> {
        let mut request = prompt.presence_penalty(self.presence_penalty);
        request = request.frequency_penalty(self.frequency_penalty);
        request = self.biases.iter().fold(request, |it, &(token, bias)| it.logit_bias(token, bias));
        request = self.logprobs.into_iter().fold(request, Request::logprobs);
        request = self.constraint.iter().cloned().fold(request, Request::constraint);
        (0..self.n as u64).map(move |index| {
            let seed = self.seed.map(|seed| seed.wrapping_add(index));
            let options = self.options.clone().max_tokens(self.max_tokens);
            request.clone().options(seed.into_iter().fold(options, GenerateOptions::seed))
        })
    }
}

fn stops(fields: &mut Fields) -> Result<Vec<String>> {
    let stops = match fields.value("stop") {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => convert("stop", list)?,
    };
    require!(stops.len() <= MAX_STOPS, "stop", "it has more than {MAX_STOPS} strings");
    let fits = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
    require!(stops.iter().all(fits), "stop", "each string needs 1 to {MAX_STOP_BYTES} bytes");
    Ok(stops)
}

fn biases(context: &Context, fields: &mut Fields) -> Result<Vec<(u32, f64)>> {
    let biases: BTreeMap<String, f64> = fields.take("logit_bias")?.unwrap_or_default();
    require!(biases.len() <= MAX_BIASES, "logit_bias", "it has more than {MAX_BIASES} tokens");
    let read = |(key, bias): (String, f64)| {
        let path = format!("logit_bias.{key}");
        let token = key.parse().map_err(|_| ApiError::invalid(&path, "the key is no token id"))?;
        context.check_token(&path, token)?;
        check_range(&path, &bias, &(-100.0..=100.0))?;
        Ok((token, bias))
    };
    biases.into_iter().map(read).collect()
}

pub fn delivery(fields: &mut Fields) -> Result<Delivery> {
    let is_stream = fields.take("stream")?.unwrap_or(false);
    let mut has_usage = false;
    // The other options change only the framing.
    if let Some(mut options) = fields.object("stream_options")? {
        has_usage = options.take("include_usage")?.unwrap_or(false);
    }
    Ok(if is_stream { Delivery::Stream { has_usage } } else { Delivery::Whole })
}

/// The form that a reply's text must have. It is compiled only once the cheap checks have passed.
pub enum Grammar {
    Schema(Value),
    Regex(String),
}

impl Grammar {
    pub fn read(fields: &mut Fields) -> Result<Option<Self>> {
        let regex = fields.take("regex")?.map(Self::Regex);
        let Some(mut format) = fields.object("response_format")? else { return Ok(regex) };
        let schema = match &*format.required::<String>("type")? {
            "text" => None,
            "json_object" => Some(json!({ "type": "object" })),
            "json_schema" => Some(format.required_object("json_schema")?.required("schema")?),
            other => {
                let message = format!("it is {other:?}, not text, json_object or json_schema");
                return Err(ApiError::invalid(format.path("type"), message));
            }
        };
        format.finish()?;
        require!(schema.is_none() || regex.is_none(), "regex", "response_format is also set");
        Ok(schema.map(Self::Schema).or(regex))
    }

    pub fn param(&self) -> &'static str {
        match self {
            Self::Schema(_) => "response_format",
            Self::Regex(_) => "regex",
        }
    }

    pub fn compile(self, tokenizer: &Tokenizer) -> Result<Constraint> {
        let constraint = match &self {
            Self::Schema(schema) => Constraint::json_schema(tokenizer, schema),
            Self::Regex(regex) => Constraint::regex(tokenizer, regex),
        };
        constraint.map_err(|error| ApiError::from_library(self.param(), &error))
    }
}
