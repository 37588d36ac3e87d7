//! Starts and stops the server's two threads.

use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, thread};

use mlx_lm::{Model, Scheduler, Tokenizer};
use mlx_rs::{Error, Result};
use tokio::runtime;
use tokio::sync::mpsc::unbounded_channel;
use tokio_util::sync::CancellationToken;

use crate::connections::{Connections, Stages};
use crate::engine::{Client, Engine};
use crate::metrics::Metrics;
use crate::options::ServerOptions;
use crate::queue::Queue;
use crate::request::Context;
use crate::routes::App;

/// The threads that parse requests, tokenize and compile schemas.
const MAX_PREPARING_THREADS: usize = 8;

/// A server that is ready to [`run`](Self::run).
pub struct Server<'a> {
    scheduler: Scheduler<'a>,
    context: Context,
    options: ServerOptions<'a>,
    stages: Stages,
}

impl<'a> Server<'a> {
    /// Checks the options and sets up the scheduler. The tokenizer is shared with the threads that
    /// read requests.
    pub fn new(
        model: &'a Model,
        tokenizer: &'a Arc<Tokenizer>,
        options: impl Into<ServerOptions<'a>>,
    ) -> Result<Self> {
        let options = options.into();
        options.check()?;
        let scheduler = Scheduler::new(model, tokenizer, options.scheduler.clone())?;
        let context = Context {
            model_name: options.model_name.clone(),
            tokenizer: tokenizer.clone(),
            template: options.template.clone(),
            vocab_size: model.config().vocab_size(),
            context_length: scheduler.context_length(),
            queue: Queue::new(options.max_replies),
        };
        Ok(Self { scheduler, context, options, stages: Stages::default() })
    }

    /// The most tokens that a prompt and its reply may have together.
    pub fn context_length(&self) -> usize {
        self.context.context_length
    }

    /// A handle with which another thread can end [`run`](Self::run).
    pub fn shutdown_handle(&self) -> Shutdown {
        Shutdown(self.stages.draining.clone())
    }

    /// Answers requests until a [`Shutdown`] is complete.
    ///
    /// The model runs on the calling thread, which must not be one of an async runtime's. If it
    /// panics, the open requests fail and this returns an error.
    pub fn run(self, listener: TcpListener) -> Result<()> {
        let Self { scheduler, context, options, stages } = self;
        let is_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        listener.set_nonblocking(true)?;

        let ServerOptions { max_replies, client_timeout, shutdown_timeout, .. } = options;
        let (metrics, (jobs, inbox)) = (Metrics::new(), unbounded_channel());
        let app = App {
            context: Arc::new(context),
            engine: Client { jobs, expired: stages.expired.clone() },
            metrics: metrics.clone(),
            max_body_bytes: options.max_body_bytes,
            client_timeout,
            draining: stages.draining.clone(),
            started: crate::reply::now(),
        };
        let router = app.router(options.access, is_loopback);
        let (engine, shutdown) = (Engine::new(scheduler, metrics), stages.draining.clone());
        let connections = Connections { max_replies, client_timeout, shutdown_timeout, stages };

        let http =
            thread::Builder::new().name("mlx-serve".into()).spawn(move || -> Result<()> {
                let mut builder = runtime::Builder::new_current_thread();
                let runtime =
                    builder.enable_all().max_blocking_threads(MAX_PREPARING_THREADS).build()?;
                let result = runtime.block_on(async {
                    connections.serve(listener.try_into()?, router).await;
                    Ok(())
                });
                // A schema may still be compiling, for a request that has gone.
                runtime.shutdown_background();
                result
            })?;
        let outcome = catch_unwind(AssertUnwindSafe(|| engine.run(inbox)));
        shutdown.cancel();
        http.join().map_err(|_| Error::other("the HTTP thread panicked"))??;
        outcome.map_err(|_| Error::other("the scheduler panicked"))
    }
}

impl fmt::Debug for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("options", &self.options).finish_non_exhaustive()
    }
}

/// Ends a [`Server`] from any thread.
#[derive(Clone, Debug)]
pub struct Shutdown(CancellationToken);

impl Shutdown {
    /// Makes the server close its listener, and returns at once. Replies that are not complete
    /// after the [timeout](ServerOptions::shutdown_timeout) end with an error.
    pub fn start(&self) {
        self.0.cancel();
    }
}
