//! Takes a chat answer apart, as it comes: first its reasoning, then stop strings, then text and tool calls.
//!
//! The parts, joined, are the same wherever the answer was cut.

mod calls;
mod form;
mod object;
mod pending;
mod reasoning;
#[cfg(test)]
mod tests;

pub(crate) use form::CallForm;
pub(crate) use reasoning::{Reasoning, ThinkMarkers};
use tailrace_core::{Piece, Request, StopFilter};

use self::calls::CallParser;
use self::reasoning::ReasoningParser;

/// What an answer may have beside its text.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Layout {
    pub reasoning: Reasoning,
    /// Unless the answer can have no calls.
    pub call_form: Option<CallForm>,
}

pub(crate) struct ReplyParser {
    reasoning: ReasoningParser,
    stops: StopFilter,
    calls: CallParser,
}

impl ReplyParser {
    pub fn new(layout: Layout, request: &Request) -> Self {
        let is_constrained = request.constraint.is_some();
        Self {
            reasoning: ReasoningParser::new(layout.reasoning, is_constrained),
            stops: StopFilter::new(request.stop.clone(), request.keep_stop),
            calls: CallParser::new(layout.call_form, &request.chat, is_constrained),
        }
    }

    /// Whether it must be given this special token, which is otherwise no text.
    pub fn wants(&self, token: &[u8]) -> bool {
        self.reasoning.wants(token) || self.calls.wants(token)
    }

    /// Adds what `text` makes certain to `out`. Returns the stop string that ends the answer, if it `may_stop` here.
    pub fn push(&mut self, text: &str, may_stop: bool, is_last: bool, out: &mut Piece) -> Option<String> {
        let answer = self.reasoning.push(text, is_last, &mut out.reasoning);
        let (answer, stop) = match may_stop {
            true => self.stops.push(&answer, is_last),
            false => (self.stops.pass_over(&answer, is_last), None),
        };
        self.calls.push(&answer, is_last || stop.is_some(), out);
        stop
    }
}
