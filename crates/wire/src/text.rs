//! Plain text, as hand-written TorchServe handlers speak it: a bare prompt in; the prompt and its continuation out.

use bytes::Bytes;
use tailrace_core::{Answer, Error, Event, Prompt, Request};

use crate::{Call, Dialect, Reply, Writer};

pub(crate) const CONTENT_TYPE: &str = "text/plain; charset=utf-8";
const NEW_TOKENS: usize = 100;
/// Text without spaces, such as Chinese or a URL, is sent once this much of it has gathered.
const LONGEST_WORD_BYTES: usize = 48;

/// It always streams, because a container is not told which call its client made.
pub(crate) fn read(prompt: &str) -> Call {
    let prompt = prompt.trim().to_owned();
    let mut request = Request::new(Prompt::Text(prompt.clone()));
    request.max_tokens = Some(NEW_TOKENS);
    Call { requests: vec![request], model: None, stream: true, writer: Box::new(TextWriter { unsent: prompt }) }
}

struct TextWriter {
    unsent: String,
}

impl TextWriter {
    fn take(&mut self, len: usize) -> Vec<Bytes> {
        if len == 0 { Vec::new() } else { vec![self.unsent.drain(..len).collect::<String>().into()] }
    }
}

impl Writer for TextWriter {
    fn dialect(&self) -> Dialect {
        Dialect::Text
    }

    fn whole(&mut self, answers: Vec<Answer>) -> Reply {
        self.unsent.extend(answers.iter().map(Answer::text));
        Reply { status: 200, content_type: CONTENT_TYPE, body: std::mem::take(&mut self.unsent).into() }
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
