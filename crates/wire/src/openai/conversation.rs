//! A chat's messages, its tools, and what else its template is told.

use serde_json::{Value, json};
use tailrace_core::{ChatOptions, Error, Message, NextTurn, ToolChoice};

use crate::fields::{Fields, wrong};

pub(crate) fn messages(key: &str, listed: &Value) -> Result<Vec<Message>, Error> {
    let messages = listed.as_array().filter(|messages| !messages.is_empty());
    messages.ok_or_else(|| wrong(key, "a list of at least one message", listed))?.iter().map(message).collect()
}

pub(crate) fn write_messages(messages: &[Message]) -> Value {
    let write = |Message { role, content, extra, .. }: &Message| {
        let mut message = json!({"role": role, "content": content});
        extra.iter().for_each(|(key, value)| message[key] = value.clone());
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            *arguments = arguments.to_string().into();
        }
        message
    };
    messages.iter().map(write).collect()
}

pub(super) fn options(body: Fields<'_>) -> Result<ChatOptions, Error> {
    let mut chat = ChatOptions::default();
    chat.tools = body.list("tools")?.to_vec();
    chat.tool_choice = match body.value("tool_choice") {
        None => ToolChoice::Auto,
        Some(choice) => match (choice.as_str(), choice["function"]["name"].as_str()) {
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => ToolChoice::None,
            (Some("required"), _) => ToolChoice::Required,
            (_, Some(name)) => ToolChoice::Named(name.to_owned()),
            _ => return Err(wrong("tool_choice", "auto, none, required, or a function with its name", choice)),
        },
    };
    chat.at_most_one_call = body.flag("parallel_tool_calls")? == Some(false);
    chat.next_turn = match (body.flag("add_generation_prompt")?, body.is_set("continue_final_message")?) {
        (Some(true), true) => {
            return Err(Error::invalid("`add_generation_prompt` and `continue_final_message` cannot both be true"));
        }
        (_, true) => NextTurn::Continued,
        (Some(false), _) => NextTurn::Unopened,
        _ => NextTurn::Assistant,
    };
    let variables = body.entries().filter(|(key, _)| ["reasoning_effort", "documents"].contains(&key.as_str()));
    chat.variables = variables
        .chain(body.object("chat_template_kwargs")?.entries())
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    Ok(chat)
}

fn message(value: &Value) -> Result<Message, Error> {
    let fields = Fields::of("messages[]", value)?;
    let role = fields.string("role")?.ok_or_else(|| Error::invalid("each of `messages` needs a `role`"))?;
    let content = match fields.value("content") {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(parts)) => parts.iter().map(text_part).collect::<Result<Vec<_>, _>>()?.join("\n"),
        None if role == "assistant" => String::new(),
        other => return Err(wrong("content", "a string or a list of text parts", other.unwrap_or(&Value::Null))),
    };
    let mut message = Message::new(role, content);
    let others = fields.entries().filter(|(key, _)| !["role", "content", "tool_calls"].contains(&key.as_str()));
    message.extra = others.map(|(key, value)| (key.clone(), value.clone())).collect();
    // Templates ask whether the key is there, not whether the list is empty.
    if let calls @ [_, ..] = fields.list("tool_calls")? {
        message.extra.insert("tool_calls".to_owned(), calls.iter().map(earlier_call).collect::<Result<_, _>>()?);
    }
    Ok(message)
}

/// Its arguments come as a string, and templates expect the object.
fn earlier_call(call: &Value) -> Result<Value, Error> {
    let mut call = call.clone();
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(text) = arguments.as_str()
    {
        let parsed = if text.trim().is_empty() { Ok(json!({})) } else { serde_json::from_str(text) };
        *arguments = parsed.map_err(|_| wrong("tool_calls[].function.arguments", "JSON", arguments))?;
    }
    Ok(call)
}

fn text_part(part: &Value) -> Result<&str, Error> {
    part["text"].as_str().ok_or_else(|| wrong("content", "made of text parts, since this model reads only text", part))
}
