//! The paths and their handlers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::access::Access;
use crate::engine::Client;
use crate::error::{ApiError, Result};
use crate::metrics::{self, Metrics};
use crate::reply::Reply;
use crate::request::{self, Context, Reader};

/// What the handlers share.
pub struct App {
    pub context: Arc<Context>,
    pub engine: Client,
    pub metrics: Metrics,
    pub max_body_bytes: usize,
    pub client_timeout: Duration,
    pub draining: CancellationToken,
    /// In seconds since 1970.
    pub started: u64,
}

type Shared = State<Arc<App>>;

impl App {
    pub fn router(self, access: Access, is_loopback: bool) -> Router {
        let metrics = self.metrics.clone();
        let count = move |response: Response| {
            metrics.count_response(response.status());
            std::future::ready(response)
        };
        let router = Router::new()
            .route("/v1/chat/completions", post(|app, body| generate(app, body, request::chat)))
            .route("/v1/completions", post(|app, body| generate(app, body, request::completion)))
            .route("/v1/models", get(models))
            .route("/v1/models/{*name}", get(model))
            .route("/health", get(health))
            .route("/metrics", get(report))
            .fallback(|method, uri| no_route(StatusCode::NOT_FOUND, method, uri))
            .method_not_allowed_fallback(|method, uri| {
                no_route(StatusCode::METHOD_NOT_ALLOWED, method, uri)
            })
            .with_state(Arc::new(self));
        access.guard(router, is_loopback).layer(map_response(count))
    }

    async fn read(&self, body: Body) -> Result<Bytes> {
        let too_large = || {
            let message = format!("the body is over the limit of {} bytes", self.max_body_bytes);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).code("request_too_large")
        };
        if body.size_hint().lower() > self.max_body_bytes as u64 {
            return Err(too_large());
        }
        let reading =
            timeout(self.client_timeout, Limited::new(body, self.max_body_bytes).collect());
        match self.draining.run_until_cancelled(reading).await {
            Some(Ok(Ok(body))) => Ok(body.to_bytes()),
            Some(Ok(Err(error))) if error.is::<LengthLimitError>() => Err(too_large()),
            Some(Ok(Err(error))) => Err(ApiError::new(StatusCode::BAD_REQUEST, error)),
            Some(Err(_)) => {
                let message = format!("the body did not arrive within {:?}", self.client_timeout);
                Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
            }
            None => Err(ApiError::shutting_down()),
        }
    }

    fn describe_model(&self) -> Value {
        json!({
            "id": self.context.model_name,
            "object": "model",
            "created": self.started,
            "owned_by": "mlx-rs",
            "context_length": self.context.context_length,
        })
    }
}

async fn generate(State(app): Shared, body: Body, reader: Reader) -> Result<Response> {
    // The body comes first, so that a slow sender holds no place.
    let body = app.read(body).await?;
    let (arrival, place, context) =
        (Instant::now(), app.context.queue.enter()?, app.context.clone());
    // The place goes with the work, which continues if the client leaves.
    let plan = spawn_blocking(move || context.plan(&body, place, reader));
    let plan = plan.await.map_err(ApiError::internal)??;
    let reply = Reply::new(plan.format, plan.choices.len(), app.context.clone());
    let updates = app.engine.submit(plan.choices, plan.param, arrival).await?;
    reply.respond(updates).await
}

async fn models(State(app): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": [app.describe_model()] }))
}

async fn model(
    State(app): Shared,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    app.context.check_model(&name.map_err(|error| ApiError::invalid("model", error))?)?;
    Ok(Json(app.describe_model()))
}

async fn health(State(app): Shared) -> Result<Json<Value>> {
    app.engine.check()?;
    Ok(Json(json!({ "status": "ok" })))
}

async fn report(State(app): Shared) -> impl IntoResponse {
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], app.metrics.text())
}

async fn no_route(status: StatusCode, method: Method, uri: Uri) -> ApiError {
    ApiError::new(status, format_args!("this server has no {method} {}", uri.path()))
}
