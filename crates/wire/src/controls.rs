//! The settings that every dialect takes, under each name that some server gives them.

use serde_json::{Map, Value};
use tailrace_core::{Error, Message, Prompt, Request, Sampling};

use crate::fields::{Fields, Neutral, integer, wrong};
use crate::{adapters, constraint, known};

/// These fields of a chat's body are variables of its template, as are all of `chat_template_kwargs`.
const TEMPLATE_VARIABLES: [&str; 3] = ["reasoning_effort", "enable_thinking", "documents"];

/// `limit_names` are the spellings of `max_tokens`, the dialect's own first.
pub(crate) fn read(given: Fields<'_>, prompt: Prompt, limit_names: &[&'static str]) -> Result<Request, Error> {
    let mut request = Request::new(prompt);
    request.sampling = sampling(given)?;
    request.constraint = constraint::read(given)?;
    request.cache_salt = given.string("cache_salt")?.map(str::to_owned);
    request.priority = priority(given)?;

    request.max_tokens = match given.spelling(limit_names) {
        key if given.value(key).and_then(integer).is_some_and(|count| is_unlimited(key, count)) => None,
        key => given.count(key, 0)?,
    };
    // As in transformers, a limit on the answer wins over one on the whole.
    request.max_length = given.count("max_length", 1)?.filter(|_| request.max_tokens.is_none());
    if request.max_tokens.is_some() && given.value("max_length").is_some() {
        // Here transformers would cut the prompt's end off at `max_length`.
        given.refuse_unsupported(&[("truncation", Neutral::Empty)])?;
    }
    request.min_tokens = given.count(given.spelling(&["min_tokens", "min_new_tokens"]), 0)?.unwrap_or(0);
    request.truncate = given.count(given.spelling(&["truncate_prompt_tokens", "truncate"]), 1)?;

    for key in ["stop", "stop_sequences", "stop_strings"] {
        // Clients send an empty string to say that they have none.
        request.stop.extend(given.strings(key)?.into_iter().filter(|stop| !stop.is_empty()));
    }
    request.keep_stop = given.is_set("include_stop_str_in_output")?;
    request.stop_token_ids = [token_ids(given, "stop_token_ids")?, token_ids(given, "eos_token_id")?].concat();
    request.ignore_eos = given.is_set("ignore_eos")? || given.is_set("ignore_eos_token")?;

    request.add_special_tokens = given.flag("add_special_tokens")?;
    request.show_special_tokens = given.flag("skip_special_tokens")? == Some(false);
    Ok(request)
}

/// For Responses, Messages and Converse. `limit_name` is the dialect's word for `max_tokens`, and `own` are the fields
/// that it reads itself.
pub(crate) fn read_for_agent(
    given: Fields<'_>,
    messages: Vec<Message>,
    limit_name: &'static str,
    own: &[&str],
) -> Result<Request, Error> {
    known::refuse_others(given, &[own, &TEMPLATE_VARIABLES, &["chat_template_kwargs"]])?;
    if messages.is_empty() {
        return Err(Error::invalid("the chat is empty; send at least one message"));
    }
    let limit_names = [limit_name, "max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict"];
    let mut request = read(given, Prompt::Chat(messages), &limit_names)?;
    if given.value("do_sample").is_some() {
        heed_do_sample(&mut request, given, true)?;
    }
    request.adapter = adapters::one(given)?;
    request.chat.variables = template_variables(given)?;
    request.chat.keeps_order = true;
    Ok(request)
}

pub(crate) fn template_variables(given: Fields<'_>) -> Result<Map<String, Value>, Error> {
    let variables = TEMPLATE_VARIABLES.into_iter().filter_map(|key| Some((key, given.value(key)?)));
    let keywords = given.object("chat_template_kwargs")?.entries().map(|(key, value)| (key.as_str(), value));
    Ok(variables.chain(keywords).map(|(key, value)| (key.to_owned(), value.clone())).collect())
}

pub(crate) fn priority(given: Fields<'_>) -> Result<i64, Error> {
    Ok(given.typed("priority", "a whole number", |value| integer(value)?.try_into().ok())?.unwrap_or(0))
}

