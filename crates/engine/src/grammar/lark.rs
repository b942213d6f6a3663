//! Builds grammars in llguidance's Lark syntax, from the markers of a model's own.
//!
//! llguidance's lexer takes the longest match and never goes back. So all of a marker that lies between two special
//! tokens becomes one terminal, and free text is one terminal with the start of the marker that ends it.

use std::collections::HashMap;
use std::fmt::Write;

use llguidance::regex_to_lark;
use serde_json::Value;

use crate::syntax::{Hole, Marker, Part, Symbol};
use crate::text::Text;

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";
/// White space in a marker is bounded, since a small model may write nothing else where it can.
const MAX_SPACE: usize = 8;

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// `ascii_classes` lists those of `\d`, `\w` and `\s` that mean ASCII alone, by their letters.
pub(super) fn regex(pattern: &str, ascii_classes: &str) -> String {
    if pattern.is_empty() { literal("") } else { format!("/{}/", regex_to_lark(pattern, ascii_classes)) }
}

/// A choice between `options`, which must not be empty.
pub(super) fn any_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(options).join(" | "))
}

/// The terminals that fill a marker's holes.
#[derive(Clone, Copy, Default)]
pub(super) struct Filling<'a> {
    pub name: &'a str,
    pub key: &'a str,
    pub label: &'a str,
}

pub(super) struct Lark<'a> {
    text: &'a Text,
    source: String,
    /// The name of each definition by its body, so that a repeated one is written once.
    names: HashMap<String, String>,
    num_names: usize,
}

impl<'a> Lark<'a> {
    pub fn new(text: &'a Text) -> Self {
        Self { text, source: String::new(), names: HashMap::new(), num_names: 0 }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.source)
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// A name for a rule that is to be [defined](Self::define) later, as one that refers to itself must be.
    pub fn declare(&mut self) -> String {
        self.num_names += 1;
        format!("rule{}", self.num_names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        _ = writeln!(self.source, "{name}: {}", if body.trim().is_empty() { "\"\"" } else { body });
    }

    fn named(&mut self, kind: &str, attributes: &str, body: &str) -> String {
        let key = format!("{kind}{attributes}{body}");
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let name = self.declare().replace("rule", kind);
        self.define(&format!("{name}{attributes}"), body);
        self.names.insert(key, name.clone());
        name
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.named("rule", "", body)
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.named("TEXT", "", body)
    }

    /// `parts` as a series of terminals and special tokens.
    pub fn parts(&mut self, parts: &[Part], filling: Filling<'_>) -> String {
        let mut items = Vec::new();
        for stretch in parts.split_inclusive(|part| special(part).is_some()) {
            let token = stretch.last().and_then(special);
            let spelled = &stretch[..stretch.len() - usize::from(token.is_some())];
            // Tokens that the template joins need no white space between them.
            let is_joint = token.is_some() && spelled == [Part::Space(String::new())];
            if !is_joint && !spelled.iter().all(|part| matches!(part, Part::Before(_))) {
                items.push(self.terminal(&spelling(spelled, filling, Space::Bounded)));
            }
            items.extend(token.and_then(|token| self.text.id_of(token)).map(|id| format!("<[{id}]>")));
        }
        items.join(" ")
    }

    pub fn marker(&mut self, marker: &Marker) -> String {
        self.parts(marker.parts(), Filling::default())
    }

    /// Text that fits the terminal `text`, then the terminal `gap`, then the [trigger](Marker::trigger) of `marker`,
    /// which the text itself cannot have.
    pub fn text_through(&mut self, text: &str, gap: &str, marker: &Marker) -> String {
        let trigger = marker.trigger();
        match trigger.split_last() {
            Some((last, before)) if special(last).is_some() => {
                let before = spelling(before, Filling::default(), Space::Any);
                let text = self.terminal(&format!("({text}) {gap} {before}"));
                format!("{text} {}", self.parts(std::slice::from_ref(last), Filling::default()))
            }
            _ => {
                let text = if text == ANY_TEXT { text.to_owned() } else { without_triggers(text, [marker]) };
                let trigger = spelling(trigger, Filling::default(), Space::Any);
                let text = self.terminal(&format!("({text}) {gap} {trigger}"));
                self.named("rule", "[lazy]", &text)
            }
        }
    }

    /// Text as in [`Self::text_through`], and the whole of `marker`.
    pub fn text_until(&mut self, text: &str, gap: &str, marker: &Marker) -> String {
        let rest = self.parts(&marker.parts()[marker.trigger().len()..], Filling::default());
        format!("{} {rest}", self.text_through(text, gap, marker))
    }
}

fn special(part: &Part) -> Option<&str> {
    if let Part::Symbol(Symbol::Special(token)) = part { Some(token) } else { None }
}

pub(super) fn has_special(parts: &[Part]) -> bool {
    parts.iter().any(|part| special(part).is_some())
}

/// A terminal's body, for what fits `text` and spells out the trigger of none of `markers`.
pub(super) fn without_triggers<'a>(text: &str, markers: impl IntoIterator<Item = &'a Marker>) -> String {
    let spelled = markers.into_iter().map(Marker::trigger).filter(|trigger| !has_special(trigger));
    let triggers = spelled.map(|trigger| spelling(trigger, Filling::default(), Space::Any));
    triggers.fold(format!("({text})"), |text, trigger| format!("{text} & ~({ANY_TEXT} {trigger} {ANY_TEXT})"))
}

/// How much white space a marker may have where its template has some.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Space {
    /// As much as the model is allowed to write.
    Bounded,
    /// As much as the parser would read.
    Any,
}

/// A terminal's body, for parts that have no special token.
pub(super) fn spelling(parts: &[Part], filling: Filling<'_>, space: Space) -> String {
    let mut items = vec![literal("")];
    let mut previous = None;
    for run in parts.chunk_by(|a, b| matches!((a, b), (Part::Symbol(_), Part::Symbol(_)))) {
        items.push(match &run[0] {
            Part::Symbol(_) => {
                let mut text = String::new();
                run.iter().for_each(|part| {
                    if let Part::Symbol(symbol) = part {
                        symbol.spell(&mut text)
                    }
                });
                literal(&text)
            }
            Part::Space(_) if space == Space::Any => r"/\s*/".to_owned(),
            Part::Space(written) if written == " " && previous == Some(&Part::Symbol(Symbol::Char(':'))) => {
                "/ ?/".to_owned()
            }
            // White space may be all that ends a name.
            Part::Space(written) => {
                format!(
                    r"/[ \n\t]{{{},{}}}/",
                    u8::from(matches!(previous, Some(Part::Hole(_)))),
                    written.len().max(MAX_SPACE)
                )
            }
            Part::Hole(Hole::Name) => filling.name.to_owned(),
            Part::Hole(Hole::Key) => filling.key.to_owned(),
            Part::Hole(Hole::Label) => filling.label.to_owned(),
            Part::Hole(Hole::Id) => "/[A-Za-z0-9_-]{1,40}/".to_owned(),
            Part::Hole(Hole::Index) => "/[0-9]{1,4}/".to_owned(),
            Part::Before(character) if space == Space::Any => literal(&character.to_string()),
            Part::Before(_) => String::new(),
        });
        previous = run.last();
    }
    items.join(" ")
}
