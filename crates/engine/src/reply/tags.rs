//! Turns arguments that stand between tags into JSON. A string is given up while it is still being written.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::json::escape;
use super::literal::LiteralReader;
use super::pending::{Pending, Scan};
use crate::syntax::{Marker, Tags, Types};

#[derive(Default)]
pub(super) struct TagReader {
    has_arguments: bool,
    /// `None` between two arguments.
    value: Option<ValueReader>,
}

struct ValueReader {
    /// The types that the value may have. Unless that is only a string, the value is held until it ends.
    types: Types,
    held: String,
    /// The markers that end the value. They are known once it has begun.
    closings: Vec<Marker>,
    /// Whether the padding before the value has been passed.
    is_past_padding: bool,
}

impl TagReader {
    /// Moves the arguments from `pending` to `out`. Says whether they have ended. `types_of` looks a key up in the schema.
    pub fn read(
        &mut self,
        tags: &Tags,
        types_of: impl Fn(&str) -> Types,
        pending: &mut Pending,
        out: &mut String,
    ) -> bool {
        loop {
            if let Some(value) = &mut self.value {
                if value.read(tags, pending, out).is_none() {
                    return false;
                }
                self.value = None;
            }
            while pending.symbols.pop_front_if(|symbol| symbol.is_space()).is_some() {}
            let found = match pending.scan([(&tags.key, ())]) {
                Scan::Found(found) => found,
                // A call that was cut off is left as unfinished JSON, so that it does not pass for a whole one.
                Scan::Undecided => return false,
                Scan::Absent => {
                    out.push_str(if self.has_arguments { "}" } else { "{}" });
                    return true;
                }
            };
            pending.skip(found.len);
            let types = match tags.labels.first() {
                Some(string) if *string == found.captures.label => Types::STRING,
                Some(_) => Types::NOT_STRING,
                None => types_of(&found.captures.key),
            };
            let lead = if std::mem::replace(&mut self.has_arguments, true) { ", " } else { "{" };
            let quote = if types == Types::STRING { "\"" } else { "" };
            out.push_str(&format!("{lead}{}: {quote}", Value::from(found.captures.key)));
            self.value = Some(ValueReader { types, held: String::new(), closings: Vec::new(), is_past_padding: false });
        }
    }
}

impl ValueReader {
    /// `None` until the value has ended.
    fn read(&mut self, tags: &Tags, pending: &mut Pending, out: &mut String) -> Option<()> {
        if !self.is_past_padding {
            pending.skip_marker(&Marker::default().after(&tags.padding))?;
            self.is_past_padding = true;
        }
        if self.closings.is_empty() {
            self.closings = match &tags.verbatim {
                Some([opening, closing]) if pending.skip_marker(opening)? => vec![closing.clone()],
                _ => vec![tags.closing.clone().after(&tags.padding), tags.closing.clone()],
            };
        }
        let is_over = loop {
            match pending.scan(self.closings.iter().map(|closing| (closing, ()))) {
                Scan::Absent => pending.take(1).for_each(|symbol| symbol.spell(&mut self.held)),
                Scan::Undecided => break false,
                Scan::Found(found) => {
                    pending.skip(found.len);
                    break true;
                }
            }
        };
        if self.types == Types::STRING {
            escape(&std::mem::take(&mut self.held), out);
            out.extend(is_over.then_some('"'));
        } else if is_over {
            out.push_str(&to_json(&self.held, self.types));
        }
        is_over.then_some(())
    }
}

/// A bare value as JSON. It is a string unless it reads as another of its `types`.
fn to_json(text: &str, types: Types) -> String {
    let is_json = |text: &String| serde_json::from_str::<IgnoredAny>(text).is_ok();
    // Many templates write values as Python prints them. Without a schema, `None` or `[a]` is more likely a string.
    let python = || LiteralReader::convert(text).filter(|json| is_json(json) && !types.is_empty());
    let json = Some(text.trim().to_owned()).filter(is_json).or_else(python);
    let fits = |json: &String| match Types::of_json(json) {
        Types::STRING => !types.is_empty() && !types.contains(Types::STRING),
        other => types.contains(other) || !types.contains(Types::STRING),
    };
    json.filter(fits).unwrap_or_else(|| Value::from(text).to_string())
}
