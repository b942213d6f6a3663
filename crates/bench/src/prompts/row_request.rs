//! From a dataset's row to what is sent for it.

use serde_json::{Map, Value, json};
use tailrace_core::Message;
use unicode_normalization::UnicodeNormalization;

use super::packed::Packed;
use super::row::{Omissions, Row, parsed_cell};
use crate::Error;
use crate::files::{is_alike, may_be_thousands, parse_flag, plain};

/// Of several in one row, the first counts.
pub(super) const PROMPT_KEYS: [&str; 6] = ["messages", "conversations", "prompt", "inputs", "conversation", "text"];
const SYSTEM_KEYS: [&str; 3] = ["system", "system_prompt", "system_message"];
#[rustfmt::skip]
const LIMIT_KEYS: [&str; 9] = [
    "max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens", "n_predict", "num_predict",
    "output_tokens", "output_length", "output_len",
];
/// A row may be a whole request: a line of OpenAI's batch files, or a body for TGI, SGLang or Ollama.
const NESTS: [&str; 4] = ["body", "parameters", "sampling_params", "options"];
/// These mean what they do in a request to the chat route.
#[rustfmt::skip]
const SETTINGS: [&str; 17] = [
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logit_bias", "stop", "min_tokens", "ignore_eos", "response_format", "tools", "tool_choice",
    "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs",
];
/// The keys of a message that are sent beside its role and its content.
const MESSAGE_KEYS: [&str; 3] = ["name", "tool_calls", "tool_call_id"];

/// `None` for a ShareGPT conversation in which no person speaks, of which the real file has many.
pub(super) fn read(row: &mut Row<'_>, omissions: &mut Omissions) -> Result<Option<Packed>, Error> {
    NESTS.into_iter().for_each(|key| row.unnest(key));
    let (max_tokens, settings) = (limit(row)?, settings(row)?);
    let system = match row.get(&SYSTEM_KEYS) {
        None => None,
        Some((_, Value::String(text))) => Some(text).filter(|text| !text.trim().is_empty()),
        Some((key, _)) => return Err(row.error(format!("`{key}` must be text"))),
    };

    let (key, value) = row.get(&PROMPT_KEYS).ok_or_else(|| row.lacks(&PROMPT_KEYS[..4]))?;
    let is_list = ["messages", "conversations", "conversation"].contains(&key);
    let (mut turns, is_chat) = match (key, &if is_list { parsed_cell(value) } else { value.clone() }) {
        ("conversations" | "conversation", Value::Array(turns)) => (first_question(row, key, turns, omissions)?, false),
        (_, Value::Array(turns)) => (without_answer(row, key, turns, omissions)?, true),
        (_, Value::String(text)) if !is_list && !text.trim().is_empty() => (vec![Message::new("user", text)], false),
        _ if is_list => return Err(row.error(format!("`{key}` must be a list"))),
        _ => return Err(row.error(format!("`{key}` must be text that is not empty"))),
    };
    if turns.is_empty() {
        omissions.add_line("a conversation in which no person speaks", row.line());
        return Ok(None);
    }
    if let Some(system) = system.map(|text| Message::new("system", text)).filter(|system| *system != turns[0]) {
        turns.insert(0, system);
    }

    let needs_chat =
        ["tools", "reasoning_effort", "chat_template_kwargs"].iter().any(|key| settings.contains_key(*key));
    let mut packed = Packed { max_tokens, settings, ..Packed::default() };
    if turns.len() == 1 && !is_chat && !needs_chat {
        packed.text = turns.pop().map(|turn| turn.content);
    } else {
        packed.chat = turns.into_iter().map(|turn| (turn.role, turn.content, turn.extra)).collect();
    }
    Ok(Some(packed))
}

/// A value's text, without the quotes or the spaces around it.
fn written(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned())
}

fn check_not_thousands(row: &Row<'_>, key: &str, count: &Value) -> Result<(), Error> {
    let count = written(count);
    if may_be_thousands(&count) {
        return Err(row.error(format!("`{key}` is {count}, which may or may not be thousands; write only its digits")));
    }
    Ok(())
}

fn limit(row: &Row<'_>) -> Result<Option<usize>, Error> {
    let Some((key, value)) = row.get(&LIMIT_KEYS) else { return Ok(None) };
    check_not_thousands(row, key, value)?;
    match written(value).parse::<f64>() {
        Ok(number) if number.fract() == 0.0 && (1.0..1e9).contains(&number) => Ok(Some(number as usize)),
        _ => Err(row.error(format!("`{key}` must be a whole number above 0; got {value}"))),
    }
}

