//! Tells a request's dialect from its body, for the routes that take them all.

use serde_json::Value;
use tailrace_core::Error;

use crate::fields::{Fields, body_text, broken_json, malformed};
use crate::{Call, Context, Dialect, labels, openai, text, tgi};

const SHAPES: [&str; 3] = ["inputs", "messages", "prompt"];

/// Reads the body of an invocation. An error comes with the dialect to report it in.
pub fn read_invocation(
    content_type: Option<&str>,
    body: &[u8],
    context: Context<'_>,
) -> Result<Call, (Dialect, Error)> {
    let unknown = |error| (Dialect::Tgi, error);
    let body = body_text(body).map_err(unknown)?;
    let media_type = content_type.unwrap_or_default().split(';').next().unwrap_or_default().trim();
    let is_labelled_text =
        ["text/plain", "application/x-text"].iter().any(|known| known.eq_ignore_ascii_case(media_type));
    let classify =
        |inputs: &Value, parameters| labels::read(inputs, parameters).map_err(|error| (Dialect::Labels, error));
    let plain = |prompt: &str| if context.classifies { classify(&prompt.into(), None) } else { Ok(text::read(prompt)) };
    let value = match serde_json::from_str(body) {
        Ok(Value::String(prompt)) => return plain(&prompt),
        Ok(value @ (Value::Object(_) | Value::Array(_))) if !is_labelled_text => value,
        // Broken JSON must not become a prompt.
        Err(error) if !is_labelled_text && is_meant_as_json(body) => return Err(unknown(broken_json(error))),
        _ => return plain(body),
    };
    let fields = Fields::of("body", &value).ok();
    let present: Vec<_> =
        SHAPES.into_iter().filter(|key| fields.is_some_and(|fields| fields.value(key).is_some())).collect();
    match (fields, &present[..]) {
        (None, _) if context.classifies => classify(&value, None),
        (Some(fields), ["inputs"]) if context.classifies => {
            classify(&value["inputs"], Some(fields.object("parameters").map_err(unknown)?))
        }
        (Some(fields), ["inputs"]) => tgi::read(fields, context).map_err(|error| (Dialect::Tgi, error)),
        (Some(fields), ["messages"]) => openai::chat(fields, context).map_err(|error| (Dialect::OpenAi, error)),
        (Some(fields), ["prompt"]) => openai::completion(fields, context).map_err(|error| (Dialect::OpenAi, error)),
        (_, []) => Err(unknown(malformed(
            "the body must be plain text, or a JSON object with `inputs`, `messages` or `prompt`".into(),
        ))),
        _ => Err(unknown(malformed(format!("the body has `{}`; send only one of them", present.join("` and `"))))),
    }
}

/// `[INST] hi` is a prompt; `[{"text": ` is not.
fn is_meant_as_json(body: &str) -> bool {
    let body = body.trim_start();
    body.starts_with('{') || body.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', '[', '"']))
}
