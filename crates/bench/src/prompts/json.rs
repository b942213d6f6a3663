//! Rows that are JSON objects, one after the other or in a list. Only one row is in memory at a time.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::row::Row;
use crate::Error;
use crate::files::{Text, may_be_thousands};

/// The list's own punctuation is skipped here, because `serde_json` tells a line number only in an error.
pub(super) fn read(mut text: Text<'_>, mut each: impl FnMut(Row<'_>) -> Result<(), Error>) -> Result<(), Error> {
    let mut is_in_list = false;
    while let Some(next) = text.next_visible()? {
        match (next, is_in_list) {
            ('{', _) => {
                each(read_row(&mut text)?)?;
                continue;
            }
            ('[', false) => is_in_list = true,
            (']', true) => is_in_list = false,
            // Files that were joined with `cat` each keep their byte-order mark.
            (',' | '\u{feff}', _) => {}
            _ => {
                let problem = "a row must be an object, such as {\"prompt\": \"Hello\"}";
                return Err(Error::at(text.name, text.line(), problem));
            }
        }
        text.consume(next.len_utf8());
    }
    if is_in_list {
        return Err(Error::at(text.name, text.line(), "this is not valid JSON: the list has no closing `]`"));
    }
    Ok(())
}

fn read_row<'a>(text: &mut Text<'a>) -> Result<Row<'a>, Error> {
    loop {
        let mut objects = serde_json::Deserializer::from_str(text.ahead()).into_iter();
        let error = match objects.next().transpose() {
            Ok(entries) => {
                let Entries(fields) = entries.unwrap_or_default();
                let row = Row::new(text.name, text.line(), fields);
                text.consume(objects.byte_offset());
                return Ok(row);
            }
            Err(error) => error,
        };
        // Text that stops inside a number such as `1.5` gives a syntax error, and not one for its end.
        let may_be_cut = error.is_eof() || text.ahead().ends_with(['.', '-', '+', 'e', 'E']);
        if !may_be_cut || !text.read_more()? {
            let said = error.to_string();
            let problem = said.split(" at line ").next().unwrap_or_default();
            let line = text.line() + error.line().saturating_sub(1) as u64;
            return Err(Error::at(text.name, line, format!("this is not valid JSON: {problem}")));
        }
    }
}

/// An object's entries, with any key that is repeated. A number such as `2.000` stays text, as in a table.
#[derive(Default)]
struct Entries(Vec<(String, Value)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, raw)) = entries.next_entry::<String, &RawValue>()? {
            let value = match raw.get() {
                number if may_be_thousands(number) => number.into(),
                other => serde_json::from_str(other).map_err(serde::de::Error::custom)?,
            };
            self.0.push((key, value));
        }
        Ok(self)
    }
}
