//! Tells a request's dialect from its route and its body.

use serde_json::Value;
use tailrace_core::Error;

use crate::fields::{Fields, body_text, broken_json, malformed};
use crate::tokens::Wrapping;
use crate::{Call, Context, Dialect, jumpstart, known, labels, lmi, openai, ray, text, tgi};

const SHAPES: [&str; 5] = ["inputs", "messages", "prompt", "text_inputs", "instances"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// Any body will do.
    Invocations,
    Chat,
    Completions,
    Generate,
    GenerateStream,
}

/// A request's body, parsed far enough to choose a model for it.
pub struct Body {
    route: Route,
    /// Plain text is a string.
    value: Value,
}

impl Body {
    pub fn parse(route: Route, content_type: Option<&str>, bytes: &[u8]) -> Result<Self, Error> {
        let text = body_text(bytes)?;
        let media_type = content_type.unwrap_or_default().split(';').next().unwrap_or_default().trim();
        let is_labelled_text =
            ["text/plain", "application/x-text"].iter().any(|known| known.eq_ignore_ascii_case(media_type));
        let value = match serde_json::from_str(text) {
            parsed if route != Route::Invocations => parsed.map_err(broken_json)?,
            Ok(prompt @ Value::String(_)) => prompt,
            Ok(value @ (Value::Object(_) | Value::Array(_))) if !is_labelled_text => value,
            // Broken JSON must not become a prompt.
            Err(error) if !is_labelled_text && is_meant_as_json(text) => return Err(broken_json(error)),
            _ => text.into(),
        };
        Ok(Self { route, value })
    }

    /// The model that it names. AWS's examples send an empty name, which names none.
    pub fn model(&self) -> Option<&str> {
        self.value["model"].as_str().filter(|name| !name.is_empty())
    }

    /// The names of its settings that mean nothing to any server that Tailrace stands in for.
    pub fn unknown_fields(&self) -> impl Iterator<Item = &str> {
        let rows = self.value.as_array().map_or(std::slice::from_ref(&self.value), Vec::as_slice);
        let places = rows.iter().flat_map(|row| [row, &row["parameters"], &row["instances"][0]]);
        let configuration = keys(&self.value["instances"][0]["configuration"]);
        let respelled = configuration.filter(|key| !known::is_known(&text::snake_case(key)));
        places.flat_map(keys).filter(|key| !known::is_known(key)).chain(respelled)
    }

    /// The `inputs` of TGI's `/tokenize`.
    pub fn inputs(&self) -> Result<&str, Error> {
        tgi::inputs(Fields::of("body", &self.value)?)
    }

    /// An error comes with the dialect to report it in.
    pub fn read(&self, mut context: Context<'_>) -> Result<Call, (Dialect, Error)> {
        context.always_stream |= self.route == Route::GenerateStream;
        let (value, fields) = (&self.value, || Fields::of("body", &self.value));
        let (dialect, call) = match self.route {
            Route::Invocations => invocation(value, context),
            Route::Chat => (Dialect::OpenAi, fields().and_then(|body| openai::chat(body, context))),
            Route::Completions => (Dialect::OpenAi, fields().and_then(|body| openai::completion(body, context))),
            Route::Generate | Route::GenerateStream => {
                (Dialect::Tgi, fields().and_then(|body| tgi::read(body, Wrapping::Bare, context)))
            }
        };
        call.map_err(|error| (dialect, error))
    }
}

/// Those of an object that are not null.
fn keys(value: &Value) -> impl Iterator<Item = &str> {
    let entries = value.as_object().into_iter().flatten();
    entries.filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str())
}

fn invocation(value: &Value, context: Context<'_>) -> (Dialect, Result<Call, Error>) {
    let profile = context.profile.dialect;
    let refuse = |message: String| (profile, Err(malformed(message)));
    let shapes = || format!("`{}`", SHAPES.join("`, `"));
    let body = match (Fields::of("body", value), value) {
        (Ok(body), _) => body,
        _ if context.classifies => return (Dialect::Labels, labels::read(value)),
        (_, Value::String(prompt)) => return (Dialect::Text, Ok(text::read(prompt, context))),
        (_, Value::Array(rows)) if rows.first().is_some_and(|row| row.get("text").is_some()) => {
            return (Dialect::Text, ray::read(rows));
        }
        _ => {
            return refuse(format!(
                "the body must be plain text, a list of objects with `text`, or an object with one of {}",
                shapes()
            ));
        }
    };
    let inputs = &value["inputs"];
    match Vec::from_iter(SHAPES.into_iter().filter(|key| body.value(key).is_some()))[..] {
        ["messages"] => (Dialect::OpenAi, openai::chat(body, context)),
        ["prompt"] => (Dialect::OpenAi, openai::completion(body, context)),
        ["text_inputs"] => (Dialect::JumpStart, jumpstart::read_text_inputs(body)),
        ["instances"] => (Dialect::Text, text::read_instance(body, context)),
        ["inputs"] if context.classifies => (Dialect::Labels, labels::read(value)),
        [] if context.classifies && body.value("text").is_some() => (Dialect::Labels, labels::read(value)),
        ["inputs"] => match profile {
            _ if inputs[0].is_array() => (Dialect::JumpStart, jumpstart::read_dialogs(body)),
            Dialect::JumpStart => (profile, jumpstart::read(body)),
            _ if inputs.is_array() || profile == Dialect::LmiOutputs => {
                (Dialect::LmiOutputs, lmi::read_batch(body, context))
            }
            Dialect::Lmi => (profile, lmi::read(body, context)),
            _ => (Dialect::Tgi, tgi::read(body, Wrapping::InArray, context)),
        },
        [] => refuse(format!("the body must be plain text, or a JSON object with one of {}", shapes())),
        ref several => refuse(format!("the body has `{}`; send only one of them", several.join("` and `"))),
    }
}

/// `[INST] hi` is a prompt; `[{"text": ` is not.
fn is_meant_as_json(body: &str) -> bool {
    let body = body.trim_start();
    body.starts_with('{') || body.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', '[', '"']))
}
