//! How a model marks up its reasoning, its text and its tool calls, as data.
//!
//! One [`Syntax`] drives the streaming parser (`reply`), the grammar (`grammar`), and the writing of earlier calls for a
//! template that cannot write them. It is inferred from the chat template (`text::chat`), or is one of [`known`].

pub(crate) mod known;
mod marker;
mod signature;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
pub(crate) mod tests;
mod vocabulary;
mod write;

use std::sync::Arc;

pub(crate) use marker::{Captures, Hole, MAX_RUN, Marker, Match, Part};
pub(crate) use signature::{Signatures, Types, pointer, resolve, target};
pub(crate) use vocabulary::{Symbol, Vocabulary, is_letter};

#[derive(Debug, Default)]
pub(crate) struct Syntax {
    pub reasoning: Option<ReasoningSyntax>,
    pub text: TextSyntax,
    pub calls: Option<CallSyntax>,
}

#[derive(Debug)]
pub(crate) struct ReasoningSyntax {
    pub opening: Marker,
    pub closing: Marker,
}

/// The markers around an answer's text. Most models have none. One with `openings` writes its turn as a series of messages.
#[derive(Clone, Debug, Default)]
pub(crate) struct TextSyntax {
    pub openings: Vec<Marker>,
    pub closing: Option<Marker>,
}

/// A turn's calls are `first body (next body)* closing`. Each list has the template's own marker first.
#[derive(Debug)]
pub(crate) struct CallSyntax {
    /// What leads to the first call's body when no text has come before it.
    pub first: Vec<Marker>,
    /// What leads from text to the first call's body.
    pub after_text: Vec<Marker>,
    /// What leads from one call's body to the next one's.
    pub next: Vec<Marker>,
    pub closings: Vec<Marker>,
    pub body: Body,
}

/// What stands between a call's markers. In all but an `Object`, the marker before it has the tool's name.
#[derive(Debug)]
pub(crate) enum Body {
    /// A JSON object with the name and the arguments.
    Object(Object),
    /// The arguments as a JSON object.
    Json,
    /// A pair of tags for each argument.
    Tags(Tags),
    /// The arguments in a notation that is not quite JSON.
    Literal(Notation),
}

#[derive(Debug)]
pub(crate) struct Object {
    pub name_key: String,
    pub arguments_key: String,
    /// The object up to its arguments. The parser takes its keys in any order.
    pub heads: Vec<Marker>,
    /// The object after its arguments.
    pub tail: Marker,
}

/// An argument is `key padding value padding closing`. A string is bare, and any other value is JSON or Python.
#[derive(Debug)]
pub(crate) struct Tags {
    pub key: Marker,
    /// The white space on each side of a value. Only this much is removed, or code would lose its indentation.
    pub padding: String,
    pub closing: Marker,
    /// What fills the label of `key`, if it has one: the word for a string, then those for other values.
    pub labels: Vec<String>,
    /// What the template puts around a string that has markup, such as XML's CDATA.
    pub verbatim: Option<[Marker; 2]>,
}

#[derive(Debug)]
pub(crate) enum Notation {
    /// `(key="value", flag=True)`.
    Python,
    /// `{key:<|"|>value<|"|>,flag:true}`, with keys in alphabetical order and no escapes.
    Gemma { quote: Marker },
}

/// Whether a key in a [`Notation`] may have `character` without needing quotes.
pub(crate) fn is_keyword(character: char) -> bool {
    is_letter(character) || "-.$@".contains(character)
}

/// The patterns of a [`CallSyntax`]'s markers, as a template writes them.
pub(crate) struct Frame<'a> {
    pub first: &'a str,
    /// `None` if the template shows no text before a call.
    pub after_text: Option<&'a str>,
    /// `None` if the template takes one call a turn.
    pub next: Option<&'a str>,
    pub closing: &'a str,
}

impl Syntax {
    /// Whether this special token ends a message that others may follow in the same turn, as gpt-oss's `<|end|>` does.
    pub fn ends_only_a_message(&self, token: &str) -> bool {
        let closing = self.reasoning.as_ref().filter(|_| !self.text.openings.is_empty()).map(|it| it.closing.parts());
        closing.and_then(<[Part]>::first) == Some(&Part::Symbol(Symbol::Special(token.into())))
    }
}

impl ReasoningSyntax {
    pub fn new([opening, closing]: [&str; 2], vocabulary: &Vocabulary) -> Self {
        Self { opening: Marker::new(opening.trim_end(), vocabulary), closing: Marker::new(closing.trim(), vocabulary) }
    }
}

