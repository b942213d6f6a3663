//! Writes an answer as a response: each of its blocks is an item.

use std::cell::Cell;

use bytes::Bytes;
use serde_json::json;
use tailrace_core::{Answer, Candidate, End, Error, FinishReason, Token};

use super::events::{
    At, Callee, Event, Failure, Head, IncompleteDetails, InputDetails, Item, ItemBody, ItemEvent, Logprob, Numbered,
    OutputDetails, Part, Response, Status, Usage,
};
use super::tools::Toolbox;
use crate::blocks::{Block, Blocks, Change, Kind};
use crate::errors::{is_context_overflow, responses_code};
use crate::fields::Fields;
use crate::stop_reason::is_filtered;
use crate::tools::custom_input;
use crate::{Context, Dialect, Reply, SERVER_SENT_EVENTS, Writer, named_record};

pub(super) struct ResponsesWriter {
    head: Head,
    /// All of the response's ids are made from this.
    serial: u128,
    toolbox: Toolbox,
    blocks: Blocks,
    /// The last item was cut off.
    is_cut_short: bool,
    num_events: Cell<usize>,
}

impl ResponsesWriter {
    pub fn new(body: Fields<'_>, toolbox: Toolbox, context: Context<'_>) -> Self {
        let (serial, given) = (fastrand::u128(..), |key| body.value(key).cloned());
        let head = Head {
            id: format!("resp_{serial:032x}"),
            object: "response",
            created_at: context.now,
            model: context.model.to_owned(),
            store: false,
            instructions: given("instructions"),
            max_output_tokens: given("max_output_tokens"),
            metadata: given("metadata"),
            parallel_tool_calls: given("parallel_tool_calls").unwrap_or(true.into()),
            temperature: given("temperature"),
            top_p: given("top_p"),
            tool_choice: given("tool_choice").unwrap_or("auto".into()),
            tools: given("tools").unwrap_or(json!([])),
        };
        Self { head, serial, toolbox, blocks: Blocks::default(), is_cut_short: false, num_events: Cell::new(0) }
    }

    fn record(&self, event: Event<'_>) -> Bytes {
        named_record(&Numbered { event, sequence_number: self.num_events.replace(self.num_events.get() + 1) })
    }

    /// `created`, unless that has been sent.
    fn opening(&self) -> Vec<Bytes> {
        let created = || self.record(Event::Created { response: self.snapshot(Status::InProgress) });
        Vec::from_iter((self.num_events.get() == 0).then(created))
    }

    /// With the items that are done.
    fn snapshot(&self, status: Status) -> Response<'_> {
        let output = (0..self.blocks.closed().len()).map(|index| self.item(index, true)).collect();
        Response { head: &self.head, status, output, usage: None, incomplete_details: None, error: None }
    }

    fn finish(&mut self, end: &End) -> Vec<Change> {
        self.is_cut_short = incomplete_reason(end).is_some();
        self.blocks.finish()
    }

    fn last_snapshot(&self, end: &End) -> Response<'_> {
        let counts = self.blocks.counts(end);
        let usage = Usage {
            input_tokens: counts.input,
            input_tokens_details: InputDetails { cached_tokens: counts.cached, cache_write_tokens: 0 },
            output_tokens: counts.output,
            output_tokens_details: OutputDetails { reasoning_tokens: counts.reasoning },
            total_tokens: counts.total(),
        };
        Response {
            usage: Some(usage),
            incomplete_details: incomplete_reason(end).map(|reason| IncompleteDetails { reason }),
            ..self.snapshot(if self.is_cut_short { Status::Incomplete } else { Status::Completed })
        }
    }

    fn is_custom(&self, block: &Block) -> bool {
        matches!(&block.kind, Kind::Call { name, .. } if self.toolbox.called(name).is_some_and(|tool| tool.is_custom))
    }

    fn item_id(&self, index: usize) -> String {
        let block = &self.blocks.all()[index];
        let prefix = match block.kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } if self.is_custom(block) => "ctc",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{:032x}{index:02x}", self.serial)
    }

    /// An item that is not done is empty.
    fn item(&self, index: usize, is_done: bool) -> Item<'_> {
        let block = &self.blocks.all()[index];
        let text = if is_done { &block.text } else { "" };
        let content = |part| if is_done { vec![part] } else { Vec::new() };
        let body = match &block.kind {
            Kind::Reasoning => ItemBody::Reasoning { summary: [], content: content(Part::ReasoningText { text }) },
            Kind::Text => ItemBody::Message { role: "assistant", content: content(text_part(text, &block.tokens)) },
            Kind::Call { id, name } => {
                let tool = self.toolbox.called(name);
                let namespace = tool.and_then(|tool| tool.namespace.as_deref());
                let callee = Callee { call_id: id, name: tool.map_or(name, |tool| &tool.name), namespace };
                match self.is_custom(block) {
                    true => ItemBody::CustomToolCall { callee, input: custom_input(text) },
                    false if is_done => ItemBody::FunctionCall { callee, arguments: whole_arguments(text) },
                    false => ItemBody::FunctionCall { callee, arguments: "" },
                }
            }
        };
        let status = match is_done {
            false => Status::InProgress,
            true if self.is_cut_short && index + 1 == self.blocks.all().len() => Status::Incomplete,
            true => Status::Completed,
        };
        Item { id: self.item_id(index), status, body }
    }

    fn events(&self, change: Change) -> Vec<Event<'_>> {
        let (Change::Opened(index) | Change::Grew { index, .. } | Change::Closed(index)) = change;
        let block @ Block { kind, text, tokens } = &self.blocks.all()[index];
        let content_index = (!matches!(kind, Kind::Call { .. })).then_some(0);
        let at = At { item_id: self.item_id(index), output_index: index, content_index };
        let inside = |event| Event::InItem { event, at: at.clone() };
        match change {
            Change::Opened(_) => {
                let part = (*kind == Kind::Text).then(|| inside(ItemEvent::PartAdded { part: text_part("", &[]) }));
                [Event::ItemAdded { output_index: index, item: self.item(index, false) }]
                    .into_iter()
                    .chain(part)
                    .collect()
            }
            // A custom tool's input can be read only from its whole arguments.
            Change::Grew { .. } if self.is_custom(block) => Vec::new(),
            Change::Grew { bytes, tokens: scored, .. } => vec![inside(match kind {
                Kind::Reasoning => ItemEvent::ReasoningDelta { delta: &text[bytes] },
                Kind::Text => ItemEvent::TextDelta { delta: &text[bytes], logprobs: logprobs(&tokens[scored]) },
                Kind::Call { .. } => ItemEvent::ArgumentsDelta { delta: &text[bytes] },
            })],
            Change::Closed(_) => {
                let done = Event::ItemDone { output_index: index, item: self.item(index, true) };
                self.closing_events(block).into_iter().map(inside).chain([done]).collect()
            }
        }
    }

    fn closing_events<'a>(&'a self, block @ Block { kind, text, tokens }: &'a Block) -> Vec<ItemEvent<'a>> {
        match kind {
            Kind::Reasoning => vec![ItemEvent::ReasoningDone { text }],
            Kind::Text => vec![
                ItemEvent::TextDone { text, logprobs: logprobs(tokens) },
                ItemEvent::PartDone { part: text_part(text, tokens) },
            ],
            Kind::Call { .. } if self.is_custom(block) => {
                let input = custom_input(text);
                vec![ItemEvent::InputDelta { delta: input.clone() }, ItemEvent::InputDone { input }]
            }
            Kind::Call { name, .. } => {
                let name = self.toolbox.called(name).map_or(name, |tool| &tool.name);
                let arguments = whole_arguments(text);
                let unsent = text.is_empty().then_some(ItemEvent::ArgumentsDelta { delta: arguments });
                unsent.into_iter().chain([ItemEvent::ArgumentsDone { name, arguments }]).collect()
            }
        }
    }

    fn records(&self, changes: Vec<Change>) -> Vec<Bytes> {
        changes.into_iter().flat_map(|change| self.events(change)).map(|event| self.record(event)).collect()
    }
}

