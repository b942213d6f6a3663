//! Reads the rows of a file of JSON or CSV.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::row::{Omissions, Row};
use super::table;
use crate::Error;
use crate::files::{count_lines, may_be_thousands};

/// A table's header is the first line that has one of `columns`.
pub(crate) fn read(
    file: &str,
    text: &str,
    columns: &[&str],
    mut each: impl FnMut(&mut Row<'_>, &mut Omissions) -> Result<(), Error>,
) -> Result<Omissions, Error> {
    let mut visit = |mut row: Row<'_>, omissions: &mut Omissions| {
        each(&mut row, omissions)?;
        row.check_twins()?;
        row.note_unused(omissions);
        Ok(())
    };
    let is_json = text.trim_start().starts_with(['{', '['])
        || [".json", ".jsonl"].iter().any(|it| file.to_lowercase().ends_with(it));
    let mut omissions = Omissions::default();
    if is_json {
        read_json(file, text, |row| visit(row, &mut omissions))?;
    } else {
        table::read(file, text, columns, &mut omissions, visit)?;
    }
    Ok(omissions)
}

/// Objects one after the other, or in a list.
fn read_json(file: &str, text: &str, mut each: impl FnMut(Row<'_>) -> Result<(), Error>) -> Result<(), Error> {
    let (mut line, mut counted) = (1, 0);
    let mut visit = |raw: &RawValue| {
        let start = raw.get().as_ptr() as usize - text.as_ptr() as usize;
        (line, counted) = (line + count_lines(&text.as_bytes()[counted..start]), start);
        let Entries(fields) = serde_json::from_str(raw.get()).map_err(|error| match raw.get().starts_with('{') {
            true => Error::at(file, line + error.line().saturating_sub(1) as u64, invalid(&error)),
            false => Error::at(file, line, "a row must be an object, such as {\"prompt\": \"Hello\"}"),
        })?;
        each(Row::new(file, line, fields))
    };
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(|error| Error::at(file, error.line() as u64, invalid(&error)))?;
        serde_json::from_str::<Vec<&RawValue>>(value.get())
            .unwrap_or_else(|_| vec![value])
            .into_iter()
            .try_for_each(&mut visit)?;
    }
    Ok(())
}

fn invalid(error: &serde_json::Error) -> String {
    format!("this is not valid JSON: {}", error.to_string().split(" at line ").next().unwrap_or_default())
}

/// An object's entries, with any key that is repeated. A number such as `2.000` stays text, as in a table.
struct Entries(Vec<(String, Value)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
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
