//! Reads a request's JSON with errors that name the field. `null` counts as absent, and unknown keys are ignored.

use serde_json::{Map, Value};
use tailrace_core::{Error, ErrorKind, Prompt, Request, Sampling};

use crate::choices::MAX_ANSWERS;

/// How much of a wrong value an error repeats.
const QUOTED_CHARS: usize = 60;

/// The body as text, without a byte-order mark.
pub(crate) fn body_text(body: &[u8]) -> Result<&str, Error> {
    let text = str::from_utf8(body).map_err(|error| malformed(format!("the body is not UTF-8: {error}")))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    if text.trim().is_empty() { Err(malformed("the body is empty".to_owned())) } else { Ok(text) }
}

pub(crate) fn broken_json(error: serde_json::Error) -> Error {
    malformed(format!("the body is not valid JSON: {error}"))
}

pub(crate) fn malformed(message: String) -> Error {
    Error::new(ErrorKind::Malformed, message)
}

pub(crate) fn wrong(key: &str, expected: &str, value: &Value) -> Error {
    let mut shown = value.to_string();
    if let Some((end, _)) = shown.char_indices().nth(QUOTED_CHARS) {
        shown.replace_range(end.., "...");
    }
    Error::invalid(format!("`{key}` must be {expected}; got {shown}"))
}

/// One text, or a list of them.
pub(crate) fn texts(key: &str, value: &Value) -> Result<Vec<String>, Error> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let items = Some(items).filter(|items| (1..=MAX_ANSWERS).contains(&items.len()));
    let texts = items.and_then(|items| items.iter().map(|item| item.as_str().map(str::to_owned)).collect());
    texts.ok_or_else(|| wrong(key, &format!("a text, or a list of 1 to {MAX_ANSWERS} of them"), value))
}

/// Also takes `5.0`, which is how some clients write 5.
fn integer(value: &Value) -> Option<i128> {
    value
        .as_number()?
        .as_i128()
        .or_else(|| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128))
}

/// The value at which a parameter changes nothing.
#[derive(Clone, Copy)]
pub(crate) enum Neutral {
    Number(f64),
    /// `false`, or an empty list or object.
    Empty,
}

#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(Option<&'a Map<String, Value>>);

impl<'a> Fields<'a> {
    pub fn of(name: &str, value: &'a Value) -> Result<Self, Error> {
        value.as_object().map(|map| Self(Some(map))).ok_or_else(|| wrong(name, "an object", value))
    }

    pub fn value(self, key: &str) -> Option<&'a Value> {
        self.0?.get(key).filter(|value| !value.is_null())
    }

    fn typed<T>(
        self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.value(key).map(|value| read(value).ok_or_else(|| wrong(key, expected, value))).transpose()
    }

    pub fn entries(self) -> impl Iterator<Item = (&'a String, &'a Value)> {
        self.0.into_iter().flatten().filter(|(_, value)| !value.is_null())
    }

    /// An absent list is empty.
    pub fn list(self, key: &str) -> Result<&'a [Value], Error> {
        Ok(self.typed(key, "a list", Value::as_array)?.map_or(&[], Vec::as_slice))
    }

    /// An absent object has no fields.
    pub fn object(self, key: &str) -> Result<Self, Error> {
        self.typed(key, "an object", Value::as_object).map(Self)
    }

    pub fn string(self, key: &str) -> Result<Option<&'a str>, Error> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>, Error> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn is_set(self, key: &str) -> Result<bool, Error> {
        Ok(self.flag(key)? == Some(true))
    }

    pub fn count(self, key: &str, least: usize) -> Result<Option<usize>, Error> {
        let read = |value| usize::try_from(integer(value)?).ok().filter(|&count| count >= least);
        self.typed(key, &format!("a whole number, {least} or more"), read)
    }

    /// One string, or a list of them.
    pub fn strings(self, key: &str) -> Result<Vec<String>, Error> {
        let read = |value: &Value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().map(|item| item.as_str().map(str::to_owned)).collect()
        };
        Ok(self.typed(key, "a string or a list of strings", read)?.unwrap_or_default())
    }

    /// The controls that every dialect spells alike.
    pub fn sampling(self) -> Result<Sampling, Error> {
        let number = |key| self.typed(key, "a number", |value| Some(value.as_f64()? as f32));
        let top_k = |value| integer(value).filter(|&k| k >= -1).map(|k| usize::try_from(k).unwrap_or(0));
        let seed = |value| integer(value).filter(|seed| (i64::MIN.into()..=u64::MAX.into()).contains(seed));
        let bias = |(id, bias): (&String, &Value)| Some((id.trim().parse().ok()?, bias.as_f64()? as f32));
        let mut sampling = Sampling::default();
        let biases = self.typed("logit_bias", "an object from token ids to numbers", |value| {
            value.as_object()?.iter().map(bias).collect()
        });
        sampling.logit_bias = biases?.unwrap_or_default();
        sampling.repetition_penalty = number("repetition_penalty")?;
        sampling.presence_penalty = number("presence_penalty")?.unwrap_or(0.0);
        sampling.frequency_penalty = number("frequency_penalty")?.unwrap_or(0.0);
        sampling.temperature = number("temperature")?;
        sampling.top_k = self.typed("top_k", "a whole number above 0, or 0 or -1 for no limit", top_k)?;
        (sampling.top_p, sampling.min_p, sampling.typical_p) =
            (number("top_p")?, number("min_p")?, number("typical_p")?);
        sampling.seed = self.typed("seed", "a 64-bit whole number", seed)?.map(|seed| seed as u64);
        Ok(sampling)
    }

    /// A request with the settings that vLLM added, and that other dialects have taken from it.
    pub fn request(self, prompt: Prompt) -> Result<Request, Error> {
        let ids = |value: &Value| value.as_array()?.iter().map(|id| integer(id)?.try_into().ok()).collect();
        let mut request = Request::new(prompt);
        request.sampling = self.sampling()?;
        request.min_tokens = self.count("min_tokens", 0)?.or(self.count("min_new_tokens", 0)?).unwrap_or(0);
        request.stop_token_ids = self.typed("stop_token_ids", "a list of token ids", ids)?.unwrap_or_default();
        request.add_special_tokens = self.flag("add_special_tokens")?;
        request.show_special_tokens = self.flag("skip_special_tokens")? == Some(false);
        Ok(request)
    }

    /// Ignoring a parameter that would change the answer would give a wrong answer silently.
    pub fn refuse_unsupported(self, parameters: &[(&str, Neutral)]) -> Result<(), Error> {
        for &(key, neutral) in parameters {
            let is_neutral = match (self.value(key), neutral) {
                (None, _) => true,
                (Some(value), Neutral::Number(number)) => value.as_f64() == Some(number),
                (Some(Value::Array(items)), Neutral::Empty) => items.is_empty(),
                (Some(Value::Object(fields)), Neutral::Empty) => fields.is_empty(),
                (Some(value), Neutral::Empty) => value == false || value == "",
            };
            if !is_neutral {
                return Err(unsupported(key));
            }
        }
        Ok(())
    }
}

pub(crate) fn unsupported(key: &str) -> Error {
    Error::invalid(format!("`{key}` is not supported; leave it out"))
}
