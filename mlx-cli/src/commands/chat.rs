//! `mlx chat`

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use mlx_lm::{Chat, Message, Role, Tokenizer};
use serde_json::json;

use super::generate::{describe, stream};
use crate::model::{SamplingArgs, TunedModelArgs};
use crate::output::{self, Output, Report};
use crate::template::TemplateArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: TunedModelArgs,

    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    #[command(flatten)]
    template: TemplateArgs,

    #[command(flatten)]
    sampling: SamplingArgs,
}

pub fn run(args: Args, output: Output) -> Result<Report> {
    let options = args.sampling.options()?;
    let source = args.model.open()?;
    let (tokenizer, model) = (Tokenizer::load(&source)?, args.model.load(&source)?);
    ensure!(
        tokenizer.has_chat_template(),
        "this model has no chat template; use `mlx generate --raw`"
    );
    let mut chat = Chat::new(&model, &tokenizer).with_template_options(args.template.options());
    chat.messages_mut().extend(args.system.map(Message::system));

    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        output::note("Each line is a message. /reset starts again, and /quit or Ctrl-D leaves.");
    }
    let mut turns = Vec::new();
    while let Some(line) = read_line(is_interactive).context("standard input")? {
        match line.trim() {
            "" => {}
            "/quit" => break,
            "/reset" => chat.messages_mut().retain(|message| message.role() == Role::System),
            text => match chat.send(text, options.clone()) {
                Ok(mut reply) => turns.push(describe(stream(&mut reply, output)?, reply.summary())),
                // A message that does not fit should not cost a person the conversation.
                Err(error) if is_interactive => output::note(format_args!("error: {error}")),
                Err(error) => return Err(error.into()),
            },
        }
    }
    Ok(Report::new(json!({ "messages": chat.messages(), "turns": turns }), ""))
}

fn read_line(is_interactive: bool) -> io::Result<Option<String>> {
    if is_interactive {
        write!(io::stderr(), "\n> ")?;
    }
    io::stdin().lines().next().transpose()
}
