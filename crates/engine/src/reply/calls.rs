//! Reads the body of one call, and gives it out in parts.

use tailrace_core::ToolCall;

use super::json::{JsonReader, ObjectReader};
use super::literal::LiteralReader;
use super::pending::Pending;
use super::tags::TagReader;
use crate::syntax::{Body, Signatures};

/// Mistral's templates take no other form of id.
const ID_CHARS: usize = 9;

/// What an object must have to be a call, and not an answer in JSON.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Evidence {
    /// A marker has announced the call, so any name will do.
    AnyName,
    ToolName,
    /// An answer that fits a schema may well have a tool's name.
    ToolNameAndArguments,
}

pub(super) enum Progress {
    Reading,
    Finished,
    /// The body was no call, and this is its text.
    Text(String),
}

/// Only the reader for the syntax's own kind of body is used.
#[derive(Default)]
struct Readers {
    object: ObjectReader,
    json: JsonReader,
    tags: TagReader,
    literal: LiteralReader,
}

pub(super) struct CallReader {
    /// The name that the call's marker had, if any.
    name: String,
    /// The text of the call's marker, in case no call follows it.
    lead: String,
    evidence: Evidence,
    readers: Readers,
    is_announced: bool,
}

impl CallReader {
    pub fn new(name: String, lead: String, evidence: Evidence) -> Self {
        Self { name, lead, evidence, readers: Readers::default(), is_announced: false }
    }

    /// Takes what belongs to the call from `pending`, and returns the part of the call that this has made certain.
    pub fn read(&mut self, body: &Body, tools: &Signatures, pending: &mut Pending) -> (Option<ToolCall>, Progress) {
        let Readers { object, json, tags, literal } = &mut self.readers;
        let mut arguments = String::new();
        let is_over = match body {
            Body::Json => json.read(pending, &mut arguments),
            Body::Literal(notation) => literal.read(notation, pending, &mut arguments),
            Body::Tags(syntax) => tags.read(syntax, |key| tools.types(&self.name, key), pending, &mut arguments),
            Body::Object(syntax) => {
                // An answer in JSON is held back no longer than it may be a call.
                let is_ruled_out = |object: &ObjectReader| match (&object.name, object.key.as_deref(), self.evidence) {
                    (_, _, Evidence::AnyName) => false,
                    (Some(name), ..) => !self.is_announced && !tools.has(name),
                    (None, Some(key), Evidence::ToolNameAndArguments) => key != syntax.name_key && key != "type",
                    (None, ..) => false,
                };
                let is_over = object.read(syntax, pending, is_ruled_out) || pending.is_last;
                let is_call = |name: &&String| match self.evidence {
                    _ if self.is_announced => true,
                    Evidence::AnyName => true,
                    Evidence::ToolName => tools.has(name),
                    Evidence::ToolNameAndArguments => tools.has(name) && object.has_arguments_key,
                };
                match object.name.as_ref().filter(is_call) {
                    Some(_) if self.is_announced => {}
                    Some(name) => self.name.clone_from(name),
                    None if is_over => return (None, Progress::Text(format!("{}{}", self.lead, object.text))),
                    None => return (None, Progress::Reading),
                }
                arguments = object.take_arguments(is_over);
                is_over
            }
        };
        let mut part = ToolCall { arguments, ..ToolCall::default() };
        if !std::mem::replace(&mut self.is_announced, true) {
            (part.id, part.name) = ((0..ID_CHARS).map(|_| fastrand::alphanumeric()).collect(), self.name.clone());
        }
        let is_news = !(part.id.is_empty() && part.arguments.is_empty());
        (is_news.then_some(part), if is_over { Progress::Finished } else { Progress::Reading })
    }
}
