//! The ways in which models write a tool call.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CallForm {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Qwen does too.
    Hermes,
    /// `{"name": ..., "parameters": ...}` as the whole answer, or after `<|python_tag|>`.
    Llama,
    /// `[TOOL_CALLS][{"name": ..., "arguments": ...}]`.
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{...}`.
    MistralNamed,
}

impl CallForm {
    pub const ARGUMENTS: &str = "[ARGS]";

    /// The form whose markers a template's source has.
    pub fn suggested_by(source: &str) -> Option<Self> {
        let signs = [
            (Self::ARGUMENTS, Self::MistralNamed),
            ("[TOOL_CALLS]", Self::MistralList),
            ("<tool_call>", Self::Hermes),
            ("ipython", Self::Llama),
        ];
        // These put XML, not JSON, between the same markers.
        let is_other = ["<function=", "<arg_key>"].iter().any(|sign| source.contains(sign));
        signs.into_iter().find(|(sign, _)| source.contains(sign) && !is_other).map(|(_, form)| form)
    }

    /// What opens a call, and what closes it.
    pub fn markers(self) -> [&'static str; 2] {
        match self {
            Self::Hermes => ["<tool_call>", "</tool_call>"],
            Self::Llama => ["<|python_tag|>", "<|eom_id|>"],
            Self::MistralList | Self::MistralNamed => ["[TOOL_CALLS]", "[/TOOL_CALLS]"],
        }
    }

    /// A call's object up to its arguments, as a grammar has the model write it.
    pub fn object_head(self, name: &str) -> String {
        let key = if self == Self::Llama { "parameters" } else { "arguments" };
        format!("{{\"name\": {}, \"{key}\": ", Value::from(name))
    }
}
