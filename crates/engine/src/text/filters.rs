//! Jinja's filters and Python's methods that turn a value into text. MiniJinja's own would write it as Rust does.

use std::fmt;
use std::sync::Arc;

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Kwargs, Object, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value, filters};
use minijinja_contrib::pycompat::unknown_method_callback as string_method;

use super::operators::{PERCENT_FILTER, PLUS_FILTER};
use super::printf;
use super::python::{self, DictView, to_text};

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.set_formatter(|out, _, value| Ok(out.write_str(&to_text(value))?));
    environment.set_unknown_method_callback(method);
    environment.add_filter("tojson", python::to_json);
    environment.add_filter("string", as_text);
    environment.add_filter("join", join);
    environment.add_filter("replace", replace);
    environment.add_filter("trim", trim);
    environment.add_filter("format", printf::format_filter);
    environment.add_filter(PERCENT_FILTER, printf::percent);
    environment.add_filter(PLUS_FILTER, plus);
    for name in ["escape", "e"] {
        environment.add_filter(name, escape);
    }
    let of_text = [
        ("capitalize", Value::from_function(filters::capitalize)),
        ("lower", Value::from_function(filters::lower)),
        ("safe", Value::from_function(filters::safe)),
        ("title", Value::from_function(filters::title)),
        ("upper", Value::from_function(filters::upper)),
    ];
    for (name, filter) in of_text {
        environment.add_filter(name, move |state: &mut State, value: &Value| filter.call(state, &[as_text(value)]));
    }
}

/// A string is passed on without a copy.
fn as_text(value: &Value) -> Value {
    if value.kind() == ValueKind::String { value.clone() } else { to_text(value).into() }
}

fn join(state: &mut State, items: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let separator = positional.first().or(named.get("d")?).map_or(Value::from(""), as_text);
    let items = match positional.get(1).or(named.get("attribute")?) {
        Some(attribute) => {
            let by_attribute = Kwargs::from_iter([("attribute", attribute.clone())]);
            state.apply_filter("map", &[items.clone(), by_attribute.into()])?
        }
        None => items.clone(),
    };
    named.assert_all_used()?;
    let texts = Value::from_iter(items.try_iter()?.map(|item| as_text(&item)));
    string_method(state, &separator, "join", &[texts])
}

fn replace(state: &mut State, text: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (old, new, count, named): (&Value, &Value, Option<i32>, Kwargs) = from_args(&arguments)?;
    let count = count.or(named.get("count")?).unwrap_or(-1);
    named.assert_all_used()?;
    string_method(state, &as_text(text), "replace", &[as_text(old), as_text(new), count.into()])
}

fn trim(state: &mut State, text: &Value, characters: Option<&str>, named: Kwargs) -> Result<Value, Error> {
    let characters = characters.or(named.get("chars")?);
    named.assert_all_used()?;
    method(state, &as_text(text), "strip", characters.map(Value::from).as_slice())
}

fn escape(value: &Value) -> Value {
    if value.is_safe() {
        return value.clone();
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    Value::from_safe_string(entities.iter().fold(to_text(value), |text, (plain, entity)| text.replace(*plain, entity)))
}

/// A string that is marked `safe` escapes the one that it is added to, even where nothing else is escaped.
fn plus(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    match (left.as_str(), right.as_str()) {
        (Some(_), Some(_)) if left.is_safe() || right.is_safe() => {
            Ok(Value::from_safe_string(format!("{}{}", escape(left), escape(right))))
        }
        (Some(left), Some(right)) => Ok([left, right].concat().into()),
        _ => state
            .env()
            .compile_expression("left + right")?
            .eval(Value::from_pairs([("left", left.clone()), ("right", right.clone())])),
    }
}

fn method(state: &mut State, receiver: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    // Python also counts the four separator controls as white space.
    let is_space = |character: char| character.is_whitespace() || ('\x1c'..='\x1f').contains(&character);
    match (receiver.as_str(), name, arguments) {
        (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
        (Some(pattern), "format", _) => {
            let (positional, named): (&[Value], Kwargs) = from_args(arguments)?;
            let named = named.args().map(|key| Ok((key, Printed::wrap(named.peek(key)?))));
            let mut arguments = Vec::from_iter(positional.iter().cloned().map(Printed::wrap));
            arguments.push(named.collect::<Result<Kwargs, Error>>()?.into());
            format(FormatStyle::StrFormat, pattern, &arguments).map(Value::from)
        }
        (None, "keys" | "values" | "items", []) => {
            let items = string_method(state, receiver, name, arguments)?;
            Ok(Value::from_object(DictView { method: name.to_owned(), items }))
        }
        _ => string_method(state, receiver, name, arguments),
    }
}

/// A list or a dict that MiniJinja's `str.format` can look into, and writes as Python does.
#[derive(Debug)]
struct Printed(Value);

impl Printed {
    fn wrap(value: Value) -> Value {
        if value.as_object().is_some() { Value::from_object(Self(value)) } else { value }
    }
}

impl Object for Printed {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get_item(key).ok().filter(|item| !item.is_undefined()).map(Self::wrap)
    }

    fn render(self: &Arc<Self>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&to_text(&self.0))
    }
}
