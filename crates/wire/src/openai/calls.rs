//! Writes an answer's calls in the form that its request declared the tools in.

use serde_json::{Value, json};
use tailrace_core::{Error, ToolCall};

use crate::fields::Fields;
use crate::tools::custom_input;

/// Whether the request lists `functions`, OpenAI's older form of `tools`.
pub(super) fn uses_legacy_functions(body: Fields<'_>) -> Result<bool, Error> {
    Ok(body.list("tools")?.is_empty() && !body.list("functions")?.is_empty())
}

#[derive(Default)]
pub(super) struct CallStyle {
    is_legacy: bool,
    /// The request has named the tool to call.
    is_named: bool,
    custom_tools: Vec<String>,
}

impl CallStyle {
    pub fn of(body: Fields<'_>) -> Result<Self, Error> {
        let choice = body.value(body.spelling(&["tool_choice", "function_call"]));
        let custom = body.list("tools")?.iter().filter(|tool| tool["type"] == "custom");
        Ok(Self {
            is_legacy: uses_legacy_functions(body)?,
            is_named: choice.is_some_and(|choice| choice.is_object() && choice.get("allowed_tools").is_none()),
            custom_tools: custom.filter_map(|tool| tool["custom"]["name"].as_str()).map(str::to_owned).collect(),
        })
    }

    /// Of an answer that has calls and was not cut off.
    pub fn finish_reason(&self) -> &'static str {
        match self {
            Self { is_named: true, .. } => "stop",
            Self { is_legacy: true, .. } => "function_call",
            _ => "tool_calls",
        }
    }

    fn is_custom(&self, call: &ToolCall) -> bool {
        self.custom_tools.contains(&call.name)
    }

    /// Of a stream's `parts`, those that can be written now. A custom tool's input can be read only from its whole
    /// arguments, so its call waits in `held` until another call begins or the answer `has_ended`.
    pub fn release(&self, held: &mut Vec<ToolCall>, parts: &[ToolCall], has_ended: bool) -> Vec<ToolCall> {
        let mut ready = Vec::new();
        for part in parts {
            match held.iter_mut().find(|call| call.index == part.index) {
                Some(call) => call.arguments += &part.arguments,
                None if self.is_custom(part) => held.push(part.clone()),
                // Clients expect calls to begin in order.
                None if !part.id.is_empty() => ready.extend(held.drain(..).chain([part.clone()])),
                None => ready.push(part.clone()),
            }
        }
        if has_ended {
            ready.append(held);
        }
        ready
    }

    /// Adds whole calls to a message, or parts of calls to a delta.
    pub fn write(&self, message: &mut Value, calls: &[ToolCall]) {
        match calls {
            [] => {}
            [first, ..] if self.is_legacy => {
                let arguments = String::from_iter(calls.iter().map(|part| part.arguments.as_str()));
                message["function_call"] = match first.id.is_empty() {
                    true => json!({"arguments": arguments}),
                    false => json!({"name": first.name, "arguments": arguments}),
                };
            }
            _ => message["tool_calls"] = calls.iter().map(|call| self.tool_call(call)).collect(),
        }
    }

    fn tool_call(&self, call: &ToolCall) -> Value {
        let ToolCall { index, id, name, arguments, extra, .. } = call;
        let mut written = json!({"index": index});
        if !id.is_empty() {
            written["id"] = id.as_str().into();
            written["type"] = if self.is_custom(call) { "custom" } else { "function" }.into();
        }
        if self.is_custom(call) {
            written["custom"] = json!({"name": name, "input": custom_input(arguments)});
        } else if !name.is_empty() {
            written["function"] = json!({"name": name, "arguments": arguments});
        } else if !arguments.is_empty() || extra.is_empty() {
            written["function"] = json!({"arguments": arguments});
        }
        // A remote endpoint's call of a type that we do not know is all in `extra`.
        for (key, value) in extra {
            written[key] = value.clone();
        }
        written
    }
}
