//! The client's end of a request: turns the scheduler's token ids into events.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tailrace_core::{
    Answer, Candidate, End, Error, Event, EventStream, FinishReason, Piece, Request, Start, Token, Usage, filled,
};

use crate::admission::Place;
use crate::grammar::OutputCheck;
use crate::off_thread;
use crate::reply::ReplyParser;
use crate::scheduler::{Ending, Score, Update, Updates};
use crate::text::{Characters, Encoded, Text};
use crate::thread::stopped;

pub(crate) struct Narrator {
    text: Arc<Text>,
    prompt: Encoded,
    request: Request,
    updates: Updates,
    place: Place,
    characters: Characters,
    parser: ReplyParser,
    /// What the finished answer must pass, and the answer so far.
    check: Option<(OutputCheck, Answer)>,
    usage: Usage,
    num_told: usize,
    ready: VecDeque<Result<Event, Error>>,
    is_over: bool,
}

impl Narrator {
    pub fn new(
        text: Arc<Text>,
        prompt: Encoded,
        request: Request,
        check: Option<OutputCheck>,
        updates: Updates,
        place: Place,
    ) -> Self {
        Self {
            characters: text.characters_after(&prompt.ids),
            parser: ReplyParser::new(prompt.layout, &request),
            check: check.map(|check| (check, Answer::default())),
            usage: filled!(Usage { prompt_tokens: Some(prompt.ids.len()) }),
            num_told: 0,
            ready: VecDeque::new(),
            is_over: false,
            text,
            prompt,
            request,
            updates,
            place,
        }
    }

    pub fn into_stream(self) -> EventStream {
        stream::unfold(self, async |mut narrator| Some((narrator.next().await?, narrator))).boxed()
    }

    async fn next(&mut self) -> Option<Result<Event, Error>> {
        if self.ready.is_empty() && !self.is_over {
            match self.updates.recv().await {
                Some(Update::Prefilled { cached_tokens, scores }) => self.start(cached_tokens, scores),
                Some(Update::Token { id, score, ending, was_guessed }) => {
                    self.usage.guessed_tokens += usize::from(was_guessed);
                    self.tell(id, score, ending).await;
                }
                Some(Update::Failed(error)) => self.close(Err(error)),
                None => self.close(Err(stopped())),
            }
        }
        self.ready.pop_front()
    }

    fn start(&mut self, cached_tokens: usize, scores: Vec<Score>) {
        self.usage.cached_tokens = cached_tokens;
        let mut start = filled!(Start { seed: self.request.sampling.seed });
        if self.request.echo {
            start.prompt_pieces = self.echo(scores);
            let joined = || start.prompt_pieces.iter().map(|piece| piece.text.as_str()).collect();
            start.prompt = self.prompt.text.take().unwrap_or_else(joined);
        }
        self.ready.push_back(Ok(Event::Start(start)));
        if self.request.max_tokens == Some(0) {
            self.end(FinishReason::Length);
        }
    }

    fn echo(&self, scores: Vec<Score>) -> Vec<Piece> {
        let mut characters = self.text.characters_after(&[]);
        let mut scores = [None].into_iter().chain(scores.into_iter().map(Some));
        let mut unread = self.prompt.text.as_deref().unwrap_or_default();
        let mut pieces = Vec::new();
        for &id in &self.prompt.ids {
            let token = self.token(id, scores.next().flatten());
            // A special token is part of the text only where the user wrote it.
            let is_text = !token.special || unread.as_bytes().starts_with(&token.bytes);
            let text = if is_text { characters.push(&token.bytes) } else { String::new() };
            unread = unread.strip_prefix(&text).unwrap_or(unread);
            pieces.push(filled!(Piece { text, token }));
        }
        if let Some(last) = pieces.last_mut() {
            last.text += characters.finish();
        }
        pieces
    }

    async fn tell(&mut self, id: u32, score: Option<Score>, ending: Option<Ending>) {
        let mut token = self.token(id, score);
        token.special |= ending == Some(Ending::EndToken);
        let is_shown = self.request.show_special_tokens || self.parser.wants(&token.bytes);
        let is_text = !token.special || is_shown && ending != Some(Ending::EndToken);
        let mut fresh = if is_text { self.characters.push(&token.bytes) } else { String::new() };
        if ending.is_some() {
            fresh += self.characters.finish();
        }
        let may_stop = self.num_told >= self.request.min_tokens;
        let mut piece = filled!(Piece { token });
        let stop = self.parser.push(&fresh, may_stop, ending.is_some(), &mut piece);
        let reason = stop.map(FinishReason::Stop).or(ending.map(|ending| match ending {
            Ending::EndToken => FinishReason::EndToken,
            Ending::Length => FinishReason::Length,
        }));
        self.num_told += 1;
        piece.is_last = reason.is_some();
        if let Some((_, answer)) = &mut self.check {
            answer.pieces.push(filled!(Piece { text: piece.text.clone(), tool_calls: piece.tool_calls.clone() }));
        }
        // An answer that was cut short has made no promise to fit its schema.
        if let Some((check, answer)) = self.check.take_if(|_| reason == Some(FinishReason::EndToken))
            && let Err(error) = off_thread(move || check.run(&answer)).await
        {
            return self.close(Err(error));
        }
        self.ready.push_back(Ok(Event::Piece(piece)));
        if let Some(reason) = reason {
            self.end(reason);
        }
    }

    fn token(&self, id: u32, score: Option<Score>) -> Token {
        let candidate = |(id, logprob)| {
            filled!(Candidate {
                id,
                bytes: self.text.spelling(id).to_vec(),
                special: self.text.is_special(id),
                logprob,
            })
        };
        filled!(Token {
            id,
            bytes: self.text.spelling(id).to_vec(),
            special: self.text.is_special(id),
            logprob: score.as_ref().map(|score| score.logprob),
            rank: score.as_ref().and_then(|score| score.rank),
            top: score.into_iter().flat_map(|score| score.top).map(candidate).collect(),
        })
    }

    fn end(&mut self, reason: FinishReason) {
        self.usage.completion_tokens = Some(self.num_told);
        self.close(Ok(Event::End(filled!(End { reason, usage: self.usage }))));
    }

    /// Closing the channel is what tells the scheduler of a stop string.
    fn close(&mut self, last: Result<Event, Error>) {
        self.ready.push_back(last);
        self.is_over = true;
        self.updates.close();
        self.place.release();
    }
}
