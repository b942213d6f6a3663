//! Parts an answer's tool calls from its text.

use tailrace_core::{ChatOptions, Piece, ToolCall, filled};

use super::CallForm;
use super::object::CallReader;
use super::pending::{Pending, may_become};

/// Mistral's templates take no other form of id.
const ID_CHARS: usize = 9;

enum State {
    /// At the start of a constrained answer, which is all calls if it begins with one of these, and otherwise all text.
    CallsOrText(Vec<String>),
    /// Before the first text, where a bare call may begin.
    Opening,
    Text,
    /// The parser is just past a marker or a call.
    BetweenCalls {
        may_be_name: bool,
    },
    Call(CallReader),
}

pub(super) struct CallParser {
    state: State,
    pending: Pending,
    /// `None` if all that is left is text.
    form: Option<CallForm>,
    tools: Vec<String>,
    max_calls: usize,
    num_calls: usize,
    is_marked: bool,
    /// The calls stand in square brackets that have not been closed.
    is_in_list: bool,
}

impl CallParser {
    pub fn new(form: Option<CallForm>, chat: &ChatOptions, is_constrained: bool) -> Self {
        let tools = Vec::from_iter(chat.functions().map(|(name, _)| name.to_owned()));
        let state = match form.filter(|_| is_constrained) {
            Some(form @ CallForm::Llama) => {
                State::CallsOrText(tools.iter().map(|name| form.object_head(name)).collect())
            }
            Some(form) => State::CallsOrText(vec![form.markers()[0].to_owned()]),
            None => State::Opening,
        };
        Self {
            state,
            pending: Pending::default(),
            form,
            tools,
            max_calls: if chat.at_most_one_call { 1 } else { usize::MAX },
            num_calls: 0,
            is_marked: false,
            is_in_list: false,
        }
    }

    pub fn wants(&self, token: &[u8]) -> bool {
        let is_in_head = matches!(self.state, State::BetweenCalls { may_be_name: true });
        let of_head = [CallForm::ARGUMENTS, "[CALL_ID]"].into_iter().filter(|_| is_in_head);
        self.form.into_iter().flat_map(CallForm::markers).chain(of_head).any(|marker| marker.as_bytes() == token)
    }

    pub fn push(&mut self, text: &str, is_last: bool, out: &mut Piece) {
        if self.pending.push(text, is_last) {
            while let Some(next) = self.advance(is_last, out) {
                self.state = next;
            }
        }
    }

    /// Does what the pending text allows. `None` once it needs more.
    fn advance(&mut self, is_last: bool, out: &mut Piece) -> Option<State> {
        let Some(form) = self.form else {
            out.text += &self.pending.take();
            return None;
        };
        match &self.state {
            State::CallsOrText(openings) => {
                let text = &self.pending.text;
                if !openings.iter().any(|opening| text.starts_with(opening)) {
                    if !is_last && openings.iter().any(|opening| may_become(text, opening)) {
                        return None;
                    }
                    self.form = None;
                }
                Some(State::Opening)
            }
            State::Opening if form != CallForm::Llama => Some(State::Text),
            State::Opening => match self.pending.words().chars().next() {
                None if !is_last => None,
                Some('{') => {
                    self.pending.skip_space();
                    Some(State::Call(CallReader::default()))
                }
                _ => Some(State::Text),
            },
            State::Text => {
                let markers = form.markers();
                let opens = self.pending.pass_until(&markers, is_last, &mut out.text)? == markers[0];
                self.is_marked |= opens;
                Some(if opens { State::BetweenCalls { may_be_name: true } } else { State::Text })
            }
            &State::BetweenCalls { may_be_name } => self.between_calls(form, may_be_name, is_last),
            State::Call(_) => self.read_call(is_last, out),
        }
    }

    fn between_calls(&mut self, form: CallForm, may_be_name: bool, is_last: bool) -> Option<State> {
        let [open, close] = form.markers();
        if [open, close].iter().any(|marker| may_become(self.pending.words(), marker)) {
            // At the end, this is nothing or a marker that was cut off.
            return None;
        }
        // Elsewhere, a square bracket belongs to the text.
        let list_start = Some("[").filter(|_| may_be_name);
        let list_end = Some("]").filter(|_| self.is_in_list);
        let mut skippable = [open, close, ",", ";"].into_iter().chain(list_start).chain(list_end);
        if let Some(skipped) = skippable.find(|marker| self.pending.skip(marker)) {
            self.is_in_list = skipped == "[" || self.is_in_list && skipped == ",";
            return Some(State::BetweenCalls { may_be_name: skipped == open });
        }
        self.pending.skip_space();
        if self.pending.text.starts_with('{') {
            return Some(State::Call(CallReader::default()));
        }
        if !(may_be_name && form == CallForm::MistralNamed) {
            return Some(State::Text);
        }
        let Some(start) = self.pending.text.find('{') else { return is_last.then_some(State::Text) };
        let head: String = self.pending.text.drain(..start).collect();
        Some(State::Call(CallReader::of_arguments(head.split('[').next().unwrap_or_default().trim())))
    }

    fn read_call(&mut self, is_last: bool, out: &mut Piece) -> Option<State> {
        let State::Call(reader) = &mut self.state else { return None };
        let is_over = reader.read(&mut self.pending.text) || is_last;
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
