//! Renders sample chats, to see what a template writes in the assistant's turn.

use serde_json::{Value, json};
use tailrace_core::{ChatOptions, Message, NextTurn};

use super::history::{self, Chat, Repair};
use crate::syntax::Vocabulary;
use crate::text::template::ChatTemplate;

/// A template that writes more than this for a sample turn is taken not to write it.
const MAX_TURN_BYTES: usize = 8 << 10;

/// Every text of a sample begins with this, and no markup does.
pub(super) const SAMPLE: &str = "sample";
const QUESTION: &str = "sample_question";
pub(super) const ANSWER: &str = "sample_answer";
pub(super) const THOUGHT: &str = "sample_thought";
pub(super) const NAMES: [&str; 2] = ["sample_tool", "sample_other"];
/// Mistral's templates take only ids of nine characters.
pub(super) const IDS: [&str; 2] = ["sample001", "sample002"];
/// In alphabetical order, since some templates sort them.
pub(super) const KEYS: [&str; 2] = ["sample_key", "sample_later_key"];
pub(super) const VALUES: [&str; 2] = ["sample_value", "sample_later_value"];

pub(super) struct Probe<'a> {
    template: &'a ChatTemplate,
    pub vocabulary: &'a Vocabulary,
    /// The sample tools, unless the template fails on them.
    pub options: ChatOptions,
    /// The whole prompt for a question.
    pub prompt: String,
    /// What the template needs done to a chat before it writes its calls.
    pub repairs: Vec<Repair>,
}

impl<'a> Probe<'a> {
    /// `None` if the template fails on the plainest chat.
    pub fn new(template: &'a ChatTemplate, vocabulary: &'a Vocabulary) -> Option<Self> {
        let properties = json!({KEYS[0]: {"type": "string", "description": "A"}});
        let parameters = json!({"type": "object", "properties": properties, "required": []});
        let function = |name| json!({"name": name, "description": "A", "parameters": parameters});
        let tools = NAMES.map(|name| json!({"type": "function", "function": function(name)})).to_vec();
        [ChatOptions { tools, ..ChatOptions::default() }, ChatOptions::default()].into_iter().find_map(|options| {
            let prompt = template.render(&[Message::new("user", QUESTION)], &options).ok()?;
            Some(Self { template, vocabulary, options, prompt, repairs: Vec::new() })
        })
    }

    pub fn shows_tools(&self) -> bool {
        self.prompt.contains(NAMES[1])
    }

    /// Whether the template shows a tool's result otherwise than the same words from the user.
    pub fn marks_results(&self) -> bool {
        let with_last = |role| self.turns(&[Message::new("assistant", ANSWER), Message::new(role, VALUES[0])]);
        let result = with_last("tool");
        result.as_ref().is_some_and(|turns| turns.contains(VALUES[0])) && result != with_last("user")
    }

    /// What follows the question in a chat of that and `messages`.
    fn after_question(&self, messages: &[Message], options: ChatOptions) -> Option<String> {
        let mut chat = Chat { messages: [&[Message::new("user", QUESTION)], messages].concat(), options };
        history::blank_reasoning(&mut chat);
        self.repairs.iter().for_each(|repair| repair(&mut chat));
        let text = self.template.render(&chat.messages, &chat.options).ok()?;
        Some(text.rsplit_once(QUESTION)?.1).filter(|turns| turns.len() <= MAX_TURN_BYTES).map(str::to_owned)
    }

    /// What follows the question in a prompt that has these `variables`.
    pub fn generation_prompt(&self, variables: impl IntoIterator<Item = (String, Value)>) -> Option<String> {
        let mut options = self.options.clone();
        options.variables.extend(variables);
        self.after_question(&[], options)
    }

    /// What follows the question in a chat that ends with `messages`.
    pub fn turns(&self, messages: &[Message]) -> Option<String> {
        let mut options = self.options.clone();
        options.next_turn = NextTurn::Unopened;
        self.after_question(messages, options)
    }

    /// What follows the question in a chat that ends with `text` and a call for each of `arguments`.
    pub fn calls(&self, text: &str, arguments: &[&Value]) -> Option<String> {
        let call = |((id, name), arguments)| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        let mut message = Message::new("assistant", text);
        message.extra.insert("tool_calls".to_owned(), IDS.iter().zip(NAMES).zip(arguments).map(call).collect());
        self.turns(&[message])
    }
}
