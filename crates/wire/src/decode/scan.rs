//! A JSON scanner that can stop and go on at any byte, and looks at each byte once.
//!
//! It checks the whole grammar, so that text is told from JSON at the first byte that differs. As it
//! goes, it notes where each value lies, and [`Json`] then reads the record from those notes.
//!
//! It takes 165 ns for an OpenAI chunk on Zen 5. A finder of record boundaries followed by `serde_json` takes 520 ns to
//! make a borrowed tree and 1,590 to make a `Value`, where all of the decoder takes 480. `serde_json` also refuses the
//! half of a surrogate pair that a Python server may send.

use super::json::{Json, Kind, Node};

const MAX_DEPTH: usize = 128;

/// No continuation could make the bytes JSON.
pub(super) struct NotJson;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Value,
    ValueOrClose,
    Key,
    KeyOrClose,
    Colon,
    CommaOrClose,
    Text {
        is_key: bool,
    },
    Escape {
        is_key: bool,
    },
    Hex {
        is_key: bool,
        left: u8,
    },
    Number(Digits),
    /// What is left of it.
    Word(&'static [u8]),
    Whole,
}

#[derive(Clone, Copy, PartialEq)]
enum Digits {
    Sign,
    Zero,
    Integer,
    Point,
    Fraction,
    E,
    ExponentSign,
    Exponent,
}

impl Digits {
    fn then(self, byte: u8) -> Option<Self> {
        use Digits::*;
        Some(match (self, byte) {
            (Sign, b'0') => Zero,
            (Sign | Integer, b'0'..=b'9') => Integer,
            (Zero | Integer, b'.') => Point,
            (Point | Fraction, b'0'..=b'9') => Fraction,
            (Zero | Integer | Fraction, b'e' | b'E') => E,
            (E, b'+' | b'-') => ExponentSign,
            (E | ExponentSign | Exponent, b'0'..=b'9') => Exponent,
            _ => return None,
        })
    }

    fn may_end(self) -> bool {
        matches!(self, Self::Zero | Self::Integer | Self::Fraction | Self::Exponent)
    }
}

#[derive(Default)]
pub(super) struct Scanner {
    state: State,
    /// From the value's first byte on.
    bytes: Vec<u8>,
    nodes: Vec<Node>,
    /// The nodes of the arrays and objects that are not closed yet.
    open: Vec<u32>,
}

pub(super) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

/// How many bytes come before the first quote, backslash or control character.
#[inline]
fn plain_len(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word;
    let (words, tail) = bytes.as_chunks();
    for (index, word) in words.iter().map(|&word| u64::from_le_bytes(word)).enumerate() {
        let special =
            (below(word ^ (ONES * 0x22), 1) | below(word ^ (ONES * 0x5c), 1) | below(word, 0x20)) & (ONES << 7);
        if special != 0 {
            return 8 * index + special.trailing_zeros() as usize / 8;
        }
    }
    8 * words.len() + tail.iter().take_while(|&&byte| !matches!(byte, b'"' | b'\\' | ..0x20)).count()
}

impl Scanner {
    pub fn clear(&mut self) {
        self.state = State::Value;
        self.bytes.clear();
        self.nodes.clear();
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_whole(&self) -> bool {
        self.state == State::Whole
    }

    /// The value, once it is whole, if it is UTF-8.
    pub fn json(&self) -> Option<Json<'_>> {
        Some(Json::new(str::from_utf8(&self.bytes).ok()?, &self.nodes))
    }

    /// Whether what has come so far is UTF-8, but for an unfinished character at its end.
    pub fn may_be_utf8(&self) -> bool {
        str::from_utf8(&self.bytes).err().is_none_or(|error| error.error_len().is_none())
    }

    pub fn is_object(&self) -> bool {
        self.bytes.starts_with(b"{")
    }

    /// The first key of the object that comes after any number of `[`, once its closing quote is there.
    pub fn first_key(&self) -> Option<&[u8]> {
        match &self.nodes[self.nodes.iter().take_while(|node| node.kind == Kind::Array).count()..] {
            [object, key, ..] if object.kind == Kind::Object && key.next != 0 => {
                self.bytes.get(key.start as usize + 1..key.end as usize - 1)
            }
            _ => None,
        }
    }

