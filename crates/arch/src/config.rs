//! A checkpoint's JSON settings, with errors that name the file and the key.
//!
//! serde reads each value, and no struct is derived for a whole file. The families read about 170 keys, nearly all in one
//! place each, and give the same key their own defaults and spellings. A struct would state every key a second time.

use std::borrow::Cow;
use std::fmt::Display;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A setting that is missing, wrong or not supported.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub problem: String,
}

/// A JSON object in which `null` counts as absent, except that it switches off a default.
#[derive(Clone)]
pub struct Config {
    path: PathBuf,
    fields: Map<String, Value>,
    /// Keys, each with another spelling.
    aliases: &'static [(&'static str, &'static str)],
}

/// Python writes a bare `Infinity`, as in Mamba's `time_step_limit`, and that is no JSON. This makes it the string
/// `"inf"` or `"-inf"`, which no reader takes for a number, however deep it lies.
fn without_infinities(text: &str) -> Cow<'_, str> {
    const INFINITY: &str = "Infinity";
    let mut cleaned = Cow::Borrowed(text);
    let (mut is_in_string, mut is_escaped) = (false, false);
    for (at, byte) in text.bytes().enumerate() {
        is_in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        if byte == b'I' && !is_in_string && text[at..].starts_with(INFINITY) {
            // The length stays, and so do the positions in an error.
            let (start, word) = if text[..at].ends_with('-') { (at - 1, r#""-inf"   "#) } else { (at, r#""inf"   "#) };
            cleaned.to_mut().replace_range(start..at + INFINITY.len(), word);
        }
    }
    cleaned
}

impl Config {
    pub fn parse(path: PathBuf, text: &str) -> Result<Self, Error> {
        match serde_json::from_str(&without_infinities(text)) {
            Ok(fields) => Ok(Self::new(path, fields)),
            Err(error) => Err(Error { path, problem: format!("not a valid JSON object: {error}") }),
        }
    }

    pub fn new(path: PathBuf, fields: Map<String, Value>) -> Self {
        Self { path, fields, aliases: &[] }
    }

    pub fn with_aliases(self, aliases: &'static [(&'static str, &'static str)]) -> Self {
        Self { aliases, ..self }
    }

    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.fields.entry(self.spelling(key).to_owned()).or_insert_with(|| value.clone());
        }
        self
    }

    pub fn with_overrides(mut self, overrides: Self) -> Self {
        self.fields.extend(overrides.fields);
        self
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(key.to_owned(), value.into());
        self
    }

    /// Gives `key` the value of `source`, if that is set.
    pub fn with_key_from(mut self, key: &str, source: &str) -> Self {
        if let Some(value) = self.value(source).cloned() {
            self.fields.insert(key.to_owned(), value);
        }
        self
    }

    pub fn without(mut self, key: &str) -> Self {
        self.fields.remove(key);
        self
    }

    fn spelling<'a>(&self, key: &'a str) -> &'a str {
        let alias = self.aliases.iter().find(|(name, _)| *name == key && !self.fields.contains_key(key));
        alias.map_or(key, |(_, alias)| alias)
    }

    pub fn error(&self, problem: impl Into<String>) -> Error {
        Error { path: self.path.clone(), problem: problem.into() }
    }

    fn wrong(&self, key: &str, problem: impl Display) -> Error {
        self.error(format!("`{}` {problem}", self.spelling(key)))
    }

    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(self.spelling(key)).filter(|value| !value.is_null())
    }

    /// In lower case, and empty if there is none.
    pub fn model_type(&self) -> String {
        self.value("model_type").and_then(Value::as_str).unwrap_or_default().to_lowercase()
    }

    pub fn flag(&self, key: &str) -> Result<bool, Error> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    pub fn choice<T: Copy>(&self, key: &str, known: &[(&str, T)]) -> Result<Option<T>, Error> {
        let Some(name) = self.optional::<String>(key)? else { return Ok(None) };
        let found = known.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
        found.map(|&(_, value)| Some(value)).ok_or_else(|| {
            let supported = Vec::from_iter(known.iter().map(|&(name, _)| name)).join(", ");
            self.wrong(key, format!("is `{name}`, which is not supported; supported: {supported}"))
        })
    }

    /// What `known` makes of each layer's entry in `layer_types`, if the config has that list.
    pub fn layer_types<T: Copy>(&self, num_layers: usize, known: &[(&str, T)]) -> Result<Option<Vec<T>>, Error> {
        self.layer_choices("layer_types", num_layers, known)
    }

    /// The same for the list `key`.
    pub fn layer_choices<T: Copy>(
        &self,
        key: &str,
        num_layers: usize,
        known: &[(&str, T)],
    ) -> Result<Option<Vec<T>>, Error> {
        let Some(types) = self.optional::<Vec<String>>(key)? else { return Ok(None) };
        let of_layer = |index: usize| {
            let is_it = |name: &str| types.get(index).is_some_and(|given| given.eq_ignore_ascii_case(name));
            known.iter().find(|(name, _)| is_it(name)).map(|&(_, value)| value).ok_or_else(|| {
                let names = Vec::from_iter(known.iter().map(|&(name, _)| name)).join(" or ");
                self.wrong(key, format!("must give layer {index} {names}"))
            })
        };
        (0..num_layers).map(of_layer).collect::<Result<_, _>>().map(Some)
    }

    /// For a key that would change the result in a way that is not supported.
    pub fn expect(&self, key: &str, only: Value) -> Result<(), Error> {
        let differs = |other: &Value| !other.to_string().eq_ignore_ascii_case(&only.to_string());
        match self.value(key) {
            Some(other) if differs(other) => Err(self.wrong(key, format!("is {other}; only {only} is supported"))),
            _ => Ok(()),
        }
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let Some(value) = self.value(key) else { return Ok(None) };
        if value == "inf" || value == "-inf" || value.as_f64().is_some_and(|number| (number as f32).is_infinite()) {
            return Err(self.wrong(key, "must be finite"));
        }
        T::deserialize(value).map(Some).map_err(|error| self.wrong(key, format!("is wrong: {error}")))
    }

    /// One value, a list of them, or none.
    pub fn one_or_many<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>, Error> {
        match self.value(key) {
            Some(Value::Array(_)) => self.required(key),
            _ => Ok(self.optional(key)?.into_iter().collect()),
        }
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.optional(key)?.ok_or_else(|| self.wrong(key, "is missing"))
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>, Error> {
        Ok(self.optional(key)?.map(|fields| Self::new(self.path.clone(), fields)))
    }

    /// A count from 1 to `max`.
    pub fn size(&self, key: &str, default: Option<usize>, max: usize) -> Result<usize, Error> {
        let size = match default {
            Some(default) => self.optional(key)?.unwrap_or(default),
            None => self.required(key)?,
        };
        match (1..=max).contains(&size) {
            true => Ok(size),
            false => Err(self.wrong(key, format!("must be from 1 to {max}; got {size}"))),
        }
    }

    /// A count from 1 to `max`, if the key is set and not 0.
    pub fn optional_size(&self, key: &str, max: usize) -> Result<Option<usize>, Error> {
        let given = self.optional::<usize>(key)?.filter(|&size| size > 0);
        given.map(|_| self.size(key, None, max)).transpose()
    }

    /// A number above zero.
    pub fn positive(&self, key: &str) -> Result<Option<f32>, Error> {
        match self.optional::<f32>(key)? {
            Some(value) if !(value > 0.0 && value.is_finite()) => {
                Err(self.wrong(key, format!("must be above 0; got {value}")))
            }
            value => Ok(value),
        }
    }
}
