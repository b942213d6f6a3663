//! What goes over the wire: dialects, and the SageMaker envelope around them. There is no I/O here.
//!
//! ```text
//! bytes -> dialect -> Request -> Generate -> Events -> dialect -> bytes -> (event-stream frames)
//! ```

mod choices;
mod constraint;
mod detect;
mod fields;
mod labels;
pub mod openai;
pub mod sagemaker;
mod text;
mod tgi;

use bytes::Bytes;
pub use detect::read_invocation;
use serde_json::Value;
use tailrace_core::{Answer, Error, ErrorKind, Event, Request};

const JSON: &str = "application/json";
const SERVER_SENT_EVENTS: &str = "text/event-stream";

/// What a reply needs that its request does not say.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    pub model: &'a str,
    /// Seconds since 1970.
    pub now: u64,
    /// The route streams, whether or not the body asks for it.
    pub always_stream: bool,
    /// The model answers with labels.
    pub classifies: bool,
}

/// A request body, understood.
pub struct Call {
    /// One for each choice of the reply.
    pub requests: Vec<Request>,
    /// The model that the body names.
    pub model: Option<String>,
    pub stream: bool,
    pub writer: Box<dyn Writer>,
}

/// Writes the reply to one call. Every element that it returns for a stream is one whole record.
pub trait Writer: Send {
    fn dialect(&self) -> Dialect;

    /// The unstreamed reply.
    fn whole(&mut self, answers: Vec<Answer>) -> Reply;

    fn event(&mut self, choice: usize, event: Event) -> Vec<Bytes>;

    /// After the last event of the last choice.
    fn end(&mut self) -> Vec<Bytes> {
        Vec::new()
    }

    /// In place of `end`. `None` if the dialect has no way to say it.
    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    OpenAi,
    Tgi,
    Text,
    Labels,
}

impl Dialect {
    pub fn stream_content_type(self) -> &'static str {
        match self {
            Self::OpenAi | Self::Tgi => SERVER_SENT_EVENTS,
            Self::Text => text::CONTENT_TYPE,
            Self::Labels => JSON,
        }
    }

    /// The reply to a request that failed before its first byte was sent.
    pub fn error(self, error: &Error) -> Reply {
        let status = match error.kind() {
            ErrorKind::Invalid if self == Self::Tgi => 422,
            ErrorKind::Failed if self == Self::Tgi => 424,
            ErrorKind::Malformed | ErrorKind::Invalid => 400,
            ErrorKind::NotFound => 404,
            ErrorKind::TooLarge => 413,
            ErrorKind::Overloaded => 429,
            ErrorKind::Unavailable => 503,
            _ => 500,
        };
        let body = match self {
            Self::OpenAi => openai::error_body(error, status),
            Self::Tgi | Self::Text | Self::Labels => tgi::error_body(error),
        };
        Reply::json(status, &body)
    }
}

/// A whole HTTP reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub content_type: &'static str,
    pub body: Bytes,
}

impl Reply {
    pub fn json(status: u16, body: &Value) -> Self {
        Self { status, content_type: JSON, body: body.to_string().into() }
    }
}

/// One server-sent event.
fn data_record(data: impl std::fmt::Display) -> Bytes {
    format!("data: {data}\n\n").into()
}
