//! Who may call: the API key, and the checks that keep web pages out.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, RETRY_AFTER};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::map_request_with_state;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{ApiError, Result};

#[derive(Clone, Default)]
pub struct Access {
    pub key: Option<String>,
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
}

impl Access {
    pub fn check(&self) -> Result<(), String> {
        let is_key = |key: &String| !key.is_empty() && key.bytes().all(|b| b.is_ascii_graphic());
        if !self.key.iter().all(is_key) {
            return Err("the API key must be printable ASCII without spaces, and not empty".into());
        }
        if let Some(origin) = self.origins.iter().find(|text| *text != "*" && !is_origin(text)) {
            return Err(format!("{origin:?} is not an origin, such as https://example.com"));
        }
        let is_name = |name: &str| name.parse::<Authority>().is_ok_and(|it| it.host() == name);
        match self.hosts.iter().find(|name| !is_name(name)) {
            Some(name) => Err(format!("{name:?} is not a host's name without a port")),
            None => Ok(()),
        }
    }

    /// Puts the checks in front of `router`.
    pub fn guard(self, router: Router, is_loopback: bool) -> Router {
        let access = Arc::new(self);
        let mut router = router.layer(map_request_with_state(access.clone(), check_key));
        if !access.origins.is_empty() {
            // Outside the key's check, because a browser's preflight has no key. `check_origin`
            // lets only the allowed origins come this far.
            let cors = CorsLayer::new()
                .allow_origin(AllowOrigin::mirror_request())
                .allow_methods([Method::GET, Method::POST])
                .allow_headers(AllowHeaders::mirror_request())
                .expose_headers([RETRY_AFTER]);
            router = router.layer(cors);
        }
        if is_loopback {
            router = router.layer(map_request_with_state(access.clone(), check_host));
        }
        router.layer(map_request_with_state(access, check_origin))
    }
}

fn is_origin(text: &str) -> bool {
    let Ok(uri) = text.parse::<Uri>() else { return false };
    let parts = uri.scheme().zip(uri.authority());
    parts.is_some_and(|(scheme, host)| text == format!("{scheme}://{host}") && !text.contains('*'))
}

async fn check_key(State(access): State<Arc<Access>>, request: Request) -> Result<Request> {
    let Some(key) = &access.key else { return Ok(request) };
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let is_right = header.and_then(|text| text.split_once(' ')).is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer")
            && given.trim().as_bytes().ct_eq(key.as_bytes()).into()
    });
    if is_right || request.uri().path() == "/health" {
        return Ok(request);
    }
    let message = "the API key is wrong or missing; send it as \"Authorization: Bearer KEY\"";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"))
}

/// Without CORS headers a page cannot read a reply, but its POST would still run. A browser names
/// the page's origin in every POST.
async fn check_origin(State(access): State<Arc<Access>>, request: Request) -> Result<Request> {
    let is_allowed = |origin| access.origins.iter().any(|it| it == "*" || origin == it);
    match request.headers().get(ORIGIN) {
        Some(origin) if !is_allowed(origin) => Err(forbidden("origin", origin)),
        _ => Ok(request),
    }
}

/// A site can point its own name at loopback, and its pages then count as the server's own.
async fn check_host(State(access): State<Arc<Access>>, request: Request) -> Result<Request> {
    let is_allowed = |header: &HeaderValue| {
        let Ok(authority) = Authority::try_from(header.as_bytes()) else { return false };
        let name = authority.host();
        let mut known = access.hosts.iter().map(String::as_str).chain(["localhost"]);
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || known.any(|known| known.eq_ignore_ascii_case(name))
    };
    match request.headers().get(HOST) {
        Some(host) if !is_allowed(host) => Err(forbidden("host", host)),
        _ => Ok(request),
    }
}

fn forbidden(what: &str, value: &HeaderValue) -> ApiError {
    let message = format!("the {what} {value:?} is not allowed; see the option --allow-{what}");
    ApiError::new(StatusCode::FORBIDDEN, message)
}
