//! OpenAI's Responses API, without its stored state.

mod events;
mod input;
mod tools;
mod write;

use serde::Deserialize;
use serde_json::{Value, json};
use tailrace_core::{Constraint, Error, MAX_TOP_LOGPROBS, Request};

use self::input::InputItem;
use self::tools::{Tool, ToolChoice, Toolbox};
use self::write::ResponsesWriter;
use crate::fields::{Fields, Neutral, wrong};
use crate::typed::{self, TextOrList};
use crate::{Call, Context, controls};

/// Those that it reads or that change no answer, beside what every dialect knows.
#[rustfmt::skip]
pub(crate) const FIELDS: &[&str] = &[
    "input", "instructions", "max_output_tokens", "tools", "tool_choice", "top_logprobs", "reasoning", "include",
    "client_metadata", "access_programs", "max_tool_calls", "storage_routing", "image", "background", "context_management",
    "background_options",
];
const STATEFUL: [&str; 4] = ["previous_response_id", "conversation", "prompt", "background"];
const INCLUDE_LOGPROBS: &str = "message.output_text.logprobs";

/// Its sampling controls are read as in every dialect.
#[derive(Deserialize)]
struct Body {
    input: TextOrList<InputItem>,
    instructions: Option<String>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    parallel_tool_calls: Option<bool>,
    text: Option<Text>,
    reasoning: Option<Reasoning>,
    top_logprobs: Option<usize>,
    include: Option<Vec<String>>,
    truncation: Option<Truncation>,
    stream: Option<bool>,
}

#[derive(Deserialize)]
struct Text {
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    Text,
    JsonObject,
    JsonSchema { schema: serde_json::Map<String, Value> },
}

#[derive(Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Truncation {
    Auto,
    Disabled,
}

pub(crate) fn read(value: &Value, context: Context<'_>) -> Result<Call, Error> {
    let fields = Fields::of("body", value)?;
    refuse_state(fields)?;
    fields.refuse_unsupported(&[("context_management", Neutral::Empty)])?;
    let mut body: Body = typed::parse(value)?;

    let more_tools = body.input.0.iter_mut().flat_map(InputItem::take_tools);
    let toolbox = Toolbox::new(body.tools.take().into_iter().flatten().chain(more_tools))?;
    let messages = input::messages(body.instructions.take(), std::mem::take(&mut body.input.0), &toolbox)?;
    let mut request =
        controls::read_for_agent(fields.or(fields.object("parameters")?), messages, "max_output_tokens", FIELDS)?;
    let (stream, may_drop_turns) = (body.stream == Some(true), body.truncation == Some(Truncation::Auto));
    let toolbox = toolbox.offer(body.tool_choice.take(), &mut request.chat);
    body.apply_to(&mut request)?;

    let writer = Box::new(ResponsesWriter::new(fields, toolbox, context));
    Ok(Call { may_drop_turns, ..Call::new(vec![request], stream, writer) })
}

fn refuse_state(body: Fields<'_>) -> Result<(), Error> {
    match STATEFUL.into_iter().find(|key| body.value(key).is_some_and(|value| value != false)) {
        Some(key) => Err(Error::invalid(format!(
            "`{key}` is not supported, since this server stores no responses; leave it out, and send the whole \
            conversation as `input`"
        ))),
        None => Ok(()),
    }
}

impl Body {
    fn apply_to(self, request: &mut Request) -> Result<(), Error> {
        request.chat.at_most_one_call = self.parallel_tool_calls == Some(false);
        if let Some(effort) = self.reasoning.and_then(|reasoning| reasoning.effort) {
            request.chat.variables.insert("reasoning_effort".to_owned(), effort.into());
        }
        match self.text.and_then(|text| text.format) {
            None | Some(Format::Text) => {}
            Some(Format::JsonObject) => request.constraint = Some(Constraint::JsonSchema(json!({"type": "object"}))),
            Some(Format::JsonSchema { schema }) => request.constraint = Some(Constraint::JsonSchema(schema.into())),
        }
        let is_scored = self.include.iter().flatten().any(|name| name == INCLUDE_LOGPROBS);
        request.logprobs = match self.top_logprobs {
            Some(count) if count > MAX_TOP_LOGPROBS => {
                return Err(wrong("top_logprobs", &format!("at most {MAX_TOP_LOGPROBS}"), &count.into()));
            }
            Some(count @ 1..) => Some(count),
            _ => is_scored.then_some(0),
        };
        Ok(())
    }
}
