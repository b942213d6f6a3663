//! Writes calls in a syntax, for a prompt's example and for a template that leaves earlier calls out.

use serde_json::Value;

use super::{Body, CallSyntax, Captures, Notation, Tags};

impl CallSyntax {
    /// `calls` has the name and the arguments of each call of one turn.
    pub fn write<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a Value)>) -> String {
        let mut text = String::new();
        for (index, (name, arguments)) in calls.into_iter().enumerate() {
            let captures = Captures { name: name.to_owned(), ..Captures::default() };
            let next = self.next.first().filter(|_| index > 0);
            text += &next.unwrap_or(&self.first[0]).write(&captures, index);
            text += &match &self.body {
                Body::Object(object) => {
                    let [head, tail] = [&object.heads[0], &object.tail].map(|part| part.write(&captures, index));
                    format!("{head}{}{tail}", literal(arguments, None))
                }
                Body::Json => literal(arguments, None),
                Body::Tags(tags) => members(arguments).map(|(key, value)| tagged(tags, key, value)).collect(),
                Body::Literal(notation @ Notation::Python) => {
                    let keyword = |(key, value)| format!("{key}={}", literal(value, Some(notation)));
                    format!("({})", Vec::from_iter(members(arguments).map(keyword)).join(", "))
                }
                Body::Literal(notation) => literal(arguments, Some(notation)),
            };
        }
        (text + &self.closings[0].write(&Captures::default(), 0)).trim().to_owned()
    }
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn tagged(tags: &Tags, key: &str, value: &Value) -> String {
    let label = tags.labels.get(usize::from(!value.is_string())).cloned().unwrap_or_default();
    let key = tags.key.write(&Captures { key: key.to_owned(), label, ..Captures::default() }, 0);
    let value = value.as_str().map_or_else(|| literal(value, None), str::to_owned);
    format!("{key}{padding}{value}{padding}{}", tags.closing.text(), padding = tags.padding)
}

/// A value in `notation`, or else in JSON with the spaces that Python gives it.
fn literal(value: &Value, notation: Option<&Notation>) -> String {
    let is_gemma = matches!(notation, Some(Notation::Gemma { .. }));
    let joined = |items: Vec<String>| items.join(if is_gemma { "," } else { ", " });
    match (value, notation) {
        (Value::Array(items), _) => format!("[{}]", joined(items.iter().map(|it| literal(it, notation)).collect())),
        (Value::Object(_), _) => {
            let key = |key: &str| if is_gemma { format!("{key}:") } else { format!("{}: ", Value::from(key)) };
            format!("{{{}}}", joined(members(value).map(|(name, it)| key(name) + &literal(it, notation)).collect()))
        }
        (Value::String(text), Some(Notation::Gemma { quote })) => format!("{0}{text}{0}", quote.text()),
        (Value::Bool(true), Some(Notation::Python)) => "True".to_owned(),
        (Value::Bool(false), Some(Notation::Python)) => "False".to_owned(),
        (Value::Null, Some(Notation::Python)) => "None".to_owned(),
        _ => value.to_string(),
    }
}
