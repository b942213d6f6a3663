//! How each dialect reports a failure.

use bytes::Bytes;
use serde_json::{Value, json};
use tailrace_core::{Error, ErrorKind};

use crate::{Dialect, Reply};

const EMPTY: &str = "empty";
/// Anthropic's tool runner asks for a thread by default. At this code it sends its whole history, from then on.
const NO_THREADS: &str = "thread_unsupported_request";

/// A text or a list with nothing in it, for which TEI has a status of its own.
pub(crate) fn empty(message: String) -> Error {
    Error::invalid(message).with_code(EMPTY)
}

pub(crate) fn no_threads() -> Error {
    let message = "`thread` is not supported, since this server stores no messages; leave it out, and send them all";
    Error::invalid(message).with_code(NO_THREADS)
}

/// Whether a prompt, or a prompt and its limit, were refused as too long. Agents then shorten their history. Only the
/// words tell, since the refusal may be a remote endpoint's: these are ours, vLLM's, llama.cpp's, Bedrock's and TGI's.
pub fn is_context_overflow(error: &Error) -> bool {
    #[rustfmt::skip]
    const WORDS: [&str; 8] = [
        "the context holds", "the KV cache holds", "more than the context of",
        "maximum context length", "exceeds the available context size", "is too long for requested model",
        "`inputs` must have less than", "`inputs` tokens + `max_new_tokens` must be",
    ];
    error.kind() == ErrorKind::Invalid && WORDS.iter().any(|words| error.message().contains(words))
}

/// Codex retries at any code but those that it knows.
pub(crate) fn responses_code(error: &Error) -> &'static str {
    match error.kind() {
        _ if is_context_overflow(error) => "context_length_exceeded",
        ErrorKind::Invalid | ErrorKind::Malformed | ErrorKind::TooLarge => "invalid_prompt",
        ErrorKind::Overloaded => "rate_limit_exceeded",
        _ => "server_error",
    }
}

impl Dialect {
    /// The reply to a request that failed before its first byte was sent.
    pub fn error(self, error: &Error) -> Reply {
        let is_djl = self.is_djl();
        let status = match error.kind() {
            ErrorKind::Invalid if self == Self::Tei && error.code() == Some(EMPTY) => 400,
            ErrorKind::Invalid if matches!(self, Self::Tgi | Self::Tei) => 422,
            ErrorKind::Failed | ErrorKind::InvalidOutput if matches!(self, Self::Tgi | Self::Tei) => 424,
            ErrorKind::Invalid | ErrorKind::Failed | ErrorKind::InvalidOutput if is_djl => 424,
            ErrorKind::Overloaded if is_djl || self == Self::TorchServe => 503,
            ErrorKind::Failed | ErrorKind::InvalidOutput | ErrorKind::Broken if self == Self::Converse => 424,
            ErrorKind::TimedOut if self == Self::Converse => 408,
            ErrorKind::Malformed | ErrorKind::Invalid => 400,
            ErrorKind::NotFound => 404,
            ErrorKind::TooLarge => 413,
            ErrorKind::InvalidOutput => 422,
            ErrorKind::Overloaded => 429,
            // The fault lies between a gateway and its far side, not with the caller.
            ErrorKind::Denied | ErrorKind::Broken => 502,
            ErrorKind::Unavailable => 503,
            ErrorKind::TimedOut => 504,
            _ => 500,
        };
        self.error_with_status(error, status)
    }

    fn is_djl(self) -> bool {
        matches!(self, Self::Lmi | Self::LmiOutputs | Self::JumpStart)
    }

    /// For what HTTP itself has a status for, such as a missing key.
    pub fn error_with_status(self, error: &Error, status: u16) -> Reply {
        let body = match self {
            _ if self.is_djl() => json!({"error": error.message(), "code": status}),
            Self::OpenAi => openai_error_body(error, status),
            Self::Responses => responses_error_body(error, status),
            Self::Messages => messages_error_body(error, status),
            Self::Converse => return converse_error(error, status),
            Self::Tei => tei_error_body(error),
            Self::TorchServe => {
                let exception = match status {
                    404 => "ModelNotFoundException",
                    503 => "ServiceUnavailableException",
                    500.. => "InternalServerException",
                    _ => "BadRequestException",
                };
                json!({"code": status, "type": exception, "message": error.message()})
            }
            _ => tgi_error_body(error),
        };
        Reply::json(status, &body)
    }
}

