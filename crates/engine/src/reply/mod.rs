//! Takes a chat answer apart, as it comes: first its reasoning, then its tool calls, then the stop strings in its text.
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
    /// The form of tool calls, unless the answer can have none.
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
        // A stop string must not cut a call short, which would then pass for a finished one.
        let earlier_len = out.text.len();
        self.calls.push(&answer, is_last, out);
        let text = out.text.split_off(earlier_len);
        let (text, stop) = match may_stop {
            true => self.stops.push(&text, is_last),
            false => (self.stops.pass_over(&text, is_last), None),
        };
        out.text += &text;
        stop
    }
}
