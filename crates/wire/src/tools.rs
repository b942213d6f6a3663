//! Tools and calls in the one form that chat templates know: OpenAI's functions.

use serde_json::{Map, Value, json};

/// The one argument of the function that stands in for a custom tool.
pub(crate) const CUSTOM_INPUT: &str = "input";
/// Anthropic's convention for arguments that are no JSON, where an API has room only for an object.
const INVALID_JSON: &str = "INVALID_JSON";

pub(crate) fn function(name: &str, description: Option<&str>, parameters: Option<Value>, is_strict: bool) -> Value {
    let mut function = json!({"name": name});
    if let Some(description) = description {
        function["description"] = description.into();
    }
    if let Some(parameters) = parameters {
        function["parameters"] = parameters;
    }
    if is_strict {
        function["strict"] = true.into();
    }
    json!({"type": "function", "function": function})
}

/// Open models know only functions, so a custom tool, which takes free text, becomes a function of one string.
pub(crate) fn custom_function(name: &str, description: &str, pattern: Option<&str>) -> Value {
    let mut input = json!({"type": "string"});
    if let Some(pattern) = pattern {
        input["pattern"] = format!("^(?:{pattern})$").into();
    }
    let parameters = json!({
        "type": "object",
        "properties": {CUSTOM_INPUT: input},
        "required": [CUSTOM_INPUT],
        "additionalProperties": false,
    });
    function(name, Some(description), Some(parameters), true)
}

/// Arguments that were cut off inside their string are closed, so that the input so far is not lost.
pub(crate) fn custom_input(arguments: &str) -> String {
    let input = |ending: &str| {
        let parsed: Value = serde_json::from_str(&format!("{arguments}{ending}")).ok()?;
        parsed[CUSTOM_INPUT].as_str().map(str::to_owned)
    };
    ["", "}", "\"}"].into_iter().find_map(input).unwrap_or_else(|| arguments.to_owned())
}

fn object_in(arguments: &str) -> Option<Map<String, Value>> {
    if arguments.trim().is_empty() { Some(Map::new()) } else { serde_json::from_str(arguments).ok() }
}

/// A call's arguments come as a string, and templates expect the object. A call that was cut off keeps its string.
pub(crate) fn arguments_for_template(arguments: &str) -> Value {
    object_in(arguments).map_or_else(|| arguments.into(), Value::Object)
}

/// For Messages and Converse, whose calls always have an object. Anything else is wrapped, and so not lost.
pub(crate) fn arguments_as_object(arguments: &str) -> Value {
    object_in(arguments).map_or_else(|| json!({INVALID_JSON: arguments}), Value::Object)
}
