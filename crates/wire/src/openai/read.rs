use serde_json::Value;
use tailrace_core::{Error, MAX_TOP_LOGPROBS, Message, Prompt, Request};

use super::write::{Kind, OpenAiWriter};
use crate::fields::{Fields, Neutral, unsupported, wrong};
use crate::{Call, Context};

const COMPLETION_TOKENS: usize = 16;
const MAX_PROMPTS: usize = 128;
const MAX_TEMPERATURE: f32 = 2.0;

const UNSUPPORTED: [(&str, Neutral); 21] = [
    ("n", Neutral::Number(1.0)),
    ("best_of", Neutral::Number(1.0)),
    ("presence_penalty", Neutral::Number(0.0)),
    ("frequency_penalty", Neutral::Number(0.0)),
    ("repetition_penalty", Neutral::Number(1.0)),
    ("min_p", Neutral::Number(0.0)),
    ("min_tokens", Neutral::Number(0.0)),
    ("logit_bias", Neutral::Empty),
    ("stop_token_ids", Neutral::Empty),
    ("suffix", Neutral::Empty),
    ("tools", Neutral::Empty),
    ("functions", Neutral::Empty),
    ("structured_outputs", Neutral::Empty),
    ("guided_json", Neutral::Empty),
    ("guided_regex", Neutral::Empty),
    ("guided_choice", Neutral::Empty),
    ("chat_template", Neutral::Empty),
    ("chat_template_kwargs", Neutral::Empty),
    ("continue_final_message", Neutral::Empty),
    ("truncate_prompt_tokens", Neutral::Empty),
    ("use_beam_search", Neutral::Empty),
];

pub(crate) fn chat(body: Fields<'_>, context: Context<'_>) -> Result<Call, Error> {
    let listed = body.value("messages").unwrap_or(&Value::Null);
    let messages = listed.as_array().filter(|messages| !messages.is_empty());
    let messages = messages.ok_or_else(|| wrong("messages", "a list of at least one message", listed))?;
    let mut request = common(body, Prompt::Chat(messages.iter().map(message).collect::<Result<_, _>>()?))?;
    refuse_flipped(body, &[("add_generation_prompt", true), ("add_special_tokens", false)])?;
    request.max_tokens = body.count("max_completion_tokens", 1)?.or(body.count("max_tokens", 1)?);
    request.required_room = request.max_tokens.unwrap_or(0);
    request.logprobs = match (body.is_set("logprobs")?, body.count("top_logprobs", 0)?.unwrap_or(0)) {
        (false, 0) => None,
        (false, _) => return Err(Error::invalid("`top_logprobs` needs `logprobs: true`")),
        (true, count @ ..=MAX_TOP_LOGPROBS) => Some(count),
        (true, count) => return Err(wrong("top_logprobs", &format!("at most {MAX_TOP_LOGPROBS}"), &count.into())),
    };
    call(Kind::Chat, body, vec![request], context)
}

pub(crate) fn completion(body: Fields<'_>, context: Context<'_>) -> Result<Call, Error> {
    let mut shared = common(body, Prompt::Tokens(Vec::new()))?;
    refuse_flipped(body, &[("add_special_tokens", true)])?;
    shared.echo = body.is_set("echo")?;
    // With an echo, no new tokens is a way to score a text.
    let max_tokens = body.count("max_tokens", usize::from(!shared.echo))?;
    shared.max_tokens = max_tokens.or(Some(COMPLETION_TOKENS));
    shared.required_room = max_tokens.unwrap_or(0);
    if body.value("logprobs") != Some(&Value::Bool(false)) {
        shared.logprobs = body.count("logprobs", 0)?;
    }
    shared.validate()?;
    let with_prompt = |prompt| {
        let mut request = shared.clone();
        request.prompt = prompt;
        request
    };
    let prompts = prompts(body.value("prompt").unwrap_or(&Value::Null))?;
    call(Kind::Completion, body, prompts.into_iter().map(with_prompt).collect(), context)
}

fn common(body: Fields<'_>, prompt: Prompt) -> Result<Request, Error> {
    body.refuse_unsupported(&UNSUPPORTED)?;
    refuse_flipped(body, &[("skip_special_tokens", true)])?;
    if body.object("response_format")?.string("type")?.is_some_and(|kind| kind != "text") {
        return Err(unsupported("response_format"));
    }
    let mut request = Request::new(prompt);
    request.sampling = body.sampling()?;
    if !(0.0..=MAX_TEMPERATURE).contains(&request.sampling.temperature) {
        let got = request.sampling.temperature;
        return Err(Error::invalid(format!("`temperature` must be from 0 to {MAX_TEMPERATURE}; got {got}")));
    }
    request.stop = body.strings("stop")?;
    request.keep_stop = body.is_set("include_stop_str_in_output")?;
    request.ignore_eos = body.is_set("ignore_eos")?;
    Ok(request)
}

/// Switches that work only in their default position.
fn refuse_flipped(body: Fields<'_>, defaults: &[(&str, bool)]) -> Result<(), Error> {
    defaults
        .iter()
        .try_for_each(|&(key, default)| if body.flag(key)? == Some(!default) { Err(unsupported(key)) } else { Ok(()) })
}

fn call(kind: Kind, body: Fields<'_>, requests: Vec<Request>, context: Context<'_>) -> Result<Call, Error> {
    let streams_usage = body.object("stream_options")?.is_set("include_usage")?;
    Ok(Call {
        writer: Box::new(OpenAiWriter::new(kind, &requests, streams_usage, context)),
        requests,
        model: body.string("model")?.map(str::to_owned),
        stream: context.always_stream || body.is_set("stream")?,
    })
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
    let is_extra = |(key, value): &(&String, &Value)| !["role", "content"].contains(&key.as_str()) && !value.is_null();
    message.extra = value
        .as_object()
        .into_iter()
        .flatten()
        .filter(is_extra)
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    Ok(message)
}

fn text_part(part: &Value) -> Result<&str, Error> {
    part["text"].as_str().ok_or_else(|| wrong("content", "made of text parts, since this model reads only text", part))
}

fn prompts(value: &Value) -> Result<Vec<Prompt>, Error> {
    let single = |value: &Value| match value {
        Value::String(text) => Some(Prompt::Text(text.clone())),
        _ => value
            .as_array()?
            .iter()
            .map(|id| u32::try_from(id.as_u64()?).ok())
            .collect::<Option<_>>()
            .map(Prompt::Tokens),
    };
    let prompts: Option<Vec<_>> =
        single(value).map(|prompt| vec![prompt]).or_else(|| value.as_array()?.iter().map(single).collect());
    match prompts.ok_or_else(|| wrong("prompt", "a string, a list of token ids, or a list of either", value))? {
        many if many.len() > MAX_PROMPTS => {
            Err(Error::invalid(format!("`prompt` may list at most {MAX_PROMPTS} prompts; got {}", many.len())))
        }
        prompts => Ok(prompts),
    }
}
