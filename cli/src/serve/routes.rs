use axum::Router;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use burn_moe::engine::Load;
use serde_json::{Value, json};
use tokio_stream::StreamExt;

use super::error::{ApiError, Result, json_response};
use super::parameters::Parameters;
use super::response::Pending;
use super::{Server, chat, completions};

/// How much of a body that is too large is read and dropped. A client that is cut off while it still sends sees a
/// broken connection, not the error.
const MAX_DISCARDED: usize = 256 << 20;

pub(super) fn router(server: &'static Server) -> Router {
    Router::new()
        .route("/health", get(health))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/chat/completions", post(complete_chat))
        .route("/v1/completions", post(complete_text))
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
        .with_state(server)
}

async fn health(State(server): State<&'static Server>) -> Response {
    let Load { running, waiting, .. } = server.engine.load();
    json_response(StatusCode::OK, &json!({ "status": "ok", "running": running, "waiting": waiting }))
}

async fn models(State(server): State<&'static Server>, headers: HeaderMap) -> Result<Response> {
    authorize(server, &headers)?;
    Ok(json_response(StatusCode::OK, &json!({ "object": "list", "data": [describe(server)] })))
}

async fn model(
    State(server): State<&'static Server>,
    name: std::result::Result<Path<String>, PathRejection>,
    headers: HeaderMap,
) -> Result<Response> {
    authorize(server, &headers)?;
    let Path(name) = name.map_err(|error| ApiError::new(error.status(), error.body_text()))?;
    if name != server.name {
        let message = format!("there is no model {name:?}, only {:?}", server.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found"));
    }
    Ok(json_response(StatusCode::OK, &describe(server)))
}

fn describe(server: &Server) -> Value {
    json!({
        "id": server.name, "object": "model", "created": server.started, "owned_by": "burn-moe",
        "max_model_len": server.engine.size().context,
    })
}

async fn complete_chat(State(server): State<&'static Server>, request: Request) -> Result<Response> {
    complete(server, request, chat::start).await
}

async fn complete_text(State(server): State<&'static Server>, request: Request) -> Result<Response> {
    complete(server, request, completions::start).await
}

async fn complete(
    server: &'static Server,
    request: Request,
    start: fn(&'static Server, Parameters) -> Result<Pending>,
) -> Result<Response> {
    authorize(server, request.headers())?;
    let body = read(request.into_body(), server.max_body).await?;
    let full = "the queue is full; try again later";
    let permit = server.room.try_acquire();
    let permit = permit.map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, full).with_code("queue_full"))?;
    // The permit goes along, so that it still counts this work if the client leaves.
    let work = move || (Parameters::parse(&body).and_then(|parameters| start(server, parameters)), permit);
    let (pending, permit) = tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?;
    let pending = pending?;
    pending.respond(permit).await
}

async fn read(body: Body, limit: usize) -> Result<Vec<u8>> {
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0usize);
    while let Some(chunk) = chunks.next().await {
        let unreadable =
            |error: axum::Error| ApiError::new(StatusCode::BAD_REQUEST, format!("unreadable body: {error}"));
        let chunk = chunk.map_err(unreadable)?;
        length += chunk.len();
        if length <= limit {
            bytes.extend_from_slice(&chunk);
        } else if length - limit > MAX_DISCARDED {
            break;
        }
    }
    if length > limit {
        let message = format!("the body is larger than the limit of {limit} bytes");
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_code("request_too_large"));
    }
    Ok(bytes)
}

fn authorize(server: &Server, headers: &HeaderMap) -> Result<()> {
    let Some(key) = &server.key else { return Ok(()) };
    let given = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
    if given.is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case(b"bearer ") && is_key(token, key.as_bytes())) {
        return Ok(());
    }
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong").with_code("invalid_api_key"))
}

/// Takes a time that depends on the length of `given`, and not on how much of it is right.
fn is_key(given: &[u8], key: &[u8]) -> bool {
    let pairs = given.iter().zip(key.iter().cycle());
    pairs.fold(given.len() ^ key.len(), |wrong, (a, b)| std::hint::black_box(wrong | usize::from(a ^ b))) == 0
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {method} {}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
