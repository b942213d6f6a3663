//! Takes a chat answer apart, as it comes, into reasoning, text and tool calls.
//!
//! The parts, joined, are the same wherever the answer was cut.

mod call;
#[cfg(test)]
mod tests;

use tailrace_core::{ChatOptions, Piece, ToolCall, filled};

use self::call::CallReader;

pub(crate) const THINK: [&str; 2] = ["<think>", "</think>"];
/// Mistral's templates take no other form of id.
const ID_CHARS: usize = 9;

/// How a model writes a call.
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

    /// A template shows the form, since it must write out the calls of earlier turns.
    pub fn of_template(source: &str) -> Option<Self> {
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
}

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reasoning {
    Never,
    /// If it opens with the marker.
    Maybe,
    /// The prompt has opened it.
    Begun,
}

enum State {
    MayThink,
    /// `is_fresh` until its first word.
    Thinking {
        is_fresh: bool,
    },
    /// Before the first text, where a bare call may begin.
    Opening {
        after_thought: bool,
    },
    Text,
    /// After a marker or a call.
    BetweenCalls {
        may_be_name: bool,
    },
    Call(CallReader),
}

pub(crate) struct Splitter {
    state: State,
    /// What cannot be told yet.
    pending: String,
    form: Option<CallForm>,
    tools: Vec<String>,
    max_calls: usize,
    num_calls: usize,
    is_marked: bool,
}

impl Splitter {
    pub fn new(reasoning: Reasoning, form: Option<CallForm>, chat: &ChatOptions) -> Self {
        Self {
            state: match reasoning {
                Reasoning::Never => State::Opening { after_thought: false },
                Reasoning::Maybe => State::MayThink,
                Reasoning::Begun => State::Thinking { is_fresh: true },
            },
            pending: String::new(),
            form,
            tools: chat.functions().map(|(name, _)| name.to_owned()).collect(),
            max_calls: if chat.at_most_one_call { 1 } else { usize::MAX },
            num_calls: 0,
            is_marked: false,
        }
    }

    /// Whether it must be given this special token, which is otherwise no text.
    pub fn wants(&self, token: &[u8]) -> bool {
        let of_calls = self.form.into_iter().flat_map(CallForm::markers);
        let in_thought = matches!(self.state, State::MayThink | State::Thinking { .. });
        let in_head = [CallForm::ARGUMENTS, "[CALL_ID]"]
            .into_iter()
            .filter(|_| matches!(self.state, State::BetweenCalls { may_be_name: true }));
        of_calls.chain(in_head).chain(THINK.into_iter().filter(|_| in_thought)).any(|marker| marker.as_bytes() == token)
    }

    pub fn push(&mut self, text: &str, is_last: bool, out: &mut Piece) {
        // More of the white space that is held back decides nothing, so a long run of it is read only once.
        let is_still_held = !is_last && self.pending.ends_with(char::is_whitespace) && text.trim().is_empty();
        self.pending += text;
        while !is_still_held && let Some(next) = self.advance(is_last, out) {
            self.state = next;
        }
    }

    /// Does what the pending text allows. `None` once it needs more.
    fn advance(&mut self, is_last: bool, out: &mut Piece) -> Option<State> {
        let rest = self.pending.trim_start();
        let may_become = |marker: &str| !is_last && marker.starts_with(rest) && marker != rest;
        match &mut self.state {
            State::MayThink if may_become(THINK[0]) => None,
            State::MayThink => Some(match self.skip(THINK[0]) {
                true => State::Thinking { is_fresh: true },
                false => State::Opening { after_thought: false },
            }),
            State::Thinking { is_fresh: true } if rest.is_empty() => None,
            State::Thinking { is_fresh: true } => self.skip("").then_some(State::Thinking { is_fresh: false }),
            State::Thinking { .. } => self
                .pass_until(&THINK[1..], is_last, &mut out.reasoning)
                .map(|_| State::Opening { after_thought: true }),
            State::Opening { after_thought } => {
                let (after_thought, is_llama) = (*after_thought, self.form == Some(CallForm::Llama));
                if rest.is_empty() && (after_thought || is_llama && !is_last) {
                    return None;
                }
                let is_call = is_llama && rest.starts_with('{');
                if after_thought || is_call {
                    self.skip("");
                }
                Some(if is_call { State::Call(CallReader::default()) } else { State::Text })
            }
            State::Text => {
                let Some(markers) = self.form.map(CallForm::markers) else {
                    out.text.extend(self.pending.drain(..));
                    return None;
                };
                let opens = self.pass_until(&markers, is_last, &mut out.text)? == markers[0];
                self.is_marked |= opens;
                Some(if opens { State::BetweenCalls { may_be_name: true } } else { State::Text })
            }
            State::BetweenCalls { may_be_name } => {
                let may_be_name = *may_be_name;
                self.between_calls(may_be_name, is_last)
            }
            State::Call(_) => self.read_call(is_last, out),
        }
    }

