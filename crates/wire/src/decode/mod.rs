//! Reads any endpoint's reply. Where the bytes are cut never changes the result.
//!
//! ```text
//! bytes -> (frames) -> framing -> scanned records -> shape -> pieces
//! ```

mod calls;
mod choices;
mod converse;
mod error;
mod extra;
mod failure;
mod frames;
mod framing;
mod json;
mod logprobs;
mod progress;
mod scan;
mod shape;
mod tokens;

pub use error::DecodeError;
use tailrace_core::{End, FinishReason, Label, Piece, Usage, settled_len};

use self::frames::Frames;
use self::framing::Framing;
use self::json::{Json, Kind};
use self::progress::Progress;
use self::shape::{DOCUMENT_KEYS, RecordReader, Shape};
use crate::Dialect;

const MAX_RECORD_BYTES: usize = 32 << 20;
/// An item of two bytes may become a piece of a hundred times that.
const MAX_LIST_ITEMS: usize = 1 << 20;
/// With the documents' keys, these tell a record that was cut off from text that begins with a brace.
const FIRST_KEYS: [&str; 9] = ["error", "object", "code", "choices", "token", "outputs", "text", "index", "id"];

/// What a reply has stated beside its text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// As found in the reply.
    pub dialect: Option<Dialect>,
    /// The reply began with JSON that no dialect has, and so is taken for text.
    pub is_unknown_json: bool,
    /// The container's own word.
    pub finish_reason: Option<String>,
    /// The stop string that matched.
    pub stop: Option<String>,
    pub usage: Usage,
    pub labels: Vec<Label>,
    /// The reply holds more answers than the first, which alone is read.
    pub has_other_answers: bool,
}

impl Outcome {
    /// Says whether there is one.
    fn note_reason(&mut self, reason: Option<Json<'_>>) -> bool {
        let reason = reason.and_then(Json::word).filter(|reason| !reason.is_empty());
        reason.map(|reason| self.finish_reason = Some(reason.into())).is_some()
    }

    fn note_counts(&mut self, prompt: Option<Json<'_>>, completion: Option<Json<'_>>) {
        self.usage.prompt_tokens = prompt.and_then(Json::number).or(self.usage.prompt_tokens);
        self.usage.completion_tokens = completion.and_then(Json::number).or(self.usage.completion_tokens);
    }
}

/// Whether a finish reason says that the model chose to end. LMI may give the end token's id in place of a word.
fn is_natural_end(reason: &str) -> bool {
    ["stop", "eos_token", "eos", "end_turn", "tool_calls", "function_call", "tool_use"].contains(&reason)
        || reason.parse::<u32>().is_ok()
}

impl From<Outcome> for End {
    fn from(Outcome { finish_reason, stop, usage, labels, .. }: Outcome) -> Self {
        let word = finish_reason.as_deref().map(str::to_lowercase);
        let reason = match (word.as_deref(), stop) {
            (Some("length" | "max_tokens" | "model_length" | "model_context_window_exceeded"), _) => {
                FinishReason::Length
            }
            (None, None) => FinishReason::Other(None),
            (Some(word), _) if word != "stop_sequence" && !is_natural_end(word) => FinishReason::Other(finish_reason),
            (_, Some(stop)) => FinishReason::Stop(stop),
            (Some("stop_sequence"), None) => FinishReason::Stop(String::new()),
            (Some(_), None) => FinishReason::EndToken,
        };
        End { reason, usage, labels, ..End::default() }
    }
}

/// Turns a reply's bytes into pieces of its first answer.
///
/// ```
/// let (mut decoder, mut pieces) = (tailrace_wire::Decoder::new(None), Vec::new());
/// for part in [&b"{\"outputs\": [\"caf\xc3"[..], b"\xa9\"]}\n"] {
///     decoder.push(part, &mut pieces)?;
/// }
/// decoder.finish(&mut pieces)?;
/// assert_eq!(pieces[0].text, "café");
/// # Ok::<(), tailrace_wire::DecodeError>(())
/// ```
pub struct Decoder {
    envelope: Envelope,
    content: Content,
}

