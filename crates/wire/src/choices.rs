//! Several answers to one prompt: `n` and `best_of`.

use serde_json::Value;
use tailrace_core::{Answer, Constraint, Error, Prompt, Request};

use crate::fields::{Fields, wrong};

/// To one request.
pub const MAX_ANSWERS: usize = 128;
/// Each answer gets a copy of its request.
const MAX_COPIED_BYTES: usize = 64 << 20;
/// What a parsed JSON value takes, however short its text.
const VALUE_BYTES: usize = size_of::<Value>();

/// One text, or a list of them.
pub(crate) fn texts(key: &str, value: &Value) -> Result<Vec<String>, Error> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let items = Some(items).filter(|items| (1..=MAX_ANSWERS).contains(&items.len()));
    let texts = items.and_then(|items| items.iter().map(|item| item.as_str().map(str::to_owned)).collect());
    texts.ok_or_else(|| wrong(key, &format!("a text, or a list of 1 to {MAX_ANSWERS} of them"), value))
}

fn parsed_bytes(value: &Value) -> usize {
    VALUE_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(parsed_bytes).sum(),
            Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + parsed_bytes(value)).sum(),
            _ => 0,
        }
}

/// Call this before the body's settings are copied for each of `prompts`, and then all for each of their `answers`.
pub(crate) fn check_copies(body: Fields<'_>, shared: &Request, prompts: usize, answers: usize) -> Result<(), Error> {
    let copies = |key: &str| {
        if ["prompt", "inputs", "text_inputs", "text"].contains(&key) { answers } else { prompts * answers }
    };
    // A schema and a call's arguments may have come as strings.
    let schema = if let Some(Constraint::JsonSchema(schema)) = &shared.constraint { parsed_bytes(schema) } else { 0 };
    let messages = if let Prompt::Chat(messages) = &shared.prompt { &messages[..] } else { &[] };
    let unpacked = schema + messages.iter().flat_map(|message| message.extra.values()).map(parsed_bytes).sum::<usize>();
    if prompts * answers > 1
        && body
            .entries()
            .map(|(key, value)| copies(key) * parsed_bytes(value))
            .sum::<usize>()
            .max(unpacked * prompts * answers)
            > MAX_COPIED_BYTES
    {
        let limit = MAX_COPIED_BYTES >> 20;
        return Err(Error::invalid(format!(
            "a copy of the request for each answer would take over {limit} MiB; ask for fewer answers"
        )));
    }
    Ok(())
}

/// `shared`, for each of the prompts.
pub(crate) fn for_each(body: Fields<'_>, shared: &Request, prompts: Vec<Prompt>) -> Result<Vec<Request>, Error> {
    shared.validate()?;
    check_copies(body, shared, prompts.len(), 1)?;
    let with_prompt = |prompt| {
        let mut request = shared.clone();
        request.prompt = prompt;
        request
    };
    Ok(prompts.into_iter().map(with_prompt).collect())
}

/// For each prompt.
#[derive(Clone, Copy)]
pub(crate) struct Choices {
    pub tried: usize,
    pub kept: usize,
}

impl Choices {
    pub fn new(kept: usize, best_of: Option<usize>, stream: bool) -> Result<Self, Error> {
        match best_of.unwrap_or(kept) {
            tried if tried < kept => {
                Err(Error::invalid(format!("`best_of` must be at least `n`, which is {kept}; got {tried}")))
            }
            tried if tried > kept && stream => {
                Err(Error::invalid("`best_of` cannot be streamed; leave out one or the other"))
            }
            tried => Ok(Self { tried, kept }),
        }
    }

    /// A request for each answer, from one for each prompt.
    pub fn spread(self, body: Fields<'_>, requests: Vec<Request>) -> Result<Vec<Request>, Error> {
        let count = requests.len().saturating_mul(self.tried);
        if self.tried == 1 {
            return Ok(requests);
        } else if count > MAX_ANSWERS {
            return Err(Error::invalid(format!(
                "a request may have at most {MAX_ANSWERS} answers; lower `n` or `best_of`"
            )));
        }
        requests.first().map_or(Ok(()), |first| check_copies(body, first, requests.len(), self.tried))?;
        let copy = |(index, mut request): (usize, Request)| {
            // Each answer has a seed of its own, with which it can be had again.
            request.sampling.seed = request.sampling.seed.map(|seed| seed ^ ((index % self.tried) as u64) << 40);
            request.sampling.do_sample = true;
            request.implied.logprobs &= self.tried == self.kept;
            request.logprobs = request.logprobs.or((self.tried > self.kept).then_some(0));
            request
        };
        Ok(requests
            .into_iter()
            .flat_map(|request| std::iter::repeat_n(request, self.tried))
            .enumerate()
            .map(copy)
            .collect())
    }

    /// Puts those to keep first among each prompt's answers: the ones with the best mean log-probability.
    pub fn rank(self, answers: &mut [Answer]) {
        let mean = |answer: &Answer| {
            answer.pieces.iter().filter_map(|piece| piece.token.logprob).sum::<f32>()
                / answer.pieces.len().max(1) as f32
        };
        if self.tried > self.kept {
            answers.chunks_mut(self.tried).for_each(|answers| answers.sort_by(|a, b| mean(b).total_cmp(&mean(a))));
        }
    }
}
