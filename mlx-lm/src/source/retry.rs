//! When a request that failed is made again.

use std::thread;
use std::time::Duration;

use mlx_rs::{Error, Result};

pub(super) const MAX_RETRIES: u32 = 4;
/// How often one call continues a transfer that was cut off after it had made progress.
const MAX_RESUMPTIONS: u32 = 100;
/// The longest wait that a server may ask for.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// The first wait, which doubles with each retry.
const BACKOFF: Duration = Duration::from_millis(250);

pub(super) struct Failure {
    pub error: Error,
    pub retry: Retry,
}

#[derive(Clone, Copy)]
pub(super) enum Retry {
    Never,
    Backoff,
    /// The server has said how long to wait.
    After(Duration),
    /// Some of the file has arrived, and the rest can be asked for at once.
    Resume,
}

impl Retry {
    pub fn on(self, error: Error) -> Failure {
        Failure { error, retry: self }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Retry::Never.on(error)
    }
}

/// Calls `attempt` until it succeeds, or a limit is reached.
pub(super) fn with_retries<T>(
    max_retries: u32,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let (mut retries, mut resumptions) = (0, 0);
    loop {
        let Failure { error, retry } = match attempt() {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        let wait = match retry {
            Retry::Never => return Err(error),
            Retry::Resume if resumptions < MAX_RESUMPTIONS => {
                resumptions += 1;
                continue;
            }
            Retry::After(wait) if wait > MAX_RETRY_AFTER => {
                return Err(error.context(format_args!("try again in {} seconds", wait.as_secs())));
            }
            Retry::After(wait) => wait,
            Retry::Backoff | Retry::Resume => BACKOFF * (1 << retries),
        };
        if retries == max_retries {
            return Err(error.context(format_args!("gave up after {retries} retries")));
        }
        retries += 1;
        thread::sleep(wait);
    }
}
