use serde_json::Value;
use tailrace_core::{Error, MAX_TOP_LOGPROBS, Prompt, Request};

use super::calls::CallStyle;
use super::write::{Kind, OpenAiWriter, Wishes};
use super::{conversation, history};
use crate::choices::{Choices, MAX_ANSWERS, for_each};
use crate::fields::{Fields, wrong};
use crate::parameters::has_limit;
use crate::{Call, Context, adapters, controls, known};

const COMPLETION_TOKENS: usize = 16;
const MAX_TEMPERATURE: f32 = 2.0;

const LIMIT_NAMES: [&str; 4] = ["max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict"];
const COUNT_NAMES: [&str; 3] = ["n", "n_cmpl", "num_return_sequences"];
/// Both routes honour these, beside what every dialect does.
const OWN: [&str; 4] = ["best_of", "logprobs", "n_probs", "prompt_logprobs"];

pub(crate) fn chat(body: Fields<'_>, context: Context<'_>) -> Result<Call, Error> {
    let body = body.or(body.object("parameters")?);
    known::refuse_others(body, &[&OWN, &COUNT_NAMES, &conversation::OWN, &["messages", "top_logprobs"]])?;
    let messages = history::messages("messages", body.value("messages").unwrap_or_default())?;
    let mut request = common(body, Prompt::Chat(messages))?;
    request.chat = conversation::options(body)?;
    request.logprobs = match (body.is_set("logprobs")?, candidates(body, "top_logprobs")?) {
        (true, Some(count)) => Some(count),
        (true, None) => request.logprobs.or(Some(0)),
        (false, None | Some(0)) => request.logprobs,
        (false, Some(_)) => return Err(Error::invalid("`top_logprobs` needs `logprobs: true`")),
    };
    call(Kind::Chat, body, vec![request], context)
}

/// Only what a chat's template is given.
pub(crate) fn chat_prompt(body: Fields<'_>) -> Result<Request, Error> {
    known::refuse_others(body, &[&conversation::OWN, &["messages"]])?;
    let messages = history::messages("messages", body.value("messages").unwrap_or_default())?;
    let mut request = Request::new(Prompt::Chat(messages));
    request.chat = conversation::options(body)?;
    Ok(request)
}

pub(crate) fn completion(body: Fields<'_>, context: Context<'_>) -> Result<Call, Error> {
    let body = body.or(body.object("parameters")?);
    known::refuse_others(body, &[&OWN, &COUNT_NAMES, &["prompt", "echo", "return_full_text"]])?;
    let mut shared = common(body, Prompt::Tokens(Vec::new()))?;
    shared.echo = body.is_set(body.spelling(&["echo", "return_full_text"]))?;
    if !has_limit(body) {
        shared.max_tokens = Some(COMPLETION_TOKENS);
        shared.implied.max_tokens = true;
    }
    if body.value("logprobs") != Some(&Value::Bool(false)) {
        shared.logprobs = candidates(body, "logprobs")?.or(shared.logprobs);
    }
    let requests = for_each(body, &shared, prompts(body)?)?;
    call(Kind::Completion, body, requests, context)
}

fn common(body: Fields<'_>, prompt: Prompt) -> Result<Request, Error> {
    body.string("model")?;
    let mut request = controls::read(body, prompt, &LIMIT_NAMES)?;
    if let Some(got) = request.sampling.temperature.filter(|temperature| !(0.0..=MAX_TEMPERATURE).contains(temperature))
    {
        return Err(Error::invalid(format!("`temperature` must be from 0 to {MAX_TEMPERATURE}; got {got}")));
    }
    // Without `do_sample`, the model's own defaults decide.
    if body.value("do_sample").is_some() {
        controls::heed_do_sample(&mut request, body, true)?;
    }
    request.adapter = adapters::one(body)?;
    request.required_room = request.max_tokens.unwrap_or(0);
    request.logprobs = candidates(body, "n_probs")?.filter(|&count| count > 0);
    Ok(request)
}

/// How many of the likeliest tokens `key` asks for at each position.
fn candidates(body: Fields<'_>, key: &str) -> Result<Option<usize>, Error> {
    match body.count(key, 0)? {
        Some(count) if count > MAX_TOP_LOGPROBS => {
            Err(wrong(key, &format!("at most {MAX_TOP_LOGPROBS}"), &count.into()))
        }
        count => Ok(count),
    }
}

fn call(kind: Kind, body: Fields<'_>, mut requests: Vec<Request>, context: Context<'_>) -> Result<Call, Error> {
    let stream = context.always_stream || body.is_set("stream")?;
    let count = body.count(body.spelling(&COUNT_NAMES), 1)?.unwrap_or(1);
    let wishes = Wishes {
        choices: Choices::new(count, body.count("best_of", 1)?, stream)?,
        logprobs: requests.first().and_then(|request| request.logprobs),
        prompt_logprobs: candidates(body, "prompt_logprobs")?,
        echo: requests.iter().any(|request| request.echo),
        reasoning: body.flag("include_reasoning")? != Some(false),
        calls: CallStyle::of(body)?,
        streamed_usage: body.object("stream_options")?.is_set("include_usage")?,
    };
    if wishes.prompt_logprobs.is_some() {
        if stream {
            return Err(Error::invalid("`prompt_logprobs` cannot be streamed; leave out one or the other"));
        }
        for request in &mut requests {
            request.echo = true;
            request.logprobs = request.logprobs.max(wishes.prompt_logprobs);
        }
    }
    let requests = wishes.choices.spread(body, requests)?;
    let writer = Box::new(OpenAiWriter::new(kind, requests.len(), wishes, context));
    Ok(Call::new(requests, stream, writer))
}

fn prompts(body: Fields<'_>) -> Result<Vec<Prompt>, Error> {
    let value = body.value("prompt").unwrap_or_default();
    let single = |value: &Value| match value {
        Value::String(text) => Some(Prompt::Text(text.clone())),
        _ => value
            .as_array()?
            .iter()
            .map(|id| u32::try_from(id.as_u64()?).ok())
            .collect::<Option<_>>()
            .map(Prompt::Tokens),
    };
    let prompts: Option<Vec<_>> = match value {
        // OpenAI reads a null prompt as the start of a new document.
        Value::Null if body.is_null("prompt") => Some(vec![Prompt::Text(String::new())]),
        _ => single(value).map(|prompt| vec![prompt]).or_else(|| value.as_array()?.iter().map(single).collect()),
    };
    match prompts.ok_or_else(|| wrong("prompt", "a string, a list of token ids, or a list of either", value))? {
        many if many.len() > MAX_ANSWERS => {
            Err(Error::invalid(format!("`prompt` may list at most {MAX_ANSWERS} prompts; got {}", many.len())))
        }
        prompts => Ok(prompts),
    }
}
