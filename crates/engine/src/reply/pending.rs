//! The symbols that have come, and whose meaning is not certain yet.

use std::collections::VecDeque;

use crate::syntax::{Captures, Marker, Match, Symbol};

#[derive(Default)]
pub(super) struct Pending {
    pub symbols: VecDeque<Symbol>,
    /// No more symbols will come.
    pub is_last: bool,
}

pub(super) struct Found<'a, T> {
    pub marker: &'a Marker,
    pub meaning: T,
    pub captures: Captures,
    /// How many symbols the marker takes.
    pub len: usize,
}

pub(super) enum Scan<'a, T> {
    Found(Found<'a, T>),
    /// The next symbol begins none of the markers.
    Absent,
    /// Nothing can be done until more symbols come, if any do.
    Undecided,
}

impl Pending {
    /// Looks for the longest of `markers` at the start of the symbols. Nothing is decided while a longer one may yet
    /// come, so the result does not depend on where the reply was cut.
    pub fn scan<'a, T>(&mut self, markers: impl IntoIterator<Item = (&'a Marker, T)>) -> Scan<'a, T> {
        self.scan_where(markers, |_| true)
    }

    /// As [`Self::scan`], among the matches that `is_valid`.
    pub fn scan_where<'a, T>(
        &mut self,
        markers: impl IntoIterator<Item = (&'a Marker, T)>,
        is_valid: impl Fn(&Found<'a, T>) -> bool,
    ) -> Scan<'a, T> {
        let mut longest: Option<Found<'a, T>> = None;
        let mut is_cut_off = self.symbols.is_empty();
        for (marker, meaning) in markers {
            match marker.matches(&self.symbols) {
                Match::Whole(len, captures) if longest.as_ref().is_none_or(|longest| len > longest.len) => {
                    longest = Some(Found { marker, meaning, captures, len }).filter(&is_valid).or(longest);
                }
                Match::Partial { .. } if !self.is_last => return Scan::Undecided,
                Match::Partial { is_begun } => is_cut_off |= is_begun,
                Match::Whole(..) | Match::None => {}
            }
        }
        match longest {
            Some(found) => Scan::Found(found),
            None if is_cut_off => {
                // Markup that the end of the reply has cut off is no text.
                self.symbols.clear();
                Scan::Undecided
            }
            None => Scan::Absent,
        }
    }

    pub fn take(&mut self, len: usize) -> impl Iterator<Item = Symbol> {
        self.symbols.drain(..len)
    }

    pub fn skip(&mut self, len: usize) {
        self.symbols.drain(..len);
    }

    pub fn pop(&mut self) -> Option<Symbol> {
        self.symbols.pop_front()
    }

    /// Drops `marker` if it comes next, and says whether it did. `None` until that is certain.
    pub fn skip_marker(&mut self, marker: &Marker) -> Option<bool> {
        match self.scan([(marker, ())]) {
            Scan::Found(found) => {
                self.skip(found.len);
                Some(true)
            }
            Scan::Absent => Some(false),
            Scan::Undecided => None,
        }
    }
}
