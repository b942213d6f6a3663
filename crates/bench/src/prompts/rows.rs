//! The rows of a file of JSON or CSV, each with its line.

use std::io::Read;

use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

use crate::Error;
use crate::files::{count_lines, plain};

/// It is read as a last line, which an open quote would swallow.
const END: &str = "\0";
/// It closes a table that was pasted from Markdown. The opening one passes as a title.
const FENCE: &str = "```";
const DELIMITERS: [u8; 4] = *b",;\t|";
/// A spreadsheet may have a title above its header.
const LINES_BEFORE_HEADER: usize = 10;

pub(crate) struct Row<'a> {
    file: &'a str,
    line: u64,
    fields: Map<String, Value>,
}

/// However the key is capitalised and joined. `null` is no value.
pub(super) fn field<'a>(fields: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    let alike = || fields.iter().find(|(own, _)| plain(own) == plain(key)).map(|(_, value)| value);
    fields.get(key).or_else(alike).filter(|value| !value.is_null())
}

impl Row<'_> {
    /// The first of `keys` that has a value, and which that is.
    pub fn get<'k>(&self, keys: &[&'k str]) -> Option<(&'k str, &Value)> {
        keys.iter().find_map(|&key| Some((key, field(&self.fields, key)?)))
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::at(self.file, self.line, problem)
    }

    pub fn lacks(&self, keys: &[&str]) -> Error {
        if let Some(key) = self.fields.keys().find(|own| keys.iter().any(|key| plain(key) == plain(own))) {
            return self.error(format!("`{key}` is empty"));
        }
        let has = Vec::from_iter(self.fields.keys().take(20).map(|key| key.escape_debug().to_string())).join("`, `");
        self.error(format!("the row has no `{}`; it has `{has}`", keys.join("` or `")))
    }
}

/// A table's header is the first line that has one of `columns`.
pub(crate) fn read(
    file: &str,
    text: &str,
    columns: &[&str],
    each: impl FnMut(Row<'_>) -> Result<(), Error>,
) -> Result<(), Error> {
    let is_json = text.trim_start().starts_with(['{', '['])
        || [".json", ".jsonl"].iter().any(|it| file.to_lowercase().ends_with(it));
    if is_json { read_json(file, text, each) } else { read_table(file, text, columns, each) }
}

/// Objects one after the other, or in a list.
fn read_json(file: &str, text: &str, mut each: impl FnMut(Row<'_>) -> Result<(), Error>) -> Result<(), Error> {
    let (mut line, mut counted) = (1, 0);
    let mut visit = |raw: &RawValue| {
        let start = raw.get().as_ptr() as usize - text.as_ptr() as usize;
        (line, counted) = (line + count_lines(&text.as_bytes()[counted..start]), start);
        let fields = serde_json::from_str(raw.get()).map_err(|error| match raw.get().starts_with('{') {
            true => Error::at(file, line + error.line() as u64 - 1, invalid(&error)),
            false => Error::at(file, line, "a row must be an object, such as {\"prompt\": \"Hello\"}"),
        })?;
        each(Row { file, line, fields })
    };
    for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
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

fn read_table(
    file: &str,
    text: &str,
    columns: &[&str],
    mut each: impl FnMut(Row<'_>) -> Result<(), Error>,
) -> Result<(), Error> {
    let reader = |delimiter| {
        csv::ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .from_reader(text.as_bytes().chain(&b"\n\0"[..]))
    };
    let is_header =
        |record: &csv::StringRecord| record.iter().any(|cell| columns.iter().any(|it| plain(it) == plain(cell)));
    let header_for = |delimiter| {
        let mut records = reader(delimiter).into_records();
        Some((records.by_ref().take(LINES_BEFORE_HEADER).flatten().find(is_header)?, records))
    };
    let found = DELIMITERS.into_iter().rev().filter_map(header_for).max_by_key(|(header, _)| header.len());
    let (header, records) =
        found.ok_or_else(|| Error::at(file, 1, format!("there is no column `{}`", columns.join("` or `"))))?;
    let width = header.len();
    for record in records {
        let record = record.map_err(|error| Error::at(file, error.position().map_or(1, csv::Position::line), error))?;
        let line = record.position().map_or(1, csv::Position::line);
        if record.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            return Err(Error::at(
                file,
                line,
                "the row has more cells than the header; put quotes around text that has a delimiter",
            ));
        }
        let cell = |text: &str| Value::from(Some(text).filter(|text| !text.trim().is_empty()));
        let fields = Map::from_iter(header.iter().zip(&record).map(|(name, text)| (name.to_owned(), cell(text))));
        if record.iter().any(|cell| cell.ends_with(END) && cell != END) {
            return Err(Error::at(file, line, "a quote opens here, and never closes"));
        } else if fields.values().any(|cell| !cell.is_null() && cell != END && cell != FENCE) && record != header {
            each(Row { file, line, fields })?;
        }
    }
    Ok(())
}
