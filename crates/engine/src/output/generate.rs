//! A language model's answer: turns token ids into text, reasoning and tool calls.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, stream};
use tailrace_core::{
    Answer, Candidate, End, Error, Event, EventStream, FinishReason, Piece, Request, Start, Token, Usage,
};

use crate::admission::AdmissionPermit;
use crate::grammar::OutputCheck;
use crate::input::lanes::Work;
use crate::reply::ReplyParser;
use crate::syntax::Symbol;
use crate::text::{Characters, Encoded, Text};
use crate::update::{Ending, Score, Update, Updates, engine_stopped};

/// What all answers to one prompt have in common.
pub(crate) struct SharedPrompt {
    pub text: Arc<Text>,
    pub request: Request,
    pub prompt: Encoded,
    /// What a finished answer must pass.
    pub check: Option<OutputCheck>,
    /// With the prefix cache off, what an answer takes from its siblings does not count as cached.
    pub reports_cached_tokens: bool,
}

pub(crate) struct OutputProcessor {
    shared: Arc<SharedPrompt>,
    seed: Option<u64>,
    updates: Updates,
    permit: AdmissionPermit,
    characters: Characters,
    parser: ReplyParser,
    /// The answer so far, if it is to be checked.
    to_check: Option<Answer>,
    usage: Usage,
    num_generated: usize,
    ready: VecDeque<Result<Event, Error>>,
    is_over: bool,
}

impl OutputProcessor {
    pub fn new(shared: Arc<SharedPrompt>, seed: Option<u64>, updates: Updates, permit: AdmissionPermit) -> Self {
        let SharedPrompt { text, request, prompt, check, .. } = &*shared;
        Self {
            characters: text.characters_after(&prompt.ids),
            parser: ReplyParser::new(prompt.layout.clone(), request),
            to_check: check.is_some().then(Answer::default),
            usage: Usage { prompt_tokens: Some(prompt.ids.len()), ..Usage::default() },
            num_generated: 0,
            ready: VecDeque::new(),
            is_over: false,
            shared,
            seed,
            updates,
            permit,
        }
    }

    pub fn into_stream(self) -> EventStream {
        stream::unfold(self, async |mut processor| Some((processor.next().await?, processor))).boxed()
    }

    async fn next(&mut self) -> Option<Result<Event, Error>> {
        if self.ready.is_empty() && !self.is_over {
            match self.updates.recv().await {
                Some(Update::Prefilled { cached_tokens, scores, scheduled_at }) => {
                    self.start(cached_tokens, scores, scheduled_at)
                }
                Some(Update::Token { id, score, ending, was_drafted }) => {
                    self.usage.guessed_tokens += usize::from(was_drafted);
                    self.push_token(id, score, ending).await;
                }
                Some(Update::Failed(error)) => self.close(Err(error)),
                Some(Update::Pooled { .. }) | None => self.close(Err(engine_stopped())),
            }
        }
        self.ready.pop_front()
    }

    fn start(&mut self, cached_tokens: usize, scores: Vec<Score>, scheduled_at: Option<Instant>) {
        self.usage.cached_tokens = if self.shared.reports_cached_tokens { cached_tokens } else { 0 };
        let mut start = Start { seed: self.seed, usage: self.usage, scheduled_at, ..Start::default() };
        if self.shared.request.echo {
            start.prompt_pieces = self.echo(scores);
            let joined = || start.prompt_pieces.iter().map(|piece| piece.text.as_str()).collect();
            start.prompt = self.shared.prompt.text.clone().unwrap_or_else(joined);
        }
        self.ready.push_back(Ok(Event::Start(start)));
        if self.shared.request.max_tokens == Some(0) {
            self.end(FinishReason::Length);
        }
    }

