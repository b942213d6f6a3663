//! A request body with a place for the prompt, for a subject that is sent JSON as it is written.

use serde_json::{Map, Value, json};

#[derive(Clone)]
pub struct Envelope {
    pub(crate) body: Value,
    /// These are JSON pointers.
    prompt_at: &'static str,
    /// For a reply in none of the dialects.
    answer_at: Option<&'static str>,
}

impl Envelope {
    pub(crate) fn body(&self, prompt: &str) -> String {
        let mut body = self.body.clone();
        body.pointer_mut(self.prompt_at).into_iter().for_each(|place| *place = prompt.into());
        body.to_string()
    }

    /// Without its credentials, which may be renewed before a benchmark is resumed.
    pub(crate) fn outline(&self) -> Value {
        let mut body = self.body.clone();
        hide_secrets("", &mut body, &mut Vec::new());
        json!([body, self.answer_at])
    }

    pub(crate) fn answer_in(&self, reply: &str) -> Option<String> {
        let pointer = self.answer_at?;
        let values =
            Vec::from_iter(serde_json::Deserializer::from_str(reply).into_iter::<Value>().map_while(Result::ok));
        values
            .iter()
            .map(|value| value.pointer(pointer)?.as_str())
            .collect::<Option<String>>()
            .filter(|_| !values.is_empty())
    }

    pub(crate) fn flat(
        mut body: Value,
        parameters: &Map<String, Value>,
        prompt_at: &'static str,
        answer_at: Option<&'static str>,
    ) -> Self {
        parameters.iter().for_each(|(key, value)| body[key] = value.clone());
        Self { body, prompt_at, answer_at }
    }

    pub(crate) fn of_messages(parameters: &Map<String, Value>) -> Self {
        Self::flat(json!({"messages": [{"role": "user", "content": ""}]}), parameters, "/messages/0/content", None)
    }

    pub(crate) fn of_converse(config: &Map<String, Value>) -> Self {
        let body = json!({"messages": [{"role": "user", "content": [{"text": ""}]}], "inferenceConfig": config});
        Self { body, prompt_at: "/messages/0/content/0/text", answer_at: None }
    }

    pub(crate) fn of_inputs(parameters: &Map<String, Value>) -> Self {
        Self { body: json!({"inputs": "", "parameters": parameters}), prompt_at: "/inputs", answer_at: None }
    }

    /// The prompt is the whole body, as a JSON string.
    pub(crate) fn bare() -> Self {
        Self { body: "".into(), prompt_at: "", answer_at: None }
    }
}

/// `key` is the one that has `value`.
pub(crate) fn hide_secrets(key: &str, value: &mut Value, secrets: &mut Vec<String>) {
    let name = key.to_lowercase();
    let is_secret = ["key", "secret", "password", "authorization", "token"].iter().any(|end| name.ends_with(end))
        && !["stop", "start", "eos", "bos", "pad"].iter().any(|word| name.starts_with(word));
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(key, value)| hide_secrets(key, value, secrets)),
        Value::Array(items) => items.iter_mut().for_each(|item| hide_secrets(key, item, secrets)),
        Value::String(text) if is_secret => secrets.push(std::mem::replace(text, "(hidden)".to_owned())),
        _ => {}
    }
}
