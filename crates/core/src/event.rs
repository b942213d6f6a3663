use std::collections::HashMap;
use std::time::Instant;

use futures_util::StreamExt;
use serde_json::{Map, Value};

use crate::{Error, ErrorKind, EventStream};

/// There will be no other kinds: what is new becomes a field of one of these.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Start(Start),
    Piece(Piece),
    End(End),
}

#[derive(Clone, Debug, Default)]
pub struct Start {
    /// The seed in use; `None` if the request is greedy.
    pub seed: Option<u64>,
    /// The prompt's text, if the request asked for an echo.
    pub prompt: String,
    /// The prompt token by token, if the request asked for an echo. The first has no log-probability.
    pub prompt_pieces: Vec<Piece>,
    /// The production variant that answers, on SageMaker.
    pub variant: Option<String>,
    /// The prompt's counts, where they are known this early.
    pub usage: Usage,
    /// When the request left the queue of a model in this process, and its prompt began to be read.
    pub scheduled_at: Option<Instant>,
}

/// Two answers are the same whenever they were made.
impl PartialEq for Start {
    fn eq(&self, other: &Self) -> bool {
        let Self { seed, prompt, prompt_pieces, variant, usage, scheduled_at: _ } = self;
        (seed, prompt, prompt_pieces, variant, usage)
            == (&other.seed, &other.prompt, &other.prompt_pieces, &other.variant, &other.usage)
    }
}

/// One token, and the text that became certain with it. From a remote endpoint it is one record, of any number of tokens.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Piece {
    /// Whole characters only. It is empty for a special token, and lags while a character or a
    /// possible stop string is unfinished.
    pub text: String,
    /// The same, of what a model thinks before it answers.
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    pub token: Token,
    /// [`End`] is known to follow at once. Some dialects send the two in one record.
    pub is_last: bool,
    /// `text` is what a remote endpoint sent as a refusal to answer.
    pub is_refusal: bool,
    /// How many tokens the record holds, if a remote endpoint keeps a running count.
    pub num_tokens: Option<usize>,
    /// Any other keys of a remote endpoint's message, such as `annotations`.
    pub extra: Map<String, Value>,
}

/// A call, or in a [`Piece`] a part of one. Only its first part has the `id`, and as a rule all of the `name`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// Among the answer's calls.
    pub index: usize,
    pub id: String,
    pub name: String,
    /// JSON, once the parts are joined.
    pub arguments: String,
    /// Any other keys of a remote endpoint's call, such as a signature that it wants sent back.
    pub extra: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Label {
    pub name: String,
    /// Or the logit, of a regression or where the request asks for that.
    pub probability: f32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub id: u32,
    /// How the token is spelled, which need not be whole characters.
    pub bytes: Vec<u8>,
    /// A marker, such as an end token, that adds no text.
    pub special: bool,
    /// Under the raw logits, before temperature and filters.
    pub logprob: Option<f32>,
    /// For a scored token of the prompt: its place among all tokens by likelihood, from 1.
    pub rank: Option<usize>,
    /// The likeliest tokens at this position, likeliest first.
    pub top: Vec<Candidate>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Candidate {
    pub id: u32,
    pub bytes: Vec<u8>,
    pub special: bool,
    pub logprob: f32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct End {
    pub reason: FinishReason,
    pub usage: Usage,
    /// All that a classifier knows, in its own order.
    pub labels: Vec<Label>,
    /// The answer to [`Task::Embed`](crate::Task::Embed).
    pub embedding: Vec<f32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum FinishReason {
    #[default]
    EndToken,
    /// The stop string that matched, which is empty if a remote endpoint did not name it.
    Stop(String),
    Length,
    /// Any other word, such as a remote endpoint's own, or none.
    Other(Option<String>),
}

/// A count is `None` if a remote endpoint did not state it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: Option<usize>,
    /// Prompt tokens that the prefix cache supplied.
    pub cached_tokens: usize,
    /// An end token counts.
    pub completion_tokens: Option<usize>,
    /// Completion tokens that speculation guessed, each of which saved a step.
    pub guessed_tokens: usize,
    /// Completion tokens that a remote endpoint says were reasoning, which it may not have shown.
    pub reasoning_tokens: Option<usize>,
}

/// A whole event stream, folded. Unstreamed replies are made from it, so they cannot differ from streamed ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub start: Start,
    pub pieces: Vec<Piece>,
    pub end: End,
}

impl Answer {
    pub async fn collect(mut events: EventStream) -> Result<Self, Error> {
        let (mut start, mut pieces) = (Start::default(), Vec::new());
        while let Some(event) = events.next().await {
            match event? {
                Event::Start(event) => start = event,
                Event::Piece(piece) => pieces.push(piece),
                Event::End(end) => return Ok(Self { start, pieces, end }),
            }
        }
        Err(Error::new(ErrorKind::Failed, "the answer was cut off"))
    }

    pub fn text(&self) -> String {
        self.pieces.iter().map(|piece| piece.text.as_str()).collect()
    }

    pub fn reasoning(&self) -> String {
        self.pieces.iter().map(|piece| piece.reasoning.as_str()).collect()
    }

    pub fn tool_calls(&self) -> Vec<ToolCall> {
        let (mut calls, mut places) = (Vec::<ToolCall>::new(), HashMap::new());
        for part in self.pieces.iter().flat_map(|piece| &piece.tool_calls) {
            let place = *places.entry(part.index).or_insert(calls.len());
            match calls.get_mut(place) {
                Some(call) => {
                    call.name += &part.name;
                    call.arguments += &part.arguments;
                    append_fields(&mut call.extra, &part.extra);
                }
                None => calls.push(part.clone()),
            }
        }
        calls
    }

    /// The pieces' [`Piece::extra`], joined.
    pub fn extra(&self) -> Map<String, Value> {
        let mut joined = Map::new();
        for piece in &self.pieces {
            append_fields(&mut joined, &piece.extra);
        }
        joined
    }
}

/// Joins streamed fields: strings and lists grow, and any other value is replaced.
fn append_fields(whole: &mut Map<String, Value>, part: &Map<String, Value>) {
    for (key, more) in part {
        match (whole.entry(key).or_insert(Value::Null), more) {
            (Value::String(text), Value::String(more)) => *text += more,
            (Value::Array(items), Value::Array(more)) => items.extend_from_slice(more),
            (Value::Object(fields), Value::Object(more)) => append_fields(fields, more),
            (value, _) => *value = more.clone(),
        }
    }
}