enum Envelope {
    Unknown,
    None,
    Frames(Frames),
}

/// The container's own bytes.
struct Content {
    mode: Mode,
    /// While undecided, all that has come; in text, an unfinished character.
    held: Vec<u8>,
    framing: Framing,
    records: RecordReader,
    /// A record of no known shape has come.
    has_unknown_records: bool,
    progress: Progress,
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Undecided,
    Records,
    Text,
}

impl Decoder {
    /// Told [`Dialect::Text`], it never looks for records; told another, it never takes the reply for text.
    /// It finds event-stream frames by itself.
    pub fn new(told: Option<Dialect>) -> Self {
        let mode = told.map_or(Mode::Undecided, |told| if told == Dialect::Text { Mode::Text } else { Mode::Records });
        let outcome = Outcome { dialect: told.filter(|_| mode == Mode::Text), ..Outcome::default() };
        let content = Content {
            mode,
            held: Vec::new(),
            framing: Framing::new(told.is_some()),
            records: RecordReader::default(),
            has_unknown_records: false,
            progress: Progress::Open,
            outcome,
        };
        Self { envelope: Envelope::Unknown, content }
    }

    /// Says whether the bytes are event-stream frames.
    #[must_use]
    pub fn framed(self, is_framed: bool) -> Self {
        Self { envelope: if is_framed { Envelope::Frames(Frames::default()) } else { Envelope::None }, ..self }
    }

    /// Says whether a whole reply gives a piece for each token that it lists, with its log-probabilities.
    #[must_use]
    pub fn listing_tokens(mut self, lists_tokens: bool) -> Self {
        self.content.records.lists_tokens = lists_tokens;
        self
    }

    /// Adds to `pieces`, even if it then fails. After an error or the answer's end, bytes are ignored.
    pub fn push(&mut self, bytes: &[u8], pieces: &mut Vec<Piece>) -> Result<(), DecodeError> {
        if let (Envelope::Unknown, Some(&first)) = (&self.envelope, bytes.first()) {
            self.envelope =
                if frames::may_begin_with(first) { Envelope::Frames(Frames::default()) } else { Envelope::None };
        }
        let content = &mut self.content;
        let result = match &mut self.envelope {
            _ if content.is_over() => Ok(()),
            Envelope::Frames(frames) => {
                frames.push(bytes, |part| content.push(part, pieces).map(|()| !content.is_over()))
            }
            _ => content.push(bytes, pieces),
        };
        // What the frames before a bad one brought is kept.
        result.inspect_err(|_| _ = content.finish(pieces))
    }

    /// Call this at the end of the input. It fails if that is not the end of the answer.
    pub fn finish(&mut self, pieces: &mut Vec<Piece>) -> Result<(), DecodeError> {
        match &self.envelope {
            Envelope::Frames(frames) if !self.is_over() => frames.finish().and(self.content.finish(pieces)),
            _ => self.content.finish(pieces),
        }
    }

    /// Whether later bytes could change nothing.
    pub fn is_over(&self) -> bool {
        self.content.is_over()
    }

    pub fn outcome(&self) -> &Outcome {
        &self.content.outcome
    }
}

impl Content {
    fn is_over(&self) -> bool {
        self.progress == Progress::Ended
    }

    fn push(&mut self, bytes: &[u8], pieces: &mut Vec<Piece>) -> Result<(), DecodeError> {
        if self.mode != Mode::Records {
            self.held.extend_from_slice(bytes);
        }
        let mut rest = bytes;
        while self.mode != Mode::Text && !self.is_over() && !rest.is_empty() {
            self.take_record(Some(&mut rest), pieces)?;
        }
        if self.mode == Mode::Undecided && self.held.len() > 2 * MAX_RECORD_BYTES {
            self.mode = Mode::Text;
        }
        if self.mode == Mode::Text {
            self.release_text(pieces);
        }
        Ok(())
    }

