//! The caller's side: writes a request, and reads the records of its reply.

use serde_json::{Value, json};
use tailrace_core::{Constraint, Error, Piece, Prompt, Request, ToolCall, ToolChoice, filled};

use super::{logprobs, write_messages};
use crate::decode::{Json, Outcome, Progress};
use crate::settings::Settings;

/// OpenAI's own, then vLLM's.
#[rustfmt::skip]
const SPELLED_ALIKE: [&str; 19] = [
    "temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias", "stop",
    "top_k", "min_p", "repetition_penalty", "min_tokens", "truncate_prompt_tokens", "add_special_tokens",
    "include_stop_str_in_output", "stop_token_ids", "ignore_eos", "skip_special_tokens", "add_generation_prompt",
    "continue_final_message",
];

pub(crate) fn write_request(
    request: &Request,
    settings: &mut Settings,
    model: Option<&str>,
    stream: bool,
) -> Result<Value, Error> {
    let mut body = model.map_or(json!({}), |model| json!({"model": model}));
    if let Prompt::Chat(messages) = &request.prompt {
        body["messages"] = write_messages(messages);
        write_chat_options(request, settings, &mut body);
    } else {
        body["prompt"] =
            if let Prompt::Tokens(ids) = &request.prompt { json!(ids) } else { settings.text_prompt(request)?.into() };
        body["max_tokens"] = settings.max_tokens_or_plenty();
        settings.spell(&mut body, &["logprobs"]);
    }
    settings.spell(&mut body, &SPELLED_ALIKE);
    let constraint = match &request.constraint {
        Some(Constraint::JsonSchema(schema)) if *schema == json!({"type": "object"}) => {
            Some(("response_format", json!({"type": "json_object"})))
        }
        Some(Constraint::JsonSchema(schema)) => Some((
            "response_format",
            json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}),
        )),
        Some(Constraint::Regex(pattern)) => Some(("structured_outputs", json!({"regex": pattern}))),
        Some(Constraint::Choice(choices)) => Some(("structured_outputs", json!({"choice": choices}))),
        _ => None,
    };
    if let Some((key, value)) = constraint {
        settings.take(Settings::CONSTRAINT);
        body[key] = value;
    }
    if stream {
        (body["stream"], body["stream_options"]) = (true.into(), json!({"include_usage": true}));
    }
    Ok(body)
}

fn write_chat_options(Request { chat, .. }: &Request, settings: &mut Settings, body: &mut Value) {
    settings.spell(body, &["max_tokens", "tools"]);
    if let Some(count) = settings.take("logprobs") {
        (body["logprobs"], body["top_logprobs"]) = (true.into(), count);
    }
    settings.take("chat_template_kwargs");
    for (key, value) in &chat.variables {
        let is_own_key = ["reasoning_effort", "documents"].contains(&key.as_str());
        (if is_own_key { &mut *body } else { &mut body["chat_template_kwargs"] })[key] = value.clone();
    }
    match &chat.tool_choice {
        _ if chat.tools.is_empty() => return,
        ToolChoice::None => body["tool_choice"] = "none".into(),
        ToolChoice::Required => body["tool_choice"] = "required".into(),
        ToolChoice::Named(name) => body["tool_choice"] = json!({"type": "function", "function": {"name": name}}),
        _ => {}
    }
    if chat.at_most_one_call {
        body["parallel_tool_calls"] = false.into();
    }
}

fn owned(text: Option<Json<'_>>) -> String {
    text.and_then(Json::string).unwrap_or_default().into_owned()
}

fn read_call((position, call): (usize, Json<'_>)) -> ToolCall {
    let [index, id, function] = call.pick(["index", "id", "function"]);
    let [name, arguments] = function.map_or([None; 2], |function| function.pick(["name", "arguments"]));
    let (index, name) = (index.and_then(Json::number).unwrap_or(position), owned(name));
    // A part with a name opens a call, and must have an id.
    let id = Some(owned(id)).filter(|id| !id.is_empty() || name.is_empty()).unwrap_or_else(|| format!("call_{index}"));
    filled!(ToolCall { index, id, name, arguments: owned(arguments) })
}

pub(crate) fn read_record(record: Json<'_>, outcome: &mut Outcome, pieces: &mut Vec<Piece>) -> Progress {
    let [choices, usage] = record.pick(["choices", "usage"]);
    if let Some(usage) = usage {
        outcome.note_counts(usage.get("prompt_tokens"), usage.get("completion_tokens"));
        let detail = |group, key| usage.get(group).and_then(|group| group.get(key)?.number()).unwrap_or(0);
        outcome.usage.cached_tokens = detail("prompt_tokens_details", "cached_tokens");
        outcome.usage.guessed_tokens = detail("completion_tokens_details", "accepted_prediction_tokens");
    }
    let keys = ["index", "delta", "message", "text", "finish_reason", "stop_reason", "logprobs"];
    let mut choices = choices.into_iter().flat_map(Json::items).map(|choice| choice.pick(keys));
    let Some([_, delta, message, text, reason, stop, logprobs]) =
        choices.find(|[index, ..]| index.is_none_or(|index| index.number() == Some(0usize)))
    else {
        return Progress::Open;
    };
    let keys = ["content", "reasoning", "reasoning_content", "tool_calls"];
    let [content, reasoning, older_reasoning, calls] = delta.or(message).map_or([None; 4], |said| said.pick(keys));
    let mut tokens = logprobs.map(logprobs::read).unwrap_or_default().into_iter();
    let piece = filled!(Piece {
        text: owned(content.or(text)),
        reasoning: owned(reasoning.or(older_reasoning)),
        tool_calls: calls.into_iter().flat_map(Json::items).enumerate().map(read_call).collect(),
        token: tokens.next().unwrap_or_default(),
    });
    if !piece.text.is_empty() || piece != Piece::default() {
        pieces.push(piece);
    }
    pieces.extend(tokens.map(|token| filled!(Piece { token })));
    if let Some(stop) = stop.and_then(Json::string) {
        outcome.stop = Some(stop.into());
    }
    if outcome.note_reason(reason) || message.is_some() { Progress::MayEnd } else { Progress::Open }
}
