//! The server's settings.

use std::fmt;
use std::time::Duration;

use mlx_lm::{SchedulerOptions, TemplateOptions};
use mlx_rs::{Error, ErrorKind, Result};

use crate::access::Access;

/// Options of [`Server::new`](crate::Server::new).
#[derive(Clone)]
#[must_use]
pub struct ServerOptions<'a> {
    pub(crate) model_name: String,
    pub(crate) scheduler: SchedulerOptions<'a>,
    pub(crate) template: TemplateOptions,
    pub(crate) access: Access,
    pub(crate) max_replies: usize,
    pub(crate) max_body_bytes: usize,
    pub(crate) client_timeout: Duration,
    pub(crate) shutdown_timeout: Duration,
}

impl<'a> ServerOptions<'a> {
    /// The defaults, for which `()` also stands.
    pub fn new() -> Self {
        Self {
            model_name: "default".into(),
            scheduler: SchedulerOptions::new(),
            template: TemplateOptions::new(),
            access: Access::default(),
            max_replies: 160,
            max_body_bytes: 4 << 20,
            client_timeout: Duration::from_secs(30),
            shutdown_timeout: Duration::from_secs(5),
        }
    }

    /// The name by which requests ask for the model. The default is `default`.
    pub fn model_name(self, name: impl Into<String>) -> Self {
        Self { model_name: name.into(), ..self }
    }

    /// The batch size, memory budget, context length and speculation.
    pub fn scheduler(self, scheduler: SchedulerOptions<'a>) -> Self {
        Self { scheduler, ..self }
    }

    /// The chat template's variables, where a request does not set them. Tools come only from
    /// requests.
    pub fn template(self, template: TemplateOptions) -> Self {
        Self { template, ..self }
    }

    /// Requires `Authorization: Bearer KEY` on every path but `/health`.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.access.key = Some(key.into());
        self
    }

    /// Adds an origin, such as `https://example.com`, whose pages may call the server. `*` allows
    /// all. By default none may.
    pub fn allow_origin(mut self, origin: impl Into<String>) -> Self {
        self.access.origins.push(origin.into().trim_end_matches('/').to_ascii_lowercase());
        self
    }

    /// Adds a name that the `Host` header may have when the server listens on loopback.
    /// `localhost` and IP addresses are always allowed.
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.access.hosts.push(name.into());
        self
    }

    /// How many replies may be running or waiting. A request beyond that gets status 429. The
    /// default is 160.
    pub fn max_replies(self, max_replies: usize) -> Self {
        Self { max_replies, ..self }
    }

    /// A larger body gets status 413. The default is 4 MiB.
    pub fn max_body_bytes(self, max_body_bytes: usize) -> Self {
        Self { max_body_bytes, ..self }
    }

    /// How long a client may take to send its headers, to send its body, or to read any more of a
    /// response. The default is 30 seconds.
    pub fn client_timeout(self, client_timeout: Duration) -> Self {
        Self { client_timeout, ..self }
    }

    /// How long replies may go on after a [`Shutdown`](crate::Shutdown) starts. The default is
    /// 5 seconds.
    pub fn shutdown_timeout(self, shutdown_timeout: Duration) -> Self {
        Self { shutdown_timeout, ..self }
    }

    /// Returns the error that [`Server::new`](crate::Server::new) would give for one of the
    /// server's own options.
    pub fn check(&self) -> Result<()> {
        let (day, timeout) = (Duration::from_secs(24 * 60 * 60), self.client_timeout);
        let problem = if self.model_name.is_empty() {
            Err("the model's name is empty".into())
        } else if !(1..=1_000_000).contains(&self.max_replies) {
            Err("the number of running and waiting replies must be from 1 to 1000000".into())
        } else if self.max_body_bytes == 0 {
            Err("the largest body must be at least 1 byte".into())
        } else if timeout.is_zero() || timeout > day {
            Err("the client timeout must be above zero, and at most a day".into())
        } else {
            self.access.check()
        };
        problem.map_err(|message| Error::new(ErrorKind::InvalidArgument, message))
    }
}

impl Default for ServerOptions<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl From<()> for ServerOptions<'_> {
    fn from((): ()) -> Self {
        Self::new()
    }
}

// Written out so that the key stays out of logs.
impl fmt::Debug for ServerOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerOptions")
            .field("model_name", &self.model_name)
            .field("max_replies", &self.max_replies)
            .finish_non_exhaustive()
    }
}
