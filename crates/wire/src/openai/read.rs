use serde_json::Value;
use tailrace_core::{Error, MAX_TOP_LOGPROBS, Prompt, Request, ToolChoice};

use super::conversation;
use super::write::{Kind, OpenAiWriter, Wishes};
use crate::choices::{Choices, MAX_ANSWERS, for_each};
use crate::fields::{Fields, Neutral, wrong};
use crate::{Call, Context, constraint};

const COMPLETION_TOKENS: usize = 16;
const MAX_TEMPERATURE: f32 = 2.0;

const UNSUPPORTED: [(&str, Neutral); 6] = [
    ("suffix", Neutral::Empty),
    ("functions", Neutral::Empty),
    ("chat_template", Neutral::Empty),
    ("use_beam_search", Neutral::Empty),
    ("bad_words", Neutral::Empty),
    ("allowed_token_ids", Neutral::Empty),
];

pub(crate) fn chat(body: Fields<'_>, context: Context<'_>) -> Result<Call, Error> {
    let mut request =
        common(body, Prompt::Chat(conversation::messages("messages", body.value("messages").unwrap_or_default())?))?;
    request.chat = conversation::options(body)?;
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
    shared.echo = body.is_set("echo")?;
    // With an echo, no new tokens is a way to score a text.
    let max_tokens = body.count("max_tokens", usize::from(!shared.echo))?;
    shared.max_tokens = max_tokens.or(Some(COMPLETION_TOKENS));
    shared.implied.max_tokens = max_tokens.is_none();
    shared.required_room = max_tokens.unwrap_or(0);
    if body.value("logprobs") != Some(&Value::Bool(false)) {
        shared.logprobs = body.count("logprobs", 0)?;
    }
    let requests = for_each(body, &shared, prompts(body.value("prompt").unwrap_or_default())?)?;
    call(Kind::Completion, body, requests, context)
}

fn common(body: Fields<'_>, prompt: Prompt) -> Result<Request, Error> {
    body.refuse_unsupported(&UNSUPPORTED)?;
    body.string("model")?;
    let mut request = body.request(prompt)?;
    if let Some(got) = request.sampling.temperature.filter(|temperature| !(0.0..=MAX_TEMPERATURE).contains(temperature))
    {
        return Err(Error::invalid(format!("`temperature` must be from 0 to {MAX_TEMPERATURE}; got {got}")));
    }
    request.truncate = body.count("truncate_prompt_tokens", 1)?;
    request.constraint = constraint::of_openai(body)?;
    request.stop = body.strings("stop")?;
    request.keep_stop = body.is_set("include_stop_str_in_output")?;
    request.ignore_eos = body.is_set("ignore_eos")?;
    Ok(request)
}

fn call(kind: Kind, body: Fields<'_>, requests: Vec<Request>, context: Context<'_>) -> Result<Call, Error> {
    let stream = context.always_stream || body.is_set("stream")?;
    let wishes = Wishes {
        choices: Choices::new(body.count("n", 1)?.unwrap_or(1), body.count("best_of", 1)?, stream)?,
        logprobs: requests.iter().any(|request| request.logprobs.is_some()),
        reasoning: body.flag("include_reasoning")? != Some(false),
        named_call: requests.iter().any(|request| matches!(request.chat.tool_choice, ToolChoice::Named(_))),
        streamed_usage: body.object("stream_options")?.is_set("include_usage")?,
    };
    let requests = wishes.choices.spread(body, requests)?;
    let writer = Box::new(OpenAiWriter::new(kind, requests.len(), wishes, context));
    Ok(Call { requests, stream, writer })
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
        many if many.len() > MAX_ANSWERS => {
            Err(Error::invalid(format!("`prompt` may list at most {MAX_ANSWERS} prompts; got {}", many.len())))
        }
        prompts => Ok(prompts),
    }
}
