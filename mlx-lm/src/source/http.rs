//! HTTP requests to Hugging Face or a mirror of it.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use mlx_rs::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{HeaderValue, Method, Request};
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::environment;
use super::integrity::{Expected, Hash};
use super::retry::{Failure, MAX_RETRIES, Retry, with_retries};
use crate::error::error;

const BEST_EFFORT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;
const MAX_JSON_BYTES: u64 = 64 << 20;
const MAX_MESSAGE_BYTES: u64 = 4096;
const MAX_MESSAGE_CHARS: usize = 500;
/// The statuses of a server that may do better soon.
const TRANSIENT: [u16; 6] = [408, 429, 500, 502, 503, 504];

pub(super) type Response = ureq::http::Response<Body>;

pub(super) struct Client {
    agent: Agent,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    max_retries: u32,
}

impl Client {
    pub fn new() -> Result<Self> {
        Self::with_limits(MAX_RETRIES, environment::timeout())
    }

    /// For files that we can do without, so that a dead network costs little.
    pub fn best_effort() -> Result<Self> {
        Self::with_limits(0, environment::timeout().min(BEST_EFFORT_TIMEOUT))
    }

    fn with_limits(max_retries: u32, timeout: Duration) -> Result<Self> {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        #[allow(deprecated, reason = "only the far larger aws-lc has post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(roots.into());
        let timeout = Some(timeout);
        let config = Agent::config_builder()
            .user_agent(concat!("mlx-rs/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_send_request(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout);
        let bearer = environment::token().map(|token| format!("Bearer {token}").try_into());
        let authorization = bearer.transpose().map_err(|_| {
            error!(InvalidArgument, "HF_TOKEN or the saved token has a control character in it")
        })?;
        let (agent, endpoint) = (config.build().into(), environment::endpoint()?);
        Ok(Self { agent, endpoint, authorization, max_retries })
    }

    pub fn with_retries<T>(&self, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        with_retries(self.max_retries, attempt)
    }

    pub fn json<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.with_retries(|| {
            let body = self.successful(self.get(route, 0)?)?.into_body().into_reader();
            serde_json::from_reader(io::BufReader::new(body.take(MAX_JSON_BYTES))).map_err(
                |cause| {
                    if cause.is_io() {
                        return transport_failure(io::Error::from(cause).into());
                    }
                    let message = "the reply is not the Hub's, and may be a proxy's page";
                    Retry::Backoff.on(error!(Io, "{message}: {cause}"))
                },
            )
        })
    }

    /// The size and hash of a file, as far as the server tells them.
    pub fn describe(&self, route: &str) -> Result<Expected> {
        self.with_retries(|| {
            let mut expected = Expected::default();
            let response = self.follow(Method::HEAD, route, 0, &mut |response| {
                // The ETag of a CDN or a proxy is not the file's hash, even if it looks like one.
                let is_file =
                    response.status() == 200 && header(response, "x-repo-commit").is_some();
                let either = |linked, own| {
                    header(response, linked).or(header(response, own).filter(|_| is_file))
                };
                let hash = either("x-linked-etag", "etag").and_then(Hash::from_etag);
                let size = either("x-linked-size", "content-length").and_then(|n| n.parse().ok());
                expected.hash = expected.hash.take().or(hash);
                expected.size = expected.size.or(size.filter(|&size| size > 0));
                expected.hash.is_some() && expected.size.is_some()
            })?;
            // Any other refusal is left to the GET, since some mirrors refuse only HEAD.
            if TRANSIENT.contains(&response.status().as_u16()) {
                return Err(self.refusal(response));
            }
            Ok(expected)
        })
    }

    /// Asks for the bytes from `start` on. The reply may have any status.
    pub fn get(&self, route: &str, start: u64) -> Result<Response, Failure> {
        self.follow(Method::GET, route, start, &mut |_| false)
    }

    pub fn successful(&self, response: Response) -> Result<Response, Failure> {
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(response)) }
    }

    /// Follows redirects until `is_enough` accepts a reply. We do this ourselves because the Hub
    /// describes a file in its redirect, and because each address has its own proxy and token.
    fn follow(
        &self,
        method: Method,
        route: &str,
        start: u64,
        is_enough: &mut dyn FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        let join = |base: &Url, path: &str| {
            base.join(path).map_err(|cause| error!(Io, "{} is not a URL: {cause}", quoted(path)))
        };
        let mut url = join(&self.endpoint, route)?;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&method, &url, start)?;
            let location = header(&response, "location");
            match (is_enough(&response), response.status().is_redirection(), location) {
                (false, true, Some(location)) => url = join(&url, location)?,
                _ => return Ok(response),
            }
        }
        Err(error!(Io, "the server redirected more than {MAX_REDIRECTS} times").into())
    }

    fn send(&self, method: &Method, url: &Url, start: u64) -> Result<Response, Failure> {
        let mut request = Request::builder()
            .method(method)
            .uri(url.as_str())
            .header("accept-encoding", "identity");
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        if let Some(authorization) = &self.authorization
            && url.origin() == self.endpoint.origin()
        {
            request = request.header("authorization", authorization);
        }
        let proxy = environment::proxy(url)?;
        let through =
            proxy.as_ref().map(|p| format!(" through the proxy {}:{}", p.host(), p.port()));
        let sent = request.body(()).map_err(ureq::Error::from).and_then(|request| {
            self.agent.run(self.agent.configure_request(request).proxy(proxy).build())
        });
        sent.map_err(|cause| {
            let Failure { error, retry } = transport_failure(cause);
            let origin = url.origin().ascii_serialization();
            retry.on(error.context(origin + &through.unwrap_or_default()))
        })
    }

    /// The server's own words for a status that is not success, and what to do about it.
    fn refusal(&self, mut response: Response) -> Failure {
        let status = response.status().as_u16();
        let message = header(&response, "x-error-message").map(str::to_owned).or_else(|| {
            let body = response.body_mut().as_reader().take(MAX_MESSAGE_BYTES);
            Some(serde_json::from_reader::<_, Value>(body).ok()?["error"].as_str()?.to_owned())
        });
        let message = message.map(|text| format!(" {}", quoted(&text))).unwrap_or_default();
        let has_token = self.authorization.is_some();
        let advice = match (header(&response, "x-error-code"), status) {
            (Some("RevisionNotFound"), _) => "it has no such branch, tag or commit",
            (Some("EntryNotFound"), _) => "it has no such file",
            (Some("GatedRepo"), _) if has_token => "it is gated; ask for access on its page",
            (Some("GatedRepo"), _) => "it is gated; ask for access on its page, and set HF_TOKEN",
            (_, 401) if has_token => "HF_TOKEN or the saved token is not accepted",
            (_, 403 | 404) if has_token => "it does not exist, or the token has no access to it",
            (_, 401 | 403 | 404) => "it does not exist, or it is private and needs HF_TOKEN",
            _ => {
                let retry = match (TRANSIENT.contains(&status), retry_after(&response)) {
                    (true, Some(wait)) => Retry::After(wait),
                    (true, None) => Retry::Backoff,
                    (false, _) => Retry::Never,
                };
                return retry.on(error!(Io, "HTTP {status}{message}"));
            }
        };
        error!(NotFound, "HTTP {status}{message}: {advice}").into()
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    str::from_utf8(response.headers().get(name)?.as_bytes()).ok()
}