    fn echo(&self, scores: Vec<Score>) -> Vec<Piece> {
        let mut characters = self.shared.text.characters_after(&[]);
        let mut scores = [None].into_iter().chain(scores.into_iter().map(Some));
        let mut unread = self.shared.prompt.text.as_deref().unwrap_or_default();
        let mut pieces = Vec::new();
        for &id in &self.shared.prompt.ids {
            let token = self.token(id, scores.next().flatten());
            // A special token is part of the text only where the user wrote it.
            let is_text = !token.special || unread.as_bytes().starts_with(&token.bytes);
            let text = if is_text { characters.push(&token.bytes) } else { String::new() };
            unread = unread.strip_prefix(&text).unwrap_or(unread);
            pieces.push(Piece { text, token, ..Piece::default() });
        }
        if let Some(last) = pieces.last_mut() {
            last.text += characters.finish();
        }
        pieces
    }

    async fn push_token(&mut self, id: u32, score: Option<Score>, ending: Option<Ending>) {
        let mut token = self.token(id, score);
        token.special |= ending == Some(Ending::EndToken);
        if ending != Some(Ending::EndToken) {
            self.feed(&token);
        }
        if ending.is_some() {
            self.parser.feed(self.characters.finish().chars().map(Symbol::Char));
        }
        let may_stop = self.num_generated >= self.shared.request.min_tokens;
        let mut piece = Piece { token, ..Piece::default() };
        let stop = self.parser.parse(may_stop, ending.is_some(), &mut piece);
        let reason = stop.map(FinishReason::Stop).or(ending.map(|ending| match ending {
            Ending::EndToken => FinishReason::EndToken,
            Ending::Length => FinishReason::Length,
        }));
        self.num_generated += 1;
        piece.is_last = reason.is_some();
        if let Some(answer) = &mut self.to_check {
            answer.pieces.push(Piece {
                text: piece.text.clone(),
                tool_calls: piece.tool_calls.clone(),
                ..Piece::default()
            });
        }
        // An answer that was cut short has made no promise to fit its schema.
        if let Some(answer) = self.to_check.take_if(|_| reason == Some(FinishReason::EndToken))
            && let Err(error) = check(Arc::clone(&self.shared), answer, id).await
        {
            return self.close(Err(error));
        }
        self.ready.push_back(Ok(Event::Piece(piece)));
        if let Some(reason) = reason {
            self.end(reason);
        }
    }

    /// Gives the parser a special token as one symbol, so that text which merely spells it opens no call.
    fn feed(&mut self, token: &Token) {
        let is_text = !token.special || self.shared.request.show_special_tokens;
        let text = if is_text { self.characters.push(&token.bytes) } else { String::new() };
        let special = token.special.then(|| String::from_utf8_lossy(&token.bytes));
        let before = special.as_deref().and_then(|special| text.strip_suffix(special)).unwrap_or(&text);
        self.parser.feed(before.chars().map(Symbol::Char).chain(special.map(|it| Symbol::Special(it.into()))));
    }

    fn token(&self, id: u32, score: Option<Score>) -> Token {
        let candidate = |(id, logprob)| Candidate {
            id,
            bytes: self.shared.text.spelling(id).to_vec(),
            special: self.shared.text.is_special(id),
            logprob,
        };
        Token {
            id,
            bytes: self.shared.text.spelling(id).to_vec(),
            special: self.shared.text.is_special(id),
            logprob: score.as_ref().map(|score| score.logprob),
            rank: score.as_ref().and_then(|score| score.rank),
            top: score.into_iter().flat_map(|score| score.top).map(candidate).collect(),
        }
    }

    fn end(&mut self, reason: FinishReason) {
        self.usage.completion_tokens = Some(self.num_generated);
        self.close(Ok(Event::End(End { reason, usage: self.usage, ..End::default() })));
    }

    /// Closing the channel is what tells the scheduler of a stop string.
    fn close(&mut self, last: Result<Event, Error>) {
        self.ready.push_back(last);
        self.is_over = true;
        self.updates.close();
        self.permit.release();
    }
}

async fn check(shared: Arc<SharedPrompt>, answer: Answer, last_id: u32) -> Result<(), Error> {
    let may_be_cut_off = shared.request.stop_token_ids.contains(&last_id);
    let work = Work::Grammar(answer.pieces.iter().map(|piece| piece.text.len()).sum());
    work.run(move |_| shared.check.as_ref().map_or(Ok(()), |check| check.run(&answer, may_be_cut_off))).await
}
