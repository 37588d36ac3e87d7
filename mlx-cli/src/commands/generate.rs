//! `mlx generate`

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use mlx_lm::{Chat, FinishReason, Message, Summary, Tokenizer};
use serde_json::{Value, json};

use crate::model::{SamplingArgs, TunedModelArgs};
use crate::output::{self, Output, Report};
use crate::template::TemplateArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: TunedModelArgs,

    /// The text to answer, or - to read it from standard input
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,

    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "template_var")]
    raw: bool,

    /// Instructions that come before the prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,

    #[command(flatten)]
    template: TemplateArgs,

    #[command(flatten)]
    sampling: SamplingArgs,
}

pub fn run(args: Args, output: Output) -> Result<Report> {
    let options = args.sampling.options()?;
    let prompt = match &*args.prompt {
        "-" => io::read_to_string(io::stdin()).context("standard input")?,
        _ => args.prompt,
    };
    let source = args.model.open()?;
    let (tokenizer, model) = (Tokenizer::load(&source)?, args.model.load(&source)?);

    let has_template = tokenizer.has_chat_template();
    let json = if args.raw || (!has_template && args.system.is_none() && args.template.is_empty()) {
        if !args.raw {
            output::warn(
                "this model has no chat template, so it continues the prompt as with --raw",
            );
        }
        let mut text = model.generate(&tokenizer.encode(&prompt)?, options)?.text(&tokenizer);
        describe(stream(&mut text, output)?, text.summary())
    } else {
        let mut chat = Chat::new(&model, &tokenizer).with_template_options(args.template.options());
        chat.messages_mut().extend(args.system.map(Message::system));
        let mut reply = chat.send(prompt, options)?;
        describe(stream(&mut reply, output)?, reply.summary())
    };
    Ok(Report::new(json, ""))
}

/// Shows the pieces as they come, ends the line, and returns the whole text.
pub fn stream(
    pieces: impl Iterator<Item = mlx_rs::Result<String>>,
    output: Output,
) -> Result<String> {
    let mut text = String::new();
    for piece in pieces {
        let piece = piece?;
        output.stream(&piece)?;
        text += &piece;
    }
    output.stream("\n")?;
    Ok(text)
}

/// Tells a person how it went, and returns the same as JSON.
pub fn describe(text: String, summary: &Summary) -> Value {
    let (prompt, new) = (summary.prompt_tokens(), summary.generated_tokens());
    let first = summary.time_to_first_token().unwrap_or_default().as_secs_f64();
    let all = summary.elapsed().as_secs_f64();
    match summary.finish_reason() {
        Some(FinishReason::MaxTokens) => {
            output::note(format_args!("[stopped by --max-tokens {new}]"))
        }
        Some(FinishReason::ContextFull) => output::note("[stopped: the context is full]"),
        _ => {}
    }
    if summary.is_widened() {
        output::warn("the model overflowed f16, so it ran in f32; --dtype bf16 would be faster");
    }
    if io::stderr().is_terminal() && new > 1 {
        let rate = (new - 1) as f64 / (all - first);
        output::note(format_args!(
            "[read {prompt} tokens in {first:.2} s; wrote {new} at {rate:.1} a second]"
        ));
    }
    json!({
        "text": text,
        "finish_reason": summary.finish_reason(),
        "prompt_tokens": prompt,
        "cached_tokens": summary.cached_tokens(),
        "generated_tokens": new,
        "seconds_to_first_token": first,
        "seconds": all,
    })
}
