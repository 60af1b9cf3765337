use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};
use burn_moe::engine::Load;
use serde_json::{Value, json};
use tokio_stream::StreamExt;

use super::budget::{Charge, parsed_size};
use super::connections::Link;
use super::error::{ApiError, Result, json_response};
use super::parameters::Parameters;
use super::pending::{Pending, Task, Ticket, aside, json_body, outgoing};
use super::report::Record;
use super::{Server, chat, completions, responses, tokens};

/// How much of a body that is refused is read and dropped. A client that is cut off while it still sends sees a
/// broken connection, not the error.
const MAX_DISCARDED: usize = 256 << 20;
/// A larger body takes long to parse and tokenise, so it waits only for others like it.
const SMALL_BODY: usize = 256 << 10;

const HEALTH: &str = "/health";
const METRICS: &str = "/metrics";
const MODELS: &str = "/v1/models";
const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const TOKENIZE: &str = "/tokenize";
const DETOKENIZE: &str = "/detokenize";

pub(super) fn router(server: &'static Server) -> Router {
    Router::new()
        .route(HEALTH, get(health))
        .route(METRICS, get(metrics))
        .route(MODELS, get(models))
        .route("/v1/models/{*name}", get(model))
        .route(CHAT, generating(chat::task))
        .route(TEXT, generating(completions::task))
        .route(RESPONSES, generating(responses::task))
        .route(TOKENIZE, answering(tokens::tokenize))
        .route(DETOKENIZE, answering(tokens::detokenize))
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
        .layer(server.access.cors())
        .layer(from_fn_with_state(server, admit))
        .with_state(server)
}

/// Turns foreign web pages away, and reports every request but those that monitors repeat.
async fn admit(State(server): State<&'static Server>, mut request: Request, next: Next) -> Response {
    request.extensions().get::<Link>().inspect(|link| link.touch());
    let path = request.uri().path();
    let is_monitor = [HEALTH, METRICS].contains(&path);
    let route = [MODELS, CHAT, TEXT, RESPONSES, TOKENIZE, DETOKENIZE]
        .into_iter()
        .find(|&route| path.starts_with(route))
        .unwrap_or("other");
    let record = (!is_monitor).then(|| Arc::new(Record::new(&server.reporter, route)));
    if let Some(record) = &record {
        request.extensions_mut().insert(record.clone());
    }
    let response = match server.access.check_page(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    // A stream has only begun.
    if response.headers().get(CONTENT_TYPE).is_none_or(|kind| kind != "text/event-stream") {
        record.inspect(|record| record.end(response.status()));
    }
    response
}

async fn health(State(server): State<&'static Server>) -> Response {
    let Load { running, waiting, .. } = server.engine.load();
    if server.engine.outage().is_some() {
        // Anyone may ask, so the worker's address is only in the log.
        return json_response(StatusCode::SERVICE_UNAVAILABLE, &json!({ "status": "a worker has failed" }));
    }
    json_response(StatusCode::OK, &json!({ "status": "ok", "running": running, "waiting": waiting }))
}

async fn metrics(State(server): State<&'static Server>, headers: HeaderMap) -> Result<Response> {
    server.access.check_key(&headers)?;
    let text = server.reporter.metrics(server.engine.load(), server.budget.used()).map_err(ApiError::internal)?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

async fn models(State(server): State<&'static Server>, headers: HeaderMap) -> Result<Response> {
    server.access.check_key(&headers)?;
    Ok(json_response(StatusCode::OK, &json!({ "object": "list", "data": [describe(server)] })))
}

async fn model(
    State(server): State<&'static Server>,
    name: std::result::Result<Path<String>, PathRejection>,
    headers: HeaderMap,
) -> Result<Response> {
    server.access.check_key(&headers)?;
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

/// What the connection and [`admit`] have given a request.
type Context = (Extension<Link>, Extension<Arc<Record>>);

/// The route of a protocol that generates.
fn generating(task: fn(&'static Server, Parameters) -> Result<Task>) -> MethodRouter<&'static Server> {
    post(move |State(server), context, request| async move {
        let start = move |parameters, ticket| Pending::start(server, task(server, parameters)?, ticket);
        accept(server, context, request, start).await?.respond().await
    })
}

/// A route that needs only the tokenizer.
fn answering(answer: fn(&Server, Parameters) -> Result<String>) -> MethodRouter<&'static Server> {
    post(move |State(server), context, request| async move {
        let write =
            move |parameters, ticket: Ticket| Ok(outgoing(answer(server, parameters)?, ticket.charge, ticket.busy));
        accept(server, context, request, write).await.map(json_body)
    })
}

/// Reads a request and gives it a place in the queue. Then `work` gets its parameters, on another thread.
async fn accept<T: Send + 'static>(
    server: &'static Server,
    (Extension(link), Extension(record)): Context,
    request: Request,
    work: impl FnOnce(Parameters, Ticket) -> Result<T> + Send + 'static,
) -> Result<T> {
    server.access.check_key(request.headers())?;
    let account = server.budget.account();
    let mut charge = account.charge();
    let body =
        tokio::time::timeout(server.patience, read(request.into_body(), server.max_body, &mut charge, &link)).await;
    let late = format!("the body did not arrive within {} s", server.patience.as_secs());
    let body = body.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, late).with_code("request_timeout"))??;

    let full = "the queue is full; try again later";
    let place = server.room.try_acquire();
    let place = place.map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, full).with_code("queue_full"))?;
    let mut ticket = Ticket { account, charge, record, busy: link.busy(), _place: place };
    let readers = if body.len() <= SMALL_BODY { &server.small_readers } else { &server.large_readers };
    let reader = readers.acquire().await.map_err(ApiError::internal)?;
    // The ticket and the reader go along, so that they still count this work if the client leaves.
    let done = aside(move || {
        let _reader = reader;
        ticket.charge.set(parsed_size(&body))?;
        work(Parameters::parse(&body)?, ticket)
    });
    done.await?
}

/// The body, for which `charge` grows as it arrives.
async fn read(body: Body, limit: usize, charge: &mut Charge, link: &Link) -> Result<Vec<u8>> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Ok(Vec::new());
    let mut length = 0usize;
    while let Some(chunk) = chunks.next().await {
        let unreadable =
            |error: axum::Error| ApiError::new(StatusCode::BAD_REQUEST, format!("unreadable body: {error}"));
        let chunk = chunk.map_err(unreadable)?;
        link.touch();
        length += chunk.len();
        if length > limit {
            let message = format!("the body is larger than the limit of {limit} bytes");
            bytes = Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_code("request_too_large"));
        }
        bytes = bytes.and_then(|mut bytes| {
            bytes.extend_from_slice(&chunk);
            charge.set(bytes.capacity())?;
            Ok(bytes)
        });
        if bytes.is_err() {
            charge.set(0)?;
        }
        if length.saturating_sub(limit) > MAX_DISCARDED {
            break;
        }
    }
    bytes
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {method} {}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
