//! Finds the records in server-sent events, or in JSON values that follow each other.

use super::json::{Json, Kind};
use super::scan::{NotJson, Scanner, is_space};
use super::{DecodeError, MAX_LIST_ITEMS, MAX_RECORD_BYTES};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Only these open a stream of events. Later, any other field is skipped.
const FIELDS: [&[u8]; 6] = [b"data:", b"error:", b"event:", b"id:", b"retry:", b":"];
/// The fields that hold a record. Releases of llama.cpp send a failure in the second.
const DATA_FIELDS: &[&[u8]] = FIELDS.split_at(2).0;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// This much of a byte-order mark has come.
    Start(usize),
    Blank,
    Sequence,
    LineStart,
    /// This much of that field's name has come.
    Name(&'static [u8], usize),
    Data,
    Skipped,
    /// A record in a stream of events, with no `data:` before it.
    Bare,
}

/// A record, and whether it came in a stream of events.
type Framed<'a> = (Json<'a>, bool);

pub(super) struct Framing {
    state: State,
    pub scanner: Scanner,
    /// The bytes cannot be raw text.
    is_told: bool,
    /// A record has come.
    is_settled: bool,
    /// The scanner has the last record that was returned.
    is_spent: bool,
    follows_return: bool,
}

impl From<NotJson> for DecodeError {
    fn from(_: NotJson) -> Self {
        Self::Malformed
    }
}

impl Framing {
    pub fn new(is_told: bool) -> Self {
        Self {
            state: State::Start(0),
            scanner: Scanner::default(),
            is_told,
            is_settled: false,
            is_spent: false,
            follows_return: false,
        }
    }

    pub fn has_events(&self) -> bool {
        !matches!(self.state, State::Start(_) | State::Blank | State::Sequence)
    }

    /// Takes bytes from `input` up to the end of the next record.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Framed<'_>>, DecodeError> {
        if std::mem::take(&mut self.is_spent) {
            self.scanner.clear();
        }
        while !input.is_empty() {
            if self.advance(input)? {
                return self.record().map(Some);
            }
        }
        Ok(None)
    }

    /// The record that the end of the input completes.
    pub fn finish(&mut self) -> Result<Option<Framed<'_>>, DecodeError> {
        match self.scanner.len() {
            _ if self.is_spent => Ok(None),
            0 => Ok(None),
            _ if self.scanner.is_whole() => self.record().map(Some),
            _ if self.scanner.may_be_utf8() => Err(DecodeError::Truncated),
            _ => Err(DecodeError::Malformed),
        }
    }

    fn record(&mut self) -> Result<Framed<'_>, DecodeError> {
        let is_fit = self.is_settled || !self.has_events() || self.scanner.is_object();
        (self.is_settled, self.is_spent) = (true, true);
        match self.scanner.json().filter(|record| is_fit || record.kind() == Kind::Done) {
            Some(record) if record.has_list_over(MAX_LIST_ITEMS) => Err(DecodeError::TooLarge),
            record => Ok((record.ok_or(DecodeError::Malformed)?, self.has_events())),
        }
    }

    fn scan(&mut self, bytes: &[u8]) -> Result<usize, DecodeError> {
        let room = MAX_RECORD_BYTES + 1 - self.scanner.len();
        let mut taken = 0;
        // Whitespace before a record takes no room.
        while taken < bytes.len() && !self.scanner.is_whole() {
            taken += self.scanner.push(&bytes[taken..bytes.len().min(taken + room)])?;
            if self.scanner.len() > MAX_RECORD_BYTES {
                return Err(DecodeError::TooLarge);
            }
        }
        Ok(taken)
    }

    /// Says whether a record is whole.
    fn advance(&mut self, input: &mut &[u8]) -> Result<bool, DecodeError> {
        let (byte, follows_return) = (input[0], std::mem::take(&mut self.follows_return));
        let (taken, state) = match (self.state, byte) {
            (State::Start(3), _) => (0, State::Blank),
            (State::Start(seen), _) if byte == BYTE_ORDER_MARK[seen] => (1, State::Start(seen + 1)),
            (State::Start(0), _) => (0, State::Blank),
            (State::Start(_), _) => return Err(DecodeError::Malformed),
            (State::Blank, b'{' | b'[') => (0, State::Sequence),
            (State::Blank, _) if is_space(byte) => (1, State::Blank),
            (State::Blank, _) => (0, State::LineStart),
            (State::Sequence | State::Bare, _) => {
                *input = &input[self.scan(input)?..];
                if self.state == State::Bare && self.scanner.is_whole() {
                    self.state = State::LineStart;
                }
                return Ok(self.scanner.is_whole());
            }
            (State::LineStart, b'\n') if follows_return => (1, State::LineStart),
            (State::LineStart, b'\n' | b'\r' | b'{') if self.scanner.len() > 0 => return Err(DecodeError::Malformed),
            (State::LineStart, b'\n' | b'\r') => (0, State::Skipped),
            (State::LineStart, b'{') if self.is_settled || self.is_told => (0, State::Bare),
            (State::LineStart, _) if input.starts_with(FIELDS[0]) => (FIELDS[0].len(), State::Data),
            (State::LineStart, _) => match FIELDS.into_iter().find(|field| field[0] == byte) {
                Some(field) => (0, State::Name(field, 0)),
                None => (0, self.unknown_field()?),
            },
            (State::Name(field, seen), _) if byte != field[seen] => {
                let fits = |other: &&[u8]| other.starts_with(&field[..seen]) && other.get(seen) == Some(&byte);
                match FIELDS.into_iter().find(fits) {
                    Some(other) => (0, State::Name(other, seen)),
                    None => (0, self.unknown_field()?),
                }
            }
            (State::Name(field, seen), _) if seen + 1 < field.len() => (1, State::Name(field, seen + 1)),
            (State::Name(field, _), _) => (1, if DATA_FIELDS.contains(&field) { State::Data } else { State::Skipped }),
            (State::Data | State::Skipped, _) => return self.take_line(input),
        };
        (*input, self.state) = (&input[taken..], state);
        Ok(false)
    }

    fn unknown_field(&self) -> Result<State, DecodeError> {
        if self.is_settled { Ok(State::Skipped) } else { Err(DecodeError::Malformed) }
    }

    fn take_line(&mut self, input: &mut &[u8]) -> Result<bool, DecodeError> {
        let (line, rest) = input.split_at(memchr::memchr2(b'\n', b'\r', input).unwrap_or(input.len()));
        let is_data = self.state == State::Data;
        if is_data {
            let first = line.iter().find(|&&byte| !is_space(byte)).filter(|_| self.scanner.len() == 0);
            if !self.is_settled && first.is_some_and(|first| !b"{[".contains(first))
                || !line[self.scan(line)?..].iter().all(|&byte| is_space(byte))
            {
                return Err(DecodeError::Malformed);
            }
        }
        *input = rest.get(1..).unwrap_or_default();
        let Some(&end) = rest.first() else { return Ok(false) };
        (self.state, self.follows_return) = (State::LineStart, end == b'\r');
        if is_data {
            self.scan(b"\n")?;
        }
        Ok(self.scanner.is_whole())
    }
}
