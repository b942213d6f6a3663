//! Does for tools what a template leaves undone: shows them to the model, and writes earlier calls and their results.

use std::collections::HashMap;

use serde_json::{Value, json};
use tailrace_core::Message;

use super::history::{Chat, append, is_system};
use crate::syntax::CallSyntax;

/// Moves the chat's tools into its system prompt, with the form of a call. A model that `is_untrained` in calling gets a
/// worked example too.
pub(super) fn describe(chat: &mut Chat, syntax: &CallSyntax, is_untrained: bool) {
    let has_callable = !chat.options.callable().is_empty();
    let tools = std::mem::take(&mut chat.options.tools);
    if !has_callable {
        return;
    }
    let function = |tool: &Value| {
        let fields = ["name", "description", "parameters"].map(|key| (key, &tool["function"][key]));
        Value::from_iter(fields.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, it.clone())))
    };
    let listing = Vec::from_iter(tools.iter().map(|tool| function(tool).to_string())).join("\n");
    let form = syntax.write([("function_name", &json!({"argument_name": "value"}))]);
    let mut prompt = format!(
        "You can call these functions, each described in JSON with the schema of its arguments:\n\
        <tools>\n{listing}\n</tools>\n\n\
        To call a function, write:\n{form}\n\n\
        You will then be sent its result. Never repeat a call. Once you have what you need, answer the user in plain text."
    );
    if is_untrained {
        prompt += " The first exchange is only an example.";
        let start = chat.messages.iter().take_while(|message| is_system(message)).count();
        chat.messages.splice(start..start, worked_example());
    }
    match chat.messages.first_mut().filter(|first| is_system(first)) {
        Some(system) => append(&mut system.content, &prompt),
        None => chat.messages.insert(0, Message::new("system", format!("You are a helpful assistant. {prompt}"))),
    }
}

/// Small models follow turns where they do not follow instructions. Without these, SmolLM2 repeats its calls for ever, and
/// with an example of just one call it makes up the result of a second.
fn worked_example() -> [Message; 6] {
    let call = |name: &str, arguments: Value| {
        let mut message = Message::new("assistant", "");
        message.extra.insert("tool_calls".to_owned(), json!([{"function": {"name": name, "arguments": arguments}}]));
        message
    };
    [
        Message::new("user", "Who wrote the book Example, and when was that author born?"),
        call("find_author", json!({"book": "Example"})),
        Message::new("tool", r#"{"author": "Jo Doe"}"#),
        call("find_birth_year", json!({"person": "Jo Doe"})),
        Message::new("tool", r#"{"year": 1950}"#),
        Message::new("assistant", "Jo Doe wrote Example, and was born in 1950."),
    ]
}

/// Makes each earlier call a part of its message's text. No ids are shown, so results are put in the order of their calls.
pub(super) fn write_calls(chat: &mut Chat, syntax: &CallSyntax) {
    for turn in chat.messages.chunk_by_mut(|_, next| next.role == "tool") {
        let [message, results @ ..] = turn else { continue };
        let Some(Value::Array(calls)) = message.extra.shift_remove("tool_calls") else { continue };
        let places = HashMap::<_, _>::from_iter(calls.iter().map(|call| call["id"].as_str()).zip(0..));
        results.sort_by_key(|result| places.get(&result.extra.get("tool_call_id").and_then(Value::as_str)).copied());
        let functions = calls.iter().map(|call| &call["function"]);
        let calls = Vec::from_iter(functions.filter_map(|it| Some((it["name"].as_str()?, &it["arguments"]))));
        if !calls.is_empty() {
            append(&mut message.content, &syntax.write(calls));
        }
    }
}

/// Gives each run of results as one message of the user's, for a model that knows no `tool` role.
pub(super) fn write_results(chat: &mut Chat) {
    let mut follows_result = false;
    for message in std::mem::take(&mut chat.messages) {
        let is_result = message.role == "tool";
        let text = || format!("<tool_response>\n{}\n</tool_response>", message.content);
        match chat.messages.last_mut() {
            Some(last) if is_result && follows_result => append(&mut last.content, &text()),
            _ if is_result => chat.messages.push(Message::new("user", text())),
            _ => chat.messages.push(message),
        }
        follows_result = is_result;
    }
}
