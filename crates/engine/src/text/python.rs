//! Values as Python writes them, which is how a model saw them in training.

use std::fmt::Write;
use std::sync::Arc;

use minijinja::tests::is_sameas;
use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

const MAX_INDENT: usize = 64;
/// Indenting can make a deep value hundreds of times its size.
const MAX_JSON_BYTES: usize = 16 << 20;
/// Deeper than any request's JSON.
const MAX_REPR_DEPTH: usize = 256;
/// Longer than any context. A list that holds another twice, which holds another twice, and so on, is cut off here.
const MAX_REPR_BYTES: usize = 64 << 20;

struct Style {
    ascii_only: bool,
    indent: Option<String>,
    separators: [String; 2],
    sorts_keys: bool,
}

/// `json.dumps`, except that it leaves other characters than ASCII as they are unless told otherwise.
pub(super) fn to_json(
    value: &minijinja::Value,
    ascii_only: Option<bool>,
    indent: Option<minijinja::Value>,
    settings: Kwargs,
) -> Result<String, Error> {
    let indent = settings.get::<Option<minijinja::Value>>("indent")?.or(indent).filter(|indent| !indent.is_none());
    let indent = indent
        .map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |count| " ".repeat(count.min(MAX_INDENT))));
    let separators = settings.get::<Option<Vec<String>>>("separators")?.and_then(|given| given.try_into().ok());
    let style = Style {
        ascii_only: settings.get::<Option<bool>>("ensure_ascii")?.or(ascii_only).unwrap_or(false),
        separators: separators.unwrap_or_else(|| [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned)),
        sorts_keys: settings.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
    };
    settings.assert_all_used()?;
    let value =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    let mut text = String::new();
    style.write(&value, 0, &mut text);
    match text.len() > MAX_JSON_BYTES {
        true => {
            Err(Error::new(ErrorKind::InvalidOperation, format!("`tojson` wrote over {} MiB", MAX_JSON_BYTES >> 20)))
        }
        false => Ok(text),
    }
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let (brackets, mut items): (_, Vec<_>) = match value {
            Value::Array(items) if !items.is_empty() => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Value::Object(fields) if !fields.is_empty() => {
                (['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)).collect())
            }
            Value::String(text) => return self.write_string(text, out),
            Value::Number(number) if number.is_f64() => return *out += &float(number.as_f64().unwrap_or_default()),
            other => return *out += &other.to_string(),
        };
        if self.sorts_keys {
            items.sort_by_key(|&(key, _)| key);
        }
        let new_line = |depth: usize| {
            self.indent.as_ref().map_or_else(String::new, |indent| format!("\n{}", indent.repeat(depth)))
        };
        out.push(brackets[0]);
        for (index, (key, item)) in items.into_iter().enumerate() {
            if out.len() > MAX_JSON_BYTES {
                return;
            }
            out.extend([if index > 0 { &self.separators[0] } else { "" }, &new_line(depth + 1)]);
            if let Some(key) = key {
                self.write_string(key, out);
                *out += &self.separators[1];
            }
            self.write(item, depth + 1, out);
        }
        *out += &new_line(depth);
        out.push(brackets[1]);
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for character in Value::from(text).to_string().chars() {
            match self.ascii_only && character > '~' {
                true => character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}")),
                false => out.push(character),
            }
        }
    }
}

/// What a dict's `keys`, `values` or `items` gives.
#[derive(Debug)]
pub(super) struct DictView {
    pub method: String,
    pub items: minijinja::Value,
}

impl Object for DictView {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.items.as_object().map_or(Enumerator::Empty, |items| items.enumerate())
    }
}

/// `str(value)`.
pub(super) fn to_text(value: &minijinja::Value) -> String {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => value.to_string(),
        _ => repr(value),
    }
}

/// `repr(value)`, which is also how a list or a dict writes what it holds.
pub(super) fn repr(value: &minijinja::Value) -> String {
    let mut text = String::new();
    write_repr(value, &mut Vec::new(), &mut text);
    text
}

/// `outer` has the containers that are being written. A namespace can hold itself, which Python writes as `...`.
fn write_repr(value: &minijinja::Value, outer: &mut Vec<minijinja::Value>, out: &mut String) {
    if let Some(text) = value.as_str() {
        return write_quoted(text, out);
    }
    let view = value.downcast_object_ref::<DictView>().map(|view| format!("dict_{}([", view.method));
    let (opening, closing) = match (value.kind(), &view) {
        (_, Some(opening)) => (opening.as_str(), "])"),
        (ValueKind::Seq, _) if value.is_tuple() => ("(", if value.len() == Some(1) { ",)" } else { ")" }),
        (ValueKind::Seq | ValueKind::Iterable, _) => ("[", "]"),
        (ValueKind::Map, _) => ("{", "}"),
        (ValueKind::Undefined, _) => return *out += "Undefined",
        (ValueKind::Number, _) if !value.is_integer() => {
            return *out += &value.clone().try_into().map_or_else(|_| value.to_string(), float);
        }
        _ => return *out += &value.to_string(),
    };
    if outer.len() == MAX_REPR_DEPTH || outer.iter().any(|outer| is_sameas(outer, value)) {
        return out.extend([opening, "...", closing]);
    }
    *out += opening;
    outer.push(value.clone());
    for (index, item) in value.try_iter().into_iter().flatten().enumerate() {
        if out.len() > MAX_REPR_BYTES {
            break;
        }
        *out += if index > 0 { ", " } else { "" };
        write_repr(&item, outer, out);
        if value.kind() == ValueKind::Map {
            *out += ": ";
            write_repr(&value.get_item(&item).unwrap_or_default(), outer, out);
        }
    }
    outer.pop();
    *out += closing;
}

fn write_quoted(text: &str, out: &mut String) {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for character in text.chars() {
        let code = u32::from(character);
        _ = match character {
            '\\' | '\n' | '\r' | '\t' => write!(out, "{}", character.escape_default()),
            _ if character == quote => write!(out, "\\{quote}"),
            _ if is_printable(character) => write!(out, "{character}"),
            ..='\u{ff}' => write!(out, "\\x{code:02x}"),
            '\u{100}'..='\u{ffff}' => write!(out, "\\u{code:04x}"),
            _ => write!(out, "\\U{code:08x}"),
        };
    }
    out.push(quote);
}

/// Rust escapes the same characters as Python does, except for combining marks at the start of a string.
fn is_printable(character: char) -> bool {
    matches!(character, ' '..='~') || String::from_iter([' ', character]).escape_debug().count() == 2
}

pub(super) fn is_iterable(value: &minijinja::Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// Whatever has a length and can be indexed.
pub(super) fn is_sequence(value: &minijinja::Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
}

/// Rust turns to an exponent where Python does, but writes it without a sign and a second digit.
fn float(value: f64) -> String {
    let text = format!("{value:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
