//! OpenAI's chat and completions API, with vLLM's common extensions.

mod calls;
mod client;
mod conversation;
mod history;
pub(crate) mod logprobs;
mod read;
mod write;

pub(crate) use client::write_request;
pub(crate) use history::{messages, write_messages};
pub(crate) use read::{chat, completion};
use serde_json::{Value, json};
use tailrace_core::{Error, ModelInfo};

/// An entry of `/v1/models`.
pub fn model_card(name: &str, model: &ModelInfo, created: u64) -> Value {
    json!({"id": name, "object": "model", "created": created, "owned_by": "tailrace", "max_model_len": model.context})
}

pub(crate) fn error_body(error: &Error, status: u16) -> Value {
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
