use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, ApiError>;

/// A failure, as the protocol reports it.
#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

/// An error may quote a whole parameter, and is charged to no account.
fn shortened(text: String) -> String {
    const MAX_BYTES: usize = 1024;
    if text.len() <= MAX_BYTES { text } else { format!("{}…", &text[..text.floor_char_boundary(MAX_BYTES)]) }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: shortened(message.into()), param: None, code: None }
    }

    /// A request that is refused for its parameter `name`.
    pub fn invalid(name: &str, problem: impl std::fmt::Display) -> Self {
        Self {
            param: Some(shortened(name.to_owned())),
            ..Self::new(StatusCode::BAD_REQUEST, format!("{name}: {problem}"))
        }
    }

    /// The same, for a value that is valid elsewhere.
    pub fn unsupported(name: &str, problem: impl std::fmt::Display) -> Self {
        Self::invalid(name, problem).with_code("unsupported_parameter")
    }

    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn json(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

/// For what fails while a request is read. What fails later is [`internal`](ApiError::internal).
impl From<burn_moe::Error> for ApiError {
    fn from(error: burn_moe::Error) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        json_response(self.status, &self.json())
    }
}

pub fn json_response(status: StatusCode, body: &Value) -> Response {
    (status, [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
