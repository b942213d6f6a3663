//! One row of a dataset. It knows its line, and which of its fields have been asked for.

use std::cell::Cell;
use std::fmt;

use serde_json::Value;

use crate::Error;
use crate::files::is_alike;

/// The most names or lines that a message lists.
const LISTED: usize = 20;

pub(crate) struct Row<'a> {
    file: &'a str,
    line: u64,
    fields: Vec<Field>,
}

struct Field {
    name: String,
    /// `null` is no value.
    value: Value,
    is_used: Cell<bool>,
}

impl<'a> Row<'a> {
    pub(super) fn new(file: &'a str, line: u64, fields: impl IntoIterator<Item = (String, Value)>) -> Self {
        let mut row = Self { file, line, fields: Vec::new() };
        row.extend(fields);
        row
    }

    fn extend(&mut self, fields: impl IntoIterator<Item = (String, Value)>) {
        self.fields.extend(fields.into_iter().map(|(name, value)| Field { name, value, is_used: Cell::new(false) }));
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    /// Moves the fields of the object `key`, if there is one, into the row itself.
    pub fn unnest(&mut self, key: &str) {
        let Some(field) = self.fields.iter_mut().find(|field| is_alike(&field.name, key)) else { return };
        if let Value::Object(inner) = parsed_cell(&field.value) {
            field.value = Value::Null;
            self.extend(inner);
        }
    }

    /// The first of `keys` that has a value, however it is capitalised and joined, and which that is.
    pub fn get<'k>(&self, keys: &[&'k str]) -> Option<(&'k str, &Value)> {
        keys.iter().find_map(|&key| {
            let field = self.fields.iter().find(|field| !field.value.is_null() && is_alike(&field.name, key))?;
            field.is_used.set(true);
            Some((key, &field.value))
        })
    }

    /// Fails if a field that was asked for has a twin with another value, since either could be meant.
    pub(super) fn check_twins(&self) -> Result<(), Error> {
        for used in self.fields.iter().filter(|field| field.is_used.get()) {
            for twin in self.fields.iter().filter(|it| !it.value.is_null() && is_alike(&it.name, &used.name)) {
                if twin.value != used.value {
                    return Err(self.error(format!("`{}` has two values; keep one", used.name)));
                }
                twin.is_used.set(true);
            }
        }
        Ok(())
    }

    /// Adds to `omissions` each field that has a value and was never asked for.
    pub(super) fn note_unused(&self, omissions: &mut Omissions) {
        for field in self.fields.iter().filter(|field| !field.is_used.get() && !field.value.is_null()) {
            omissions.add_field(&field.name);
        }
    }

    pub fn error(&self, problem: impl fmt::Display) -> Error {
        Error::at(self.file, self.line, problem)
    }

    pub fn lacks(&self, keys: &[&str]) -> Error {
        let names = || self.fields.iter().map(|field| &field.name);
        if let Some(name) = names().find(|name| keys.iter().any(|key| is_alike(name, key))) {
            return self.error(format!("`{name}` is empty"));
        }
        let has = Vec::from_iter(names().take(LISTED).map(|name| name.escape_debug().to_string())).join("`, `");
        self.error(format!("the row has no `{}`; it has `{has}`", keys.join("` or `")))
    }
}

/// A table's cell has a list, an object, a number or a flag as text.
pub(super) fn parsed_cell(value: &Value) -> Value {
    let parsed = value.as_str().and_then(|text| serde_json::from_str(text).ok());
    parsed.unwrap_or_else(|| value.clone())
}

/// What a file has that is not used.
#[derive(Default)]
pub(crate) struct Omissions {
    /// The names of fields that nothing asked for.
    pub fields: Vec<String>,
    /// Each kind of thing that is left out, the first line that has it, and the number of those.
    lines: Vec<(&'static str, u64, u64)>,
}

impl Omissions {
    pub fn add_field(&mut self, name: &str) {
        let name = if name.trim().is_empty() { "a column with no name" } else { name.trim() };
        if self.fields.len() < LISTED && !self.fields.iter().any(|listed| is_alike(listed, name)) {
            self.fields.push(name.to_owned());
        }
    }

    pub fn add_line(&mut self, what: &'static str, line: u64) {
        match self.lines.iter_mut().find(|(known, ..)| *known == what) {
            Some((_, _, count)) => *count += 1,
            None => self.lines.push((what, line, 1)),
        }
    }

    /// A sentence for each kind.
    pub fn notes(&self, file: &str) -> Vec<String> {
        let of_lines = self.lines.iter().map(|(what, line, count)| match count {
            1 => format!("{file}:{line}: left out: {what}"),
            _ => format!("{file}:{line}: left out, here and in {} more: {what}", count - 1),
        });
        let of_fields = format!("{file}: these fields are not sent: {}", self.fields.join(", "));
        of_lines.chain((!self.fields.is_empty()).then_some(of_fields)).collect()
    }
}
