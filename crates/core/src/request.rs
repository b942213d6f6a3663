use serde_json::{Map, Value};

use crate::{ClassifyOptions, Error, Image, Sampling, Task};

pub const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_TOOLS: usize = 512;
const MAX_SALT_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    pub prompt: Prompt,
    pub task: Task,
    /// The name of a LoRA adapter. `None` is the model itself.
    pub adapter: Option<String>,
    /// `None` is all the room that the context has left.
    pub max_tokens: Option<usize>,
    /// The most tokens that the prompt and the answer may have together.
    pub max_length: Option<usize>,
    /// The request is refused unless the context has room for this many tokens after the prompt.
    /// Past that, an answer simply ends where the context does.
    pub required_room: usize,
    /// No end token or stop string ends the answer before it has this many tokens.
    pub min_tokens: usize,
    /// Keeps only this many of the prompt's tokens, from its end. A model that does not generate cuts as
    /// [`Request::classify`] says, and takes `usize::MAX` for its own limit.
    pub truncate: Option<usize>,
    /// Whether the tokenizer adds its BOS and the like. `None` does so for text, and not for a chat.
    pub add_special_tokens: Option<bool>,
    pub chat: ChatOptions,
    pub classify: ClassifyOptions,
    pub sampling: Sampling,
    pub constraint: Option<Constraint>,
    /// The answer ends at the first of these. They are not looked for in reasoning or in tool calls.
    pub stop: Vec<String>,
    /// Whether the stop string that matched stays in the text.
    pub keep_stop: bool,
    /// End tokens beside the model's own.
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// Special tokens, other than the one that ends the answer, are part of its text.
    pub show_special_tokens: bool,
    /// Asks for each token's log-probability, and for this many of the likeliest candidates.
    pub logprobs: Option<usize>,
    /// Asks for the prompt in [`Start`](crate::Start), scored if `logprobs` is set.
    pub echo: bool,
    /// Requests share a cached prefix only if they have the same salt, or none.
    pub cache_salt: Option<String>,
    /// A lower value is scheduled sooner, and pre-empted later.
    pub priority: i64,
    /// Who asks, such as the name of an API key. Tenants take turns in the queue, and `priority` counts within each.
    pub tenant: Option<String>,
    /// Nobody waits for the answer, so a model in this process gives it only the time that other requests leave.
    pub is_background: bool,
    pub implied: Implied,
}

/// Settings that are a dialect's defaults, not the caller's wish. A remote endpoint that cannot take them goes without.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Implied {
    pub max_tokens: bool,
    pub temperature: bool,
    pub logprobs: bool,
    pub ignore_eos: bool,
    pub chat_variables: bool,
    pub cache_salt: bool,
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
    /// Two texts that a classifier scores together, such as a query and a document.
    Pair(String, String),
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    pub role: String,
    pub content: String,
    pub images: Vec<Image>,
    /// Any other keys, such as `name`, for the chat template.
    pub extra: Map<String, Value>,
}

/// How a [`Prompt::Chat`] is laid out and answered.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChatOptions {
    /// As OpenAI describes them: `{"type": "function", "function": {"name", "parameters"}}`.
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    /// The names of the only tools that may be called. The model is shown the others too.
    pub allowed_tools: Option<Vec<String>>,
    pub at_most_one_call: bool,
    pub next_turn: NextTurn,
    /// For the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// A later system message stays in its place, even if the template would move it to the start. Moved there, each new
    /// one would change the whole prompt, and no cached prefix would match.
    pub keeps_order: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NextTurn {
    #[default]
    Assistant,
    /// The prompt ends with the last message.
    Unopened,
    /// The answer goes on with the last message.
    Continued,
}

/// What the answer must match.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    JsonSchema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// A context-free grammar, in llama.cpp's GBNF or in Lark.
    Grammar(String),
}

/// A tool that the answer may call.
#[derive(Clone, Copy, Debug)]
pub struct Function<'a> {
    pub name: &'a str,
    /// The schema of its arguments, which may be null.
    pub parameters: &'a Value,
    /// A call must fit that schema even when the model is free not to call.
    pub is_strict: bool,
}

impl ChatOptions {
    /// Each tool's name, and the schema of its arguments, which may be null.
    pub fn functions(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.tools.iter().filter_map(|tool| Some((tool["function"]["name"].as_str()?, &tool["function"]["parameters"])))
    }

