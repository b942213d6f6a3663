//! The server's side: reads a request.

use serde_json::{Map, Value};
use tailrace_core::{ChatOptions, Constraint, Error, Request, ToolChoice as Choice};

use super::shapes::{
    Block, Body, ImageSource, Message, OutputConfig, Reasoning, Role, Structure, Tool, ToolChoice, ToolConfig,
};
use super::write::ConverseWriter;
use crate::fields::{Fields, Neutral, wrong};
use crate::stop_reason::Stops;
use crate::transcript::{Content, Transcript};
use crate::{Call, controls, images, tools, typed};

/// Those that it reads or that change no answer.
#[rustfmt::skip]
pub(crate) const FIELDS: &[&str] = &[
    "system", "inferenceConfig", "toolConfig", "outputConfig", "additionalModelRequestFields",
    "additionalModelResponseFieldPaths", "requestMetadata", "performanceConfig", "serviceTier", "projectIdentifier",
];
const UNSUPPORTED: [(&str, Neutral); 2] = [("guardrailConfig", Neutral::Empty), ("promptVariables", Neutral::Empty)];
/// The keys of `inferenceConfig`, and what every other dialect calls them.
pub(super) const SPELLINGS: [(&str, &str); 4] =
    [("maxTokens", "max_tokens"), ("temperature", "temperature"), ("topP", "top_p"), ("stopSequences", "stop")];

pub(crate) fn read(value: &Value, stream: bool) -> Result<Call, Error> {
    let fields = Fields::of("body", value)?;
    fields.refuse_unsupported(&UNSUPPORTED)?;
    let Body { messages, system, inference_config, tool_config, output_config } = typed::parse(value)?;
    if messages.is_empty() {
        return Err(Error::invalid("`messages` must have at least one message"));
    }
    let transcript = transcript([Message { role: Role::System, content: system }].into_iter().chain(messages))?;
    let next_turn = transcript.next_turn();

    let respelled = respelled(inference_config);
    let additional = fields.object("additionalModelRequestFields")?;
    let settings = Fields::of("inferenceConfig", &respelled)?.or(additional);
    let mut request = controls::read_for_agent(settings, transcript.into_messages(), "max_tokens", &[])?;
    request.chat.next_turn = next_turn;
    if let Some(config) = tool_config {
        offer_tools(config, &mut request.chat);
    }
    set_output(output_config.unwrap_or_default(), &mut request)?;
    // Programs that were written for Claude switch its thinking here.
    if let Some(mode @ ("enabled" | "disabled")) = additional.object("thinking")?.string("type")? {
        request.chat.variables.insert("enable_thinking".to_owned(), (mode == "enabled").into());
    }
    let writer = Box::new(ConverseWriter::new(Stops::of(&request)));
    Ok(Call::new(vec![request], stream, writer))
}

fn respelled(mut config: Map<String, Value>) -> Value {
    SPELLINGS.into_iter().filter_map(|(own, common)| Some((common, config.remove(own)?))).collect()
}

fn transcript(messages: impl Iterator<Item = Message>) -> Result<Transcript, Error> {
    let mut chat = Transcript::default();
    for Message { role, content } in messages {
        for block in content {
            match (role, block) {
                (_, Block::CachePoint(_) | Block::ReasoningContent(Reasoning::RedactedContent(_))) => {}
                (Role::Assistant, Block::ReasoningContent(Reasoning::ReasoningText { text })) => {
                    chat.add_reasoning(&text)
                }
                (Role::Assistant, Block::ToolUse { tool_use_id, name, input }) => {
                    chat.add_call(&tool_use_id, &name, input)
                }
                (Role::User, Block::ToolResult { tool_use_id, content, status }) => {
                    let contents = content.into_iter().map(plain).collect::<Result<_, _>>()?;
                    chat.add_result(&tool_use_id, contents, status.as_deref() == Some("error"));
                }
                (Role::System, block) => chat.add("system", plain(block)?),
                (Role::User, block) => chat.add("user", plain(block)?),
                (Role::Assistant, block) => chat.add("assistant", plain(block)?),
            }
        }
        chat.end_message();
    }
    Ok(chat)
}

/// A block that any message or result may have.
fn plain(block: Block) -> Result<Content, Error> {
    match block {
        Block::Text(text) => Ok(Content::Text(text)),
        Block::Json(value) => Ok(Content::Text(value.to_string())),
        Block::Image { source: ImageSource::Bytes(encoded), .. } => images::from_base64(&encoded).map(Content::Image),
        Block::ToolResult { .. } => Err(Error::invalid("a `toolResult` block belongs in a user message")),
        _ => Err(Error::invalid("`reasoningContent` and `toolUse` blocks belong in an assistant message")),
    }
}

fn offer_tools(ToolConfig { tools, tool_choice }: ToolConfig, chat: &mut ChatOptions) {
    for tool in tools {
        if let Tool::ToolSpec { name, description, input_schema, strict } = tool {
            chat.tools.push(tools::function(
                &name,
                description.as_deref(),
                Some(input_schema.json),
                strict == Some(true),
            ));
        }
    }
    chat.tool_choice = match tool_choice {
        None | Some(ToolChoice::Auto {}) => Choice::Auto,
        Some(ToolChoice::Any {}) => Choice::Required,
        Some(ToolChoice::Tool { name }) => Choice::Named(name),
    };
}

fn set_output(OutputConfig { text_format, effort }: OutputConfig, request: &mut Request) -> Result<(), Error> {
    request.chat.variables.extend(effort.map(|effort| ("reasoning_effort".to_owned(), effort.into())));
    if let Some(Structure::JsonSchema { schema }) = text_format.map(|format| format.structure) {
        let parsed = serde_json::from_str(&schema).map(Value::Object);
        let key = "outputConfig.textFormat.structure.jsonSchema.schema";
        let parsed = parsed.map_err(|_| wrong(key, "a string that holds a JSON schema", &schema.into()))?;
        request.constraint = Some(Constraint::JsonSchema(parsed));
    }
    Ok(())
}
