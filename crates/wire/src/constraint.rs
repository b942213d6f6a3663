//! The ways in which a request asks for structured output.

use serde_json::{Value, json};
use tailrace_core::{Constraint, Error};

use crate::fields::{Fields, unsupported, wrong};

/// A schema may come as a string of JSON.
fn schema(key: &str, value: &Value) -> Result<Constraint, Error> {
    let parsed = value.as_str().map_or(Ok(value.clone()), serde_json::from_str).ok();
    parsed.filter(Value::is_object).map(Constraint::JsonSchema).ok_or_else(|| wrong(key, "a JSON schema", value))
}

fn any_object() -> Constraint {
    Constraint::JsonSchema(json!({"type": "object"}))
}

/// OpenAI's `response_format` and TGI's `grammar`, either of which may have the other's shape.
pub(crate) fn typed(body: Fields<'_>, key: &str) -> Result<Option<Constraint>, Error> {
    let format = body.object(key)?;
    let described = format.value("json_schema").or(format.value("value"));
    Ok(Some(match (format.string("type")?, described) {
        (Some("text"), _) | (None, None) => return Ok(None),
        (Some("json_object"), None) => any_object(),
        (Some("json" | "json_object"), Some(value)) => schema(key, value)?,
        (Some("json_schema"), Some(value)) => schema(&format!("{key}.schema"), &value["schema"])?,
        (Some("regex"), Some(Value::String(pattern))) => Constraint::Regex(pattern.clone()),
        _ => {
            let expected = "of the type text, json_object, json_schema or regex, with its schema or pattern";
            return Err(wrong(key, expected, body.value(key).unwrap_or(&Value::Null)));
        }
    }))
}

/// `response_format`, or vLLM's `structured_outputs`, or its older `guided_` keys.
pub(crate) fn of_openai(body: Fields<'_>) -> Result<Option<Constraint>, Error> {
    let mut found = Vec::from_iter(typed(body, "response_format")?);
    for (fields, prefix) in [(body.object("structured_outputs")?, ""), (body, "guided_")] {
        for (key, value) in fields.entries() {
            found.extend(match key.strip_prefix(prefix) {
                Some("json") => Some(schema(key, value)?),
                Some("json_object") => fields.is_set(key)?.then(any_object),
                Some("regex") => fields.string(key)?.map(|pattern| Constraint::Regex(pattern.to_owned())),
                Some("choice") => Some(Constraint::Choice(fields.strings(key)?)),
                Some("grammar" | "structural_tag" | "whitespace_pattern") => return Err(unsupported(key)),
                _ => None,
            });
        }
    }
    if found.len() > 1 {
        Err(Error::invalid("the request constrains its answer in two ways; keep one"))
    } else {
        Ok(found.pop())
    }
}
