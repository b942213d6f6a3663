//! Turns arguments in Python's or Gemma's notation into JSON, while they are still being written.

use std::sync::LazyLock;

use serde_json::{Number, Value};

use super::json::escape;
use super::pending::{Pending, Scan};
use crate::syntax::{MAX_RUN, Marker, Notation, Symbol, is_keyword};

/// As deep as a request's own JSON may be. Reading ends at a bracket beyond that.
const MAX_DEPTH: usize = 128;

static PYTHON_QUOTES: LazyLock<[Marker; 4]> =
    LazyLock::new(|| ["\"", "'", "\"\"\"", "'''"].map(|quote| Marker::default().after(quote)));

#[derive(Default)]
pub(super) struct LiteralReader {
    /// The JSON bracket that closes each open list or object.
    closers: Vec<char>,
    /// The index of the quote that has opened the present string.
    quote: Option<usize>,
    /// An escape sequence of Python's that is not complete yet.
    escape: String,
    /// A key or a value without quotes.
    word: String,
    expects_key: bool,
    /// A comma is written only once something follows it, since Python allows one before a closing bracket.
    owes_comma: bool,
}

impl LiteralReader {
    /// The JSON for the whole of one value in Python's notation.
    pub fn convert(python: &str) -> Option<String> {
        let symbols = format!("(value={python})").chars().map(Symbol::Char).collect();
        let (mut pending, mut json) = (Pending { symbols, is_last: true }, String::new());
        let is_whole = Self::default().read(&Notation::Python, &mut pending, &mut json) && pending.symbols.is_empty();
        Some(json.strip_prefix("{\"value\": ")?.strip_suffix('}').filter(|_| is_whole)?.to_owned())
    }

    /// Moves the arguments from `pending` to `out`. Says whether they have ended.
    pub fn read(&mut self, notation: &Notation, pending: &mut Pending, out: &mut String) -> bool {
        let quotes = match notation {
            Notation::Python => &PYTHON_QUOTES[..],
            Notation::Gemma { quote } => std::slice::from_ref(quote),
        };
        loop {
            let may_come = |index: usize| match self.quote {
                Some(quote) => index == quote && self.escape.is_empty(),
                None => self.word.is_empty(),
            };
            match pending.scan(quotes.iter().zip(0..).filter(|&(_, index)| may_come(index))) {
                Scan::Undecided => return false,
                Scan::Found(found) => {
                    let may_be_text = self.quote.is_some() && matches!(notation, Notation::Python);
                    match may_be_text.then(|| self.ends_string(pending, found.len)) {
                        Some(None) => return false,
                        Some(Some(false)) => self.push_to_string(pending, notation, out),
                        Some(Some(true)) | None => {
                            pending.skip(found.len);
                            self.quote = self.quote.is_none().then_some(found.meaning);
                            self.write("\"", out);
                        }
                    }
                }
                Scan::Absent if self.quote.is_some() => self.push_to_string(pending, notation, out),
                Scan::Absent => {
                    // At markup, the model has left out a bracket.
                    let next = pending.symbols.front().filter(|&symbol| *symbol != Symbol::Char('<'));
                    let Some(&Symbol::Char(character)) = next else { return true };
                    pending.skip(1);
                    self.push_outside_string(character, out);
                    if !(1..=MAX_DEPTH).contains(&self.closers.len()) {
                        return true;
                    }
                }
            }
        }
    }

    /// Whether the quote that ends at `at` ends its string. LFM2.5's templates escape nothing, so a quote is text unless
    /// the rest of a call follows it. `None` until that is certain.
    fn ends_string(&self, pending: &Pending, at: usize) -> Option<bool> {
        let ahead = pending.symbols.range(at..).take(MAX_RUN);
        let is_all = pending.is_last || ahead.len() == MAX_RUN;
        let ahead = String::from_iter(ahead.map(|symbol| if let Symbol::Char(it) = symbol { *it } else { '<' }));
        let mut rest = ahead.trim_start().chars();
        let past_word = |text: &str| text.chars().find(|&it| !is_keyword(it));
        let verdict = match (rest.next(), self.closers.len()) {
            // Another argument follows, or the call's end.
            (Some(','), 1) => past_word(rest.as_str().trim_start()).map(|it| "=)".contains(it)),
            // Another call follows, or the end of the calls.
            (Some(')'), 1) => match rest.as_str().trim_start() {
                after if after.starts_with(is_keyword) => past_word(after).map(|it| it == '('),
                after => after.chars().next().map(|it| "],;<".contains(it)),
            },
            (next, depth) => next.map(|it| it == '<' || depth > 1 && ",:]})".contains(it)),
        };
        verdict.or(is_all.then_some(true))
    }

