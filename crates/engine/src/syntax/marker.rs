//! A stretch of markup, such as `<tool_call>\n<function={name}>`, and how a reply is matched against it.

use std::collections::VecDeque;

use super::vocabulary::{Symbol, Vocabulary};

/// The most characters in a hole, or in a run of white space within a marker. This bounds how far a parser looks ahead,
/// which keeps parsing linear.
pub(crate) const MAX_RUN: usize = 256;

/// A place in a marker whose text varies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hole {
    /// The name of the tool.
    Name,
    /// The name of an argument.
    Key,
    /// A word that says whether an argument is a string.
    Label,
    Id,
    /// The call's number in its turn.
    Index,
}

impl Hole {
    const ALL: [Self; 5] = [Self::Name, Self::Key, Self::Label, Self::Id, Self::Index];

    /// How the hole is written in the pattern of a marker.
    pub fn placeholder(self) -> &'static str {
        match self {
            Self::Name => "{name}",
            Self::Key => "{key}",
            Self::Label => "{label}",
            Self::Id => "{id}",
            Self::Index => "{index}",
        }
    }

    /// Whether `character` belongs to the hole, when `next` is the part that follows it.
    fn holds(self, character: char, next: Option<&Part>) -> bool {
        let begins_next = matches!(next, Some(&(Part::Symbol(Symbol::Char(it)) | Part::Before(it))) if it == character);
        let ends_word = character.is_whitespace() && !(self == Self::Key && character == ' ');
        !begins_next && !ends_word && character != '<'
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    Symbol(Symbol),
    /// White space as the template writes it. A reply may have more or none.
    Space(String),
    Hole(Hole),
    /// The character that must come next, and is no part of the marker.
    Before(char),
}

/// The text of a marker's holes.
#[derive(Debug, Default)]
pub(crate) struct Captures {
    pub name: String,
    pub key: String,
    pub label: String,
}

pub(crate) enum Match {
    /// The marker takes this many symbols.
    Whole(usize, Captures),
    /// The symbols ran out. The marker `is_begun` if they were enough to tell it from prose.
    Partial {
        is_begun: bool,
    },
    None,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Marker {
    parts: Vec<Part>,
    /// How many of `parts` make up [`Self::trigger`].
    trigger_len: usize,
    /// Models write this marker by mistake. The parser reads it, and the grammar does not offer it.
    pub is_tolerated: bool,
}

impl Marker {
    /// `pattern` is markup with the [placeholders](Hole::placeholder) of its holes.
    pub fn new(pattern: &str, vocabulary: &Vocabulary) -> Self {
        let mut parts = Vec::new();
        let mut first_tag_end = None;
        let mut rest = pattern;
        loop {
            let holes = Hole::ALL.into_iter().filter_map(|hole| Some((rest.find(hole.placeholder())?, hole)));
            let hole = holes.min_by_key(|&(at, _)| at);
            let words = vocabulary.words(&rest[..hole.map_or(rest.len(), |(at, _)| at)]);
            let is_loose = |word: &str| vocabulary.is_tag(word) || ["{", "["].contains(&word);
            for (index, &word) in words.iter().enumerate() {
                if word.trim().is_empty() {
                    parts.push(Part::Space(word.to_owned()));
                    continue;
                }
                let previous = words[..index].last().filter(|previous| !previous.trim().is_empty());
                if previous.is_some_and(|previous| is_loose(previous) || is_loose(word)) {
                    parts.push(Part::Space(String::new()));
                }
                parts.extend(vocabulary.symbols(word).into_iter().map(Part::Symbol));
                first_tag_end = first_tag_end.or(vocabulary.is_tag(word).then_some(parts.len()));
            }
            let Some((at, hole)) = hole else { break };
            parts.push(Part::Hole(hole));
            rest = &rest[at + hole.placeholder().len()..];
        }
        let first_hole = parts.iter().position(|part| matches!(part, Part::Hole(_)));
        let first_special = parts.iter().position(|part| matches!(part, Part::Symbol(Symbol::Special(_))));
        let ends = [first_tag_end, first_hole, first_special.map(|at| at + 1)];
        let end = ends.into_iter().flatten().min().unwrap_or(parts.len());
        let trigger_len = parts[..end].iter().rposition(|part| !matches!(part, Part::Space(_))).map_or(0, |at| at + 1);
        Self { parts, trigger_len, is_tolerated: false }
    }

