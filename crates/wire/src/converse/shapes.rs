//! The shapes of Bedrock's service model. A server reads and a client writes the request's, and the other way round.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Body {
    pub messages: Vec<Message>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub system: Vec<Block>,
    /// Its keys are read and written with the other settings.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub inference_config: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_config: Option<ToolConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_config: Option<OutputConfig>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Message {
    pub role: Role,
    pub content: Vec<Block>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Role {
    System,
    User,
    Assistant,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum Block {
    Text(String),
    /// Only in a tool's result.
    Json(Value),
    Image {
        format: String,
        source: ImageSource,
    },
    ReasoningContent(Reasoning),
    ToolUse {
        tool_use_id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Vec<Block>,
        #[serde(skip_serializing_if = "Option::is_none")]
        status: Option<String>,
    },
    #[serde(skip_serializing)]
    CachePoint(IgnoredAny),
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum ImageSource {
    /// In base64.
    Bytes(String),
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Reasoning {
    ReasoningText { text: String },
    RedactedContent(String),
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ToolConfig {
    pub tools: Vec<Tool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_choice: Option<ToolChoice>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum Tool {
    ToolSpec {
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        description: Option<String>,
        input_schema: InputSchema,
        #[serde(skip_serializing_if = "Option::is_none")]
        strict: Option<bool>,
    },
    #[serde(skip_serializing)]
    CachePoint(IgnoredAny),
}

#[derive(Deserialize, Serialize)]
pub(crate) struct InputSchema {
    pub json: Value,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum ToolChoice {
    Auto {},
    Any {},
    Tool { name: String },
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OutputConfig {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text_format: Option<TextFormat>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effort: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "type", rename = "json_schema")]
pub(crate) struct TextFormat {
    pub structure: Structure,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Structure {
    /// The schema is a string of JSON.
    JsonSchema { schema: String },
}

/// `R` is the stop reason: one of ours when it is written, and any word when it is read.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WholeReply<R> {
    pub output: Output,
    pub stop_reason: R,
    #[serde(flatten)]
    pub metadata: Metadata,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Output {
    pub message: Message,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Metadata {
    pub usage: Option<Usage>,
    pub metrics: Option<Metrics>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Usage {
    /// Without those that were read from the cache or written to it.
    pub input_tokens: usize,
    pub output_tokens: usize,
    pub total_tokens: usize,
    #[serde(default)]
    pub cache_read_input_tokens: usize,
    #[serde(default)]
    pub cache_write_input_tokens: usize,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metrics {
    pub latency_ms: u64,
}

/// In a frame, the variant's name is the `:event-type`, and its fields are the payload.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum Event<R> {
    MessageStart { role: Role },
    ContentBlockStart { content_block_index: usize, start: BlockStart },
    ContentBlockDelta { content_block_index: usize, delta: Delta },
    ContentBlockStop { content_block_index: usize },
    MessageStop { stop_reason: R },
    Metadata(Metadata),
}

pub(crate) const EVENT_TYPES: [&str; 6] =
    ["messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop", "metadata"];

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum BlockStart {
    ToolUse { tool_use_id: String, name: String },
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Delta {
    Text(String),
    ReasoningContent(ReasoningDelta),
    ToolUse { input: String },
}

/// It may bring only a signature.
#[derive(Deserialize, Serialize)]
pub(crate) struct ReasoningDelta {
    #[serde(default)]
    pub text: String,
}
