//! Reads a body into serde structs, with errors that give the path to the wrong field.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapDeserializer, SeqAccessDeserializer};
use serde::de::{DeserializeOwned, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use tailrace_core::Error;

use crate::fields::{Fields, body_text, broken_json, shortened};

/// For a body that asks no model.
pub fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    parse(&serde_json::from_str::<Value>(body_text(bytes)?).map_err(broken_json)?)
}

/// Whether a body is one JSON value. No tree is built, since a tree takes many times the body's size.
pub fn check_json(bytes: &[u8]) -> Result<(), Error> {
    serde_json::from_str::<IgnoredAny>(body_text(bytes)?).map(drop).map_err(broken_json)
}

pub(crate) fn parse<'a, T: Deserialize<'a>>(body: impl Deserializer<'a>) -> Result<T, Error> {
    serde_path_to_error::deserialize(body).map_err(|error| {
        let (path, problem) = (shortened(error.path()), shortened(error.inner()));
        Error::invalid(match path.as_str() {
            "." => format!("the body is not valid: {problem}"),
            _ => format!("`{path}` is not valid: {problem}"),
        })
    })
}

impl<'a> Fields<'a> {
    /// Reads the fields that `T` has, and passes over the others.
    pub fn parse<T: Deserialize<'a>>(self) -> Result<T, Error> {
        let is_nearest = |&(key, value): &(&String, &Value)| self.value(key).is_some_and(|it| std::ptr::eq(it, value));
        let entries = self.entries().filter(is_nearest).map(|(key, value)| (key.as_str(), value));
        parse(MapDeserializer::<_, serde_json::Error>::new(entries))
    }
}

/// A list, for which a string may stand. An untagged enum would lose the path to a wrong item.
pub(crate) struct TextOrList<T>(pub Vec<T>);

impl<T> Default for TextOrList<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de> + From<String>> Deserialize<'de> for TextOrList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrListVisitor(PhantomData)).map(Self)
    }
}

struct TextOrListVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + From<String>> Visitor<'de> for TextOrListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a list")
    }

    fn visit_str<E>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![text.to_owned().into()])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }
}
