//! A response, its items and its events, as they are written.

use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

/// What is the same in every snapshot of a response. The last fields repeat the request.
#[derive(Serialize)]
pub(super) struct Head {
    pub id: String,
    pub object: &'static str,
    pub created_at: u64,
    pub model: String,
    pub store: bool,
    pub instructions: Option<Value>,
    pub max_output_tokens: Option<Value>,
    pub metadata: Option<Value>,
    pub parallel_tool_calls: Value,
    pub temperature: Option<Value>,
    pub top_p: Option<Value>,
    pub tool_choice: Value,
    pub tools: Value,
}

#[derive(Serialize)]
pub(super) struct Response<'a> {
    #[serde(flatten)]
    pub head: &'a Head,
    pub status: Status,
    pub output: Vec<Item<'a>>,
    pub usage: Option<Usage>,
    pub incomplete_details: Option<IncompleteDetails>,
    pub error: Option<Failure<'a>>,
}

#[derive(Serialize)]
pub(super) struct IncompleteDetails {
    pub reason: &'static str,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Failure<'a> {
    pub code: &'static str,
    pub message: &'a str,
}

#[derive(Serialize)]
pub(super) struct Usage {
    pub input_tokens: usize,
    pub input_tokens_details: InputDetails,
    pub output_tokens: usize,
    pub output_tokens_details: OutputDetails,
    pub total_tokens: usize,
}

#[derive(Serialize)]
pub(super) struct InputDetails {
    pub cached_tokens: usize,
    pub cache_write_tokens: usize,
}

#[derive(Serialize)]
pub(super) struct OutputDetails {
    pub reasoning_tokens: usize,
}

#[derive(Serialize)]
pub(super) struct Item<'a> {
    pub id: String,
    pub status: Status,
    #[serde(flatten)]
    pub body: ItemBody<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum ItemBody<'a> {
    Message {
        role: &'static str,
        content: Vec<Part<'a>>,
    },
    Reasoning {
        summary: [(); 0],
        content: Vec<Part<'a>>,
    },
    FunctionCall {
        #[serde(flatten)]
        callee: Callee<'a>,
        arguments: &'a str,
    },
    CustomToolCall {
        #[serde(flatten)]
        callee: Callee<'a>,
        input: String,
    },
}

#[derive(Serialize)]
pub(super) struct Callee<'a> {
    pub call_id: &'a str,
    pub name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Part<'a> {
    OutputText { text: &'a str, annotations: [(); 0], logprobs: Vec<Logprob<'a>> },
    ReasoningText { text: &'a str },
}

#[derive(Serialize)]
pub(super) struct Logprob<'a> {
    pub token: String,
    pub bytes: &'a [u8],
    pub logprob: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_logprobs: Option<Vec<Logprob<'a>>>,
}

/// Which item an event is about.
#[derive(Clone, Serialize)]
pub(super) struct At {
    pub item_id: String,
    pub output_index: usize,
    /// An item has one part, and a call none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
pub(super) enum Event<'a> {
    #[serde(rename = "response.created")]
    Created { response: Response<'a> },
    #[serde(rename = "response.in_progress")]
    InProgress { response: Response<'a> },
    #[serde(rename = "response.output_item.added")]
    ItemAdded { output_index: usize, item: Item<'a> },
    #[serde(rename = "response.output_item.done")]
    ItemDone { output_index: usize, item: Item<'a> },
    #[serde(rename = "response.completed")]
    Completed { response: Response<'a> },
    #[serde(rename = "response.incomplete")]
    Incomplete { response: Response<'a> },
    #[serde(rename = "response.failed")]
    Failed { response: Response<'a> },
    /// Its type has the failure at its top, and the `openai` package raises only for one under `error`.
    #[serde(rename = "error")]
    Error {
        #[serde(flatten)]
        failure: Failure<'a>,
        error: Failure<'a>,
    },
    #[serde(untagged)]
    InItem {
        #[serde(flatten)]
        event: ItemEvent<'a>,
        #[serde(flatten)]
        at: At,
    },
}

#[derive(Serialize)]
#[serde(tag = "type")]
pub(super) enum ItemEvent<'a> {
    #[serde(rename = "response.content_part.added")]
    PartAdded { part: Part<'a> },
    #[serde(rename = "response.content_part.done")]
    PartDone { part: Part<'a> },
    #[serde(rename = "response.output_text.delta")]
    TextDelta { delta: &'a str, logprobs: Vec<Logprob<'a>> },
    #[serde(rename = "response.output_text.done")]
    TextDone { text: &'a str, logprobs: Vec<Logprob<'a>> },
    #[serde(rename = "response.reasoning_text.delta")]
    ReasoningDelta { delta: &'a str },
    #[serde(rename = "response.reasoning_text.done")]
    ReasoningDone { text: &'a str },
    #[serde(rename = "response.function_call_arguments.delta")]
    ArgumentsDelta { delta: &'a str },
    #[serde(rename = "response.function_call_arguments.done")]
    ArgumentsDone { name: &'a str, arguments: &'a str },
    #[serde(rename = "response.custom_tool_call_input.delta")]
    InputDelta { delta: String },
    #[serde(rename = "response.custom_tool_call_input.done")]
    InputDone { input: String },
}

#[derive(Serialize)]
pub(super) struct Numbered<'a> {
    #[serde(flatten)]
    pub event: Event<'a>,
    pub sequence_number: usize,
}
