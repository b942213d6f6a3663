//! Tells the log, once for each name, of the fields that requests have and no known server gives a meaning to.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use serde_json::Value;

/// A client that makes up names must not fill the log or the memory.
const MAX_NAMES: usize = 256;
const MAX_NAME_CHARS: usize = 64;

#[derive(Default)]
pub(crate) struct UnknownFields(Mutex<HashSet<String>>);

impl UnknownFields {
    /// Writes a line for each of `names` that has not come before.
    pub fn log<'a>(&self, names: impl Iterator<Item = &'a str>) {
        for name in names.take(MAX_NAMES) {
            let name = String::from_iter(name.chars().take(MAX_NAME_CHARS));
            let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if seen.len() < MAX_NAMES && seen.insert(name.clone()) {
                // As JSON, a name can neither forge a line nor command a terminal.
                let name = Value::from(name);
                tracing::warn!("the request field {name} is unknown, and has no effect");
            }
        }
    }
}
