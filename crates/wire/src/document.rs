//! Replies that are one JSON document. On a streaming route, it is the only record.

use bytes::Bytes;
use serde_json::Value;
use tailrace_core::{Answer, Error, Event, Piece, Request, Start};

use crate::{Call, Dialect, JSON, Reply, Writer};

struct DocumentWriter<F> {
    dialect: Dialect,
    write: F,
    begun: Vec<(Start, Vec<Piece>)>,
    ended: Vec<Option<Answer>>,
}

pub(crate) fn call(
    dialect: Dialect,
    requests: Vec<Request>,
    write: impl Fn(&[Answer]) -> Value + Send + 'static,
) -> Call {
    call_with_reply(dialect, requests, move |answers| Reply::json(200, &write(answers)))
}

/// For a document that is too large to be built as a [`Value`] first.
pub(crate) fn call_with_reply(
    dialect: Dialect,
    requests: Vec<Request>,
    write: impl Fn(&[Answer]) -> Reply + Send + 'static,
) -> Call {
    let (begun, ended) = (vec![Default::default(); requests.len()], vec![None; requests.len()]);
    Call::new(requests, false, Box::new(DocumentWriter { dialect, write, begun, ended }))
}

impl<F: Fn(&[Answer]) -> Reply + Send> Writer for DocumentWriter<F> {
    fn dialect(&self) -> Dialect {
        self.dialect
    }

    fn stream_content_type(&self) -> &'static str {
        JSON
    }

    fn whole(&mut self, answers: Vec<Answer>) -> Reply {
        (self.write)(&answers)
    }

    fn event(&mut self, choice: usize, event: Event) -> Vec<Bytes> {
        match event {
            Event::Start(start) => self.begun[choice].0 = start,
            Event::Piece(piece) => self.begun[choice].1.push(piece),
            Event::End(end) => {
                let (start, pieces) = std::mem::take(&mut self.begun[choice]);
                self.ended[choice] = Some(Answer { start, pieces, end });
            }
        }
        Vec::new()
    }

    /// Line readers wait for ever without the line end.
    fn end(&mut self) -> Vec<Bytes> {
        let answers = Vec::from_iter(self.ended.drain(..).flatten());
        vec![[&(self.write)(&answers).body[..], b"\n"].concat().into()]
    }

    fn failure(&mut self, _: &Error) -> Option<Vec<Bytes>> {
        None
    }
}