/// llama.cpp's ways to ask for all the room that the context has.
fn is_unlimited(key: &str, count: i128) -> bool {
    matches!((key, count), ("max_tokens" | "n_predict", -1) | ("n_predict", -2))
}

/// One id, or a list of them.
fn token_ids(given: Fields<'_>, key: &str) -> Result<Vec<u32>, Error> {
    let read = |value: &Value| {
        let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        ids.iter().map(|id| integer(id)?.try_into().ok()).collect()
    };
    Ok(given.typed(key, "a token id, or a list of them", read)?.unwrap_or_default())
}

fn sampling(given: Fields<'_>) -> Result<Sampling, Error> {
    let number = |key| given.typed(key, "a number", |value| Some(value.as_f64()? as f32));
    let top_k = |value| integer(value).filter(|&k| k >= -1).map(|k| usize::try_from(k).unwrap_or(0));
    let seed = |value| integer(value).filter(|seed| (i64::MIN.into()..=u64::MAX.into()).contains(seed));
    let bias = |(id, bias): (&String, &Value)| Some((id.trim().parse().ok()?, bias.as_f64()? as f32));
    let biases = |value: &Value| value.as_object()?.iter().map(bias).collect();

    let mut sampling = Sampling::default();
    sampling.logit_bias = given.typed("logit_bias", "an object from token ids to numbers", biases)?.unwrap_or_default();
    sampling.repetition_penalty = number(given.spelling(&["repetition_penalty", "repeat_penalty"]))?;
    sampling.presence_penalty = number("presence_penalty")?.unwrap_or(0.0);
    sampling.frequency_penalty = number("frequency_penalty")?.unwrap_or(0.0);
    sampling.temperature = number("temperature")?;
    sampling.top_k = given.typed("top_k", "a whole number above 0, or 0 or -1 for no limit", top_k)?;
    // OpenAI takes a `top_p` of 0, which keeps the likeliest token alone.
    sampling.top_p = number("top_p")?.map(|share| if share == 0.0 { f32::MIN_POSITIVE } else { share });
    sampling.min_p = number("min_p")?;
    sampling.typical_p = number("typical_p")?;
    sampling.seed = given.typed("seed", "a 64-bit whole number", seed)?.map(|seed| seed as u64);
    heed_penalty_window(&mut sampling, given)?;
    Ok(sampling)
}

/// llama.cpp's penalties look back over `repeat_last_n` tokens. Ours look at all of them, or at none.
fn heed_penalty_window(sampling: &mut Sampling, given: Fields<'_>) -> Result<(), Error> {
    let is_penalised = sampling.repetition_penalty.is_some_and(|penalty| penalty != 1.0)
        || sampling.presence_penalty != 0.0
        || sampling.frequency_penalty != 0.0;
    match given.typed("repeat_last_n", "a whole number", integer)? {
        Some(0) => {
            sampling.repetition_penalty = Some(1.0);
            sampling.presence_penalty = 0.0;
            sampling.frequency_penalty = 0.0;
            Ok(())
        }
        Some(window) if window != -1 && is_penalised => {
            let given = given.value("repeat_last_n").unwrap_or_default();
            Err(wrong("repeat_last_n", "-1 or 0, since penalties look at the whole text", given))
        }
        _ => Ok(()),
    }
}

/// Makes the request greedy if `do_sample` is false, or absent where the dialect does not sample `by_default`.
pub(crate) fn heed_do_sample(request: &mut Request, given: Fields<'_>, by_default: bool) -> Result<(), Error> {
    let asked = given.flag("do_sample")?;
    request.sampling.do_sample = asked.unwrap_or(by_default);
    if !request.sampling.do_sample {
        request.sampling.temperature = Some(0.0);
        request.implied.temperature = asked.is_none();
    }
    Ok(())
}

/// Without `do_sample`, the request is sampled if it has a temperature.
pub(crate) fn heed_do_sample_or_temperature(request: &mut Request, given: Fields<'_>) -> Result<(), Error> {
    let has_temperature = request.sampling.temperature.is_some();
    heed_do_sample(request, given, has_temperature)
}
