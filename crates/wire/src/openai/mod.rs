//! OpenAI's chat and completions API, with vLLM's common extensions.

mod conversation;
mod logprobs;
mod read;
mod write;

pub(crate) use read::{chat, completion};
use serde_json::{Value, json};
use tailrace_core::{Error, ModelInfo};

use crate::fields::{Fields, body_text, broken_json};
use crate::{Call, Context};

pub fn read_chat(body: &[u8], context: Context<'_>) -> Result<Call, Error> {
    chat(Fields::of("body", &parse(body)?)?, context)
}

pub fn read_completion(body: &[u8], context: Context<'_>) -> Result<Call, Error> {
    completion(Fields::of("body", &parse(body)?)?, context)
}

fn parse(body: &[u8]) -> Result<Value, Error> {
    serde_json::from_str(body_text(body)?).map_err(broken_json)
}

/// An entry of `/v1/models`.
pub fn model_card(name: &str, model: &ModelInfo, created: u64) -> Value {
    json!({"id": name, "object": "model", "created": created, "owned_by": "tailrace", "max_model_len": model.context})
}

pub(crate) fn error_body(error: &Error, status: u16) -> Value {
    let kind = match status {
        404 => "NotFoundError",
        429 => "RateLimitError",
        503 => "ServiceUnavailableError",
        500.. => "InternalServerError",
        _ => "BadRequestError",
    };
    json!({"error": {"message": error.message(), "type": kind, "param": null, "code": status}})
}
