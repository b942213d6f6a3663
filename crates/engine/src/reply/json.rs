//! Reads a call's JSON, and gives up its arguments as they are, while they are still being written.

use std::ops::Range;

use super::pending::Pending;
use crate::syntax::{Object, Symbol};

/// Follows JSON just far enough to see where a value ends.
#[derive(Default)]
pub(super) struct JsonReader {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl JsonReader {
    /// Moves an object from `pending` to `out`. Says whether the object has ended.
    pub fn read(&mut self, pending: &mut Pending, out: &mut String) -> bool {
        while !pending.symbols.is_empty() {
            if self.step(pending, out).is_none() || self.depth == 0 {
                return true;
            }
        }
        false
    }

    /// Moves one symbol to `out`, and returns its last character. Markup is no JSON, so at that the model has left out a
    /// brace, and nothing moves.
    fn step(&mut self, pending: &mut Pending, out: &mut String) -> Option<char> {
        let is_markup = matches!(pending.symbols.front()?, Symbol::Special(_) | Symbol::Char('<'));
        if is_markup && !self.in_string {
            return None;
        }
        let character = match pending.pop()? {
            Symbol::Char(character) => character,
            Symbol::Special(token) => {
                escape(&token, out);
                return out.chars().next_back();
            }
        };
        out.push(character);
        match character {
            _ if self.is_escaped => self.is_escaped = false,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => self.is_escaped = character == '\\',
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        Some(character)
    }
}

/// Adds `text` to a JSON string that is open.
pub(super) fn escape(text: &str, out: &mut String) {
    let quoted = serde_json::Value::from(text).to_string();
    out.push_str(&quoted[1..quoted.len() - 1]);
}

/// Reads an object that has a call's name and its arguments, in either order.
#[derive(Default)]
pub(super) struct ObjectReader {
    json: JsonReader,
    pub text: String,
    /// Where in `text` the present key or value starts.
    start: usize,
    /// The key whose value is being read.
    pub key: Option<String>,
    pub name: Option<String>,
    /// Whether the arguments have come under the very key that the syntax has for them.
    pub has_arguments_key: bool,
    /// The part of the arguments that has been read and not yet taken.
    arguments: Option<Range<usize>>,
    has_taken: bool,
}

impl ObjectReader {
    /// Takes what belongs to the object from `pending`. Says whether the object has ended, or `is_ruled_out` as a call.
    pub fn read(&mut self, syntax: &Object, pending: &mut Pending, is_ruled_out: impl Fn(&Self) -> bool) -> bool {
        while !pending.symbols.is_empty() {
            let (at, depth) = (self.text.len(), self.json.depth);
            let Some(character) = self.json.step(pending, &mut self.text) else { return true };
            let string = || serde_json::from_str::<String>(&self.text[self.start..at]).ok();
            match (character, depth) {
                _ if self.json.in_string => self.extend_arguments(syntax, at),
                ('{', 0) => self.start = at + 1,
                (':', 1) => {
                    (self.key, self.start) = (string(), at + 1);
                    self.has_arguments_key |= self.key.as_ref() == Some(&syntax.arguments_key);
                }
                (',' | '}' | ']', 1) => {
                    if self.key.take().is_some_and(|key| key == syntax.name_key) && self.name.is_none() {
                        self.name = string();
                    }
                    self.start = at + 1;
                    if character != ',' {
                        return true;
                    }
                }
                _ if character.is_whitespace() => {}
                _ => self.extend_arguments(syntax, at),
            }
            if depth == 1 && matches!(character, ':' | ',') && !self.json.in_string && is_ruled_out(self) {
                return true;
            }
        }
        false
    }

    /// Adds the text from `at` on to the arguments, if they are the present value.
    fn extend_arguments(&mut self, syntax: &Object, at: usize) {
        if self.key.as_deref().is_some_and(|key| ["arguments", "parameters", &syntax.arguments_key].contains(&key)) {
            self.arguments.get_or_insert(at..at).end = self.text.len();
        }
    }

    pub fn take_arguments(&mut self, is_over: bool) -> String {
        let Some(range) = &mut self.arguments else { return if is_over { "{}" } else { "" }.to_owned() };
        let fresh = &self.text[range.clone()];
        // Some models write their JSON inside a string.
        if !self.has_taken && fresh.starts_with('"') {
            return match is_over {
                true => serde_json::from_str(fresh).unwrap_or_else(|_| fresh.to_owned()),
                false => String::new(),
            };
        }
        (range.start, self.has_taken) = (range.end, true);
        fresh.to_owned()
    }
}