/// A setting that a spreadsheet or a person wrote, in the form that a request has. `Null` if the row has none.
fn setting(row: &Row<'_>, key: &str) -> Result<Value, Error> {
    let Some((_, value)) = row.get(&[key]) else { return Ok(Value::Null) };
    Ok(match (key, parsed_cell(value)) {
        // A stop string may look like JSON.
        ("stop", parsed) if !parsed.is_array() => value.clone(),
        (_, Value::Null) => Value::Null,
        ("do_sample" | "ignore_eos" | "parallel_tool_calls", _) => {
            let unfit = || row.error(format!("`{key}` must be true or false; got {value}"));
            parse_flag(&written(value)).ok_or_else(unfit)?.into()
        }
        ("top_k" | "min_tokens", count) => {
            check_not_thousands(row, key, value)?;
            count
        }
        // Much of the world writes `0,5`.
        (_, Value::String(text)) => {
            text.trim().replacen(',', ".", 1).parse().map_or(Value::String(text), Value::Number)
        }
        (_, parsed) => parsed,
    })
}

fn settings(row: &Row<'_>) -> Result<Map<String, Value>, Error> {
    let mut settings = Map::new();
    for key in SETTINGS {
        let value = setting(row, key)?;
        if !value.is_null() && value != json!([]) {
            settings.insert(key.to_owned(), value);
        }
    }
    match setting(row, "do_sample")?.as_bool() {
        Some(true) => _ = settings.entry("temperature").or_insert(1.into()),
        Some(false) => _ = settings.shift_remove("temperature"),
        None => {}
    }
    Ok(settings)
}

/// ShareGPT's first question, after any system turns. Empty if there is none.
fn first_question(row: &Row<'_>, key: &str, turns: &[Value], omissions: &mut Omissions) -> Result<Vec<Message>, Error> {
    let mut kept = Vec::new();
    for (place, turn) in turns.iter().enumerate() {
        let turn = message(row, key, turn, omissions)?;
        match turn.role.as_str() {
            _ if turn.content.trim().is_empty() => {}
            "system" => kept.push(turn),
            "user" => {
                if turns.len() > place + 2 {
                    omissions.add_line("the turns after a conversation's first question", row.line());
                }
                kept.push(Message::new("user", turn.content));
                return Ok(kept);
            }
            "assistant" | "tool" => omissions.add_line("an answer before any question", row.line()),
            other => return Err(row.error(format!("`{key}` has a turn from `{other}`; say human, gpt or system"))),
        }
    }
    Ok(Vec::new())
}

/// The messages, without the answer that a training set ends in.
fn without_answer(row: &Row<'_>, key: &str, turns: &[Value], omissions: &mut Omissions) -> Result<Vec<Message>, Error> {
    let mut messages = turns.iter().map(|turn| message(row, key, turn, omissions)).collect::<Result<Vec<_>, _>>()?;
    while messages.pop_if(|last| last.role == "assistant").is_some() {}
    if messages.is_empty() {
        return Err(row.error(format!("`{key}` has no message to answer")));
    } else if messages.len() < turns.len() {
        omissions.add_line("the answer that the messages end in", row.line());
    }
    Ok(messages)
}

fn message(row: &Row<'_>, key: &str, turn: &Value, omissions: &mut Omissions) -> Result<Message, Error> {
    let unfit = || row.error(format!("`{key}` must be a list of messages, each with a `role` and a text `content`"));
    let (mut role, mut content, mut extra) = (None, None, Map::new());
    for (name, value) in turn.as_object().ok_or_else(unfit)?.iter().filter(|(_, value)| !value.is_null()) {
        let is = |known: &str| is_alike(name, known);
        if (is("role") || is("from")) && role.is_none() {
            role = Some(role_of(value.as_str().ok_or_else(unfit)?));
        } else if (is("content") || is("value")) && content.is_none() {
            content = Some(text_of(value).ok_or_else(unfit)?);
        } else if let Some(known) = MESSAGE_KEYS.into_iter().find(|known| is(known)) {
            extra.insert(known.to_owned(), value.clone());
        } else {
            omissions.add_field(&format!("{key}[].{name}"));
        }
    }
    // A turn that only calls tools has no content.
    let content = content.or(extra.contains_key("tool_calls").then(String::new));
    let mut message = Message::new(role.ok_or_else(unfit)?, content.ok_or_else(unfit)?);
    message.extra = extra;
    Ok(message)
}

/// Each public dataset has its own names for the two sides.
fn role_of(name: &str) -> String {
    match plain(&String::from_iter(name.nfkc())).as_str() {
        "user" | "human" | "prompter" => "user".to_owned(),
        "assistant" | "gpt" | "chatgpt" | "bing" | "bard" | "model" | "bot" | "ai" => "assistant".to_owned(),
        known @ ("system" | "developer" | "tool") => known.to_owned(),
        _ => name.trim().to_lowercase(),
    }
}

/// Of a string, or of a list of text parts.
fn text_of(content: &Value) -> Option<String> {
    let Value::Array(parts) = content else { return Some(content.as_str()?.to_owned()) };
    parts.iter().map(|part| part.as_object()?.iter().find(|(name, _)| is_alike(name, "text"))?.1.as_str()).collect()
}