    /// The tools that `tool_choice` and `allowed_tools` leave to be called.
    pub fn callable(&self) -> Vec<Function<'_>> {
        let is_chosen = |name: &str| match &self.tool_choice {
            ToolChoice::None => false,
            ToolChoice::Named(named) => named == name,
            _ => self.allowed_tools.as_ref().is_none_or(|allowed| allowed.iter().any(|it| it == name)),
        };
        let functions = self.tools.iter().filter_map(|tool| {
            let function = &tool["function"];
            // The Responses API has `strict` on the tool itself, and clients carry that over.
            let is_strict = function["strict"] == true || tool["strict"] == true;
            Some(Function { name: function["name"].as_str()?, parameters: &function["parameters"], is_strict })
        });
        functions.filter(|function| is_chosen(function.name)).collect()
    }

    fn problem(&self) -> Option<String> {
        let is_listed = |name: &String| self.functions().any(|(listed, _)| listed == name);
        let allowed = self.allowed_tools.as_deref().unwrap_or_default();
        Some(match &self.tool_choice {
            _ if self.tools.len() > MAX_TOOLS => {
                format!("there may be at most {MAX_TOOLS} `tools`; got {}", self.tools.len())
            }
            _ if self.functions().count() < self.tools.len() => {
                "each of `tools` needs a `function` with a `name`".to_owned()
            }
            _ if allowed.len() > MAX_TOOLS || !allowed.iter().all(is_listed) => {
                "`allowed_tools` must name only tools that `tools` lists".to_owned()
            }
            ToolChoice::Required if self.callable().is_empty() => {
                "`tool_choice` is `required`, and there are no `tools`".to_owned()
            }
            ToolChoice::Named(name) if !is_listed(name) => "`tool_choice` must name one of `tools`".to_owned(),
            _ => return None,
        })
    }
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), images: Vec::new(), extra: Map::new() }
    }
}

impl Request {
    /// Greedy, until an end token or the end of the context.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            task: Task::default(),
            adapter: None,
            max_tokens: None,
            max_length: None,
            required_room: 0,
            min_tokens: 0,
            truncate: None,
            add_special_tokens: None,
            chat: ChatOptions::default(),
            classify: ClassifyOptions::default(),
            sampling: Sampling::greedy(),
            constraint: None,
            stop: Vec::new(),
            keep_stop: false,
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            show_special_tokens: false,
            logprobs: None,
            echo: false,
            cache_salt: None,
            priority: 0,
            tenant: None,
            is_background: false,
            implied: Implied::default(),
        }
    }

    /// Checks what needs no model to check.
    pub fn validate(&self) -> Result<(), Error> {
        let longest_stop = self.stop.iter().map(String::len).max().unwrap_or(0);
        let problem = if let Some(problem) = self.sampling.problem().or_else(|| self.chat.problem()) {
            problem
        } else if let Some(most) = self.max_tokens.filter(|&most| most < self.min_tokens) {
            format!("`min_tokens` must be at most `max_tokens`, which is {most}; got {}", self.min_tokens)
        } else if self.stop_token_ids.len() > MAX_STOP_STRINGS {
            format!("there may be at most {MAX_STOP_STRINGS} `stop_token_ids`; got {}", self.stop_token_ids.len())
        } else if self.stop.len() > MAX_STOP_STRINGS {
            format!("`stop` may have at most {MAX_STOP_STRINGS} strings; got {}", self.stop.len())
        } else if longest_stop > MAX_STOP_BYTES {
            format!("a `stop` string may have at most {MAX_STOP_BYTES} bytes; got {longest_stop}")
        } else if self.stop.iter().any(String::is_empty) {
            "a `stop` string cannot be empty".to_owned()
        } else if let Some(count) = self.logprobs.filter(|&count| count > MAX_TOP_LOGPROBS) {
            format!("`logprobs` may ask for at most {MAX_TOP_LOGPROBS} candidates; got {count}")
        } else if self.cache_salt.as_ref().is_some_and(|salt| !(1..=MAX_SALT_BYTES).contains(&salt.len())) {
            format!("`cache_salt` must have 1 to {MAX_SALT_BYTES} bytes")
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}
