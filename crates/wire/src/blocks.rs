//! An answer as Responses, Messages and Converse tell it: a list of blocks, each of which opens, grows and closes
//! before the next one opens.
//!
//! A remote endpoint may send the parts of several calls in turn. So a call stays open until its arguments are whole,
//! and what arrives meanwhile waits.

use std::collections::HashMap;
use std::ops::Range;

use serde::de::IgnoredAny;
use tailrace_core::{End, Piece, Token};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(crate) struct Block {
    pub kind: Kind,
    /// Of a call, its arguments.
    pub text: String,
    /// Those of a text, if they are scored.
    pub tokens: Vec<Token>,
}

/// What has happened to the block with this index.
pub(crate) enum Change {
    Opened(usize),
    Grew { index: usize, bytes: Range<usize>, tokens: Range<usize> },
    Closed(usize),
}

/// An answer's tokens. What a remote endpoint does not state is counted from its records, or else 0.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    /// With the cached ones.
    pub input: usize,
    pub cached: usize,
    pub output: usize,
    pub reasoning: usize,
}

/// How much of the current block has been told.
#[derive(Clone, Copy, Default)]
struct Told {
    bytes: usize,
    tokens: usize,
}

#[derive(Default)]
pub(crate) struct Blocks {
    all: Vec<Block>,
    /// The first that is not closed.
    current: usize,
    /// `None` until it has been opened.
    told: Option<Told>,
    /// The bytes of the current call that have been found to be no whole value.
    unfinished_bytes: usize,
    /// From a call's index to its block's.
    calls: HashMap<usize, usize>,
    /// Scored tokens that have brought no text yet, such as the first bytes of a character.
    silent_tokens: Vec<Token>,
    counted: Counts,
}

impl Blocks {
    pub fn all(&self) -> &[Block] {
        &self.all
    }

    /// Those that have been closed.
    pub fn closed(&self) -> &[Block] {
        &self.all[..self.current]
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn counts(&self, End { usage, .. }: &End) -> Counts {
        let input = usage.prompt_tokens.unwrap_or(0);
        Counts {
            input,
            cached: usage.cached_tokens.min(input),
            output: usage.completion_tokens.unwrap_or(self.counted.output),
            reasoning: usage.reasoning_tokens.unwrap_or(self.counted.reasoning),
        }
    }

    pub fn push(&mut self, piece: Piece) -> Vec<Change> {
        self.counted.output = self.counted.output.saturating_add(piece.num_tokens.unwrap_or(1));
        if !piece.reasoning.is_empty() {
            self.counted.reasoning = self.counted.output;
            self.last_of_kind(Kind::Reasoning).text += &piece.reasoning;
        }
        if piece.token.logprob.is_some() && !piece.token.special {
            self.silent_tokens.push(piece.token);
        }
        if !piece.text.is_empty() {
            let tokens = std::mem::take(&mut self.silent_tokens);
            let block = self.last_of_kind(Kind::Text);
            block.text += &piece.text;
            block.tokens.extend(tokens);
        } else if !piece.reasoning.is_empty() || !piece.tool_calls.is_empty() {
            self.silent_tokens.clear();
        }
        for part in piece.tool_calls {
            let index = *self.calls.entry(part.index).or_insert(self.all.len());
            if index == self.all.len() {
                self.all.push(Block::new(Kind::Call { id: part.id, name: String::new() }));
            }
            // Only white space can follow the arguments of a call that has been closed.
            if let Block { kind: Kind::Call { name, .. }, text, .. } = &mut self.all[index]
                && index >= self.current
            {
                *name += &part.name;
                *text += &part.arguments;
            }
        }
        self.changes(false)
    }

    /// Closes all that are left.
    pub fn finish(&mut self) -> Vec<Change> {
        self.changes(true)
    }

    fn last_of_kind(&mut self, kind: Kind) -> &mut Block {
        if self.all.last().is_none_or(|last| last.kind != kind) {
            self.all.push(Block::new(kind));
        }
        self.all.last_mut().expect("one was there or has been added")
    }

    fn changes(&mut self, has_ended: bool) -> Vec<Change> {
        let mut changes = Vec::new();
        while self.current < self.all.len() {
            let index = self.current;
            let is_over = has_ended || index + 1 < self.all.len() && self.is_current_whole();
            let block = &self.all[index];
            // A call's name is whole only once its arguments have begun.
            if block.text.is_empty() && !is_over {
                break;
            }
            if self.told.is_none() {
                changes.push(Change::Opened(index));
            }
            let now = Told { bytes: block.text.len(), tokens: block.tokens.len() };
            let before = self.told.replace(now).unwrap_or_default();
            if now.bytes > before.bytes {
                changes.push(Change::Grew { index, bytes: before.bytes..now.bytes, tokens: before.tokens..now.tokens });
            }
            if !is_over {
                break;
            }
            changes.push(Change::Closed(index));
            self.current += 1;
            self.told = None;
            self.unfinished_bytes = 0;
        }
        changes
    }

    /// Unfinished arguments are parsed again only once they have doubled, which keeps the work linear.
    fn is_current_whole(&mut self) -> bool {
        let Block { kind: Kind::Call { .. }, text, .. } = &self.all[self.current] else { return true };
        if text.len() <= 2 * self.unfinished_bytes || !text.trim_end().ends_with('}') {
            return false;
        }
        self.unfinished_bytes = text.len();
        serde_json::from_str::<IgnoredAny>(text).is_ok()
    }
}

impl Block {
    fn new(kind: Kind) -> Self {
        Self { kind, text: String::new(), tokens: Vec::new() }
    }
}

impl Counts {
    pub fn total(self) -> usize {
        self.input.saturating_add(self.output)
    }
}
