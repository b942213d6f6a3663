//! Takes a chat answer apart as it comes, into its reasoning, its text and its tool calls, by the model's syntax.
//!
//! The parts, joined, are the same wherever the answer was cut. The parser looks ahead by one marker at most, and a
//! marker's length is bounded, so the time is linear in the answer's length.

mod calls;
mod json;
mod literal;
mod pending;
mod tags;
#[cfg(test)]
mod tests;

use std::slice;

use tailrace_core::{Piece, Request, StopFilter};

use self::calls::{CallReader, Evidence, Progress};
use self::pending::{Found, Pending, Scan};
use crate::syntax::{CallSyntax, Layout, Marker, Reasoning, Symbol};

enum State {
    /// At the start of the answer or of one of its messages, where any part may begin.
    Start {
        may_reason: bool,
    },
    Reasoning,
    Text,
    Call(Box<CallReader>),
    /// Just past the body of a call.
    AfterCall,
}

/// Where a marker leads.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Start,
    Reasoning,
    Text,
    Call,
}

/// The white space that is dropped before the next word.
#[derive(Clone, Copy)]
enum Trim {
    Nothing,
    /// A space with which a constrained answer begins may be one that its pattern demands.
    Newlines,
    All,
}

pub(crate) struct ReplyParser {
    layout: Layout,
    stops: StopFilter,
    machine: Machine,
}

struct Machine {
    state: State,
    pending: Pending,
    /// White space is held back, since it is dropped if a marker follows.
    space: String,
    trim: Trim,
    /// A constrained answer is either calls or text, whatever that text has in it.
    is_constrained: bool,
    shows_special_tokens: bool,
    num_calls: usize,
    max_calls: usize,
}

impl ReplyParser {
    pub fn new(layout: Layout, request: &Request) -> Self {
        let (state, trim) = match layout.reasoning {
            Reasoning::Begun => (State::Reasoning, Trim::All),
            Reasoning::Maybe | Reasoning::Never => (State::Start { may_reason: true }, Trim::Nothing),
        };
        let machine = Machine {
            state,
            pending: Pending::default(),
            space: String::new(),
            trim,
            is_constrained: request.constraint.is_some(),
            shows_special_tokens: request.show_special_tokens,
            num_calls: 0,
            max_calls: if request.chat.at_most_one_call { 1 } else { usize::MAX },
        };
        Self { layout, stops: StopFilter::new(request.stop.clone(), request.keep_stop), machine }
    }

    pub fn feed(&mut self, symbols: impl IntoIterator<Item = Symbol>) {
        self.machine.pending.symbols.extend(symbols);
    }

    /// Adds to `out` what the symbols so far make certain. Returns the stop string that ends the answer, if it
    /// `may_stop` here.
    pub fn parse(&mut self, may_stop: bool, is_last: bool, out: &mut Piece) -> Option<String> {
        let earlier_len = out.text.len();
        self.machine.pending.is_last = is_last;
        while let Some(next) = self.machine.advance(&self.layout, out) {
            self.machine.state = next;
        }
        // Stop strings apply to the text alone. A call that one had cut short would pass for a finished one.
        let text = out.text.split_off(earlier_len);
        let (text, stop) = match may_stop {
            true => self.stops.push(&text, is_last),
            false => (self.stops.pass_over(&text, is_last), None),
        };
        out.text += &text;
        stop
    }
}

