//! Parts the reasoning with which an answer may begin from the answer itself.

use super::pending::{Pending, may_become};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ThinkMarkers {
    pub open: &'static str,
    pub close: &'static str,
}

impl ThinkMarkers {
    /// Qwen's and DeepSeek's, then Mistral's.
    pub const ALL: [Self; 2] =
        [Self { open: "<think>", close: "</think>" }, Self { open: "[THINK]", close: "[/THINK]" }];
}

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Reasoning {
    #[default]
    Never,
    /// If it opens with the marker.
    Maybe(ThinkMarkers),
    /// The prompt has opened it.
    Begun(ThinkMarkers),
}

#[derive(Clone, Copy)]
enum State {
    MayThink(ThinkMarkers),
    /// Before the reasoning's first word.
    Opened(ThinkMarkers),
    Thinking(ThinkMarkers),
    /// The parser is in the white space after the reasoning.
    Closed,
    Answering,
}

pub(super) struct ReasoningParser {
    state: State,
    pending: Pending,
    /// A space with which the answer begins may be one that its pattern demands.
    is_constrained: bool,
}

impl ReasoningParser {
    pub fn new(reasoning: Reasoning, is_constrained: bool) -> Self {
        let state = match reasoning {
            Reasoning::Never => State::Answering,
            Reasoning::Maybe(markers) => State::MayThink(markers),
            Reasoning::Begun(markers) => State::Opened(markers),
        };
        Self { state, pending: Pending::default(), is_constrained }
    }

    pub fn wants(&self, token: &[u8]) -> bool {
        match self.state {
            State::MayThink(markers) => markers.open.as_bytes() == token,
            State::Opened(markers) | State::Thinking(markers) => markers.close.as_bytes() == token,
            State::Closed | State::Answering => false,
        }
    }

    /// Adds to `reasoning`, and returns the text that belongs to the answer.
    pub fn push(&mut self, text: &str, is_last: bool, reasoning: &mut String) -> String {
        if self.pending.push(text, is_last) {
            while let Some(next) = self.advance(is_last, reasoning) {
                self.state = next;
            }
        }
        if matches!(self.state, State::Answering) { self.pending.take() } else { String::new() }
    }

    /// Does what the pending text allows. `None` once it needs more.
    fn advance(&mut self, is_last: bool, reasoning: &mut String) -> Option<State> {
        let pending = &mut self.pending;
        match self.state {
            State::MayThink(markers) if !is_last && may_become(pending.words(), markers.open) => None,
            State::MayThink(markers) => {
                Some(if pending.skip(markers.open) { State::Opened(markers) } else { State::Answering })
            }
            State::Opened(markers) => {
                pending.skip_space();
                (!pending.text.is_empty()).then_some(State::Thinking(markers))
            }
            State::Thinking(markers) => pending.pass_until(&[markers.close], is_last, reasoning).map(|_| State::Closed),
            State::Closed => {
                let answer = if self.is_constrained { pending.text.trim_start_matches('\n') } else { pending.words() };
                pending.text = answer.to_owned();
                (!pending.text.is_empty()).then_some(State::Answering)
            }
            State::Answering => None,
        }
    }
}
