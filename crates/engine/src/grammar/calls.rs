//! The grammar of a turn with tool calls, in the model's own syntax.

use serde_json::Value;
use tailrace_core::{ChatOptions, Error};

use super::arguments;
use super::compiler::check_size;
use super::lark::{self, ANY_TEXT, Filling, Lark, Space, any_of, literal};
use crate::syntax::{Body, CallSyntax, Hole, Marker, Part, TextSyntax};

pub(super) struct CallGrammar<'a> {
    lark: Lark<'a>,
    syntax: &'a CallSyntax,
    /// Each tool's name as a terminal, and the rule of its arguments.
    tools: Vec<(String, String)>,
    /// The rule of all that follows the first call's arguments.
    rest: String,
}

fn written(markers: &[Marker]) -> impl Iterator<Item = &Marker> + Clone {
    markers.iter().filter(|marker| !marker.is_tolerated)
}

impl<'a> CallGrammar<'a> {
    /// `tools` has each tool's name, and the schema of its arguments.
    pub fn new(
        mut lark: Lark<'a>,
        syntax: &'a CallSyntax,
        tools: &[(&str, Value)],
        allows_several: bool,
    ) -> Result<Self, Error> {
        let mut rules = Vec::new();
        for (name, schema) in tools {
            let name = if matches!(syntax.body, Body::Object(_)) { inside_quotes(name) } else { (*name).to_owned() };
            rules.push((literal(&name), arguments::rule(&mut lark, &syntax.body, schema)?));
            check_size(lark.source())?;
        }
        let mut grammar = Self { rest: lark.declare(), lark, syntax, tools: rules };
        let next = Vec::from_iter(written(&syntax.next).filter(|_| allows_several).map(|it| grammar.call(&spaced(it))));
        let more = if next.is_empty() { String::new() } else { format!("{}*", any_of(next)) };
        let closing = any_of(
            written(&syntax.closings)
                .map(|closing| grammar.lark.parts(&spaced(closing), Filling::default()) + r#" """#),
        );
        grammar.lark.define(&grammar.rest, &format!("{more} {closing}"));
        Ok(grammar)
    }

    /// An answer that is nothing but calls.
    pub fn calls(mut self) -> String {
        // A bare call is offered only by a syntax that has no other.
        let has_marked = written(&self.syntax.first).any(|marker| !marker.is_bare());
        let markers = written(&self.syntax.first).filter(|marker| !(has_marked && marker.is_bare()));
        // A template whose history has more of a header than its prompt must not make the model write that.
        let is_within_first = |marker: &&Marker| self.syntax.first[0].parts().ends_with(marker.parts());
        let markers = markers.chain(written(&self.syntax.after_text).filter(is_within_first));
        let first = any_of(markers.map(|marker| self.call(marker.parts())));
        self.lark.finish(&format!("{first} {}", self.rest))
    }

    /// Free text, which calls may follow. No way to begin a call that the reply's parser knows is left free.
    pub fn text_or_calls(mut self, text: &TextSyntax, chat: &ChatOptions) -> String {
        let syntax = self.syntax;
        let is_covered =
            |first: &Marker| syntax.after_text.iter().any(|it| words(it.trigger()).eq(words(first.trigger())));
        let mut prose = ANY_TEXT.to_owned();
        let mut calls = Vec::new();
        for marker in written(&syntax.first).filter(|marker| !is_covered(marker)) {
            // Until its name, such a call may be free text, so the two are lexed side by side.
            calls.push(self.call_from(marker.parts(), 0));
            if !lark::has_special(marker.parts()) {
                prose += &format!(" & ~({})", self.call_like(marker, chat));
            }
        }
        let mut prefaced = Vec::new();
        for marker in written(&syntax.after_text) {
            let preface = self.lark.text_through(&prose, "", marker);
            prefaced.push(format!("{preface} {}", self.call(&marker.parts()[marker.trigger().len()..])));
        }

        let plain = self.lark.terminal(&lark::without_triggers(&prose, written(&syntax.after_text)));
        let openings = Vec::from_iter(text.openings.iter().map(|opening| self.lark.marker(opening)));
        let opening = if openings.is_empty() { String::new() } else { format!("{}?", any_of(openings)) };
        let message = self.lark.declare();
        let closing = text.closing.as_ref().map(|closing| format!("({} {message})?", self.lark.marker(closing)));
        calls.extend(prefaced.into_iter().map(|call| format!("{opening} {call}")));
        let with_calls = calls.iter().map(|call| format!("{call} {}", self.rest));
        let text = format!("{opening} {plain} {}", closing.unwrap_or_default());
        self.lark.define(&message, &any_of([text].into_iter().chain(with_calls)));
        self.lark.finish(&message)
    }

    /// A terminal's body, for every text that the parser would take for a call that `marker` opens.
    fn call_like(&self, marker: &Marker, chat: &ChatOptions) -> String {
        let names = |write: fn(&str) -> String| any_of(chat.functions().map(|(name, _)| write(name)));
        let name = names(literal);
        let opening = lark::spelling(marker.parts(), Filling { name: &name, ..Filling::default() }, Space::Any);
        let named = match &self.syntax.body {
            Body::Object(object) => {
                let (key, names) = (literal(&literal(&object.name_key)), names(|name| literal(&literal(name))));
                format!(r"{ANY_TEXT} {key} /\s*:\s*/ {names}")
            }
            _ => String::new(),
        };
        format!(r"/\s*/ {opening} {named} {ANY_TEXT}")
    }

    /// One call of any tool, from `parts` of its marker through its body. What precedes the name is written once for all.
    fn call(&mut self, parts: &[Part]) -> String {
        self.call_from(parts, parts.iter().position(|part| *part == Part::Hole(Hole::Name)).unwrap_or(parts.len()))
    }

    /// As [`Self::call`], where the first `num_shared` of `parts` are the same for all tools.
    fn call_from(&mut self, parts: &[Part], num_shared: usize) -> String {
        let (shared, own) = parts.split_at(num_shared);
        let (heads, tail) = match &self.syntax.body {
            Body::Object(object) => {
                (object.heads.iter().map(|it| [own, it.parts()].concat()).collect(), object.tail.parts())
            }
            _ => (vec![own.to_vec()], &[][..]),
        };
        let mut calls = Vec::new();
        for (name, arguments) in &self.tools {
            let filling = Filling { name, ..Filling::default() };
            let head = any_of(heads.iter().map(|head| self.lark.parts(head, filling)));
            calls.push(format!("{head} {arguments} {}", self.lark.parts(tail, filling)));
        }
        format!("{} {}", self.lark.parts(shared, Filling::default()), self.lark.rule(&calls.join(" | ")))
    }
}

/// The parts of a marker that follows a call's body. Models put a line end before it even where their template has none.
fn spaced(marker: &Marker) -> Vec<Part> {
    let needs_space = matches!(marker.parts().first(), Some(Part::Symbol(_)));
    needs_space.then(|| Part::Space(String::new())).into_iter().chain(marker.parts().iter().cloned()).collect()
}

fn words(parts: &[Part]) -> impl Iterator<Item = &Part> {
    parts.iter().filter(|part| !matches!(part, Part::Space(_)))
}

/// `text` as a JSON string has it.
fn inside_quotes(text: &str) -> String {
    let quoted = literal(text);
    quoted[1..quoted.len() - 1].to_owned()
}
