//! A chat template, and what it shows of how its model reasons and calls tools.

mod calls;
mod discovery;
mod history;
mod probe;
#[cfg(test)]
mod survey;
#[cfg(test)]
mod tests;
mod tools;
mod turn;
mod words;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use tailrace_core::{ChatOptions, Error, Message, NextTurn};

use self::discovery::Findings;
use self::history::Chat;
use super::template::ChatTemplate;
use crate::syntax::{Layout, Reasoning, Signatures, Syntax, Vocabulary};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// The variables with which templates switch reasoning on and off: Qwen's, then DeepSeek's and Granite's.
const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

pub(super) struct ChatFormat {
    template: ChatTemplate,
    source: String,
    findings: Findings,
}

/// What a model can do in a chat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChatFeatures {
    pub tools: ToolSupport,
    pub reasons: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolSupport {
    /// Its template shows tools.
    Native,
    /// A system prompt and a grammar teach it.
    Taught,
    /// Its calls cannot be read back.
    Unsupported,
}

impl ChatFormat {
    /// `is_token` says whether the vocabulary has a token of that spelling.
    pub fn new(
        source: String,
        special_tokens: BTreeMap<String, String>,
        vocabulary: &Vocabulary,
        is_token: impl Fn(&str) -> bool,
    ) -> Result<Self, Error> {
        let template = ChatTemplate::new(source.clone(), special_tokens)?;
        let findings = discovery::discover(&template, &source, vocabulary, &is_token);
        Ok(Self { template, source, findings })
    }

    pub fn syntax(&self) -> &Syntax {
        &self.findings.syntax
    }

    pub fn features(&self) -> ChatFeatures {
        let tools = match (&self.syntax().calls, self.findings.shows_tools) {
            (None, _) => ToolSupport::Unsupported,
            (Some(_), true) => ToolSupport::Native,
            (Some(_), false) => ToolSupport::Taught,
        };
        ChatFeatures { tools, reasons: self.syntax().reasoning.is_some() }
    }

    /// The prompt, and what its answer may have.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<(String, Layout), Error> {
        let mut chat = Chat { messages: messages.to_vec(), options: options.clone() };
        self.settle_roles(&mut chat.messages)?;
        let may_think = self.settle_thinking(&mut chat.options);
        let has_documents = options.variables.get("documents").is_some_and(|documents| documents != &json!([]));
        if has_documents && !self.source.contains("documents") {
            return Err(Error::invalid(
                "this model's chat template has no place for `documents`; put them in a message",
            ));
        }
        let mut prompt = self.render_fitted(chat)?;
        self.check_tools(options)?;
        let continued = messages.last().filter(|_| options.next_turn == NextTurn::Continued);
        let layout = Layout {
            syntax: Arc::clone(&self.findings.syntax),
            reasoning: self.settle_reasoning(&mut prompt, continued, may_think),
            tools: (!options.callable().is_empty()).then(|| Arc::new(Signatures::of(options))),
            is_taught: !self.findings.shows_tools,
        };
        Ok((prompt, layout))
    }

    pub fn keep_order(&self, messages: &mut Vec<Message>, options: &ChatOptions) {
        let mut chat = Chat { messages: messages.clone(), options: options.clone() };
        if self.settle_roles(&mut chat.messages).is_ok()
            && let Some(repaired) = history::in_order(&self.template, chat)
        {
            *messages = repaired.messages;
        }
    }

    /// Refuses tools whose calls would come back as text.
    fn check_tools(&self, options: &ChatOptions) -> Result<(), Error> {
        for tool in options.callable() {
            let Some(syntax) = &self.findings.syntax.calls else {
                return Err(Error::invalid(
                    "this model's chat template writes tool calls in a syntax that cannot be read back; \
                    leave out `tools`, or give --chat-template",
                ));
            };
            if !syntax.can_name(tool.name) {
                let name = String::from_iter(tool.name.chars().take(60));
                return Err(Error::invalid(format!(
                    "this model cannot write the tool name `{name}`; use up to 64 letters, digits, `_` and `-`"
                )));
            }
        }
        Ok(())
    }

    /// Whether the answer to `prompt` begins with reasoning. Reasoning that the prompt opens against the request's wish is
    /// closed in it.
    fn settle_reasoning(&self, prompt: &mut String, continued: Option<&Message>, may_think: bool) -> Reasoning {
        let syntax = &self.findings.syntax;
        let Some(markers) = &syntax.reasoning else { return Reasoning::Never };
        let (opening, closing) = (markers.opening.text(), markers.closing.text());
        let is_open = |last: &Message| last.content.rfind(&opening) > last.content.rfind(&closing);
        let ends_with = |marker: &str| prompt.trim_end().ends_with(marker);
        // Where reasoning is a message of its own, it ends as the user's message does.
        let is_message = !syntax.text.openings.is_empty();
        if continued.is_some_and(is_open) || ends_with(&opening) && may_think {
            Reasoning::Begun
        } else if ends_with(&opening) {
            let gap = if is_message { "" } else { "\n\n" };
            *prompt = format!("{}{gap}{closing}{gap}", prompt.trim_end());
            Reasoning::Never
        } else if ends_with(&closing) && !is_message {
            Reasoning::Never
        } else {
            Reasoning::Maybe
        }
    }

    fn render_fitted(&self, mut chat: Chat) -> Result<String, Error> {
        let Findings { syntax, shows_tools, writes_calls, writes_results, repairs } = &self.findings;
        let uses_tools = !chat.options.tools.is_empty() || chat.messages.iter().any(history::has_calls);
        if let Some(calls) = syntax.calls.as_ref().filter(|_| uses_tools) {
            if !shows_tools {
                tools::describe(&mut chat, calls, !writes_calls);
            }
            if !writes_calls {
                tools::write_calls(&mut chat, calls);
            }
            if !writes_results {
                tools::write_results(&mut chat);
            }
        }
        repairs.iter().for_each(|repair| repair(&mut chat));
        // A template that never looks at the messages has been written so on purpose.
        let chat = if self.source.contains("messages") { history::fit(&self.template, chat)? } else { chat };
        self.template.render(&chat.messages, &chat.options)
    }

    /// Whether the template has `word` as a string, and not merely within its prose.
    fn quotes(&self, word: &str) -> bool {
        ['\'', '"'].iter().any(|quote| self.source.contains(&format!("{quote}{word}{quote}")))
    }

    fn settle_roles(&self, messages: &mut [Message]) -> Result<(), Error> {
        let knows_developer = self.quotes("developer");
        for message in messages {
            let role = message.role.as_str();
            if role == "developer" && !knows_developer {
                message.role = "system".to_owned();
            } else if !ROLES.contains(&role) && (role.is_empty() || !self.quotes(role)) {
                let role = String::from_iter(role.chars().take(60));
                let roles = ROLES.join(", ");
                return Err(Error::invalid(format!("this model's chat template has no `role` `{role}`; use {roles}")));
            }
        }
        Ok(())
    }

    /// Sets the template's own switch from `reasoning_effort` or another template's switch. Says whether the model may
    /// reason.
    fn settle_thinking(&self, options: &mut ChatOptions) -> bool {
        let variables = &mut options.variables;
        let switched = THINKING_SWITCHES.iter().find_map(|&name| variables.get(name)?.as_bool());
        let by_effort = variables.get("reasoning_effort").map(|effort| effort != "none");
        let Some(is_on) = switched.or(by_effort) else { return true };
        if let Some(&name) = THINKING_SWITCHES.iter().find(|name| self.source.contains(**name)) {
            variables.entry(name).or_insert(is_on.into());
        }
        is_on
    }
}