    /// The same marker after exactly `text`, whose white space counts.
    pub fn after(mut self, text: &str) -> Self {
        self.parts.splice(..0, text.chars().map(|character| Part::Symbol(Symbol::Char(character))));
        self.trigger_len += text.chars().count();
        self
    }

    /// The same marker, where `character` follows it.
    pub fn before(mut self, character: char) -> Self {
        if !matches!(self.parts.last(), Some(Part::Space(_) | Part::Hole(_))) {
            self.parts.push(Part::Space(String::new()));
        }
        self.parts.push(Part::Before(character));
        self
    }

    pub fn tolerated(self) -> Self {
        Self { is_tolerated: true, ..self }
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// The start of the marker that tells it from prose: through its first tag or special token, or up to its first hole.
    pub fn trigger(&self) -> &[Part] {
        &self.parts[..self.trigger_len]
    }

    /// Whether the marker would match anywhere.
    pub fn is_blank(&self) -> bool {
        self.parts.iter().all(|part| matches!(part, Part::Space(_)))
    }

    /// Whether prose could begin as the marker does, because its trigger is at most brackets and quotes.
    pub fn is_bare(&self) -> bool {
        self.trigger().iter().all(|part| match part {
            Part::Symbol(Symbol::Char(character)) => "[{\"".contains(*character),
            Part::Symbol(Symbol::Special(_)) => false,
            _ => true,
        })
    }

    /// The marker as its template would write it, in the call that has this `index` in its turn.
    pub fn write(&self, captures: &Captures, index: usize) -> String {
        let mut text = String::new();
        for part in &self.parts {
            match part {
                Part::Symbol(symbol) => symbol.spell(&mut text),
                Part::Space(space) => text += space,
                Part::Hole(Hole::Name) => text += &captures.name,
                Part::Hole(Hole::Key) => text += &captures.key,
                Part::Hole(Hole::Label) => text += &captures.label,
                Part::Hole(Hole::Id) => text += &format!("call{index:05}"),
                Part::Hole(Hole::Index) => text += &index.to_string(),
                Part::Before(_) => {}
            }
        }
        text
    }

    /// The text of a marker that has no holes, without the white space around it.
    pub fn text(&self) -> String {
        self.write(&Captures::default(), 0).trim().to_owned()
    }

    /// Matches the marker against the start of `symbols`.
    pub fn matches(&self, symbols: &VecDeque<Symbol>) -> Match {
        let mut captures = Captures::default();
        let mut at = 0;
        for (index, part) in self.parts.iter().enumerate() {
            if matches!(part, Part::Space(_) | Part::Hole(_)) {
                at += symbols.range(at..).take(MAX_RUN).take_while(|symbol| symbol.is_space()).count();
            }
            let mut filling = String::new();
            if let Part::Hole(hole) = part {
                let characters = symbols.range(at..).take(MAX_RUN + 1).map_while(|symbol| match *symbol {
                    Symbol::Char(it) if hole.holds(it, self.parts.get(index + 1)) => Some(it),
                    _ => None,
                });
                filling.extend(characters.inspect(|_| at += 1));
            }
            let Some(next) = symbols.get(at) else {
                return Match::Partial { is_begun: index >= self.trigger_len && !self.is_bare() };
            };
            match part {
                Part::Symbol(symbol) if symbol == next => at += 1,
                Part::Before(character) if *next == Symbol::Char(*character) => {}
                Part::Space(_) => {}
                Part::Symbol(_) | Part::Before(_) => return Match::None,
                Part::Hole(_) if !(1..=MAX_RUN).contains(&filling.chars().count()) => return Match::None,
                Part::Hole(Hole::Name) => captures.name = filling,
                Part::Hole(Hole::Key) => captures.key = filling.trim_end().to_owned(),
                Part::Hole(Hole::Label) => captures.label = filling,
                Part::Hole(Hole::Id | Hole::Index) => {}
            }
        }
        Match::Whole(at, captures)
    }

    /// Whether `text` would be read back whole from each `hole` of this kind.
    pub fn can_hold(&self, hole: Hole, text: &str) -> bool {
        let mut places = (0..self.parts.len()).filter(|&index| self.parts[index] == Part::Hole(hole));
        places.all(|index| {
            let is_held = |character| hole.holds(character, self.parts.get(index + 1));
            (1..=MAX_RUN).contains(&text.chars().count()) && text.chars().all(is_held)
        })
    }
}
