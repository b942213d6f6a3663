//! Gathers a chat from the blocks or items in which Responses, Messages and Converse list it.
//!
//! The messages come out as the chat route gives them, so a model gets the same prompt whichever API asks.

use serde_json::{Value, json};
use tailrace_core::{Image, ImageSource, Message, NextTurn};

const ASSISTANT: &str = "assistant";
/// Claude Code opens its system prompt with this and a hash that changes, so no prompt would have a cached prefix.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub(crate) enum Content {
    Text(String),
    Image(ImageSource),
}

#[derive(Default)]
pub(crate) struct Transcript {
    messages: Vec<Message>,
    /// The last message may get more content.
    is_open: bool,
}

impl Transcript {
    /// Neighbouring parts of the assistant's make one turn, whether or not this is called between them.
    pub fn end_message(&mut self) {
        self.is_open = false;
    }

    fn open(&mut self, role: &str) -> &mut Message {
        let goes_on = self.messages.last().is_some_and(|last| last.role == role && (self.is_open || role == ASSISTANT));
        if !goes_on {
            self.messages.push(Message::new(role, ""));
        }
        self.is_open = true;
        self.messages.last_mut().expect("one was there or has been added")
    }

    pub fn add(&mut self, role: &str, content: Content) {
        match content {
            Content::Text(text) if role == "system" && text.starts_with(BILLING_HEADER) => {
                let rest = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
                if !rest.is_empty() {
                    append(self.open(role), Content::Text(rest.to_owned()));
                }
            }
            content => append(self.open(role), content),
        }
    }

    pub fn add_reasoning(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        match self.open(ASSISTANT).extra.get_mut("reasoning") {
            Some(Value::String(earlier)) => earlier.extend(["\n", text]),
            _ => _ = self.open(ASSISTANT).extra.insert("reasoning".to_owned(), text.into()),
        }
    }

    pub fn add_call(&mut self, id: &str, name: &str, arguments: Value) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        if let Value::Array(calls) = self.open(ASSISTANT).extra.entry("tool_calls").or_insert(json!([])) {
            calls.push(call);
        }
    }

    pub fn add_result(&mut self, call_id: &str, contents: Vec<Content>, is_error: bool) {
        let mut message = Message::new("tool", "");
        message.extra.insert("tool_call_id".to_owned(), call_id.into());
        contents.into_iter().for_each(|content| append(&mut message, content));
        // No template has a place for the flag, so the text must say it.
        if is_error && !message.content.to_lowercase().contains("error") {
            append(&mut message, Content::Text("(The tool reported an error.)".to_owned()));
        }
        self.messages.push(message);
        self.is_open = false;
    }

    /// In Messages and Converse, a chat that ends with the assistant's text asks for that text to be continued.
    pub fn next_turn(&self) -> NextTurn {
        let is_prefill = |last: &Message| last.role == ASSISTANT && !last.extra.contains_key("tool_calls");
        if self.messages.last().is_some_and(is_prefill) { NextTurn::Continued } else { NextTurn::Assistant }
    }

    pub fn into_messages(self) -> Vec<Message> {
        self.messages
    }
}

/// What stands between a text and an image is for the chat template to say.
fn append(message: &mut Message, content: Content) {
    let end = message.content.len();
    match content {
        Content::Image(source) => message.images.push(Image::new(end, source)),
        Content::Text(text) => {
            let follows_text = end > 0 && message.images.last().is_none_or(|image| image.offset < end);
            message.content.extend([if follows_text { "\n" } else { "" }, &text]);
        }
    }
}
