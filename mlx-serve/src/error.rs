//! Errors, in OpenAI's shape.

use std::fmt::Display;

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use mlx_rs::ErrorKind;
use serde_json::{Value, json};

/// A message may quote the request, which can be megabytes long.
const MAX_MESSAGE_CHARACTERS: usize = 2000;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// Why a request failed.
#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: shorten(message), param: None, code: None }
    }

    /// Status 400, for the field with the path `param`.
    pub fn invalid(param: impl Display, message: impl Display) -> Self {
        let param = shorten(param);
        let error = Self::new(StatusCode::BAD_REQUEST, format_args!("{param}: {message}"));
        Self { param: Some(param), ..error }
    }

    /// An error of the library, which blames `param` unless the fault is the server's.
    pub fn from_library(param: &str, error: &mlx_rs::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::Unsupported => Self::invalid(param, error),
            _ => Self::internal(error),
        }
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn shutting_down() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
            .code("shutting_down")
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// The body of a response, or the last event of a stream.
    pub fn json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(RETRY_AFTER, HeaderValue::from(1))]),
            StatusCode::UNAUTHORIZED => {
                Some([(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))])
            }
            _ => None,
        };
        (self.status, header, Json(self.json())).into_response()
    }
}

fn shorten(text: impl Display) -> String {
    let mut text = text.to_string();
    if let Some((end, _)) = text.char_indices().nth(MAX_MESSAGE_CHARACTERS) {
        text.replace_range(end.., "…");
    }
    text
}

/// Returns [`ApiError::invalid`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $param:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::ApiError::invalid($param, format_args!($($message)+)));
        }
    };
}

pub(crate) use require;