impl Machine {
    /// Does what the pending symbols allow in the present state. Returns the next state, or `None` if it needs more.
    fn advance(&mut self, layout: &Layout, out: &mut Piece) -> Option<State> {
        if matches!(self.state, State::Call(_)) {
            return self.read_call(layout, out);
        }
        let exits = self.exits(layout);
        let is_reasoning = matches!(self.state, State::Reasoning);
        let prose = if is_reasoning { &mut out.reasoning } else { &mut out.text };
        // Where no markup announces a call, only a tool's name tells it from prose.
        let is_at_start = matches!(self.state, State::Start { .. });
        let needs_tool = |marker: &Marker| marker.is_bare() && (is_at_start || marker.is_tolerated);
        let is_tool = |name: &str| layout.tools.as_ref().is_some_and(|tools| tools.has(name));
        let is_valid = |found: &Found<'_, Exit>| {
            !needs_tool(found.marker) || found.captures.name.is_empty() || is_tool(&found.captures.name)
        };
        loop {
            if let Some(space) = self.pending.symbols.pop_front_if(|symbol| symbol.is_space()) {
                space.spell(&mut self.space);
                continue;
            }
            match self.pending.scan_where(exits.iter().copied(), is_valid) {
                Scan::Found(found) => {
                    let evidence = match (needs_tool(found.marker), self.is_constrained) {
                        (false, _) => Evidence::AnyName,
                        (true, false) => Evidence::ToolName,
                        (true, true) => Evidence::ToolNameAndArguments,
                    };
                    return Some(self.leave(layout, found, evidence));
                }
                Scan::Undecided => {
                    if self.pending.is_last || exits.is_empty() {
                        self.release_space(prose);
                    }
                    return None;
                }
                Scan::Absent => {
                    let symbol = self.pending.pop()?;
                    if self.is_shown(&symbol) {
                        self.release_space(prose);
                        self.trim = Trim::Nothing;
                        symbol.spell(prose);
                        if matches!(self.state, State::Start { .. } | State::AfterCall) {
                            return Some(State::Text);
                        }
                    }
                }
            }
        }
    }

    /// The markers that end the present state.
    fn exits<'a>(&self, layout: &'a Layout) -> Vec<(&'a Marker, Exit)> {
        let (reasoning, text, calls) = (layout.reasoning_syntax(), &layout.syntax.text, layout.call_syntax());
        let of_calls = |pick: fn(&CallSyntax) -> &[Marker]| calls.map_or(&[][..], pick);
        let after_text = (of_calls(|calls| &calls.after_text), Exit::Call);
        let text_closing = (text.closing.as_slice(), Exit::Start);
        let reasoning_closing = (reasoning.map_or(&[][..], |it| slice::from_ref(&it.closing)), Exit::Start);
        let groups: &[(&[Marker], Exit)] = match self.state {
            State::Start { may_reason } => &[
                (reasoning.filter(|_| may_reason).map_or(&[], |it| slice::from_ref(&it.opening)), Exit::Reasoning),
                // SmolLM3 closes reasoning that it has not opened, when it has nothing to think about.
                (if self.is_constrained { &[] } else { reasoning_closing.0 }, Exit::Start),
                (&text.openings, Exit::Text),
                (of_calls(|calls| &calls.first), Exit::Call),
                after_text,
            ],
            State::Reasoning => &[reasoning_closing],
            State::Text if self.is_constrained => &[text_closing],
            State::Text => &[after_text, text_closing],
            State::AfterCall => &[
                (of_calls(|calls| &calls.next), Exit::Call),
                after_text,
                (of_calls(|calls| &calls.closings), Exit::Start),
                text_closing,
            ],
            State::Call(_) => &[],
        };
        let exits = groups.iter().flat_map(|&(markers, exit)| markers.iter().map(move |marker| (marker, exit)));
        exits.filter(|(marker, _)| !marker.is_blank()).collect()
    }

    /// Passes the marker that was `found`. If it opens a call, that call must give this `evidence`.
    fn leave(&mut self, layout: &Layout, found: Found<'_, Exit>, evidence: Evidence) -> State {
        let exit = found.meaning;
        let mut lead = String::new();
        self.release_space(&mut lead);
        for symbol in Vec::from_iter(self.pending.take(found.len)).iter().filter(|symbol| self.is_shown(symbol)) {
            symbol.spell(&mut lead);
        }
        self.trim = if self.is_constrained && exit != Exit::Reasoning { Trim::Newlines } else { Trim::All };
        match exit {
            // Only a turn that is a series of messages can come back to its reasoning.
            Exit::Start => State::Start { may_reason: !layout.syntax.text.openings.is_empty() },
            Exit::Reasoning => State::Reasoning,
            Exit::Text => State::Text,
            Exit::Call => State::Call(Box::new(CallReader::new(found.captures.name, lead, evidence))),
        }
    }

    fn read_call(&mut self, layout: &Layout, out: &mut Piece) -> Option<State> {
        let State::Call(reader) = &mut self.state else { return None };
        let (part, progress) = reader.read(&layout.call_syntax()?.body, layout.tools.as_ref()?, &mut self.pending);
        if let Some(mut part) = part.filter(|_| self.num_calls < self.max_calls) {
            part.index = self.num_calls;
            out.tool_calls.push(part);
        }
        match progress {
            Progress::Reading => None,
            Progress::Finished => {
                self.num_calls += 1;
                self.trim = Trim::All;
                Some(State::AfterCall)
            }
            Progress::Text(text) => {
                out.text += &text;
                self.trim = Trim::Nothing;
                Some(State::Text)
            }
        }
    }

    fn is_shown(&self, symbol: &Symbol) -> bool {
        self.shows_special_tokens || matches!(symbol, Symbol::Char(_))
    }

    fn release_space(&mut self, out: &mut String) {
        let kept = match self.trim {
            Trim::Nothing => &self.space,
            Trim::Newlines => self.space.trim_start_matches('\n'),
            Trim::All => "",
        };
        if !kept.is_empty() {
            out.push_str(kept);
            self.trim = Trim::Nothing;
        }
        self.space.clear();
    }
}
