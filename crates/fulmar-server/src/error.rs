//! A failed request, and each API's way of saying so.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use fulmar_engine::EngineError;
use fulmar_runtime::RequestError;
use fulmar_text::TextError;
use serde_json::{Value, json};

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug, Clone)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
    /// Agents shorten their history when they recognise this.
    pub too_long: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, too_long: false }
    }

    /// A 400 that reads "`param` problem".
    pub fn field(param: &str, problem: impl std::fmt::Display) -> Self {
        // The problem may quote the value, which may be huge.
        let message: String = format!("`{param}` {problem}").chars().take(500).collect();
        Self { param: Some(param.into()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    fn kind(&self) -> &'static str {
        match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        }
    }

    pub fn openai(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { self.kind() };
        let code = match self.status {
            StatusCode::UNAUTHORIZED => Some("invalid_api_key"),
            _ => self.too_long.then_some("context_length_exceeded"),
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": code}})
    }

    pub fn anthropic(&self) -> Value {
        let lead = if self.too_long { "prompt is too long: " } else { "" };
        json!({"type": "error", "error": {"type": self.kind(), "message": format!("{lead}{}", self.message)}})
    }

    /// The response in the shape of the API that `path` belongs to.
    pub fn respond(&self, path: &str) -> Response {
        let body = if path.starts_with("/v1/messages") { self.anthropic() } else { self.openai() };
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.status, advice, json_response(&body)).into_response()
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        let status =
            if error.is_bad_request() { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR };
        let too_long = matches!(error, RequestError::Engine(EngineError::PromptTooLong { .. }));
        let message = match error {
            RequestError::Text(TextError::NoTemplate) => {
                "this model has no chat template; use /v1/completions or serve an instruction-tuned model"
                    .into()
            }
            other => other.to_string(),
        };
        Self { too_long, ..Self::new(status, message) }
    }
}

impl From<TextError> for ApiError {
    fn from(error: TextError) -> Self {
        RequestError::from(error).into()
    }
}

pub(crate) fn json_response(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json_text(body)).into_response()
}

/// Quicker than `Display`, which goes through a formatter for every few bytes.
pub(crate) fn json_text(value: &Value) -> String {
    serde_json::to_string(value).expect("keys are strings")
}
