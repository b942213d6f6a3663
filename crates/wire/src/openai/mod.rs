//! OpenAI's chat and completions API, with vLLM's common extensions.

mod calls;
mod client;
mod conversation;
mod history;
mod logprobs;
mod read;
mod write;

pub(crate) use client::write_request;
pub(crate) use history::{messages, write_messages};
pub(crate) use read::{chat, completion};
use serde_json::{Value, json};
use tailrace_core::ModelInfo;

/// An entry of `/v1/models`.
pub fn model_card(name: &str, model: &ModelInfo, created: u64) -> Value {
    json!({"id": name, "object": "model", "created": created, "owned_by": "tailrace", "max_model_len": model.context})
}
