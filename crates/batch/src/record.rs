//! The result of one line, in OpenAI's form.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::input::LineId;

/// Every record begins with this, so the start of one can be told from another program's text.
pub(crate) const OPENING: &str = r#"{"id":"batch_req_"#;
const ID_PREFIX: &str = "batch_req_";

/// What a route has answered.
#[derive(Serialize)]
pub struct Response {
    pub status_code: u16,
    pub request_id: String,
    pub body: Box<RawValue>,
}

#[derive(Serialize)]
pub(crate) struct Record {
    id: String,
    custom_id: Value,
    response: Option<Response>,
    error: Option<Failure>,
}

#[derive(Serialize)]
struct Failure {
    code: &'static str,
    message: String,
    line: usize,
}

/// What is read back of a record.
#[derive(Deserialize)]
struct Written<'a> {
    id: &'a str,
    #[serde(borrow)]
    response: Option<WrittenResponse<'a>>,
    error: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct WrittenResponse<'a> {
    #[serde(borrow)]
    body: &'a RawValue,
}

/// Not every reply has this shape.
#[derive(Default, Deserialize)]
struct WrittenBody {
    usage: Value,
}

/// What some records add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub completed: usize,
    pub failed: usize,
    /// With the cached ones.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub reasoning_tokens: u64,
}

impl LineId {
    pub(crate) fn spelled(self) -> String {
        format!("{ID_PREFIX}{:032x}", self.0)
    }
}

impl Record {
    /// A `response` with the status of an error makes it a failure too, so that the line's number is in it.
    pub fn answered(id: LineId, custom_id: Value, line: usize, response: Response) -> Self {
        let error = (response.status_code != 200).then(|| {
            let body: Value = serde_json::from_str(response.body.get()).unwrap_or_default();
            let problem = body["error"]["message"].as_str().or(body["error"].as_str()).unwrap_or("it was refused");
            let code = if response.status_code < 500 { "invalid_request" } else { "server_error" };
            Failure::new(code, line, problem)
        });
        Self { id: id.spelled(), custom_id, response: Some(response), error }
    }

    pub fn unanswered(id: LineId, custom_id: Value, line: usize, code: &'static str, problem: &str) -> Self {
        Self { id: id.spelled(), custom_id, response: None, error: Some(Failure::new(code, line, problem)) }
    }

    pub fn failure(&self) -> Option<&str> {
        self.error.as_ref().map(|failure| failure.message.as_str())
    }

    /// With its line end.
    pub fn to_line(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).expect("a record's keys are all strings");
        line.push(b'\n');
        line
    }
}

impl Failure {
    fn new(code: &'static str, line: usize, problem: &str) -> Self {
        Self { code, message: format!("line {line}: {problem}"), line }
    }
}

/// The line that a written record is for, and what it counts as. `None` if it is no record.
pub(crate) fn read(text: &[u8]) -> Option<(LineId, Tally)> {
    let Written { id, response, error } = serde_json::from_slice(text).ok()?;
    let id = LineId(u128::from_str_radix(id.strip_prefix(ID_PREFIX)?, 16).ok()?);
    let tally = match response.filter(|_| error.is_none()) {
        Some(response) => {
            Tally::of_answer(&serde_json::from_str::<WrittenBody>(response.body.get()).unwrap_or_default().usage)
        }
        None => Tally { failed: 1, ..Tally::default() },
    };
    Some((id, tally))
}

impl Tally {
    /// `usage` is in the words of a chat, of Responses or of Messages.
    fn of_answer(usage: &Value) -> Self {
        let count = |paths: &[&str]| paths.iter().find_map(|path| usage.pointer(path)?.as_u64()).unwrap_or(0);
        // Messages leaves these out of its `input_tokens`.
        let read_from_cache = count(&["/cache_read_input_tokens"]);
        Self {
            completed: 1,
            failed: 0,
            input_tokens: count(&["/prompt_tokens", "/input_tokens"]).saturating_add(read_from_cache),
            cached_tokens: count(&[
                "/prompt_tokens_details/cached_tokens",
                "/input_tokens_details/cached_tokens",
                "/cache_read_input_tokens",
            ]),
            output_tokens: count(&["/completion_tokens", "/output_tokens"]),
            reasoning_tokens: count(&[
                "/completion_tokens_details/reasoning_tokens",
                "/output_tokens_details/reasoning_tokens",
            ]),
        }
    }

    pub fn lines(&self) -> usize {
        self.completed + self.failed
    }

    /// A remote endpoint may state any number of tokens.
    pub(crate) fn add(&mut self, other: Self) {
        self.completed += other.completed;
        self.failed += other.failed;
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.reasoning_tokens = self.reasoning_tokens.saturating_add(other.reasoning_tokens);
    }
}
