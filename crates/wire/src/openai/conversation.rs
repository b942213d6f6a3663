//! A chat's tools, and what else its template is told.

use serde_json::{Value, json};
use tailrace_core::{ChatOptions, Error, NextTurn, ToolChoice};

use super::calls::uses_legacy_functions;
use crate::controls;
use crate::fields::{Fields, wrong};
use crate::tools::custom_function;

/// The fields that [`options`] honours, and `include_reasoning`, which the reply does.
#[rustfmt::skip]
pub(super) const OWN: [&str; 11] = [
    "tools", "tool_choice", "functions", "function_call", "add_generation_prompt", "continue_final_message",
    "chat_template_kwargs", "reasoning_effort", "enable_thinking", "documents", "include_reasoning",
];

pub(super) fn options(body: Fields<'_>) -> Result<ChatOptions, Error> {
    let mut chat = ChatOptions::default();
    let functions =
        body.list("functions")?.iter().map(|function| Ok(json!({"type": "function", "function": function})));
    chat.tools = body.list("tools")?.iter().map(tool).chain(functions).collect::<Result<_, _>>()?;
    let choice_key = body.spelling(&["tool_choice", "function_call"]);
    if let Some(choice) = body.value(choice_key) {
        let expected = "auto, none, required, a tool with its name, or allowed_tools with a mode and tools";
        (chat.tool_choice, chat.allowed_tools) =
            tool_choice(choice).ok_or_else(|| wrong(choice_key, expected, choice))?;
    }
    // The older form of reply has room for one call.
    chat.at_most_one_call = body.flag("parallel_tool_calls")? == Some(false) || uses_legacy_functions(body)?;

    chat.next_turn = match (body.flag("add_generation_prompt")?, body.is_set("continue_final_message")?) {
        (Some(true), true) => {
            return Err(Error::invalid("`add_generation_prompt` and `continue_final_message` cannot both be true"));
        }
        (_, true) => NextTurn::Continued,
        (Some(false), _) => NextTurn::Unopened,
        _ => NextTurn::Assistant,
    };
    chat.variables = controls::template_variables(body)?;
    Ok(chat)
}

/// The choice, and the names of the tools that it limits the model to.
fn tool_choice(choice: &Value) -> Option<(ToolChoice, Option<Vec<String>>)> {
    let name = |tool: &Value| {
        let name = [&tool["function"], &tool["custom"], tool].into_iter().find_map(|it| it["name"].as_str());
        name.map(str::to_owned)
    };
    let mode = |word: &str| match word {
        "auto" => Some(ToolChoice::Auto),
        "none" => Some(ToolChoice::None),
        // Mistral's clients say `any`.
        "required" | "any" => Some(ToolChoice::Required),
        _ => None,
    };
    match (choice.as_str(), choice.get("allowed_tools")) {
        (Some(word), _) => Some((mode(word)?, None)),
        (_, Some(allowed)) => {
            let names = allowed["tools"].as_array()?.iter().map(name).collect::<Option<_>>()?;
            Some((mode(allowed["mode"].as_str()?)?, Some(names)))
        }
        _ => Some((ToolChoice::Named(name(choice)?), None)),
    }
}

fn tool(tool: &Value) -> Result<Value, Error> {
    let Some(custom) = tool.get("custom").filter(|_| tool["type"] == "custom") else { return Ok(tool.clone()) };
    let name = custom["name"].as_str().ok_or_else(|| wrong("tools[].custom", "an object with a `name`", custom))?;
    let mut pattern = None;
    if custom["format"]["type"] == "grammar" {
        let grammar = &custom["format"]["grammar"];
        let definition = grammar["definition"].as_str().filter(|_| grammar["syntax"] == "regex");
        let expected = "of the syntax regex, with its definition, since no other can be enforced inside a call";
        pattern = Some(definition.ok_or_else(|| wrong("tools[].custom.format.grammar", expected, grammar))?);
    }
    Ok(custom_function(name, custom["description"].as_str().unwrap_or_default(), pattern))
}