fn openai_error_body(error: &Error, status: u16) -> Value {
    let kind = match status {
        404 => "NotFoundError",
        422 => "InvalidOutputError",
        429 => "RateLimitError",
        503 => "ServiceUnavailableError",
        500.. => "InternalServerError",
        _ => "BadRequestError",
    };
    json!({"error": {"message": error.message(), "type": kind, "param": null, "code": status}})
}

fn responses_error_body(error: &Error, status: u16) -> Value {
    let (kind, code) = match status {
        401 => ("invalid_request_error", Some("invalid_api_key")),
        404 => ("invalid_request_error", Some("model_not_found")),
        429 => ("rate_limit_error", Some(responses_code(error))),
        500.. => ("server_error", Some(responses_code(error))),
        _ => ("invalid_request_error", is_context_overflow(error).then(|| responses_code(error))),
    };
    json!({"error": {"message": error.message(), "type": kind, "param": null, "code": code}})
}

fn messages_error_body(error: &Error, status: u16) -> Value {
    let kind = match status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        504 => "timeout_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Claude Code compacts its history when it reads these words.
    let prefix = if is_context_overflow(error) { "prompt is too long: " } else { "" };
    let mut body = json!({"type": "error", "error": {"type": kind, "message": format!("{prefix}{error}")}});
    if error.code() == Some(NO_THREADS) {
        body["error"]["details"] = json!({"error_code": NO_THREADS});
    }
    body
}

/// AWS's SDKs know an error by its name, for which the service model has one status.
fn converse_error(error: &Error, status: u16) -> Reply {
    let (name, status) = match status {
        401 | 403 => ("AccessDeniedException", 403),
        404 => ("ResourceNotFoundException", 404),
        408 => ("ModelTimeoutException", 408),
        424 => ("ModelErrorException", 424),
        429 => ("ThrottlingException", 429),
        503 => ("ServiceUnavailableException", 503),
        500.. => ("InternalServerException", 500),
        _ => ("ValidationException", 400),
    };
    let headers = vec![("x-amzn-errortype", name.to_owned())];
    Reply { headers, ..Reply::json(status, &json!({"message": error.message()})) }
}

fn tei_error_body(error: &Error) -> Value {
    let kind = match error.kind() {
        _ if error.code() == Some(EMPTY) => "Empty",
        ErrorKind::Invalid | ErrorKind::Malformed | ErrorKind::TooLarge | ErrorKind::NotFound => "Validation",
        ErrorKind::Overloaded => "Overloaded",
        ErrorKind::Unavailable => "Unhealthy",
        _ => "Backend",
    };
    json!({"error": error.message(), "error_type": kind})
}

pub(crate) fn tgi_error_body(error: &Error) -> Value {
    let (prefix, kind) = match error.kind() {
        ErrorKind::Invalid => ("Input validation error: ", "validation"),
        ErrorKind::Malformed | ErrorKind::TooLarge => ("", "validation"),
        ErrorKind::NotFound => ("", "not_found"),
        ErrorKind::Overloaded => ("Model is overloaded: ", "overloaded"),
        ErrorKind::Unavailable => ("", "healthcheck"),
        ErrorKind::InvalidOutput => ("", "invalid_output"),
        ErrorKind::Broken => ("Incomplete generation: ", "incomplete_generation"),
        _ => ("Request failed during generation: ", "generation"),
    };
    json!({"error": format!("{prefix}{error}"), "error_type": kind})
}

pub(crate) fn lmi_error_line(error: &Error) -> Bytes {
    [&Dialect::Lmi.error(error).body[..], b"\n"].concat().into()
}

/// What an endpoint means by an HTTP status.
pub fn kind_of_status(status: u16) -> ErrorKind {
    match status {
        401 | 403 => ErrorKind::Denied,
        404 => ErrorKind::NotFound,
        408 | 504 => ErrorKind::TimedOut,
        413 => ErrorKind::TooLarge,
        429 => ErrorKind::Overloaded,
        400..500 => ErrorKind::Invalid,
        502 | 503 => ErrorKind::Unavailable,
        _ => ErrorKind::Failed,
    }
}
