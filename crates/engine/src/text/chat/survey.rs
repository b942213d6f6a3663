//! Tries every chat template in a folder: each writes turns with calls, which must parse back at any cut and pass the grammar.
//!
//! `TEMPLATES=folder cargo test -p tailrace-engine --lib survey -- --ignored --nocapture`

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tailrace_core::{Answer, Message, Prompt, Request, ToolChoice};

use super::discovery::Findings;
use super::history::Chat;
use super::probe::Probe;
use super::words::{split_common_prefix, split_common_suffix};
use super::{ChatFormat, tools};
use crate::syntax::testing::{END, Markup, Model, summary};
use crate::syntax::{Marker, Reasoning, Vocabulary, known};

const THOUGHT: &str = "Is 1 < 2?";
const TEXT: &str = "Let me look.";

fn tools() -> Vec<Value> {
    let typed = |kind: &str| json!({"type": kind, "description": "A value."});
    let mut rows = typed("array");
    rows["items"] = json!({"type": "object", "properties": {"a": typed("string"), "b": typed("boolean")}});
    rows["items"]["additionalProperties"] = false.into();
    let properties = json!({
        "code": typed("string"), "count": typed("integer"), "digits": typed("string"), "flag": typed("boolean"),
        "ratio": typed("number"), "rows": rows,
    });
    let tool = |name: &str, properties: Value| {
        let parameters = json!({"type": "object", "properties": properties, "required": []});
        json!({"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}})
    };
    vec![tool("edit_file", properties), tool("get-time2", json!({}))]
}

/// Arguments that try a parser: quotes, markup, indentation, digits that are a string, and nesting.
fn hard_arguments() -> Value {
    let code = "  if a < b:\n\tprint(\"é\\水\", 'x') # {1}\n";
    let rows = json!([{"a": "x, y", "b": true}, {"a": "", "b": false}]);
    json!({"code": code, "count": -12, "digits": "42", "flag": true, "ratio": 0.5, "rows": rows})
}

/// The grammar offers one way to escape a string and to nest values, where templates differ. These need neither.
fn plain_arguments() -> Value {
    json!({"code": "a < b", "count": -12, "digits": "42", "flag": true, "ratio": 0.5})
}

type Call = (&'static str, Value);

struct Subject<'a> {
    model: &'a Model,
    format: &'a ChatFormat,
    probe: Probe<'a>,
    request: Request,
}

impl Subject<'_> {
    /// What the model would write for a turn: its rendering, less the prompt and less the end of every turn.
    fn reply(&self, text: &str, calls: &[Call]) -> Option<String> {
        let call = |((name, arguments), index): (&Call, u32)| {
            let function = json!({"name": name, "arguments": arguments});
            json!({"id": format!("survey00{index}"), "type": "function", "function": function})
        };
        let mut message = Message::new("assistant", text);
        let plain = self.probe.turns(&[Message::new("assistant", TEXT)])?;
        let layout = self.model.layout(&self.request).ok()?;
        let prompt = self.probe.generation_prompt([])?;
        let markers = layout.reasoning_syntax().map(|it| [&it.opening, &it.closing].map(Marker::text));
        let [opening, closing] = markers.unwrap_or_default();
        let is_closed = prompt.ends_with(&format!("{opening}{closing}"));
        if layout.reasoning != Reasoning::Never && !is_closed {
            message.extra.insert("reasoning".to_owned(), THOUGHT.into());
        }
        if !calls.is_empty() {
            message.extra.insert("tool_calls".to_owned(), calls.iter().zip(1..).map(call).collect());
        }
        let mut chat = Chat { messages: vec![message], options: Default::default() };
        if !self.format.findings.writes_calls {
            tools::write_calls(&mut chat, layout.call_syntax()?);
        }
        let turn = self.probe.turns(&chat.messages)?;
        let (shared, reply) = split_common_prefix(&turn, &prompt, self.probe.vocabulary);
        // Command R+'s prompt has a turn that its history lacks.
        let unshared = split_common_prefix(&prompt, shared, self.probe.vocabulary).1;
        let last_word = self.probe.vocabulary.words(unshared.trim()).pop().unwrap_or_default();
        let reply = reply.strip_prefix(last_word).unwrap_or(reply);
        let reply = split_common_suffix(reply, plain.split_once(TEXT)?.1, self.probe.vocabulary).0;
        // DeepSeek's templates spell out their end token, and write text after it.
        let ends = known::END_TOKENS.into_iter().chain([END, "<｜end▁of▁sentence｜>"]);
        let reply = reply[..ends.filter_map(|end| reply.find(end)).min().unwrap_or(reply.len())].trim();
        // A template that leaves reasoning out of the history does not close what its prompt opens.
        let is_open = layout.reasoning == Reasoning::Begun && !reply.contains(&closing);
        Some(if is_open { format!("{closing}{reply}") } else { reply.to_owned() })
    }

    /// The replies to try, each with the calls that it has.
    fn replies(&self, arguments: Value) -> Result<Vec<(String, Vec<Call>)>, String> {
        let (full, empty) = (("edit_file", arguments), ("get-time2", json!({})));
        let mut replies = Vec::new();
        for (text, calls) in [
            ("", vec![full.clone()]),
            ("", vec![empty.clone()]),
            (TEXT, vec![]),
            (TEXT, vec![full.clone()]),
            ("", vec![empty, full]),
        ] {
            match self.reply(text, &calls).filter(|reply| calls.iter().all(|(name, _)| reply.contains(name))) {
                Some(reply) => replies.push((reply, calls)),
                // Some templates take one call a turn, or no text beside a call.
                None if replies.len() >= 3 => {}
                None => return Err("the template does not write the turn".to_owned()),
            }
        }
        Ok(replies)
    }

    fn round_trip(&self) -> Result<(), String> {
        for (reply, calls) in self.replies(hard_arguments())? {
            let answer = self.model.read(&self.request, &reply).ok_or(format!("the cut matters in {reply:?}"))?;
            compare(&answer, &reply, &calls)?;
        }
        Ok(())
    }

    /// Sends two calls and their results back, as a client's loop does.
    fn history(&self) -> Result<(), String> {
        let call = |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        let calls = [call("a", "edit_file", json!({"code": "Argument"})), call("b", "get-time2", json!({}))];
        let mut messages =
            vec![Message::new("system", "System"), Message::new("user", "Question"), Message::new("assistant", TEXT)];
        messages[2].extra.extend([("tool_calls".to_owned(), json!(calls)), ("reasoning".to_owned(), THOUGHT.into())]);
        for (id, text) in [("a", "First"), ("b", "Second")] {
            messages.push(Message::new("tool", text));
            messages.last_mut().unwrap().extra.insert("tool_call_id".to_owned(), id.into());
        }
        let mut request = self.request.clone();
        request.prompt = Prompt::Chat(messages);
        let prompt = self.model.prompt(&request).map_err(|error| error.to_string())?;
        let turns = prompt.rsplit("Question").next().unwrap_or_default();
        let is_whole = ["edit_file", "Argument", "get-time2", "First", "Second"].iter().all(|it| turns.contains(it));
        if is_whole && turns.matches(THOUGHT).count() <= 1 { Ok(()) } else { Err(format!("the history is {turns:?}")) }
    }

    fn grammar(&self) -> Result<(), String> {
        let mut request = self.request.clone();
        request.chat.tools[0]["strict"] = true.into();
        // The grammar ends a turn with its calls.
        let ends_in_calls = |(reply, calls): &(String, Vec<Call>)| calls.is_empty() || !reply.ends_with(TEXT);
        for (reply, calls) in self.replies(plain_arguments())?.into_iter().filter(ends_in_calls) {
            for choice in [ToolChoice::Auto, ToolChoice::Required] {
                if choice == ToolChoice::Auto || !reply.contains(TEXT) {
                    request.chat.tool_choice = choice.clone();
                    let refused = |error| format!("{choice:?} rules out {reply:?} ({error:?})");
                    compare(&self.model.write(&request, &reply).map_err(refused)?, &reply, &calls)?;
                }
            }
        }
        Ok(())
    }
}

fn compare(answer: &Answer, reply: &str, calls: &[Call]) -> Result<(), String> {
    let parsed = answer.tool_calls();
    let parsed = parsed.iter().map(|call| (call.name.as_str(), serde_json::from_str(&call.arguments).ok()));
    let has_calls = parsed.eq(calls.iter().map(|(name, arguments)| (*name, Some(arguments.clone()))));
    let shown = |text| if reply.contains(text) { text } else { "" };
    // Some templates show the text beside a call as reasoning.
    let prose = [answer.reasoning(), answer.text()].map(|text| text.trim().to_owned());
    let has_prose = prose == [shown(THOUGHT), shown(TEXT)]
        || !calls.is_empty() && prose == [shown(TEXT), ""] && shown(THOUGHT).is_empty();
    if has_calls && has_prose { Ok(()) } else { Err(format!("{reply:?} gives {:?}", summary(answer))) }
}

/// The group that a template falls in, and what went wrong if anything did.
fn survey(source: &str, markup: Markup) -> (&'static str, String) {
    let model = Model::new(source, markup);
    let vocabulary = Vocabulary::default();
    let format = model.text.template.as_ref().ok();
    let Some((format, mut probe)) = format.and_then(|it| Some((it, Probe::new(&it.template, &vocabulary)?))) else {
        return ("takes no chat of plain text", String::new());
    };
    let Findings { writes_calls, repairs, .. } = &format.findings;
    let shows_tools = probe.shows_tools();
    if !shows_tools && !writes_calls {
        return ("knows no tools, and gets the general prompt", String::new());
    }
    let mut request = Request::new(Prompt::Chat(vec![Message::new("user", "Q")]));
    request.chat.tools = tools();
    (probe.options.tools, probe.repairs) = (tools(), repairs.clone());
    if let Err(error) = model.layout(&request) {
        return ("fails: tools are refused", error.to_string());
    }
    let subject = Subject { model: &model, format, probe, request };
    match (subject.round_trip().and(subject.history()), subject.grammar()) {
        (Err(fault), _) => ("fails: the round trip", fault),
        (_, Err(fault)) => ("passes the round trip, but the grammar rules out its very spelling", fault),
        _ if !writes_calls => ("passes, with calls that the template leaves to us to write", String::new()),
        _ if !shows_tools => ("passes, and leaves it to us to show the tools", String::new()),
        _ => ("passes", String::new()),
    }
}

#[test]
#[ignore = "needs a folder of templates"]
fn survey_a_folder_of_templates() {
    let folder = std::env::var("TEMPLATES").expect("set TEMPLATES to a folder of .jinja files");
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja")) {
        let source = std::fs::read_to_string(&path).unwrap();
        let results = [Markup::Special, Markup::SpelledOut].map(|markup| (survey(&source, markup), markup));
        let ((group, fault), markup) =
            results.iter().min_by_key(|((group, fault), _)| (fault.is_empty(), *group)).unwrap();
        let name = path.file_stem().unwrap().to_string_lossy();
        let line = if fault.is_empty() { name.into_owned() } else { format!("{name}, with {markup:?} tags: {fault}") };
        groups.entry(*group).or_default().push(line);
    }
    for (group, mut lines) in groups {
        lines.sort();
        println!("{} {group}\n    {}", lines.len(), lines.join("\n    "));
    }
}
