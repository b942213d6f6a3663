//! A request as a server has understood it, and its reply.

use bytes::Bytes;
use serde::Serialize;
use tailrace_core::{Answer, Error, Event, Request};

use crate::{Dialect, JSON};

/// What a reply needs that its request does not say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context<'a> {
    pub model: &'a str,
    /// Seconds since 1970.
    pub now: u64,
    /// The route streams, whether or not the body asks for it.
    pub always_stream: bool,
    /// The model answers with labels.
    pub classifies: bool,
    /// The model answers with vectors.
    pub embeds: bool,
    pub profile: Profile,
}

/// Which container an endpoint stands in for, where a body cannot tell.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Profile {
    pub dialect: Dialect,
    /// For plain text, which has no way to say it.
    pub new_tokens: Option<usize>,
    /// LMI's `output_formatter`, which overrides a request's `stream`.
    pub lmi_format: Option<LmiFormat>,
    /// LMI's `tgi_compat`.
    pub lmi_is_tgi_compatible: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LmiFormat {
    Json,
    JsonLines,
    ServerSentEvents,
}

/// A request body, understood.
pub struct Call {
    /// One for each choice of the reply.
    pub requests: Vec<Request>,
    pub stream: bool,
    pub writer: Box<dyn Writer>,
    /// A chat that is too long for the context is to lose its oldest turns.
    pub may_drop_turns: bool,
}

impl Call {
    pub(crate) fn new(requests: Vec<Request>, stream: bool, writer: Box<dyn Writer>) -> Self {
        Self { requests, stream, writer, may_drop_turns: false }
    }
}

/// Writes the reply to one call. Every element that it returns for a stream is one whole record.
pub trait Writer: Send {
    fn dialect(&self) -> Dialect;

    fn stream_content_type(&self) -> &'static str;

    /// The unstreamed reply.
    fn whole(&mut self, answers: Vec<Answer>) -> Reply;

    fn event(&mut self, choice: usize, event: Event) -> Vec<Bytes>;

    /// After the last event of the last choice.
    fn end(&mut self) -> Vec<Bytes> {
        Vec::new()
    }

    /// For a stream that has been silent for long. Most dialects have nothing that all their clients pass over.
    fn keep_alive(&mut self) -> Vec<Bytes> {
        Vec::new()
    }

    /// Whether a streamed request that is refused for this gets a stream that fails, in place of an HTTP error.
    fn refuses_in_stream(&self, _error: &Error) -> bool {
        false
    }

    /// In place of `end`. `None` if the dialect has no way to say it.
    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>>;
}

/// A whole HTTP reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub content_type: &'static str,
    pub headers: Vec<(&'static str, String)>,
    pub body: Bytes,
}

impl Reply {
    pub fn new(status: u16, content_type: &'static str, body: impl Into<Bytes>) -> Self {
        Self { status, content_type, headers: Vec::new(), body: body.into() }
    }

    pub fn json(status: u16, body: &impl Serialize) -> Self {
        Self::new(status, JSON, serde_json::to_vec(body).expect("a reply's keys are all strings"))
    }
}
