//! A batch's input: one request on each line.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use ring::digest::{Context, SHA256};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tailrace_core::Error;

use crate::disk_error;

const MAX_CUSTOM_ID_BYTES: usize = 1024;
/// How much of a parser's complaint, which may quote the line, an error repeats.
const PROBLEM_CHARS: usize = 200;
/// Files that were joined with `cat` have one of these wherever a part began.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy)]
pub struct LineLimits {
    pub max_lines: usize,
    pub max_line_bytes: usize,
}

/// A hash of a line's contents. It stays the same when other lines are added, moved or mended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LineId(pub u128);

pub(crate) struct Line {
    /// As an editor counts, from 1.
    pub number: usize,
    pub id: LineId,
    /// Null if the line has none that can be read.
    pub custom_id: Value,
    /// Or what is wrong with the line.
    pub request: Result<LineRequest, String>,
}

pub struct LineRequest {
    pub url: String,
    pub body: Box<RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `custom_id`, `url` and `body`")]
struct Fields {
    /// Parsed, a long list would take forty times its size.
    custom_id: Option<Box<RawValue>>,
    method: Option<String>,
    url: Option<String>,
    body: Option<Box<RawValue>>,
}

/// What the lines of one input have in common.
#[derive(Clone)]
pub(crate) struct Input<'a> {
    pub path: &'a Path,
    pub limits: LineLimits,
    /// It goes into each line's id, so that results which were made for something else match no line.
    pub scope: &'a str,
    /// The one route that all lines must ask, if there is one.
    pub url: Option<&'a str>,
}

pub(crate) struct Lines<'a> {
    input: Input<'a>,
    reader: BufReader<DecodeReaderBytes<File, Vec<u8>>>,
    number: usize,
    /// From the hash of each `custom_id` to the number of its line.
    custom_ids: HashMap<u128, usize>,
}

fn hash(parts: &[&[u8]]) -> u128 {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_le_bytes());
        context.update(part);
    }
    context.finish().as_ref().first_chunk().copied().map_or(0, u128::from_be_bytes)
}

impl<'a> Input<'a> {
    pub fn lines(&self) -> Result<Lines<'a>, Error> {
        let file = File::open(self.path).map_err(disk_error)?;
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        Ok(Lines { input: self.clone(), reader: BufReader::new(text), number: 0, custom_ids: HashMap::new() })
    }

    /// Shows `visit` each line's id, and returns their number. It refuses a file that is no batch at all.
    pub fn check(&self, mut visit: impl FnMut(LineId)) -> Result<usize, Error> {
        let (mut count, mut has_request, mut first_problem) = (0, false, None);
        for line in self.lines()? {
            let Line { number, id, request, .. } = line?;
            count += 1;
            if count > self.limits.max_lines {
                return Err(Error::invalid(format!("the file has over {} lines; split it", self.limits.max_lines)));
            }
            has_request |= request.is_ok();
            first_problem = first_problem.or(request.err().map(|problem| format!("line {number}: {problem}")));
            visit(id);
        }
        match first_problem {
            _ if has_request => Ok(count),
            Some(problem) => Err(Error::invalid(format!(
                "no line is a request; write JSON Lines, with one whole object on each line ({problem})"
            ))),
            None => Err(Error::invalid("the file is empty")),
        }
    }
}

impl Lines<'_> {
    /// The next line, of which no more is kept than one byte over the limit. It may end in LF, CR LF or CR.
    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok(Some(line).filter(|line| !line.is_empty()));
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let (len, terminator) = (end.unwrap_or(buffer.len()), end.map(|end| buffer[end]));
            let room = self.input.limits.max_line_bytes.saturating_add(1) - line.len();
            line.extend_from_slice(&buffer[..len.min(room)]);
            self.reader.consume(len + usize::from(terminator.is_some()));
            if terminator == Some(b'\r') && self.reader.fill_buf()?.starts_with(b"\n") {
                self.reader.consume(1);
            }
            if terminator.is_some() {
                return Ok(Some(line));
            }
        }
    }

    fn understand(&mut self, text: &[u8], is_too_long: bool) -> Line {
        let fields = match is_too_long {
            true => Err(format!("it is over the limit of {} bytes; shorten it", self.input.limits.max_line_bytes)),
            false => serde_json::from_slice::<Fields>(text).map_err(|error| not_json(&error)),
        };
        let custom_id =
            fields.as_ref().ok().and_then(|fields| custom_id(fields.custom_id.as_ref()?)).unwrap_or_default();
        let request = fields.and_then(|fields| self.request(&custom_id, fields));
        // A good line has a `custom_id` of its own. Bad ones may be alike, so their numbers tell them apart.
        let number = if request.is_ok() { 0 } else { self.number as u64 };
        let id = LineId(hash(&[self.input.scope.as_bytes(), &number.to_le_bytes(), text]));
        Line { number: self.number, id, custom_id, request }
    }

    fn request(&mut self, custom_id: &Value, Fields { method, url, body, .. }: Fields) -> Result<LineRequest, String> {
        if custom_id.is_null() {
            return Err(format!("it needs a `custom_id`, a string of 1 to {MAX_CUSTOM_ID_BYTES} bytes"));
        }
        let first = *self.custom_ids.entry(hash(&[custom_id.to_string().as_bytes()])).or_insert(self.number);
        if first != self.number {
            return Err(format!("its `custom_id` is that of line {first}; give each line its own"));
        }
        if method.is_some_and(|method| !method.eq_ignore_ascii_case("POST")) {
            return Err("its `method` must be POST".to_owned());
        }
        let url = match (url, self.input.url) {
            (Some(own), Some(common)) if own != common => {
                return Err(format!("its `url` must be the batch's, {common}"));
            }
            (Some(own), _) => own,
            (None, common) => common.ok_or("it needs a `url`, such as /v1/chat/completions")?.to_owned(),
        };
        let body = body.filter(|body| body.get().starts_with('{')).ok_or("it needs a `body` that is an object")?;
        Ok(LineRequest { url, body })
    }
}

/// A data frame's index comes as a number, and goes back as one.
fn custom_id(given: &RawValue) -> Option<Value> {
    let text =
        serde_json::from_str::<String>(given.get()).ok().filter(|id| (1..=MAX_CUSTOM_ID_BYTES).contains(&id.len()));
    text.map(Value::String).or_else(|| serde_json::from_str(given.get()).ok().map(Value::Number))
}

fn not_json(error: &serde_json::Error) -> String {
    // The parser was given one line, so its own count of lines would mislead.
    let problem = error.to_string().replace(" at line 1 column", " at column");
    format!("it is not a request in JSON: {}", String::from_iter(problem.chars().take(PROBLEM_CHARS)))
}

impl Iterator for Lines<'_> {
    type Item = Result<Line, Error>;

    /// Blank lines are passed over.
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let bytes = match self.read_line() {
                Ok(bytes) => bytes?,
                Err(error) => return Some(Err(disk_error(error))),
            };
            self.number += 1;
            let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).trim_ascii();
            let is_too_long = bytes.len() > self.input.limits.max_line_bytes;
            if is_too_long || !text.is_empty() {
                return Some(Ok(self.understand(text, is_too_long)));
            }
        }
    }
}