/// Some endpoints send nothing for a tool without parameters.
fn whole_arguments(text: &str) -> &str {
    if text.is_empty() { "{}" } else { text }
}

fn incomplete_reason(end: &End) -> Option<&'static str> {
    match &end.reason {
        FinishReason::Length => Some("max_output_tokens"),
        reason => is_filtered(reason).then_some("content_filter"),
    }
}

fn text_part<'a>(text: &'a str, tokens: &'a [Token]) -> Part<'a> {
    Part::OutputText { text, annotations: [], logprobs: logprobs(tokens) }
}

fn logprobs<'a>(tokens: &'a [Token]) -> Vec<Logprob<'a>> {
    let scored = |bytes: &'a [u8], logprob, top_logprobs| Logprob {
        token: String::from_utf8_lossy(bytes).into_owned(),
        bytes,
        logprob,
        top_logprobs,
    };
    let candidate = |it: &'a Candidate| scored(&it.bytes, it.logprob, None);
    let token =
        |it: &'a Token| scored(&it.bytes, it.logprob.unwrap_or(0.0), Some(it.top.iter().map(candidate).collect()));
    tokens.iter().map(token).collect()
}

impl Writer for ResponsesWriter {
    fn dialect(&self) -> Dialect {
        Dialect::Responses
    }

    fn stream_content_type(&self) -> &'static str {
        SERVER_SENT_EVENTS
    }

    fn whole(&mut self, answers: Vec<Answer>) -> Reply {
        let Answer { pieces, end, .. } = answers.into_iter().next().unwrap_or_default();
        pieces.into_iter().for_each(|piece| drop(self.blocks.push(piece)));
        self.finish(&end);
        Reply::json(200, &self.last_snapshot(&end))
    }

    fn event(&mut self, _: usize, event: tailrace_core::Event) -> Vec<Bytes> {
        match event {
            tailrace_core::Event::Start(_) => self.keep_alive(),
            tailrace_core::Event::Piece(piece) => {
                let changes = self.blocks.push(piece);
                self.records(changes)
            }
            tailrace_core::Event::End(end) => {
                let changes = self.finish(&end);
                let (mut records, response) = (self.records(changes), self.last_snapshot(&end));
                records.push(self.record(match self.is_cut_short {
                    true => Event::Incomplete { response },
                    false => Event::Completed { response },
                }));
                records
            }
        }
    }

    /// Codex's idle timer waits for an event, and takes no notice of a comment.
    fn keep_alive(&mut self) -> Vec<Bytes> {
        let mut records = self.opening();
        records.push(self.record(Event::InProgress { response: self.snapshot(Status::InProgress) }));
        records
    }

    /// Codex compacts its history only if it reads this in a failed response.
    fn refuses_in_stream(&self, error: &Error) -> bool {
        is_context_overflow(error)
    }

    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>> {
        let failure = Failure { code: responses_code(error), message: error.message() };
        let response = Response { error: Some(failure), ..self.snapshot(Status::Failed) };
        let mut records = self.opening();
        records
            .extend([Event::Error { failure, error: failure }, Event::Failed { response }].map(|it| self.record(it)));
        Some(records)
    }
}
