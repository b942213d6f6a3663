//! Infers the syntax of tool calls from how a template writes sample calls, and takes it only if they parse back.

use std::sync::Arc;

use serde_json::{Value, json};
use tailrace_core::{Answer, Piece, Prompt, Request};

use super::probe::{ANSWER, IDS, KEYS, NAMES, Probe, VALUES};
use super::turn::Turn;
use super::words::{split_common_prefix, split_common_suffix};
use crate::reply::ReplyParser;
use crate::syntax::{
    Body, CallSyntax, Frame, Hole, Layout, Marker, Notation, Object, Reasoning, Signatures, Syntax, Tags, Vocabulary,
    is_letter,
};

/// The arguments from which a syntax is inferred.
fn strings() -> Value {
    json!({KEYS[0]: VALUES[0], KEYS[1]: VALUES[1]})
}

/// Whether the template writes a call's name and its arguments at all.
pub(super) fn are_written(probe: &Probe<'_>) -> bool {
    probe.calls("", &[&strings()]).is_some_and(|turn| turn.contains(NAMES[0]) && turn.contains(VALUES[0]))
}

pub(super) fn infer(probe: &Probe<'_>, turn: &Turn<'_>) -> Option<CallSyntax> {
    let pattern = |text, arguments: &[&Value]| Some(with_holes(&turn.reply(&probe.calls(text, arguments)?)?));
    let arguments = strings();
    let one = pattern("", &[&arguments])?;
    let (body, text) = find_body(&one, &|arguments| pattern("", &[arguments]), probe.vocabulary)?;
    let (first, closing) = one.split_once(text)?;

    let two = pattern("", &[&arguments, &arguments]).unwrap_or_default();
    let between = Vec::from_iter(two.split(text));
    let with_text = pattern(ANSWER, &[&arguments]).unwrap_or_default();
    let after_text = with_text.split_once(text).and_then(|(lead, _)| lead.split_once(ANSWER));
    let after_message = turn.message_break().map(|it| format!("{it}{first}"));
    let frame = Frame {
        first,
        after_text: after_text.map(|(_, markup)| turn.past_reasoning(markup)).or(after_message.as_deref()),
        next: (between.len() == 3).then(|| between[1]),
        // DeepSeek R1's template closes its calls only if there are several.
        closing: between.get(2).copied().filter(|it| it.starts_with(closing.trim_end())).unwrap_or(closing),
    };
    Some(CallSyntax::new(&frame, body, probe.vocabulary))
}

/// A rendering with placeholders for what differs from call to call.
fn with_holes(reply: &str) -> String {
    let samples = NAMES.map(|name| (name, Hole::Name)).into_iter().chain(IDS.map(|id| (id, Hole::Id)));
    let text = samples.fold(reply.to_owned(), |text, (sample, hole)| text.replace(sample, hole.placeholder()));
    let mut pattern = String::new();
    for (at, character) in text.char_indices() {
        let is_alone = || !text[..at].ends_with(is_letter) && !text[at + 1..].starts_with(is_letter);
        match character {
            '0'..='2' if is_alone() => pattern += Hole::Index.placeholder(),
            _ => pattern.push(character),
        }
    }
    pattern
}

/// The kind of body that a call with [`strings`] has, and the part of `call` that is this body. `render` gives the same
/// call with other arguments.
fn find_body<'a>(
    call: &'a str,
    render: &dyn Fn(&Value) -> Option<String>,
    vocabulary: &Vocabulary,
) -> Option<(Body, &'a str)> {
    let (lead, rest) = call.split_once(KEYS[0])?;
    let (before_value, rest) = rest.split_once(VALUES[0])?;
    let (between, rest) = rest.split_once(KEYS[1])?;
    let (_, tail) = rest.split_once(VALUES[1])?;
    let values_end = call.len() - tail.len();
    let bracketed = |opening, closing| Some(lead.rfind(opening)?..values_end + tail.find(closing)? + 1);

    if let Some(range) = bracketed('{', '}') {
        if serde_json::from_str(&call[range.clone()]).ok() == Some(strings()) {
            let json = (Body::Json, &call[range.clone()]);
            return Some(find_object(call, range, vocabulary).unwrap_or(json));
        }
        if let Some(quote) =
            before_value.strip_prefix(':').map(str::trim).filter(|it| lead.ends_with('{') && !it.is_empty())
        {
            return Some((Body::Literal(Notation::Gemma { quote: Marker::new(quote, vocabulary) }), &call[range]));
        }
    }
    if lead.ends_with('(') && before_value.starts_with('=') {
        return Some((Body::Literal(Notation::Python), &call[bracketed('(', ')')?]));
    }

    let (closing, key_opening) = split_common_prefix(between, tail, vocabulary);
    let (head, _) = split_common_suffix(lead, key_opening, vocabulary);
    let tags = find_tags(key_opening, before_value, closing, render, vocabulary)?;
    Some((Body::Tags(tags), call.get(head.trim_end().len()..values_end + closing.len())?))
}

