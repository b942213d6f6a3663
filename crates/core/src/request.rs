use serde_json::{Map, Value};

use crate::Error;

pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_STOP_BYTES: usize = 1024;
pub const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    pub prompt: Prompt,
    /// `None` is all the room that the context has left.
    pub max_tokens: Option<usize>,
    /// The request is refused unless the context has room for this many tokens after the prompt.
    /// Past that, an answer simply ends where the context does.
    pub required_room: usize,
    pub sampling: Sampling,
    /// The answer ends at the first of these.
    pub stop: Vec<String>,
    /// Whether the stop string that matched stays in the text.
    pub keep_stop: bool,
    pub ignore_eos: bool,
    /// Asks for each token's log-probability, and for this many of the likeliest candidates.
    pub logprobs: Option<usize>,
    /// Asks for the prompt in [`Start`](crate::Start), scored if `logprobs` is set.
    pub echo: bool,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// Text to continue. The tokenizer adds its own special tokens.
    Text(String),
    /// Taken exactly as they are.
    Tokens(Vec<u32>),
    /// Laid out by the model's chat template.
    Chat(Vec<Message>),
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Any other keys, such as `name`, for the chat template.
    pub extra: Map<String, Value>,
}

/// The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 always takes the likeliest token.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    /// 1 is off.
    pub top_p: f32,
    /// `None` draws a fresh one.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: None }
    }
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), extra: Map::new() }
    }
}

impl Request {
    /// Greedy, until an end token or the end of the context.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            max_tokens: None,
            required_room: 0,
            sampling: Sampling::default(),
            stop: Vec::new(),
            keep_stop: false,
            ignore_eos: false,
            logprobs: None,
            echo: false,
        }
    }

    /// Checks what needs no model to check.
    pub fn validate(&self) -> Result<(), Error> {
        let Sampling { temperature, top_p, .. } = self.sampling;
        let longest_stop = self.stop.iter().map(String::len).max().unwrap_or(0);
        let problem = if !(temperature >= 0.0 && temperature.is_finite()) {
            format!("`temperature` must be a finite number, 0 or more; got {temperature}")
        } else if !(top_p > 0.0 && top_p <= 1.0) {
            format!("`top_p` must be above 0 and at most 1; got {top_p}")
        } else if self.stop.len() > MAX_STOP_STRINGS {
            format!("`stop` may have at most {MAX_STOP_STRINGS} strings; got {}", self.stop.len())
        } else if longest_stop > MAX_STOP_BYTES {
            format!("a `stop` string may have at most {MAX_STOP_BYTES} bytes; got {longest_stop}")
        } else if self.stop.iter().any(String::is_empty) {
            "a `stop` string cannot be empty".to_owned()
        } else if let Some(count) = self.logprobs.filter(|&count| count > MAX_TOP_LOGPROBS) {
            format!("`logprobs` may ask for at most {MAX_TOP_LOGPROBS} candidates; got {count}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}
