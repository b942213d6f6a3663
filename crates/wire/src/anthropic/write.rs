//! Writes an answer as a message.
//!
//! The SDK parses a call's input after every delta, and fails at anything but JSON. A model may write anything, so a
//! call's input is sent in one delta, once it is whole.

use bytes::Bytes;
use serde::Serialize;
use serde_json::{Value, json};
use tailrace_core::{Answer, End, Error};

use super::signature;
use crate::blocks::{Block, Blocks, Change, Counts, Kind};
use crate::stop_reason::{StopReason, Stops};
use crate::tools::arguments_as_object;
use crate::{Context, Dialect, Reply, SERVER_SENT_EVENTS, Writer, named_record};

#[derive(Serialize)]
#[serde(tag = "type", rename = "message")]
struct Message<'a> {
    id: &'a str,
    role: &'static str,
    model: &'a str,
    content: Vec<ContentBlock<'a>>,
    #[serde(flatten)]
    stop: Stop<'a>,
    usage: Usage,
}

#[derive(Default, Serialize)]
struct Stop<'a> {
    stop_reason: Option<StopReason>,
    stop_sequence: Option<&'a str>,
}

#[derive(Serialize)]
struct Usage {
    /// Without the cached ones.
    input_tokens: usize,
    cache_creation_input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentBlock<'a> {
    Text { text: &'a str },
    Thinking { thinking: &'a str, signature: String },
    ToolUse { id: &'a str, name: &'a str, input: Value },
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Delta<'a> {
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: String },
    #[serde(rename = "input_json_delta")]
    InputJson { partial_json: String },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Event<'a> {
    MessageStart { message: Message<'a> },
    ContentBlockStart { index: usize, content_block: ContentBlock<'a> },
    ContentBlockDelta { index: usize, delta: Delta<'a> },
    ContentBlockStop { index: usize },
    MessageDelta { delta: Stop<'a>, usage: Usage },
    MessageStop,
    Ping,
}

impl From<Counts> for Usage {
    fn from(counts: Counts) -> Self {
        Self {
            input_tokens: counts.input - counts.cached,
            cache_creation_input_tokens: 0,
            cache_read_input_tokens: counts.cached,
            output_tokens: counts.output,
        }
    }
}

pub(super) struct MessagesWriter {
    id: String,
    model: String,
    stops: Stops,
    hides_thinking: bool,
    blocks: Blocks,
}

impl MessagesWriter {
    pub fn new(stops: Stops, hides_thinking: bool, context: Context<'_>) -> Self {
        let id = format!("msg_{:032x}", fastrand::u128(..));
        Self { id, model: context.model.to_owned(), stops, hides_thinking, blocks: Blocks::default() }
    }

    fn message<'a>(&'a self, stop: Stop<'a>, end: &End) -> Message<'a> {
        let content = self.blocks.all().iter().map(|block| self.whole_block(block)).collect();
        Message {
            id: &self.id,
            role: "assistant",
            model: &self.model,
            content,
            stop,
            usage: self.blocks.counts(end).into(),
        }
    }

    fn stop(&self, end: &End) -> Stop<'_> {
        let reason = self.stops.reason(end, self.blocks.has_calls(), StopReason::Refusal);
        let stop_sequence = self.stops.matched(end).filter(|_| matches!(reason, StopReason::StopSequence));
        Stop { stop_reason: Some(reason), stop_sequence }
    }

    fn signature(&self, thinking: &str) -> String {
        signature::carrying(if self.hides_thinking { thinking } else { "" })
    }

    fn whole_block<'a>(&self, Block { kind, text, .. }: &'a Block) -> ContentBlock<'a> {
        match kind {
            Kind::Text => ContentBlock::Text { text },
            Kind::Reasoning => {
                let thinking = if self.hides_thinking { "" } else { text };
                ContentBlock::Thinking { thinking, signature: self.signature(text) }
            }
            Kind::Call { id, name } => ContentBlock::ToolUse { id, name, input: arguments_as_object(text) },
        }
    }

    fn events(&self, change: Change) -> Vec<Event<'_>> {
        let (Change::Opened(index) | Change::Grew { index, .. } | Change::Closed(index)) = change;
        let Block { kind, text, .. } = &self.blocks.all()[index];
        let start = |content_block| vec![Event::ContentBlockStart { index, content_block }];
        let delta = |delta| Event::ContentBlockDelta { index, delta };
        let stop = Event::ContentBlockStop { index };
        match (change, kind) {
            (Change::Opened(_), Kind::Text) => start(ContentBlock::Text { text: "" }),
            (Change::Opened(_), Kind::Reasoning) => {
                start(ContentBlock::Thinking { thinking: "", signature: String::new() })
            }
            (Change::Opened(_), Kind::Call { id, name }) => start(ContentBlock::ToolUse { id, name, input: json!({}) }),
            (Change::Grew { bytes, .. }, Kind::Text) => vec![delta(Delta::Text { text: &text[bytes] })],
            (Change::Grew { bytes, .. }, Kind::Reasoning) if !self.hides_thinking => {
                vec![delta(Delta::Thinking { thinking: &text[bytes] })]
            }
            (Change::Grew { .. }, _) => Vec::new(),
            (Change::Closed(_), Kind::Text) => vec![stop],
            (Change::Closed(_), Kind::Reasoning) => {
                vec![delta(Delta::Signature { signature: self.signature(text) }), stop]
            }
            (Change::Closed(_), Kind::Call { .. }) => {
                vec![delta(Delta::InputJson { partial_json: arguments_as_object(text).to_string() }), stop]
            }
        }
    }

    fn records(&self, changes: Vec<Change>) -> Vec<Bytes> {
        changes.into_iter().flat_map(|change| self.events(change)).map(|event| named_record(&event)).collect()
    }
}

impl Writer for MessagesWriter {
    fn dialect(&self) -> Dialect {
        Dialect::Messages
    }

    fn stream_content_type(&self) -> &'static str {
        SERVER_SENT_EVENTS
    }

    fn whole(&mut self, answers: Vec<Answer>) -> Reply {
        let Answer { pieces, end, .. } = answers.into_iter().next().unwrap_or_default();
        pieces.into_iter().for_each(|piece| drop(self.blocks.push(piece)));
        Reply::json(200, &self.message(self.stop(&end), &end))
    }

    fn event(&mut self, _: usize, event: tailrace_core::Event) -> Vec<Bytes> {
        match event {
            tailrace_core::Event::Start(start) => {
                let message = self.message(Stop::default(), &End { usage: start.usage, ..End::default() });
                vec![named_record(&Event::MessageStart { message })]
            }
            tailrace_core::Event::Piece(piece) => {
                let changes = self.blocks.push(piece);
                self.records(changes)
            }
            tailrace_core::Event::End(end) => {
                let changes = self.blocks.finish();
                let last = Event::MessageDelta { delta: self.stop(&end), usage: self.blocks.counts(&end).into() };
                [self.records(changes), vec![named_record(&last), named_record(&Event::MessageStop)]].concat()
            }
        }
    }

    fn keep_alive(&mut self) -> Vec<Bytes> {
        vec![named_record(&Event::Ping)]
    }

    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>> {
        let body = Dialect::Messages.error(error).body;
        Some(vec![[b"event: error\ndata: ", &body[..], b"\n\n"].concat().into()])
    }
}
