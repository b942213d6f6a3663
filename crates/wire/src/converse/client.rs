//! The caller's side: writes a request. Bedrock has only chats, so a prompt goes as the user's message.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tailrace_core::{
    ChatOptions, Constraint, Error, ImageSource as Source, NextTurn, Prompt, Request, ToolChoice as Choice,
};

use super::read::SPELLINGS;
use super::shapes::{
    Block, Body, ImageSource, InputSchema, Message, OutputConfig, Role, Structure, TextFormat, Tool, ToolChoice,
    ToolConfig,
};
use crate::images::{self, Part};
use crate::settings::Settings;
use crate::tools::arguments_as_object;

pub(crate) fn write_request(request: &Request, settings: &mut Settings) -> Result<Value, Error> {
    let lone;
    let chat = match &request.prompt {
        Prompt::Chat(messages) => &messages[..],
        _ => {
            lone = [tailrace_core::Message::new("user", settings.text_prompt(request)?)];
            &lone
        }
    };
    settings.take(Settings::IMAGES);
    // Converse goes on with a last message of the assistant's.
    if request.chat.next_turn == NextTurn::Continued {
        settings.take("continue_final_message");
        settings.take("add_generation_prompt");
    }
    let (system, mut messages) = write_messages(chat)?;
    let tool_config = tool_config(&request.chat, settings)?;
    if tool_config.is_none() {
        messages.iter_mut().for_each(calls_as_text);
    }
    let inference_config =
        SPELLINGS.into_iter().filter_map(|(own, common)| Some((own.to_owned(), settings.take(common)?)));
    Ok(json!(Body {
        messages,
        system,
        inference_config: inference_config.collect(),
        tool_config,
        output_config: output_config(request, settings),
    }))
}

/// Bedrock needs the user and the assistant to take turns, so neighbours of one side are joined. Reasoning is left out,
/// since it is taken back only with its signature.
fn write_messages(chat: &[tailrace_core::Message]) -> Result<(Vec<Block>, Vec<Message>), Error> {
    let (mut system, mut messages) = (Vec::new(), Vec::<Message>::new());
    for message in chat {
        let mut content = images::parts(message).into_iter().filter_map(block).collect::<Result<Vec<_>, _>>()?;
        let role = match message.role.as_str() {
            "system" | "developer" if messages.is_empty() => {
                system.append(&mut content);
                continue;
            }
            "assistant" => {
                let calls = message.extra.get("tool_calls").and_then(Value::as_array);
                content.extend(calls.into_iter().flatten().map(tool_use));
                Role::Assistant
            }
            "tool" => {
                let tool_use_id = text_of(message.extra.get("tool_call_id").unwrap_or_default());
                content = vec![Block::ToolResult { tool_use_id, content, status: None }];
                Role::User
            }
            _ => Role::User,
        };
        match messages.last_mut() {
            Some(last) if last.role == role => last.content.append(&mut content),
            _ if content.is_empty() => {}
            _ => messages.push(Message { role, content }),
        }
    }
    Ok((system, messages))
}

/// Bedrock refuses earlier calls and results in a request that offers no tools.
fn calls_as_text(message: &mut Message) {
    let rewrite = |block| match block {
        Block::ToolUse { name, input, .. } => vec![Block::Text(format!("I call the tool {name} with {input}"))],
        Block::ToolResult { content, .. } => {
            [Block::Text("The tool's result:".to_owned())].into_iter().chain(content).collect()
        }
        other => vec![other],
    };
    message.content = std::mem::take(&mut message.content).into_iter().flat_map(rewrite).collect();
}

/// Bedrock refuses a blank text.
fn block(part: Part<'_>) -> Option<Result<Block, Error>> {
    Some(match part {
        Part::Text(text) if text.trim().is_empty() => return None,
        Part::Text(text) => Ok(Block::Text(text.to_owned())),
        Part::Image(Source::Bytes(file)) => Ok(Block::Image {
            format: images::format_of(file).to_owned(),
            source: ImageSource::Bytes(STANDARD.encode(file)),
        }),
        Part::Image(Source::Url(_)) => {
            Err(Error::invalid("Bedrock fetches no images; send a data: URL, or list the host with --image-host"))
        }
    })
}

fn text_of(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn tool_use(call: &Value) -> Block {
    let arguments = &call["function"]["arguments"];
    let input = arguments.as_str().map_or_else(|| arguments.clone(), arguments_as_object);
    Block::ToolUse { tool_use_id: text_of(&call["id"]), name: text_of(&call["function"]["name"]), input }
}

fn tool_config(chat: &ChatOptions, settings: &mut Settings) -> Result<Option<ToolConfig>, Error> {
    let is_allowed = |name: &str| chat.allowed_tools.as_ref().is_none_or(|names| names.iter().any(|it| it == name));
    let spec = |tool: &Value| {
        let function = &tool["function"];
        let schema = function.get("parameters").filter(|schema| schema.is_object());
        Some(Tool::ToolSpec {
            name: function["name"].as_str().filter(|name| is_allowed(name))?.to_owned(),
            description: Some(text_of(&function["description"])).filter(|text| !text.is_empty()),
            input_schema: InputSchema { json: schema.cloned().unwrap_or(json!({"type": "object"})) },
            strict: (function["strict"] == true).then_some(true),
        })
    };
    let tools = Vec::from_iter(chat.tools.iter().filter_map(spec));
    if settings.take("tools").is_none() || tools.is_empty() {
        return Ok(None);
    }
    if chat.at_most_one_call {
        return Err(Error::invalid("Converse cannot express `parallel_tool_calls: false`; leave that out"));
    }
    let tool_choice = match &chat.tool_choice {
        Choice::Required => Some(ToolChoice::Any {}),
        Choice::Named(name) => Some(ToolChoice::Tool { name: name.clone() }),
        _ => None,
    };
    Ok(Some(ToolConfig { tools, tool_choice }))
}

fn output_config(request: &Request, settings: &mut Settings) -> Option<OutputConfig> {
    let mut config = OutputConfig::default();
    if let Some(Constraint::JsonSchema(schema)) = &request.constraint {
        settings.take(Settings::CONSTRAINT);
        config.text_format = Some(TextFormat { structure: Structure::JsonSchema { schema: schema.to_string() } });
    }
    let variables = &request.chat.variables;
    config.effort = variables.get("reasoning_effort").map(text_of);
    if config.effort.is_some() && variables.len() == 1 {
        settings.take("chat_template_kwargs");
    }
    (config.text_format.is_some() || config.effort.is_some()).then_some(config)
}
