//! The grammar of tool calls, as the model's own template would write them.

use std::fmt::Write;

use serde_json::Value;
use tailrace_core::ChatOptions;

use super::lark::{self, ANY_TEXT, literal};
use crate::reply::CallForm;
use crate::text::Text;

/// Bounded, since a small model may write nothing but white space where it can.
const SPACE: &str = r"/[ \n]{0,8}/";

pub(super) struct CallGrammar<'a> {
    pub form: CallForm,
    pub text: &'a Text,
    /// Each tool's name, and the schema of its arguments.
    pub tools: Vec<(&'a str, Value)>,
    pub allows_several: bool,
}

impl CallGrammar<'_> {
    /// An answer that is nothing but calls.
    pub fn calls(&self) -> String {
        let open = if self.form == CallForm::Llama { String::new() } else { self.markers()[0].clone() };
        format!("start: {open} calls\n{}", self.rules(false))
    }

    /// Free text, which calls may follow. No way to begin a call that the reply's parser knows is left free.
    pub fn text_or_calls(&self, chat: &ChatOptions) -> String {
        let marker = self.form.markers()[0];
        let plain = lark::text_without(marker);
        let rules = self.rules(true);
        if self.form != CallForm::Llama {
            let preface = lark::text_through("preface", self.text, marker);
            return format!("start: PLAIN | preface calls\nPLAIN: {plain}\n{preface}{rules}");
        }
        // Llama's call needs no marker: it is an object at the start of the answer that names a tool.
        let names = Vec::from_iter(chat.functions().map(|(name, _)| literal(&literal(name)))).join(" | ");
        let call_like = format!(r#"/\s*\{{(?s:.*)"name"\s*:\s*/ ({names}) {ANY_TEXT}"#);
        let open = &self.markers()[0];
        format!("start: PLAIN | calls | PLAIN {open} calls\nPLAIN: {plain} & ~({call_like})\n{rules}")
    }

    fn markers(&self) -> [String; 2] {
        self.form.markers().map(|marker| lark::marker(self.text, marker))
    }

    /// Defines `calls`: all that follows the first marker. A model that `is_free` not to call may space it as it likes.
    fn rules(&self, is_free: bool) -> String {
        let [open, close] = self.markers();
        let more = |rule: &str| if self.allows_several { format!("({rule})*") } else { String::new() };
        let gap = if is_free { SPACE } else { r#""\n""# };
        let calls = match self.form {
            CallForm::Hermes => format!("call {}\ncall: {gap} body {gap} {close}", more(&format!("{gap} {open} call"))),
            CallForm::Llama => "body".to_owned(),
            CallForm::MistralList => format!(r#"" "? "[" body {} "]""#, more(r#"", " body"#)),
            CallForm::MistralNamed => format!("body {}", more(&format!("{open} body"))),
        };
        let mut rules = String::new();
        let mut bodies = Vec::new();
        for (index, (name, schema)) in self.tools.iter().enumerate() {
            _ = writeln!(rules, "arguments{index}: %json {schema}");
            if self.form == CallForm::MistralNamed {
                let marker = lark::marker(self.text, CallForm::ARGUMENTS);
                bodies.push(format!("{} {marker} arguments{index}", literal(name)));
            } else {
                _ = writeln!(rules, "HEAD{index}: {}", self.head(name, is_free));
                bodies.push(format!(r#"HEAD{index} arguments{index} "}}""#));
            }
        }
        format!("calls: {calls}\nbody: {}\n{rules}", bodies.join(" | "))
    }

    /// A call's object, up to its arguments.
    fn head(&self, name: &str, is_free: bool) -> String {
        if !(is_free && self.form == CallForm::Llama) {
            return literal(&self.form.object_head(name));
        }
        // Until its name, Llama's call is free text, so each way in which it writes that much must lead on.
        let kind = r#"/("type": ?"function",\s{0,8})?/"#;
        let arguments = r#"/,\s{0,8}"(parameters|arguments)": ?/"#;
        format!(r#"{SPACE} "{{" {SPACE} {kind} /"name": ?/ {} {arguments}"#, literal(&literal(name)))
    }
}
