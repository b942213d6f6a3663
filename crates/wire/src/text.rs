//! Plain text, as hand-written handlers speak it: raw, or in the objects of TorchServe's later streamer.

use bytes::Bytes;
use serde_json::{Map, Value, json};
use tailrace_core::{Answer, Error, Event, Prompt, Request};

use crate::fields::{Fields, wrong};
use crate::{Call, Context, Dialect, JSON, Reply, Writer, controls, openai, parameters};

pub(crate) const CONTENT_TYPE: &str = "text/plain; charset=utf-8";
const NEW_TOKENS: usize = 100;
/// Text without spaces, such as Chinese or a URL, is sent once this much of it has gathered.
const LONGEST_WORD_BYTES: usize = 48;

/// A bare prompt, which the reply repeats. It always streams, because a container is not told which call its client made.
pub(crate) fn read(prompt: &str, Context { profile, .. }: Context<'_>) -> Call {
    let prompt = prompt.trim().to_owned();
    let mut request = Request::new(Prompt::Text(prompt.clone()));
    request.max_tokens = profile.new_tokens.or(Some(NEW_TOKENS));
    (request.implied.max_tokens, request.implied.temperature) = (true, true);
    let writer = TextWriter { unsent: prompt, in_objects: profile.dialect == Dialect::TorchServe };
    Call::new(vec![request], true, Box::new(writer))
}

/// `{"instances": [{"messages", "configuration"}]}`, answered with the raw text of the next message.
pub(crate) fn read_instance(body: Fields<'_>, Context { profile, .. }: Context<'_>) -> Result<Call, Error> {
    let [instance] = body.list("instances")? else {
        return Err(wrong("instances", "a list of one instance", body.value("instances").unwrap_or_default()));
    };
    // Of the places where a setting may stand, the innermost wins.
    let fields = Fields::of("instances[]", instance)?;
    let places = [body, body.object("parameters")?, fields, fields.object("configuration")?];
    let entries = places.into_iter().flat_map(Fields::entries);
    let settings = entries.filter(|(key, _)| !["instances", "messages"].contains(&key.as_str()));
    let respelled = Value::Object(Map::from_iter(settings.map(|(key, value)| (snake_case(key), value.clone()))));
    let given = Fields::of("configuration", &respelled)?;
    let chat = Prompt::Chat(openai::messages("messages", &instance["messages"])?);
    let mut request = parameters::read(given, chat, &[])?;
    if !parameters::has_limit(given) {
        (request.max_tokens, request.implied.max_tokens) = (profile.new_tokens, true);
    }
    controls::heed_do_sample_or_temperature(&mut request, given)?;
    let writer = TextWriter { unsent: String::new(), in_objects: false };
    Ok(Call::new(vec![request], true, Box::new(writer)))
}

pub(crate) fn snake_case(key: &str) -> String {
    let spelled =
        key.chars().flat_map(|c| c.is_ascii_uppercase().then_some('_').into_iter().chain([c.to_ascii_lowercase()]));
    String::from_iter(spelled).trim_start_matches('_').to_owned()
}

struct TextWriter {
    unsent: String,
    in_objects: bool,
}

impl TextWriter {
    fn take(&mut self, len: usize) -> Vec<Bytes> {
        match String::from_iter(self.unsent.drain(..len)) {
            text if text.is_empty() => Vec::new(),
            text if self.in_objects => vec![format!("{:#}", json!({"text": text})).into()],
            text => vec![text.into()],
        }
    }
}

impl Writer for TextWriter {
    fn dialect(&self) -> Dialect {
        if self.in_objects { Dialect::TorchServe } else { Dialect::Text }
    }

    fn stream_content_type(&self) -> &'static str {
        if self.in_objects { JSON } else { CONTENT_TYPE }
    }

    fn whole(&mut self, answers: Vec<Answer>) -> Reply {
        self.unsent.extend(answers.iter().map(Answer::text));
        Reply::new(200, self.stream_content_type(), self.take(self.unsent.len()).concat())
    }

    /// Parts end after whitespace, since common parsers replace a part's last byte with a space.
    fn event(&mut self, _: usize, event: Event) -> Vec<Bytes> {
        match event {
            Event::Start(_) => {}
            Event::Piece(piece) => self.unsent += &piece.text,
            Event::End(_) => return self.take(self.unsent.len()),
        }
        match self.unsent.rfind(|c: char| c.is_ascii_whitespace()) {
            Some(space) => self.take(space + 1),
            None if self.unsent.len() >= LONGEST_WORD_BYTES => self.take(self.unsent.len()),
            None => Vec::new(),
        }
    }

    fn failure(&mut self, _: &Error) -> Option<Vec<Bytes>> {
        None
    }
}