    /// Drops white space and `marker`, if the pending text starts with them.
    fn skip(&mut self, marker: &str) -> bool {
        let Some(rest) = self.pending.trim_start().strip_prefix(marker) else { return false };
        self.pending.drain(..self.pending.len() - rest.len());
        true
    }

    /// Passes on the text before the first of `markers`, without the white space that leads up to it. Returns the marker once it has come.
    fn pass_until<'a>(&mut self, markers: &[&'a str], is_last: bool, out: &mut String) -> Option<&'a str> {
        let found = markers.iter().filter_map(|&marker| Some((self.pending.find(marker)?, marker))).min();
        let begun =
            markers.iter().filter_map(|marker| (1..marker.len()).rfind(|&len| self.pending.ends_with(&marker[..len])));
        let end = found.map_or_else(|| self.pending.len() - begun.max().unwrap_or(0), |(at, _)| at);
        let end = if is_last && found.is_none() { self.pending.len() } else { self.pending[..end].trim_end().len() };
        out.extend(self.pending.drain(..end));
        found.map(|(_, marker)| marker).filter(|marker| self.skip(marker))
    }

    fn between_calls(&mut self, may_be_name: bool, is_last: bool) -> Option<State> {
        let form = self.form?;
        let (rest, [open, close]) = (self.pending.trim_start(), form.markers());
        let is_unfinished = |marker: &str| marker.starts_with(rest) && marker != rest;
        if is_unfinished(open) || is_unfinished(close) {
            // At the end, this is nothing or a marker that was cut off.
            return None;
        }
        let punctuation: &[_] =
            if form == CallForm::MistralList || may_be_name { &["[", "]", ","] } else { &[",", ";"] };
        if let Some(skipped) = [open, close].iter().chain(punctuation).copied().find(|marker| self.skip(marker)) {
            return Some(State::BetweenCalls { may_be_name: skipped == open });
        }
        self.skip("");
        if self.pending.starts_with('{') {
            return Some(State::Call(CallReader::default()));
        }
        if !(may_be_name && form == CallForm::MistralNamed) {
            return Some(State::Text);
        }
        let Some(start) = self.pending.find('{') else { return is_last.then_some(State::Text) };
        let head: String = self.pending.drain(..start).collect();
        Some(State::Call(CallReader::of_arguments(head.split('[').next().unwrap_or_default().trim())))
    }

    fn read_call(&mut self, is_last: bool, out: &mut Piece) -> Option<State> {
        let State::Call(reader) = &mut self.state else { return None };
        let is_over = reader.read(&mut self.pending) || is_last;
        // Without a marker, an object that names no tool is just an answer in JSON.
        let name = reader
            .name()
            .filter(|name| self.is_marked || self.tools.iter().any(|tool| tool == name))
            .map(str::to_owned);
        let Some(name) = name else {
            return is_over.then(|| {
                out.text += reader.text();
                State::Text
            });
        };
        let mut part = filled!(ToolCall { index: self.num_calls, arguments: reader.take_arguments(is_over) });
        if !std::mem::replace(&mut reader.is_announced, true) {
            (part.id, part.name) = ((0..ID_CHARS).map(|_| fastrand::alphanumeric()).collect(), name);
        }
        if self.num_calls < self.max_calls && !(part.id.is_empty() && part.arguments.is_empty()) {
            out.tool_calls.push(part);
        }
        self.num_calls += usize::from(is_over);
        is_over.then_some(State::BetweenCalls { may_be_name: false })
    }
}
