//! A chat template, and what it shows of how its model reasons and calls tools.

mod history;
mod sample;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde_json::json;
use tailrace_core::{ChatOptions, Error, Message, NextTurn};

use self::history::Chat;
use super::template::ChatTemplate;
use crate::reply::{CallForm, Layout, Reasoning, ThinkMarkers};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// The variables with which templates switch reasoning on and off: Qwen's, then DeepSeek's and Granite's.
const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

pub(super) struct ChatFormat {
    template: ChatTemplate,
    source: String,
    think_markers: Option<ThinkMarkers>,
    call_form: Option<CallForm>,
    /// The template fails on a call whose arguments are an object.
    takes_arguments_as_text: bool,
}

impl ChatFormat {
    /// `is_token` says whether the vocabulary has a token of that spelling.
    pub fn new(
        source: String,
        special_tokens: BTreeMap<String, String>,
        is_token: impl Fn(&str) -> bool,
    ) -> Result<Self, Error> {
        let in_source = ThinkMarkers::ALL
            .into_iter()
            .find(|markers| source.contains(markers.open) || source.contains(markers.close));
        let think_markers = in_source.or_else(|| ThinkMarkers::ALL.into_iter().find(|markers| is_token(markers.close)));
        let template = ChatTemplate::new(source.clone(), special_tokens)?;
        let with_object = sample::render(&template, |_| ());
        let with_text = sample::render(&template, history::arguments_as_text);
        let takes_arguments_as_text = with_object.is_none() && with_text.is_some();
        let written = with_object.or(with_text).unwrap_or_default();
        let call_form = CallForm::suggested_by(&source).filter(|&form| sample::reads_back(form, &written));
        Ok(Self { template, source, think_markers, call_form, takes_arguments_as_text })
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

        let continued = messages.last().filter(|_| options.next_turn == NextTurn::Continued);
        let reasoning = match self.think_markers {
            None => Reasoning::Never,
            Some(markers @ ThinkMarkers { open, close }) => {
                let is_open = |last: &Message| last.content.rfind(open) > last.content.rfind(close);
                let ends_with = |marker| prompt.trim_end().ends_with(marker);
                if continued.is_some_and(is_open) || ends_with(open) && may_think {
                    Reasoning::Begun(markers)
                } else if ends_with(open) {
                    // This template has no switch, so the reasoning that it opens is closed at once.
                    prompt = format!("{}\n\n{close}\n\n", prompt.trim_end());
                    Reasoning::Never
                } else if ends_with(close) {
                    Reasoning::Never
                } else {
                    Reasoning::Maybe(markers)
                }
            }
        };
        Ok((prompt, Layout { reasoning, call_form: self.call_form.filter(|_| !options.callable().is_empty()) }))
    }

    pub fn can_call(&self) -> bool {
        self.call_form.is_some()
    }

    fn render_fitted(&self, mut chat: Chat) -> Result<String, Error> {
        if self.takes_arguments_as_text {
            history::arguments_as_text(&mut chat);
        }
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
