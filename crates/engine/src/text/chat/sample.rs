//! A sample call, written by a template and parsed back. Markers alone do not show what stands between them.

use serde_json::{Value, json};
use tailrace_core::{Answer, ChatOptions, Message, NextTurn, Piece, Prompt, Request, filled};

use super::history::{self, Chat};
use crate::reply::{CallForm, Layout, ReplyParser};
use crate::text::template::ChatTemplate;

const QUESTION: &str = "sample_question";
const NAME: &str = "sample_tool";
const VALUE: &str = "sample_value";

fn arguments() -> Value {
    json!({"key": VALUE})
}

fn options() -> ChatOptions {
    let tools = vec![json!({"type": "function", "function": {"name": NAME}})];
    filled!(ChatOptions { tools, next_turn: NextTurn::Unopened })
}

/// The assistant's turn with the call, once the chat has been through `respell`. `None` if the template fails on it.
pub(super) fn render(template: &ChatTemplate, respell: fn(&mut Chat)) -> Option<String> {
    let call = json!({"id": "sample001", "type": "function", "function": {"name": NAME, "arguments": arguments()}});
    let mut answer = Message::new("assistant", "");
    answer.extra.insert("tool_calls".to_owned(), json!([call]));
    let mut chat = Chat { messages: vec![Message::new("user", QUESTION), answer], options: options() };
    history::complete_tools(&mut chat);
    respell(&mut chat);
    let text = template.render(&chat.messages, &chat.options).ok()?;
    text.rsplit(QUESTION).next().map(str::to_owned)
}

/// Whether the call in `turn` is parsed back whole, with nothing of it left over as text.
pub(super) fn reads_back(form: CallForm, turn: &str) -> bool {
    // Some templates only describe the form to the model, and never write a call themselves.
    let Some(value_at) = turn.find(VALUE) else { return true };
    let start = match turn[..value_at].rfind(form.markers()[0]) {
        None if form == CallForm::Llama => turn.find('{'),
        start => start,
    };
    let mut request = Request::new(Prompt::Text(String::new()));
    request.chat = options();
    let mut parser = ReplyParser::new(Layout { call_form: Some(form), ..Layout::default() }, &request);
    let mut piece = Piece::default();
    parser.push(&turn[start.unwrap_or(turn.len())..], false, true, &mut piece);

    let has_residue = piece.text.trim_start().starts_with([']', '}']);
    let calls = filled!(Answer { pieces: vec![piece] }).tool_calls();
    let [call] = &calls[..] else { return false };
    call.name == NAME && serde_json::from_str(&call.arguments).ok() == Some(arguments()) && !has_residue
}