    fn finish(&mut self, pieces: &mut Vec<Piece>) -> Result<(), DecodeError> {
        if self.is_over() {
            return Ok(());
        } else if self.mode != Mode::Text {
            self.take_record(None, pieces)?;
        }
        let progress = std::mem::replace(&mut self.progress, Progress::Ended);
        if self.mode == Mode::Records {
            return if progress == Progress::Open { Err(DecodeError::Truncated) } else { Ok(()) };
        }
        if self.mode == Mode::Undecided {
            self.outcome.dialect = Some(Dialect::Text);
        }
        let text = String::from_utf8_lossy(&self.held).into_owned();
        pieces.extend((!text.is_empty()).then(|| Piece { text, ..Piece::default() }));
        Ok(())
    }

    /// Reads up to one record from `input`, or from what is left at its end.
    fn take_record(&mut self, input: Option<&mut &[u8]>, pieces: &mut Vec<Piece>) -> Result<(), DecodeError> {
        let Self { framing, records, outcome, mode, .. } = self;
        let record = match input {
            Some(input) => framing.next(input),
            None => framing.finish(),
        };
        let read = match record {
            Ok(None) => return Ok(()),
            Ok(Some((record, _))) if record.kind() == Kind::Done => Ok(Record::Done),
            Ok(Some((record, is_event))) => {
                let may_be_text = *mode == Mode::Undecided && !is_event;
                let progress = records.read(record, may_be_text, outcome, pieces);
                progress.map(|progress| progress.map_or(Record::Unknown, Record::Read))
            }
            Err(error) => Err(error),
        };
        self.has_unknown_records |= matches!(read, Ok(Record::Unknown));
        if self.mode == Mode::Undecided && !self.settle(&read) {
            return Ok(());
        }
        let result = match read {
            Ok(Record::Read(progress)) if progress > self.progress => Ok(progress),
            Ok(Record::Read(_) | Record::Unknown) => Ok(self.progress),
            // Token records have an end mark of their own.
            Ok(Record::Done) if self.records.shape == Some(Shape::Token) => Err(DecodeError::Truncated),
            Ok(Record::Done) if self.records.shape.is_none() && self.has_unknown_records => {
                Err(DecodeError::Unsupported("only records of no known dialect".into()))
            }
            Ok(Record::Done) => Ok(Progress::Ended),
            Err(error) => Err(error),
        };
        self.progress = *result.as_ref().unwrap_or(&Progress::Ended);
        result.map(drop)
    }

    /// Decides between records and text by the first record, and says whether it is records.
    fn settle(&mut self, first: &Result<Record, DecodeError>) -> bool {
        let (scanner, has_events) = (&self.framing.scanner, self.framing.has_events());
        let is_known = |key| FIRST_KEYS.iter().chain(&DOCUMENT_KEYS).any(|known| known.as_bytes() == key);
        let has_records = match first {
            Ok(Record::Done) => has_events,
            Ok(_) | Err(DecodeError::Truncated) if has_events => scanner.is_object(),
            Err(DecodeError::Truncated) => scanner.first_key().is_some_and(is_known),
            Ok(Record::Unknown) | Err(DecodeError::Malformed) => false,
            _ => true,
        };
        if has_records {
            (self.mode, self.held) = (Mode::Records, Vec::new());
        } else {
            self.mode = Mode::Text;
            (self.outcome.dialect, self.outcome.is_unknown_json) =
                (Some(Dialect::Text), matches!(first, Ok(Record::Unknown)));
        }
        has_records
    }

    fn release_text(&mut self, pieces: &mut Vec<Piece>) {
        let whole = settled_len(&self.held);
        if whole > 0 {
            pieces.push(Piece { text: String::from_utf8_lossy(&self.held[..whole]).into_owned(), ..Piece::default() });
            self.held.drain(..whole);
        }
    }
}

enum Record {
    Read(Progress),
    Unknown,
    Done,
}
