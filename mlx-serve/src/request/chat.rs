//! The body of `/v1/chat/completions`.

use mlx_lm::{Request, TemplateOptions};
use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::sampling::{Grammar, MAX_TOP_LOGPROBS, Sampling, delivery};
use super::tools::Tools;
use super::{Context, Plan, messages};
use crate::error::{ApiError, Result, require};
use crate::queue::Place;
use crate::reply::{Endpoint, Format};

const PARAM: &str = "messages";
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub fn read(context: &Context, mut fields: Fields, place: Place) -> Result<Plan> {
    let is_long = fields.body_bytes() > context.long_text_bytes();
    let reply_format = context.tokenizer.reply_format();
    let messages = messages::read(&mut fields, reply_format)?;
    let mut sampling = Sampling::read(context, &mut fields)?;
    let limit = token_limit(&mut fields)?;
    sampling.max_tokens = limit.map_or(usize::MAX, |(_, count)| count);
    sampling.logprobs = logprobs(&mut fields)?;
    let (tools, grammar) = (Tools::read(&mut fields)?, Grammar::read(&mut fields)?);
    if let Some(grammar) = &grammar {
        let advice = "set tool_choice to \"none\" or \"required\"";
        require!(!tools.are_optional(), grammar.param(), "it would rule out tool calls; {advice}");
    }
    let template = template(context, &mut fields)?.tools(tools.for_template(reply_format));
    let is_parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
    let format = Format {
        endpoint: Endpoint::Chat { max_calls: if is_parallel { usize::MAX } else { 1 } },
        delivery: delivery(&mut fields)?,
        n: sampling.n,
        has_logprobs: sampling.logprobs.is_some(),
    };
    fields.only("modalities", json!(["text"]))?;
    fields.only("verbosity", "medium")?;
    fields.finish()?;

    let places = context.places(place, 1, sampling.n)?;
    let (tokenizer, blame) = (&*context.tokenizer, |error| ApiError::from_library(PARAM, &error));
    if is_long {
        let text = tokenizer.render_chat(&messages, template.clone()).map_err(blame)?;
        context.check_start(PARAM, &text)?;
    }
    let prompt = Request::chat(tokenizer, &messages, template).map_err(blame)?;
    context.check_length(PARAM, prompt.prompt(), limit)?;
    // A reply that is a call has no text for the grammar to shape.
    let constraint = tools.constraint(tokenizer).or_else(|| Some(grammar?.compile(tokenizer)));
    sampling.constraint = constraint.transpose()?;
    Ok(Plan { choices: sampling.choices(prompt).zip(places).collect(), format, param: PARAM })
}

/// The limit on new tokens, after the name of the field that set it. The newer name wins.
fn token_limit(fields: &mut Fields) -> Result<Option<(&'static str, usize)>> {
    let mut limit = None;
    for name in ["max_tokens", "max_completion_tokens"] {
        if let Some(count) = fields.take(name)? {
            require!(count > 0, name, "it must be at least 1");
            limit = Some((name, count));
        }
    }
    Ok(limit)
}

fn logprobs(fields: &mut Fields) -> Result<Option<usize>> {
    let is_wanted = fields.take("logprobs")?.unwrap_or(false);
    let top = fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    require!(is_wanted || top == 0, "top_logprobs", "it needs logprobs to be true");
    Ok(is_wanted.then_some(top))
}

fn template(context: &Context, fields: &mut Fields) -> Result<TemplateOptions> {
    let mut template = context.template.clone();
    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        let is_known = EFFORTS.contains(&&*effort);
        require!(is_known, "reasoning_effort", "it is {effort:?}, not one of {EFFORTS:?}");
        // A template reads one or the other.
        template = template.variable("enable_thinking", effort != "none");
        template = template.variable("reasoning_effort", effort);
    }
    let variables: Option<Map<String, Value>> = fields.take("chat_template_kwargs")?;
    for (name, value) in variables.into_iter().flatten() {
        let is_ours = matches!(&*name, "messages" | "tools" | "add_generation_prompt");
        require!(!is_ours, format!("chat_template_kwargs.{name}"), "the server sets this variable");
        template = template.variable(name, value);
    }
    Ok(template)
}
