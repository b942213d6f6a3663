//! The server's side: writes an answer. A call's input is an object in a whole reply, so a stream sends that same
//! object, in one delta.

use std::time::Instant;

use bytes::Bytes;
use serde_json::json;
use tailrace_core::{Answer, End, Error, ErrorKind};

use super::shapes::{
    self, BlockStart, Delta, Message, Metadata, Metrics, Output, Reasoning, ReasoningDelta, Role, Usage, WholeReply,
};
use crate::blocks::{Block, Blocks, Change, Kind};
use crate::event_stream::{self, EVENT_STREAM};
use crate::stop_reason::{StopReason, Stops};
use crate::tools::arguments_as_object;
use crate::{Dialect, JSON, Reply, Writer};

type Event = shapes::Event<StopReason>;

pub(super) struct ConverseWriter {
    stops: Stops,
    blocks: Blocks,
    began: Instant,
}

impl ConverseWriter {
    pub fn new(stops: Stops) -> Self {
        Self { stops, blocks: Blocks::default(), began: Instant::now() }
    }

    fn stop_reason(&self, end: &End) -> StopReason {
        self.stops.reason(end, self.blocks.has_calls(), StopReason::ContentFiltered)
    }

    fn metadata(&self, end: &End) -> Metadata {
        let counts = self.blocks.counts(end);
        let usage = Usage {
            input_tokens: counts.input - counts.cached,
            output_tokens: counts.output,
            total_tokens: counts.total(),
            cache_read_input_tokens: counts.cached,
            cache_write_input_tokens: 0,
        };
        Metadata { usage: Some(usage), metrics: Some(Metrics { latency_ms: self.began.elapsed().as_millis() as u64 }) }
    }

    /// Only a call has a start.
    fn events(&self, change: Change) -> Vec<Event> {
        let (Change::Opened(index) | Change::Grew { index, .. } | Change::Closed(index)) = change;
        let Block { kind, text, .. } = &self.blocks.all()[index];
        let delta = |delta| Event::ContentBlockDelta { content_block_index: index, delta };
        let stop = Event::ContentBlockStop { content_block_index: index };
        match (change, kind) {
            (Change::Opened(_), Kind::Call { id, name }) => {
                let start = BlockStart::ToolUse { tool_use_id: id.clone(), name: name.clone() };
                vec![Event::ContentBlockStart { content_block_index: index, start }]
            }
            (Change::Grew { bytes, .. }, Kind::Text) => vec![delta(Delta::Text(text[bytes].to_owned()))],
            (Change::Grew { bytes, .. }, Kind::Reasoning) => {
                vec![delta(Delta::ReasoningContent(ReasoningDelta { text: text[bytes].to_owned() }))]
            }
            (Change::Closed(_), Kind::Call { .. }) => {
                vec![delta(Delta::ToolUse { input: arguments_as_object(text).to_string() }), stop]
            }
            (Change::Closed(_), _) => vec![stop],
            _ => Vec::new(),
        }
    }
}

fn whole_block(Block { kind, text, .. }: &Block) -> shapes::Block {
    match kind.clone() {
        Kind::Text => shapes::Block::Text(text.clone()),
        Kind::Reasoning => shapes::Block::ReasoningContent(Reasoning::ReasoningText { text: text.clone() }),
        Kind::Call { id, name } => shapes::Block::ToolUse { tool_use_id: id, name, input: arguments_as_object(text) },
    }
}

fn frame(event: Event) -> Bytes {
    let tagged = json!(event);
    let (name, payload) = tagged.as_object().and_then(|it| it.iter().next()).expect("an event has its name as its key");
    event_stream::event(name, JSON, payload.to_string().as_bytes())
}

impl Writer for ConverseWriter {
    fn dialect(&self) -> Dialect {
        Dialect::Converse
    }

    fn stream_content_type(&self) -> &'static str {
        EVENT_STREAM
    }

    fn whole(&mut self, answers: Vec<Answer>) -> Reply {
        let Answer { pieces, end, .. } = answers.into_iter().next().unwrap_or_default();
        pieces.into_iter().for_each(|piece| drop(self.blocks.push(piece)));
        let message = Message { role: Role::Assistant, content: self.blocks.all().iter().map(whole_block).collect() };
        let (stop_reason, metadata) = (self.stop_reason(&end), self.metadata(&end));
        Reply::json(200, &WholeReply { output: Output { message }, stop_reason, metadata })
    }

    fn event(&mut self, _: usize, event: tailrace_core::Event) -> Vec<Bytes> {
        let (changes, others) = match event {
            tailrace_core::Event::Start(_) => (Vec::new(), vec![Event::MessageStart { role: Role::Assistant }]),
            tailrace_core::Event::Piece(piece) => (self.blocks.push(piece), Vec::new()),
            tailrace_core::Event::End(end) => {
                let stop = Event::MessageStop { stop_reason: self.stop_reason(&end) };
                (self.blocks.finish(), vec![stop, Event::Metadata(self.metadata(&end))])
            }
        };
        changes.into_iter().flat_map(|change| self.events(change)).chain(others).map(frame).collect()
    }

    /// Converse has no event for this. But a call that is being held back can grow by nothing.
    fn keep_alive(&mut self) -> Vec<Bytes> {
        let index = self.blocks.closed().len();
        let is_in_call = matches!(self.blocks.all().get(index), Some(Block { kind: Kind::Call { .. }, .. }));
        let nothing =
            Event::ContentBlockDelta { content_block_index: index, delta: Delta::ToolUse { input: String::new() } };
        Vec::from_iter(is_in_call.then(|| frame(nothing)))
    }

    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>> {
        let name = match error.kind() {
            ErrorKind::Invalid => "validationException",
            ErrorKind::Overloaded => "throttlingException",
            ErrorKind::Unavailable => "serviceUnavailableException",
            _ => "modelStreamErrorException",
        };
        Some(vec![event_stream::exception(name, &json!({"message": error.message()}))])
    }
}
