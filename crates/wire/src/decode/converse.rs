//! Bedrock's Converse: a whole reply, or a stream's events, each as `{"EVENT_TYPE": PAYLOAD}`.

use std::collections::HashMap;

use serde::Deserialize;
use tailrace_core::{Piece, ToolCall};

use super::json::Json;
use super::progress::Progress;
use super::{DecodeError, Outcome};
use crate::converse::shapes::{Block, BlockStart, Delta, Event, Metadata, Reasoning, WholeReply};
use crate::fields::shortened;

const MAX_CALLS: usize = 4096;

pub(super) fn is_converse(record: Json<'_>) -> bool {
    record.get("messageStart").is_some() || record.get("output").and(record.get("stopReason")).is_some()
}

#[derive(Default)]
pub(super) struct ConverseReader {
    /// From a block's index to its call's.
    calls: HashMap<usize, usize>,
}

impl ConverseReader {
    pub fn read(
        &mut self,
        record: Json<'_>,
        outcome: &mut Outcome,
        pieces: &mut Vec<Piece>,
    ) -> Result<Progress, DecodeError> {
        if record.get("output").is_some() {
            return self.read_whole(parse(record)?, outcome, pieces);
        }
        match parse::<Event<String>>(record)? {
            Event::MessageStart { .. } | Event::ContentBlockStop { .. } => {}
            Event::ContentBlockStart { content_block_index, start: BlockStart::ToolUse { tool_use_id, name } } => {
                pieces.push(self.call(content_block_index, ToolCall { id: tool_use_id, name, ..ToolCall::default() })?);
            }
            Event::ContentBlockDelta { content_block_index, delta } => pieces.push(match delta {
                Delta::Text(text) => Piece { text, ..Piece::default() },
                Delta::ReasoningContent(delta) => Piece { reasoning: delta.text, ..Piece::default() },
                Delta::ToolUse { input } => {
                    self.call(content_block_index, ToolCall { arguments: input, ..ToolCall::default() })?
                }
            }),
            Event::MessageStop { stop_reason } => {
                outcome.finish_reason = Some(stop_reason);
                return Ok(Progress::MayEnd);
            }
            Event::Metadata(metadata) => note_usage(metadata, outcome),
        }
        Ok(Progress::Open)
    }

    fn read_whole(
        &mut self,
        WholeReply { output, stop_reason, metadata }: WholeReply<String>,
        outcome: &mut Outcome,
        pieces: &mut Vec<Piece>,
    ) -> Result<Progress, DecodeError> {
        for (index, block) in output.message.content.into_iter().enumerate() {
            pieces.push(match block {
                Block::Text(text) => Piece { text, ..Piece::default() },
                Block::ReasoningContent(Reasoning::ReasoningText { text }) => {
                    Piece { reasoning: text, ..Piece::default() }
                }
                Block::ReasoningContent(Reasoning::RedactedContent(_)) => continue,
                Block::ToolUse { tool_use_id, name, input } => self.call(
                    index,
                    ToolCall { id: tool_use_id, name, arguments: input.to_string(), ..ToolCall::default() },
                )?,
                _ => return Err(DecodeError::Unsupported("a block that is no text, reasoning or call".into())),
            });
        }
        outcome.finish_reason = Some(stop_reason);
        note_usage(metadata, outcome);
        Ok(Progress::Ended)
    }

    fn call(&mut self, block: usize, mut part: ToolCall) -> Result<Piece, DecodeError> {
        let count = self.calls.len();
        part.index = *self.calls.entry(block).or_insert(count);
        match part.index < MAX_CALLS {
            true => Ok(Piece { tool_calls: vec![part], ..Piece::default() }),
            false => Err(DecodeError::Unsupported(format!("over {MAX_CALLS} tool calls"))),
        }
    }
}

fn parse<'a, T: Deserialize<'a>>(record: Json<'a>) -> Result<T, DecodeError> {
    let unknown = |error| DecodeError::Unsupported(format!("a part of another shape ({})", shortened(&error)));
    serde_json::from_str(record.source()).map_err(unknown)
}

fn note_usage(Metadata { usage, .. }: Metadata, outcome: &mut Outcome) {
    let Some(usage) = usage else { return };
    let of_cache = usage.cache_read_input_tokens.saturating_add(usage.cache_write_input_tokens);
    outcome.usage.prompt_tokens = Some(usage.input_tokens.saturating_add(of_cache));
    outcome.usage.cached_tokens = usage.cache_read_input_tokens;
    outcome.usage.completion_tokens = Some(usage.output_tokens);
}
