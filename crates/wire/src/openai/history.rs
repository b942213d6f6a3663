//! A chat's messages, in every shape that OpenAI, this server or another provider may have written them.
//!
//! They come out in one shape: text content with its images, and calls as `tool_calls` of functions.

use serde_json::{Value, json};
use tailrace_core::{Error, Image, Message};

use super::images;
use crate::fields::{Fields, wrong};
use crate::tools::{CUSTOM_INPUT, arguments_for_template};

/// The keys of a message that [`message`] reads. Any others go on to the template as they are.
const READ_KEYS: [&str; 6] = ["role", "content", "refusal", "audio", "tool_calls", "function_call"];

pub(crate) fn messages(key: &str, listed: &Value) -> Result<Vec<Message>, Error> {
    let messages = listed.as_array().filter(|messages| !messages.is_empty());
    let messages = messages.ok_or_else(|| wrong(key, "a list of at least one message", listed))?;
    messages.iter().enumerate().map(|(index, value)| message(index, value)).collect()
}

pub(crate) fn write_messages(messages: &[Message]) -> Value {
    let write = |given @ Message { role, extra, .. }: &Message| {
        let mut message = json!({"role": role});
        message["content"] = images::write_content(given);
        extra.iter().for_each(|(key, value)| message[key] = value.clone());
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        let arguments = calls.filter_map(|call| call.pointer_mut("/function/arguments"));
        for arguments in arguments.filter(|arguments| !arguments.is_string()) {
            *arguments = arguments.to_string().into();
        }
        message
    };
    messages.iter().map(write).collect()
}

/// A `function_call` has no id. Its result is the next message, so its place in the chat can stand in for one.
fn legacy_call_id(index: usize) -> String {
    format!("call{index:05}")
}

fn message(index: usize, value: &Value) -> Result<Message, Error> {
    let fields = Fields::of("messages[]", value)?;
    let role = fields.string("role")?.ok_or_else(|| Error::invalid("each of `messages` needs a `role`"))?;
    let Content { text, images, reasoning } = content(role, fields)?;
    let mut message = Message::new(role, text);
    message.images = images;
    let others = fields.entries().filter(|(key, _)| !READ_KEYS.contains(&key.as_str()));
    message.extra = others.map(|(key, value)| (key.clone(), value.clone())).collect();
    if !reasoning.is_empty() {
        message.extra.entry("reasoning").or_insert(reasoning.into());
    }
    if role == "function" {
        message.role = "tool".to_owned();
        message.extra.entry("tool_call_id").or_insert(legacy_call_id(index.saturating_sub(1)).into());
    }

    let mut calls = fields.list("tool_calls")?.iter().map(earlier_call).collect::<Result<Vec<_>, _>>()?;
    // Some providers give their first call in both forms.
    if let Some(function) = fields.value("function_call").filter(|_| calls.is_empty()) {
        calls.push(earlier_call(&json!({"id": legacy_call_id(index), "type": "function", "function": function}))?);
    }
    // Templates ask whether the key is there, not whether the list is empty.
    if !calls.is_empty() {
        message.extra.insert("tool_calls".to_owned(), calls.into());
    }
    Ok(message)
}

#[derive(Default)]
struct Content {
    text: String,
    images: Vec<Image>,
    reasoning: String,
}

fn content(role: &str, message: Fields<'_>) -> Result<Content, Error> {
    let is_result = ["tool", "function"].contains(&role);
    let is_part = |part: &Value| part["type"].is_string() || part["text"].is_string();
    let text = match message.value("content") {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(parts)) if !is_result || parts.iter().all(is_part) => return content_of_parts(parts),
        // A tool's result that the client has not turned into text.
        Some(value) if is_result => value.to_string(),
        None if is_result || role == "assistant" => String::new(),
        other => return Err(wrong("content", "a string or a list of parts", other.unwrap_or(&Value::Null))),
    };
    let text = match (message.string("refusal")?, message.value("audio")) {
        (Some(refusal), _) if text.is_empty() => refusal.to_owned(),
        (_, Some(audio)) if text.is_empty() => {
            let expected = "given with its `transcript`, since no model here hears audio";
            audio["transcript"].as_str().ok_or_else(|| wrong("audio", expected, audio))?.to_owned()
        }
        _ => text,
    };
    Ok(Content { text, ..Content::default() })
}

fn content_of_parts(parts: &[Value]) -> Result<Content, Error> {
    let (mut content, mut thoughts, mut follows_text) = (Content::default(), Vec::new(), false);
    for part in parts {
        match part["type"].as_str() {
            _ if images::is_image(part) => {
                content.images.push(Image::new(content.text.len(), images::read(part)?));
                follows_text = false;
            }
            // Only its maker can read it.
            Some("redacted_thinking") => {}
            Some(kind @ ("thinking" | "reasoning")) => thoughts.push(match part.get(kind).unwrap_or(&part["text"]) {
                // Mistral nests text parts here.
                Value::Array(inner) => inner.iter().filter_map(|part| part["text"].as_str()).collect(),
                other => other.as_str().unwrap_or_default().to_owned(),
            }),
            _ => {
                let text = part["text"].as_str().or(part["refusal"].as_str()).or(part.as_str());
                let text = text.ok_or_else(|| wrong("content", "made of `text` and `image_url` parts", part))?;
                // What stands between a text and an image is for the chat template to say.
                content.text.extend([if follows_text { "\n" } else { "" }, text]);
                follows_text = true;
            }
        }
    }
    Ok(Content { reasoning: thoughts.join("\n"), ..content })
}

fn earlier_call(call: &Value) -> Result<Value, Error> {
    let mut call = match (call.get("custom").filter(|custom| custom.is_object()), call.get("name")) {
        (Some(custom), _) => {
            let function = json!({"name": custom["name"], "arguments": {CUSTOM_INPUT: custom["input"]}});
            json!({"id": call["id"], "type": "function", "function": function})
        }
        // transformers also takes the function without its wrapper.
        (None, Some(_)) if call.get("function").is_none() => json!({"type": "function", "function": call}),
        _ => call.clone(),
    };
    if !call["function"]["name"].is_string() {
        return Err(wrong("tool_calls[]", "an object with a `function` that has a `name`", &call));
    }
    let arguments = &mut call["function"]["arguments"];
    match arguments {
        Value::Null => *arguments = json!({}),
        Value::String(text) => *arguments = arguments_for_template(text),
        _ => {}
    }
    Ok(call)
}
