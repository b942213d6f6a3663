//! From a dataset's row to what is sent for it.

use serde_json::{Map, Value, json};
use tailrace_core::{Message, Prompt};
use tailrace_wire::{Body, Context, Route};
use unicode_normalization::UnicodeNormalization;

use super::row::{Omissions, Row, unpacked};
use super::{Item, RowSettings};
use crate::Error;
use crate::files::{is_alike, may_be_thousands, plain};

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
pub(super) fn read(row: &mut Row<'_>, omissions: &mut Omissions) -> Result<Option<Item>, Error> {
    NESTS.into_iter().for_each(|key| row.unnest(key));
    let (max_tokens, mut settings) = (limit(row)?, settings(row));
    let system = match row.get(&SYSTEM_KEYS) {
        None => None,
        Some((_, Value::String(text))) => Some(text).filter(|text| !text.trim().is_empty()),
        Some((key, _)) => return Err(row.error(format!("`{key}` must be text"))),
    };

    let (key, value) = row.get(&PROMPT_KEYS).ok_or_else(|| row.lacks(&PROMPT_KEYS[..4]))?;
    let is_list = ["messages", "conversations", "conversation"].contains(&key);
    let (mut turns, is_chat) = match (key, &if is_list { unpacked(value) } else { value.clone() }) {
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

    let has_extras = turns.iter().any(|turn| !turn.extra.is_empty());
    let needs_chat =
        ["tools", "reasoning_effort", "chat_template_kwargs"].iter().any(|key| settings.contains_key(*key));
    let text = (turns.len() == 1 && !is_chat && !needs_chat).then(|| Prompt::Text(turns[0].content.clone()));
    if settings.is_empty() && !has_extras {
        return Ok(Some(Item { max_tokens, ..Item::new(text.unwrap_or(Prompt::Chat(turns))) }));
    }
    settings.insert("messages".to_owned(), turns.into_iter().map(message_json).collect());
    let (prompt, settings) = as_request(settings.into()).map_err(|error| row.error(error))?;
    Ok(Some(Item { max_tokens, settings: Some(settings.into()), ..Item::new(text.unwrap_or(prompt)) }))
}

/// The server's own reader checks the settings, so a row means what a request does.
fn as_request(fields: Value) -> Result<(Prompt, RowSettings), tailrace_core::Error> {
    let body = Body::parse(Route::Chat, None, fields.to_string().as_bytes())?;
    let mut call = body.read(Context::default()).map_err(|(_, error)| error)?;
    let mut request = call.requests.pop().ok_or_else(tailrace_core::Error::bug)?;
    request.validate()?;
    let prompt = std::mem::replace(&mut request.prompt, Prompt::Text(String::new()));
    Ok((prompt, RowSettings { request, fields }))
}

fn limit(row: &Row<'_>) -> Result<Option<usize>, Error> {
    let Some((key, value)) = row.get(&LIMIT_KEYS) else { return Ok(None) };
    let written = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
    if may_be_thousands(&written) {
        return Err(
            row.error(format!("`{key}` is {written}, which may or may not be thousands; write only its digits"))
        );
    }
    match written.parse::<f64>() {
        Ok(number) if number.fract() == 0.0 && (1.0..1e9).contains(&number) => Ok(Some(number as usize)),
        _ => Err(row.error(format!("`{key}` must be a whole number above 0; got {value}"))),
    }
}

fn settings(row: &Row<'_>) -> Map<String, Value> {
    let value_of = |key: &str, value: &Value| match unpacked(value) {
        // Spreadsheets and Python capitalise these.
        Value::String(word) if key != "stop" && is_alike(&word, "true") => true.into(),
        Value::String(word) if key != "stop" && is_alike(&word, "false") => false.into(),
        // A stop string may look like JSON.
        parsed if key == "stop" && !parsed.is_array() => value.clone(),
        parsed => parsed,
    };
    let given = SETTINGS.into_iter().filter_map(|key| Some((key.to_owned(), value_of(key, row.get(&[key])?.1))));
    let mut settings = Map::from_iter(given.filter(|(_, value)| !value.is_null() && *value != json!([])));
    match row.get(&["do_sample"]).and_then(|(key, value)| value_of(key, value).as_bool()) {
        Some(true) => _ = settings.entry("temperature").or_insert(1.into()),
        Some(false) => _ = settings.shift_remove("temperature"),
        None => {}
    }
    settings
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

fn message_json(Message { role, content, mut extra, .. }: Message) -> Value {
    extra.insert("role".to_owned(), role.into());
    extra.insert("content".to_owned(), content.into());
    extra.into()
}