impl CallSyntax {
    /// Adds to `frame` the slips that models are known to make.
    pub fn new(frame: &Frame<'_>, body: Body, vocabulary: &Vocabulary) -> Self {
        let marker = |pattern: &str| Marker::new(pattern, vocabulary);
        let opening = |pattern: &str| match &body {
            Body::Tags(_) => marker(pattern),
            Body::Literal(Notation::Python) => marker(pattern).before('('),
            _ => marker(pattern).before('{'),
        };
        let is_object = matches!(body, Body::Object(_));
        let with_slips = |pattern: &str| {
            let slips = [is_object.then(|| toggle_list(pattern)), without_id(pattern, vocabulary)];
            let slips = slips.into_iter().flatten().map(|slip| opening(&slip).tolerated());
            let written = opening(pattern);
            // A slip must not make a call out of what the grammar takes for prose.
            let slips = Vec::from_iter(slips.filter(|slip| slip.trigger() == written.trigger()));
            [vec![written], slips].concat()
        };

        let marked = frame.after_text.into_iter().chain([frame.first]).find(|pattern| !marker(pattern).is_bare());
        // Llama 3's calls have no marker, unless they follow text.
        let after_text = marked.or(is_object.then_some(known::PYTHON_TAG)).map(with_slips).unwrap_or_default();
        let mut next = frame.next.map(with_slips).unwrap_or_default();
        let mut closings = vec![marker(frame.closing.trim_end())];
        closings.extend(fragments(frame.closing, vocabulary).iter().map(|fragment| marker(fragment).tolerated()));
        if is_object {
            next.extend(["", ",", ";"].map(|separator| opening(separator).tolerated()));
            closings.extend(["]", &format!("]{}", frame.closing.trim_end())].map(|it| marker(it).tolerated()));
        }
        Self { first: with_slips(frame.first), after_text, next, closings, body }
    }

    /// Whether a call of a tool with this name can be read back.
    pub fn can_name(&self, name: &str) -> bool {
        self.first.iter().take(1).all(|marker| marker.can_hold(Hole::Name, name))
    }
}

/// The same opening with a list's bracket if it has none, and without if it has one.
fn toggle_list(pattern: &str) -> String {
    pattern.trim_end().strip_suffix('[').map_or_else(|| format!("{pattern}["), str::to_owned)
}

/// The same opening without the id that follows its name, and without the tag before that id.
fn without_id(pattern: &str, vocabulary: &Vocabulary) -> Option<String> {
    let (before, after) = pattern.split_once(Hole::Id.placeholder())?;
    let before = before.strip_suffix(vocabulary.words(before).last()?)?;
    before.ends_with(Hole::Name.placeholder()).then(|| format!("{before}{after}"))
}

/// What is left of a closing of several tags when a model omits those at its start or at its end.
fn fragments(closing: &str, vocabulary: &Vocabulary) -> Vec<String> {
    let words = vocabulary.words(closing.trim());
    let tags = (0..words.len()).filter(|&index| vocabulary.is_tag(words[index]));
    let fragments = tags.flat_map(|index| [&words[..=index], &words[index..]]);
    fragments.filter(|fragment| fragment.len() < words.len()).map(<[&str]>::concat).collect()
}

impl Object {
    /// `head` and `tail` are the patterns of the object's text around its arguments.
    pub fn new([name_key, arguments_key]: [&str; 2], head: &str, tail: &str, vocabulary: &Vocabulary) -> Self {
        // Llama 3 writes each of these, whatever its template has.
        let renamed = head.replace("\"parameters\"", "\"arguments\"");
        let typed = |head: &str| head.replacen('{', r#"{"type": "function", "#, 1);
        let mut heads = vec![head.to_owned()];
        if name_key == "name" && renamed != head {
            heads.extend([typed(head), typed(&renamed), renamed]);
        }
        Self {
            name_key: name_key.to_owned(),
            arguments_key: arguments_key.to_owned(),
            heads: heads.iter().map(|head| Marker::new(head, vocabulary)).collect(),
            tail: Marker::new(tail, vocabulary),
        }
    }
}

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Reasoning {
    #[default]
    Never,
    /// The answer has reasoning if it opens with the marker.
    Maybe,
    /// The prompt has opened the reasoning.
    Begun,
}

/// What the answer to one prompt may have beside its text.
#[derive(Clone, Default)]
pub(crate) struct Layout {
    pub syntax: Arc<Syntax>,
    pub reasoning: Reasoning,
    /// The request's tools, unless the answer can call none.
    pub tools: Option<Arc<Signatures>>,
    /// The model knows the syntax only from its prompt, so a grammar holds all its calls.
    pub is_taught: bool,
}

impl Layout {
    /// The markers of reasoning, unless the answer can have none.
    pub fn reasoning_syntax(&self) -> Option<&ReasoningSyntax> {
        self.syntax.reasoning.as_ref().filter(|_| self.reasoning != Reasoning::Never)
    }

    /// The syntax of calls, unless the answer can have none.
    pub fn call_syntax(&self) -> Option<&CallSyntax> {
        self.syntax.calls.as_ref().filter(|_| self.tools.is_some())
    }

    /// A sample of all that the answer may write around its text.
    pub fn markup(&self) -> String {
        let reasoning = self.reasoning_syntax().into_iter().flat_map(|it| [&it.opening, &it.closing]);
        let markers = reasoning.chain(&self.syntax.text.openings).map(Marker::text);
        let call = self.call_syntax().map(|calls| calls.write([("f", &serde_json::json!({"a": "b"}))]));
        markers.chain(call).collect()
    }
}
