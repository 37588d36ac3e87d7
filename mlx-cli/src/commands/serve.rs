//! `mlx serve`

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use mlx_lm::{Model, SchedulerOptions, Tokenizer};
use mlx_serve::{Server, ServerOptions};
use serde_json::json;

use crate::interrupt;
use crate::model::{self, TunedModelArgs};
use crate::output::{self, Report};
use crate::template::TemplateArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: TunedModelArgs,

    /// The name by which requests ask for the model [default: MODEL, as it is typed]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,

    #[command(flatten)]
    template: TemplateArgs,

    #[command(flatten)]
    http: HttpArgs,

    #[command(flatten)]
    batch: BatchArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "HTTP")]
struct HttpArgs {
    /// The address to listen on; 0.0.0.0 opens the server to other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// Require this key of every request but /health
    #[arg(long, value_name = "KEY", env = "MLX_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// Let the pages of this origin call the server, or * for all; it can be given several times
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,

    /// On loopback, also answer to this host name; it can be given several times
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,

    /// How many replies may wait, beyond --max-rows
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_queue: usize,

    /// The largest body of a request
    #[arg(long, value_name = "SIZE", default_value = "4MiB", value_parser = size)]
    max_body_size: usize,

    /// How long a client may take to send its headers or its body, or to read any more
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    client_timeout: u64,

    /// How long replies may go on after Ctrl-C or SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    shutdown_timeout: u64,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Batching")]
struct BatchArgs {
    /// How many replies are generated at once
    #[arg(long, value_name = "N", default_value_t = 32)]
    max_rows: usize,

    /// The most tokens in a prompt and its reply [default: the model's, if the budget holds them]
    #[arg(long, value_name = "N")]
    context_length: Option<usize>,

    /// The memory for all caches, such as 8GB [default: half of what the model leaves]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_budget: Option<usize>,

    /// Read at most this many prompt tokens between two steps of the running replies
    #[arg(long, value_name = "N")]
    prefill_chunk: Option<usize>,

    /// Speculate with this smaller model, which must have the same tokenizer
    #[arg(long, value_name = "MODEL")]
    draft: Option<PathBuf>,

    /// Speculate by copying from the text so far
    #[arg(long)]
    prompt_lookup: bool,

    /// The most tokens to propose in a step
    #[arg(long, value_name = "N")]
    draft_tokens: Option<usize>,
}

fn size(text: &str) -> Result<usize> {
    Ok(parse_size::parse_size(text)?.try_into()?)
}

impl HttpArgs {
    fn options<'a>(&self, max_rows: usize) -> ServerOptions<'a> {
        let mut options = ServerOptions::new()
            .max_replies(max_rows.saturating_add(self.max_queue))
            .max_body_bytes(self.max_body_size)
            .client_timeout(Duration::from_secs(self.client_timeout))
            .shutdown_timeout(Duration::from_secs(self.shutdown_timeout));
        options = self.api_key.iter().fold(options, ServerOptions::api_key);
        options = self.allow_origin.iter().fold(options, ServerOptions::allow_origin);
        self.allow_host.iter().fold(options, ServerOptions::allow_host)
    }

    fn listen(&self) -> Result<TcpListener> {
        let Self { host, port, .. } = self;
        let listener = TcpListener::bind((host.trim_matches(['[', ']']), *port))
            .with_context(|| format!("cannot listen on port {port} of {host}"))?;
        if self.api_key.is_none() && !listener.local_addr()?.ip().is_loopback() {
            output::warn("anyone who can reach this machine can use the server; see --api-key");
        }
        Ok(listener)
    }
}

impl BatchArgs {
    fn options<'a>(&self, draft: Option<&'a Model>) -> SchedulerOptions<'a> {
        let mut options = SchedulerOptions::new().max_rows(self.max_rows);
        options = self.context_length.into_iter().fold(options, SchedulerOptions::context_length);
        options = self.memory_budget.into_iter().fold(options, SchedulerOptions::memory_budget);
        options = self.prefill_chunk.into_iter().fold(options, SchedulerOptions::prefill_chunk);
        options = self.draft_tokens.into_iter().fold(options, SchedulerOptions::draft_tokens);
        options = draft.into_iter().fold(options, SchedulerOptions::draft_model);
        options.prompt_lookup(self.prompt_lookup)
    }
}

pub fn run(args: Args) -> Result<Report> {
    let name = args.model_name.unwrap_or_else(|| args.model.name());
    let options = args.http.options(args.batch.max_rows).model_name(&name);
    // A wrong flag or a port in use is reported before the model has taken minutes to load.
    options.check()?;
    let listener = args.http.listen()?;

    let source = args.model.open()?;
    let (tokenizer, model) = (Arc::new(Tokenizer::load(&source)?), args.model.load(&source)?);
    let load_draft = |path: &PathBuf| args.model.load_untuned(&model::open(path)?);
    let draft = args.batch.draft.as_ref().map(load_draft).transpose()?;
    if draft.as_ref().is_some_and(|it| it.config().vocab_size() != model.config().vocab_size()) {
        output::warn(
            "the draft's vocabulary differs in size; it helps only with the same tokenizer",
        );
    }
    if !tokenizer.has_chat_template() {
        output::warn("this model has no chat template, so only /v1/completions will work");
    }
    let options = options.scheduler(args.batch.options(draft.as_ref()));
    let server = Server::new(&model, &tokenizer, options.template(args.template.options()))?;

    let shutdown = server.shutdown_handle();
    interrupt::on_first_signal(move || {
        shutdown.start();
        output::note("Finishing the open replies; another Ctrl-C stops at once.");
    })?;
    let (url, context) = (format!("http://{}/v1", listener.local_addr()?), server.context_length());
    output::note(format_args!("Serving {name}, with a context of {context} tokens, at {url}"));
    server.run(listener)?;
    Ok(Report::new(json!({ "model": name, "url": url, "context_length": context }), ""))
}
