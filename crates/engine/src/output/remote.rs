//! Finds the reasoning and the tool calls in the text of an endpoint that only continues prompts.

use futures_util::{StreamExt, stream};
use tailrace_core::{Event, EventStream, Piece};

use crate::reply::ReplyParser;
use crate::syntax::Symbol;

pub(crate) fn parsed(events: EventStream, mut parser: ReplyParser) -> EventStream {
    let mut has_ended = false;
    let read = move |event| match event {
        Ok(Event::Piece(mut piece)) => {
            has_ended = piece.is_last;
            parser.feed(std::mem::take(&mut piece.text).chars().map(Symbol::Char));
            parser.parse(false, has_ended, &mut piece);
            vec![Ok(Event::Piece(piece))]
        }
        // The parser may hold back what looked like the start of a marker.
        Ok(Event::End(end)) if !has_ended => {
            let mut rest = Piece::default();
            parser.parse(false, true, &mut rest);
            let rest = (rest != Piece::default()).then_some(Event::Piece(rest));
            rest.into_iter().chain([Event::End(end)]).map(Ok).collect()
        }
        other => vec![other],
    };
    events.map(read).flat_map(stream::iter).boxed()
}