/// A server's text, cut short, and with everything escaped that a terminal would act on.
pub(super) fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(MAX_MESSAGE_CHARS).collect::<String>())
}

/// The wait in `Retry-After`, or in the Hub's `RateLimit: "api";r=0;t=SECONDS`.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    if let Some(text) = header(response, "retry-after") {
        let wait = || Some(DateTime::parse_from_rfc2822(text).ok()?.to_utc() - Utc::now());
        return seconds(text).or_else(|| Some(wait()?.to_std().unwrap_or_default()));
    }
    let mut fields = header(response, "ratelimit")?.split(';').map(str::trim);
    fields.find(|&field| field == "r=0")?;
    seconds(fields.next()?.strip_prefix("t=")?)
}

pub(super) fn transport_failure(cause: ureq::Error) -> Failure {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let retry = match &cause {
        // The user has already waited as long as they chose to.
        ureq::Error::Timeout(_) => {
            return error!(Io, "timed out; HF_HUB_DOWNLOAD_TIMEOUT sets the limit").into();
        }
        ureq::Error::Io(cause) => match cause.kind() {
            BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof => Retry::Backoff,
            _ => Retry::Never,
        },
        ureq::Error::Protocol(_) => Retry::Backoff,
        _ => Retry::Never,
    };
    retry.on(error!(Io, "{}", cause.to_string().escape_debug()))
}