    fn push_outside_string(&mut self, character: char, out: &mut String) {
        match character {
            ':' | '=' if self.expects_key => {
                self.end_word(out);
                self.expects_key = false;
                out.push_str(": ");
            }
            ',' => {
                self.end_word(out);
                (self.owes_comma, self.expects_key) = (true, self.closers.last() == Some(&'}'));
            }
            '{' | '[' | '(' if self.word.is_empty() => {
                // The outermost parentheses hold keyword arguments, and any others a tuple.
                self.expects_key = character == '{' || self.closers.is_empty();
                self.write(if self.expects_key { "{" } else { "[" }, out);
                self.closers.push(if self.expects_key { '}' } else { ']' });
            }
            '}' | ']' | ')' => {
                self.end_word(out);
                (self.owes_comma, self.expects_key) = (false, false);
                out.extend(self.closers.pop());
            }
            _ if character.is_whitespace() && self.word.is_empty() => {}
            _ => self.word.push(character),
        }
    }

    fn end_word(&mut self, out: &mut String) {
        let word = std::mem::take(&mut self.word);
        match word.trim_end() {
            "" => {}
            key if self.expects_key => self.write(&Value::from(key).to_string(), out),
            "True" | "true" => self.write("true", out),
            "False" | "false" => self.write("false", out),
            "None" | "null" => self.write("null", out),
            number if number.parse::<Number>().is_ok() => self.write(number, out),
            other => {
                // Python also writes numbers such as `.5` and `1.`. Anything else is a string that lacks its quotes.
                let number = other.parse().ok().and_then(Number::from_f64);
                self.write(&number.map_or_else(|| Value::from(other), Value::from).to_string(), out);
            }
        }
    }

    fn write(&mut self, json: &str, out: &mut String) {
        if std::mem::take(&mut self.owes_comma) {
            out.push_str(", ");
        }
        out.push_str(json);
    }

    fn push_to_string(&mut self, pending: &mut Pending, notation: &Notation, out: &mut String) {
        let mut text = String::new();
        pending.take(1).for_each(|symbol| symbol.spell(&mut text));
        if self.escape.is_empty() && !(text == "\\" && matches!(notation, Notation::Python)) {
            return escape(&text, out);
        }
        self.escape += &text;
        if let Some(json) = unescape(&self.escape) {
            out.push_str(&json);
            self.escape.clear();
        }
    }
}

/// What one of Python's escape sequences is within a JSON string. `None` while the sequence is incomplete.
fn unescape(sequence: &str) -> Option<String> {
    let mut characters = sequence.chars().skip(1);
    let (kind, digits) = (characters.next()?, String::from_iter(characters));
    let num_digits = match kind {
        'n' | 'r' | 't' | 'b' | 'f' | '"' | '\\' | '/' => return Some(sequence.to_owned()),
        '\'' => return Some("'".to_owned()),
        '\n' => return Some(String::new()),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => 0,
    };
    let is_hex = digits.chars().all(|digit| digit.is_ascii_hexdigit());
    if is_hex && digits.len() < num_digits {
        return None;
    }
    // JSON has the same sequence, and needs it as it is for half of a surrogate pair.
    if is_hex && kind == 'u' {
        return Some(sequence.to_owned());
    }
    // Python keeps the backslash of a sequence that it does not know.
    let character = u32::from_str_radix(&digits, 16).ok().filter(|_| is_hex).and_then(char::from_u32);
    let mut json = String::new();
    escape(&character.map_or_else(|| sequence.to_owned(), String::from), &mut json);
    Some(json)
}
