//! What goes over the wire: dialects, and the SageMaker envelope around them. There is no I/O here.
//!
//! ```text
//! server: bytes -> Body -> Request -> Generate -> Events -> Writer -> bytes -> (frames)
//! client: Request -> Outgoing -> bytes ... (frames) -> bytes -> Decoder -> Pieces
//! ```

mod adapters;
mod anthropic;
mod blocks;
mod call;
mod choices;
mod constraint;
mod controls;
mod converse;
mod decode;
mod detect;
mod dialect;
mod document;
mod errors;
mod event_stream;
mod fields;
mod images;
mod jumpstart;
mod known;
mod labels;
mod lmi;
pub mod openai;
mod outgoing;
mod parameters;
mod python;
mod ray;
mod responses;
mod retrieval;
pub mod sagemaker;
mod settings;
mod stop_reason;
mod text;
mod tgi;
mod tokenizer;
mod tokens;
mod tools;
mod transcript;
mod typed;

use bytes::Bytes;
pub use decode::{DecodeError, Decoder, Outcome};
pub use dialect::Dialect;
pub use outgoing::Outgoing;

// For Tailrace's own server, and no part of the public API.
pub use self::{
    adapters::check_adapter_name,
    call::{Call, Context, LmiFormat, Profile, Reply, Writer},
    choices::MAX_ANSWERS,
    detect::{Body, Need, Route},
    errors::{is_context_overflow, kind_of_status},
    retrieval::{Batch, MAX_TEXTS},
    tokenizer::TokensWriter,
    typed::{check_json, parse_json},
};

const JSON: &str = "application/json";
const JSON_LINES: &str = "application/jsonlines";
const SERVER_SENT_EVENTS: &str = "text/event-stream";

/// One server-sent event.
fn data_record(data: impl std::fmt::Display) -> Bytes {
    format!("data: {data}\n\n").into()
}

/// One that is named after its `type`.
fn named_record(event: &impl serde::Serialize) -> Bytes {
    let data = serde_json::json!(event);
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default()).into()
}
