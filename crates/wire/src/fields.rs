//! Reads a request's JSON with errors that name the field. `null` counts as absent.
//!
//! A body with one shape is a serde struct, which `typed.rs` reads. The controls of generation are read by key instead.
//! They have 46 names, each of which may stand at two levels. Clients send two names of one control at once, which
//! serde's `alias` refuses, and an error must quote the name that the client used.

use serde_json::{Map, Value};
use tailrace_core::{Error, ErrorKind};

/// How much of a wrong value an error repeats.
const QUOTED_CHARS: usize = 60;
/// The same for serde's account of it, which quotes a string in full.
const PROBLEM_CHARS: usize = 200;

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

/// What serde says of a wrong value, fit for an error's one line.
pub(crate) fn shortened(problem: &impl ToString) -> String {
    String::from_iter(problem.to_string().chars().take(PROBLEM_CHARS)).replace(char::is_control, " ")
}

/// Also takes `5.0`, which is how some clients write 5.
pub(crate) fn integer(value: &Value) -> Option<i128> {
    value
        .as_number()?
        .as_i128()
        .or_else(|| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128))
}

/// The value at which a parameter changes nothing.
#[derive(Clone, Copy)]
pub(crate) enum Neutral {
    Number(f64),
    /// Zero, a negative number or `false`.
    Off,
    /// `false`, or an empty string, list or object.
    Empty,
    True,
    /// One of these words, or a list of them.
    Words(&'static [&'static str]),
    /// Any value changes the answer.
    Never,
}

impl Neutral {
    fn admits(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Number(number), _) => value.as_f64() == Some(number),
            (Self::Off, _) => value == false || value.as_f64().is_some_and(|number| number <= 0.0),
            (Self::Empty, Value::Array(items)) => items.is_empty(),
            (Self::Empty, Value::Object(fields)) => fields.is_empty(),
            (Self::Empty, _) => value == false || value == "",
            (Self::True, _) => value == true,
            (Self::Words(_), Value::Array(items)) => items.iter().all(|item| self.admits(item)),
            (Self::Words(words), _) => words.iter().any(|word| value == word),
            (Self::Never, _) => false,
        }
    }
}

/// An object, and perhaps a second one that supplies the keys that the first lacks.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>([Option<&'a Map<String, Value>>; 2]);

impl<'a> Fields<'a> {
    pub fn of(name: &str, value: &'a Value) -> Result<Self, Error> {
        value.as_object().map(|map| Self([Some(map), None])).ok_or_else(|| wrong(name, "an object", value))
    }

    /// These fields, and those of `other` where these are silent.
    pub fn or(self, other: Self) -> Self {
        Self([self.0[0], other.0[0]])
    }

    /// A body's `parameters`. Clients also put settings beside that object, and those count too.
    pub fn parameters(self) -> Result<Self, Error> {
        Ok(self.object("parameters")?.or(self))
    }

    pub fn value(self, key: &str) -> Option<&'a Value> {
        self.0.into_iter().flatten().find_map(|map| map.get(key).filter(|value| !value.is_null()))
    }

    /// Whether `key` is there, with the value `null`.
    pub fn is_null(self, key: &str) -> bool {
        self.0.into_iter().flatten().any(|map| map.get(key).is_some_and(Value::is_null))
    }

    /// The first of a setting's `spellings` that is given, or else the first of all.
    pub fn spelling(self, spellings: &[&'static str]) -> &'static str {
        let given = spellings.iter().find(|key| self.value(key).is_some());
        given.or(spellings.first()).copied().unwrap_or_default()
    }

    pub fn typed<T>(
        self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.value(key).map(|value| read(value).ok_or_else(|| wrong(key, expected, value))).transpose()
    }

    pub fn entries(self) -> impl Iterator<Item = (&'a String, &'a Value)> {
        self.0.into_iter().flatten().flatten().filter(|(_, value)| !value.is_null())
    }

    /// An absent list is empty.
    pub fn list(self, key: &str) -> Result<&'a [Value], Error> {
        Ok(self.typed(key, "a list", Value::as_array)?.map_or(&[], Vec::as_slice))
    }

    /// An absent object has no fields.
    pub fn object(self, key: &str) -> Result<Self, Error> {
        self.typed(key, "an object", Value::as_object).map(|map| Self([map, None]))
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

    /// Ignoring a parameter that would change the answer would give a wrong answer silently.
    pub fn refuse_unsupported(self, parameters: &[(&str, Neutral)]) -> Result<(), Error> {
        let has_effect = |(key, neutral): &&(&str, Neutral)| self.value(key).is_some_and(|it| !neutral.admits(it));
        parameters.iter().find(has_effect).map_or(Ok(()), |(key, _)| Err(unsupported(key)))
    }
}

pub(crate) fn unsupported(key: &str) -> Error {
    Error::invalid(format!("`{key}` is not supported; leave it out"))
}