/// The JSON object that has both the name and the `arguments` of `call`, if there is one.
fn find_object<'a>(
    call: &'a str,
    arguments: std::ops::Range<usize>,
    vocabulary: &Vocabulary,
) -> Option<(Body, &'a str)> {
    let name = Hole::Name.placeholder();
    call[..arguments.start].match_indices('{').find_map(|(start, _)| {
        let mut values = serde_json::Deserializer::from_str(&call[start..]).into_iter::<Value>();
        let (object, end) = (values.next()?.ok()?, start + values.byte_offset());
        let key_of = |value: Value| Some(object.as_object()?.iter().find(|(_, it)| **it == value)?.0.as_str());
        let keys = [key_of(name.into())?, key_of(strings())?];
        let [head, tail] = [call.get(start..arguments.start)?, call.get(arguments.end..end)?];
        // A name before the object is what a parser meets first.
        let is_named_here = !call[..start].contains(name);
        is_named_here.then(|| (Body::Object(Object::new(keys, head, tail, vocabulary)), &call[start..end]))
    })
}

/// The tags of an argument, from what stands before its key, between that and a string, and after the string.
fn find_tags(
    key_opening: &str,
    before_value: &str,
    closing: &str,
    render: &dyn Fn(&Value) -> Option<String>,
    vocabulary: &Vocabulary,
) -> Option<Tags> {
    let key_closing = before_value.trim_end();
    let padding = &before_value[key_closing.len()..];
    let closing = closing.strip_prefix(padding).filter(|closing| !closing.trim().is_empty())?;
    let after_key = |value: Value| Some(render(&json!({KEYS[0]: value}))?.split_once(KEYS[0])?.1.to_owned());

    // A label is a word that changes with the type of the value.
    let mut words = vocabulary.words(key_closing);
    let mut labels = Vec::new();
    for value in [json!(7), json!(7.5), json!(true), json!(null), json!([]), json!({})] {
        let other = after_key(value).unwrap_or_default();
        let mut pairs = vocabulary.words(key_closing).into_iter().zip(vocabulary.words(&other)).enumerate();
        if let Some((index, (of_string, of_other))) = pairs.find(|(_, (word, other))| word != other) {
            words[index] = Hole::Label.placeholder();
            for label in [of_string, of_other].map(str::to_owned) {
                labels.extend((!labels.contains(&label)).then_some(label));
            }
        }
    }

    let marked_up = format!("<{}\n>", VALUES[0]);
    let verbatim = after_key(marked_up.as_str().into()).and_then(|text| {
        let (opening, rest) = text.strip_prefix(before_value)?.split_once(&marked_up)?;
        let end = &rest[..rest.find(closing)? + closing.len()];
        (!opening.is_empty()).then(|| [Marker::default().after(opening), Marker::new(end, vocabulary)])
    });
    // One template has white space only before its first key, and another only before the later ones.
    let space = if key_opening.starts_with(char::is_whitespace) { "" } else { "\n" };
    let key = [space, key_opening, Hole::Key.placeholder(), &words.concat()].concat();
    let [key, closing] = [&key, closing].map(|pattern| Marker::new(pattern, vocabulary));
    Some(Tags { key, padding: padding.to_owned(), closing, labels, verbatim })
}

/// Whether calls that the template writes are parsed back whole, with nothing of them left over as text.
pub(super) fn parse_back(probe: &Probe<'_>, turn: &Turn<'_>, syntax: &Arc<Syntax>) -> bool {
    let mut request = Request::new(Prompt::Text(String::new()));
    request.chat = probe.options.clone();
    let properties = json!({KEYS[0]: {"type": "string"}, KEYS[1]: {"type": "array"}});
    let tool = |name| json!({"function": {"name": name, "parameters": {"properties": properties}}});
    request.chat.tools = NAMES.map(tool).into();
    let tools = Some(Arc::new(Signatures::of(&request.chat)));
    let layout = Layout { syntax: Arc::clone(syntax), reasoning: Reasoning::Maybe, tools, is_taught: false };

    let parses_back = |arguments: &[&Value]| {
        let Some(reply) = probe.calls("", arguments).and_then(|text| turn.reply(&text)) else { return false };
        let (mut parser, mut piece) = (ReplyParser::new(layout.clone(), &request), Piece::default());
        parser.feed(probe.vocabulary.symbols(&reply));
        parser.parse(false, true, &mut piece);
        let has_text = !piece.text.trim().is_empty();
        let calls = Answer { pieces: vec![piece], ..Answer::default() }.tool_calls();
        let parsed = calls.iter().map(|call| (call.name.as_str(), serde_json::from_str(&call.arguments).ok()));
        !has_text && parsed.eq(NAMES.into_iter().zip(arguments.iter().map(|&it| Some(it.clone()))))
    };
    let (mixed, none) = (json!({KEYS[0]: "7", KEYS[1]: [7, true, VALUES[0]]}), json!({}));
    let shows_two = probe.calls("", &[&mixed, &mixed]).and_then(|text| turn.reply(&text));
    let shows_two = shows_two.is_some_and(|reply| reply.contains(NAMES[1]));
    parses_back(&[&mixed]) && parses_back(&[&none]) && (!shows_two || parses_back(&[&none, &mixed]))
}
