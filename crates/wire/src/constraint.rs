//! The ways in which a request asks for structured output.

use serde_json::{Value, json};
use tailrace_core::{Constraint, Error};

use crate::fields::{Fields, Neutral, wrong};

/// The kinds that vLLM takes in `structured_outputs`, and that its older releases take as `guided_KIND`.
const KINDS: [&str; 5] = ["json", "json_object", "regex", "choice", "grammar"];

pub(crate) fn read(given: Fields<'_>) -> Result<Option<Constraint>, Error> {
    let mut found = Vec::from_iter(typed(given, "response_format")?);
    // llama.cpp's `grammar` is a string, and TGI's an object.
    found.extend(match given.value("grammar") {
        Some(Value::String(_)) => of_kind("grammar", given, "grammar")?,
        _ => typed(given, "grammar")?,
    });
    found.extend(of_kind("json", given, "json_schema")?);
    for kind in KINDS {
        found.extend(of_kind(kind, given, &format!("guided_{kind}"))?);
    }
    let structured = given.object("structured_outputs")?;
    for (key, _) in structured.entries() {
        match key.as_str() {
            kind if KINDS.contains(&kind) => found.extend(of_kind(kind, structured, kind)?),
            // JSON is always written without free white space.
            "disable_any_whitespace" => {}
            _ => structured.refuse_unsupported(&[(key, Neutral::Empty)])?,
        }
    }
    // A client that does not know its server may say the same thing in several ways.
    found.dedup();
    if found.len() > 1 {
        return Err(Error::invalid("the request constrains its answer in two ways; keep one"));
    }
    Ok(found.pop())
}

fn of_kind(kind: &str, fields: Fields<'_>, key: &str) -> Result<Option<Constraint>, Error> {
    let Some(value) = fields.value(key) else { return Ok(None) };
    Ok(match kind {
        "json" => Some(schema(key, value)?),
        "json_object" => fields.is_set(key)?.then(any_object),
        "regex" => fields.string(key)?.map(|pattern| Constraint::Regex(pattern.to_owned())),
        "choice" => Some(Constraint::Choice(fields.strings(key)?)),
        // llama.cpp's clients send an empty grammar to say that they have none.
        _ => fields.string(key)?.filter(|source| !source.is_empty()).map(|it| Constraint::Grammar(it.to_owned())),
    })
}

/// A schema may come as a string of JSON.
fn schema(key: &str, value: &Value) -> Result<Constraint, Error> {
    match value.as_str().map_or(Ok(value.clone()), serde_json::from_str) {
        Ok(schema @ Value::Object(_)) => Ok(Constraint::JsonSchema(schema)),
        Ok(Value::Bool(true)) => Ok(Constraint::JsonSchema(json!({}))),
        _ => Err(wrong(key, "a JSON schema", value)),
    }
}

fn any_object() -> Constraint {
    Constraint::JsonSchema(json!({"type": "object"}))
}

/// OpenAI's `response_format` and TGI's `grammar`, either of which may have the other's shape, or llama.cpp's.
fn typed(body: Fields<'_>, key: &str) -> Result<Option<Constraint>, Error> {
    let format = body.object(key)?;
    let holder = format.spelling(&["json_schema", "value", "schema"]);
    let path = format!("{key}.{holder}");
    Ok(Some(match (format.string("type")?, format.value(holder)) {
        (Some("text"), _) => return Ok(None),
        (None, None) if format.entries().next().is_none() => return Ok(None),
        (Some("json_object"), None) => any_object(),
        (Some("json" | "json_object" | "json_schema"), Some(value)) if holder == "schema" => schema(&path, value)?,
        (Some("json_schema"), Some(value)) => wrapped_schema(&path, value)?,
        (Some("json" | "json_object"), Some(value)) if holder == "json_schema" => wrapped_schema(&path, value)?,
        (Some("json" | "json_object"), Some(value)) => schema(key, value)?,
        (Some("regex"), Some(Value::String(pattern))) => Constraint::Regex(pattern.clone()),
        _ => {
            let expected = "of the type text, json_object, json_schema or regex, with its schema or pattern";
            return Err(wrong(key, expected, body.value(key).unwrap_or(&Value::Null)));
        }
    }))
}

/// OpenAI's `{"name", "schema"}`, in which the schema is optional.
fn wrapped_schema(path: &str, wrapper: &Value) -> Result<Constraint, Error> {
    let fields = Fields::of(path, wrapper)?;
    let is_label = |key: &str| ["name", "description", "strict"].contains(&key);
    match fields.value("schema") {
        Some(value) => schema(&format!("{path}.schema"), value),
        None if fields.entries().all(|(key, _)| is_label(key)) => Ok(any_object()),
        // The caller has left out the wrapper, and its keywords must not go unheeded.
        None => schema(path, wrapper),
    }
}