    /// Takes bytes up to the end of the value, and says how many.
    pub fn push(&mut self, input: &[u8]) -> Result<usize, NotJson> {
        let skipped = if self.bytes.is_empty() { input.iter().take_while(|&&byte| is_space(byte)).count() } else { 0 };
        let (input, base) = (&input[skipped..], self.bytes.len());
        let (mut state, mut at) = (self.state, 0);
        while let Some(&byte) = input.get(at) {
            let place = (base + at) as u32;
            state = match (state, byte) {
                (State::Whole, _) => break,
                (State::Text { is_key }, _) => {
                    at += plain_len(&input[at..]);
                    match input.get(at) {
                        None => break,
                        Some(b'"') if is_key => {
                            self.end(self.nodes.len() - 1, (base + at + 1) as u32);
                            State::Colon
                        }
                        Some(b'"') => self.end(self.nodes.len() - 1, (base + at + 1) as u32),
                        Some(b'\\') => State::Escape { is_key },
                        Some(_) => return Err(NotJson),
                    }
                }
                (State::Escape { is_key }, b'u') => State::Hex { is_key, left: 4 },
                (State::Escape { is_key }, b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't') => {
                    State::Text { is_key }
                }
                (State::Hex { is_key, left: 1 }, _) if byte.is_ascii_hexdigit() => State::Text { is_key },
                (State::Hex { is_key, left }, _) if byte.is_ascii_hexdigit() => State::Hex { is_key, left: left - 1 },
                (State::Number(digits), _) => match digits.then(byte) {
                    Some(digits) => State::Number(digits),
                    // The byte after a number is not part of it.
                    None if digits.may_end() => {
                        state = self.end(self.nodes.len() - 1, place);
                        continue;
                    }
                    None => return Err(NotJson),
                },
                (State::Word(&[last]), _) if byte == last => self.end(self.nodes.len() - 1, place + 1),
                (State::Word([next, rest @ ..]), _) if byte == *next => State::Word(rest),
                (State::Escape { .. } | State::Hex { .. } | State::Word(_), _) => return Err(NotJson),
                _ if is_space(byte) => state,
                (State::Key | State::KeyOrClose, b'"') => self.begin(Kind::Text, place, State::Text { is_key: true }),
                (State::Colon, b':') => State::Value,
                (State::CommaOrClose, b',') if self.is_in(Kind::Object) => State::Key,
                (State::CommaOrClose, b',') => State::Value,
                (State::CommaOrClose | State::KeyOrClose, b'}') if self.is_in(Kind::Object) => self.close(place),
                (State::CommaOrClose | State::ValueOrClose, b']') if self.is_in(Kind::Array) => self.close(place),
                // OpenAI's end mark begins like an array.
                (State::ValueOrClose, b'D') if place == 1 => {
                    self.open.clear();
                    self.nodes[0].kind = Kind::Done;
                    State::Word(b"ONE]")
                }
                (State::Value | State::ValueOrClose, _) => self.begin_value(byte, place)?,
                _ => return Err(NotJson),
            };
            at += 1;
        }
        self.state = state;
        self.bytes.extend_from_slice(&input[..at]);
        Ok(skipped + at)
    }

    #[inline]
    fn begin_value(&mut self, byte: u8, place: u32) -> Result<State, NotJson> {
        let (kind, state) = match byte {
            b'"' => (Kind::Text, State::Text { is_key: false }),
            b'{' | b'[' if self.open.len() < MAX_DEPTH => {
                self.open.push(self.nodes.len() as u32);
                if byte == b'{' { (Kind::Object, State::KeyOrClose) } else { (Kind::Array, State::ValueOrClose) }
            }
            b't' => (Kind::True, State::Word(b"rue")),
            b'f' => (Kind::False, State::Word(b"alse")),
            b'n' => (Kind::Null, State::Word(b"ull")),
            b'-' => (Kind::Number, State::Number(Digits::Sign)),
            _ => (Kind::Number, State::Number(Digits::Sign.then(byte).ok_or(NotJson)?)),
        };
        Ok(self.begin(kind, place, state))
    }

    #[inline]
    fn begin(&mut self, kind: Kind, start: u32, state: State) -> State {
        self.nodes.push(Node { kind, start, end: start, next: 0 });
        state
    }

    #[inline]
    fn end(&mut self, node: usize, end: u32) -> State {
        let next = self.nodes.len() as u32;
        self.nodes[node] = Node { end, next, ..self.nodes[node] };
        if self.open.is_empty() { State::Whole } else { State::CommaOrClose }
    }

    #[inline]
    fn is_in(&self, kind: Kind) -> bool {
        self.open.last().is_some_and(|&node| self.nodes[node as usize].kind == kind)
    }

    #[inline]
    fn close(&mut self, place: u32) -> State {
        let node = self.open.pop().unwrap_or_default();
        self.end(node as usize, place + 1)
    }
}

#[test]
fn it_accepts_what_serde_json_accepts() {
    let parts = [
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        "\"a\"",
        "\"",
        "\\",
        "\\u00e9",
        "0",
        "1",
        "-",
        ".",
        "e",
        "true",
        "nul",
        " ",
        "\n",
        "\"long enough\"",
    ];
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..100_000 {
        let text = String::from_iter((0..rng.usize(1..7)).map(|_| parts[rng.usize(..parts.len())])) + " ";
        let (mut scanner, (head, tail)) = (Scanner::default(), text.as_bytes().split_at(rng.usize(..text.len())));
        let taken = scanner.push(head).and_then(|first| Ok(first + scanner.push(tail)?));
        let is_json = taken.is_ok_and(|taken| scanner.is_whole() && text[taken..].trim().is_empty());
        assert_eq!(is_json, serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok(), "{text:?}");
        accepted += usize::from(is_json);
    }
    assert!(accepted > 1000);
}
