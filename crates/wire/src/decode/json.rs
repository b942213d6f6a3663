//! A scanned record, read where it lies. Whatever is absent or of another type is `None`, and so is `null`.

use std::borrow::Cow;
use std::str::FromStr;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Object,
    Array,
    Text,
    Number,
    True,
    False,
    Null,
    /// `[DONE]`.
    Done,
}

/// A value or a key. Those inside it follow it.
#[derive(Clone, Copy)]
pub(super) struct Node {
    pub kind: Kind,
    pub start: u32,
    pub end: u32,
    /// The first node that is not inside it, or 0 while it is unfinished.
    pub next: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Json<'a> {
    text: &'a str,
    nodes: &'a [Node],
    index: usize,
}

impl<'a> Json<'a> {
    pub(super) fn new(text: &'a str, nodes: &'a [Node]) -> Self {
        Self { text, nodes, index: 0 }
    }

    pub fn kind(self) -> Kind {
        self.nodes[self.index].kind
    }

    /// The value as it was written.
    pub fn source(self) -> &'a str {
        let Node { start, end, .. } = self.nodes[self.index];
        &self.text[start as usize..end as usize]
    }

    fn children(self, kind: Kind) -> impl Iterator<Item = Self> {
        let end = if self.kind() == kind { self.nodes[self.index].next as usize } else { 0 };
        let mut next = self.index + 1;
        std::iter::from_fn(move || {
            let index = Some(next).filter(|&next| next < end)?;
            next = self.nodes[index].next as usize;
            Some(Self { index, ..self })
        })
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        self.children(Kind::Array)
    }

    /// A list's items, or else the value itself.
    pub fn one_or_more(self) -> impl Iterator<Item = Self> {
        self.items().chain((self.kind() != Kind::Array).then_some(self))
    }

    /// Whether it is `""`, `[]` or `{}`, or an object whose values are all `null`.
    pub fn is_empty(self) -> bool {
        match self.kind() {
            Kind::Text => self.unquoted().is_empty(),
            Kind::Array => self.items().next().is_none(),
            Kind::Object => self.entries().next().is_none(),
            _ => false,
        }
    }

    /// Anywhere in the record.
    pub(super) fn has_list_over(self, items: usize) -> bool {
        let is_long = |index| Self { index, ..self }.items().nth(items).is_some();
        self.nodes.len() > items && (0..self.nodes.len()).any(is_long)
    }

    /// Values, and their keys as written: none that we look for has an escape.
    pub fn entries(self) -> impl Iterator<Item = (&'a str, Self)> {
        let mut children = self.children(Kind::Object);
        let entries = std::iter::from_fn(move || children.next().zip(children.next()));
        entries.filter(|(_, value)| value.kind() != Kind::Null).map(|(key, value)| (key.unquoted(), value))
    }

    pub fn get(self, key: &str) -> Option<Self> {
        self.entries().find(|(name, _)| *name == key).map(|(_, value)| value)
    }

    /// The values of several keys, in one pass.
    pub fn pick<const N: usize>(self, keys: [&str; N]) -> [Option<Self>; N] {
        let mut values = [None; N];
        for (name, value) in self.entries() {
            if let Some(index) = keys.iter().position(|&key| key == name) {
                values[index] = Some(value);
            }
        }
        values
    }

    /// The first element of any arrays around a value.
    pub fn unwrapped(self) -> Option<Self> {
        if self.kind() == Kind::Array { self.items().next()?.unwrapped() } else { Some(self) }
    }

    pub fn is_true(self) -> bool {
        self.kind() == Kind::True
    }

    pub fn number<T: FromStr>(self) -> Option<T> {
        self.source().parse().ok()
    }

    fn unquoted(self) -> &'a str {
        let source = self.source();
        &source[1..source.len() - 1]
    }

    pub fn string(self) -> Option<Cow<'a, str>> {
        (self.kind() == Kind::Text).then(|| unescape(self.unquoted()))
    }

    /// A string, or a number's digits.
    pub fn word(self) -> Option<Cow<'a, str>> {
        if self.kind() == Kind::Number { Some(self.source().into()) } else { self.string() }
    }
}

/// The scanner has checked the escapes. Half of a surrogate pair becomes U+FFFD.
pub(super) fn unescape(mut rest: &str) -> Cow<'_, str> {
    if !rest.contains('\\') {
        return rest.into();
    }
    let mut text = String::with_capacity(rest.len());
    while let Some(at) = rest.find('\\') {
        text += &rest[..at];
        rest = &rest[at..];
        if rest.starts_with("\\u") {
            let units = std::iter::from_fn(|| {
                let (digits, after) = rest.strip_prefix("\\u")?.split_at(4);
                rest = after;
                u16::from_str_radix(digits, 16).ok()
            });
            text.extend(char::decode_utf16(units).map(|unit| unit.unwrap_or(char::REPLACEMENT_CHARACTER)));
            continue;
        }
        text.push(match rest.as_bytes()[1] {
            b'b' => '\u{8}',
            b'f' => '\u{c}',
            b'n' => '\n',
            b'r' => '\r',
            b't' => '\t',
            itself => itself.into(),
        });
        rest = &rest[2..];
    }
    (text + rest).into()
}
