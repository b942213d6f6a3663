//! What a syntax must know of a tokenizer, and how markup is cut into words.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

/// The unit in which a reply is read. Text that merely spells a special token is a run of `Char`s.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Symbol {
    Char(char),
    Special(Arc<str>),
}

impl Symbol {
    pub fn is_space(&self) -> bool {
        matches!(self, Self::Char(character) if character.is_whitespace())
    }

    pub fn spell(&self, out: &mut String) {
        match self {
            Self::Char(character) => out.push(*character),
            Self::Special(token) => out.push_str(token),
        }
    }
}

#[derive(Default)]
pub(crate) struct Vocabulary {
    specials: BTreeSet<Arc<str>>,
    /// The tokens that end an answer.
    ends: Vec<String>,
}

impl Vocabulary {
    pub fn new(specials: impl IntoIterator<Item = String>, ends: Vec<String>) -> Self {
        Self { specials: specials.into_iter().filter(|token| !token.is_empty()).map(Arc::from).collect(), ends }
    }

    /// Where the first end token in `text` begins.
    pub fn find_end(&self, text: &str) -> Option<usize> {
        self.ends.iter().filter_map(|token| text.find(token)).min()
    }

    /// The longest special token with which `text` begins.
    fn special_at(&self, text: &str) -> Option<&Arc<str>> {
        let first = text.get(..text.ceil_char_boundary(1))?;
        let candidates = self.specials.range::<str, _>((Bound::Included(first), Bound::Included(text)));
        candidates.rev().find(|token| text.starts_with(&***token))
    }

    /// `text` as a model would write it, with each special token as one symbol.
    pub fn symbols(&self, mut text: &str) -> Vec<Symbol> {
        let mut symbols = Vec::new();
        while let Some(character) = text.chars().next() {
            let special = self.special_at(text);
            text = &text[special.map_or(character.len_utf8(), |token| token.len())..];
            symbols.push(special.cloned().map_or(Symbol::Char(character), Symbol::Special));
        }
        symbols
    }

    /// Cuts markup into special tokens, tags, runs of letters, runs of white space, and single other characters. Two
    /// renderings are compared by these, so that `</a>` and `</b>` have no `</` in common.
    pub fn words<'a>(&self, mut text: &'a str) -> Vec<&'a str> {
        let mut words = Vec::new();
        while let Some(first) = text.chars().next() {
            let run = |is_part: fn(char) -> bool| text.find(|character| !is_part(character)).unwrap_or(text.len());
            let plain = || run(is_letter).max(run(char::is_whitespace)).max(first.len_utf8());
            let len = self.special_at(text).map(|token| token.len()).or(tag_len(text)).unwrap_or_else(plain);
            words.push(&text[..len]);
            text = &text[len..];
        }
        words
    }

    /// Whether one of [`Self::words`] is markup that prose would not have.
    pub fn is_tag(&self, word: &str) -> bool {
        self.specials.contains(word) || tag_len(word).is_some()
    }
}

pub(crate) fn is_letter(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// The length of the `<tag>` or `[TAG]` with which `text` begins.
fn tag_len(text: &str) -> Option<usize> {
    let (is_inside, end): (fn(char) -> bool, _) = match text.chars().next()? {
        '<' => (|character| !character.is_whitespace() && !"<>{=".contains(character), '>'),
        '[' => (|character| character.is_ascii_uppercase() || "/_".contains(character), ']'),
        _ => return None,
    };
    let len = text[1..].find(|character| !is_inside(character)).filter(|&len| len > 0)?;
    text[1 + len..].starts_with(end).then_some(len + 2)
}
