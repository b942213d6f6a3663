//! One request, as the scheduler holds it.

mod guessing;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use tailrace_core::{Error, ErrorKind, Request};
use tailrace_model::{Batch, Logits, Output, Want};
use tokio::sync::mpsc;

use super::blocks::{BlockPool, BlockTable};
use crate::admission::Place;
use crate::not_finite;
use crate::sampler::{Chooser, Sampler, likeliest};
use crate::speculation::{Guesses, MAX_GUESSES};

/// Updates that may lie unread. With fewer than `UPDATE_RESERVE` places left, the sequence pauses.
const UPDATE_BUFFER: usize = 256;
/// More than one step can send.
const UPDATE_RESERVE: usize = 2 * (MAX_GUESSES + 1);

pub(crate) type Updates = mpsc::Receiver<Update>;

#[derive(Debug)]
pub(crate) enum Update {
    /// Comes first. `scores` has one entry for each prompt token after the first, if they were asked for.
    Prefilled {
        cached_tokens: usize,
        scores: Vec<Score>,
    },
    Token {
        id: u32,
        score: Option<Score>,
        ending: Option<Ending>,
        was_guessed: bool,
    },
    Failed(Error),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    EndToken,
    Length,
}

#[derive(Debug)]
pub(crate) struct Score {
    pub logprob: f32,
    /// Counted only for a token of the prompt.
    pub rank: Option<usize>,
    pub top: Vec<(u32, f32)>,
}

impl Score {
    fn new(logits: Logits<'_>, token: u32, num_top: usize, is_ranked: bool) -> Self {
        let own = logits.values[token as usize];
        let logprob = |id: u32| logits.values[id as usize] - logits.log_sum_exp;
        Self {
            logprob: logprob(token),
            rank: is_ranked.then(|| logits.values.iter().filter(|&&other| other > own).count() + 1),
            top: likeliest(logits.values, num_top).into_iter().map(|id| (id, logprob(id))).collect(),
        }
    }
}

pub(crate) struct Sequence {
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    max_len: usize,
    guesses: Guesses,
    /// Tokens whose keys and values are in `table`.
    num_computed: usize,
    /// Rows of known tokens in the step that is under way. A guess joins them once it is confirmed.
    num_scheduled: usize,
    table: BlockTable,
    /// Until the prompt has been computed once.
    prefill: Option<Prefill>,
    chooser: Chooser,
    logprobs: Option<usize>,
    updates: mpsc::Sender<Update>,
    stalled_since: Option<Instant>,
    finished: bool,
    _place: Place,
}

struct Prefill {
    cached_tokens: usize,
    /// `None` unless the prompt is to be scored.
    scores: Option<Vec<Score>>,
}

impl Sequence {
    pub fn new(prompt: &[u32], max_len: usize, request: &Request, chooser: Chooser, place: Place) -> (Self, Updates) {
        let (updates, receiver) = mpsc::channel(UPDATE_BUFFER);
        let mut tokens = Vec::with_capacity(max_len);
        tokens.extend_from_slice(prompt);
        let scores = (request.echo && request.logprobs.is_some()).then(|| Vec::with_capacity(prompt.len()));
        let sequence = Self {
            tokens,
            prompt_len: prompt.len(),
            max_len,
            guesses: Guesses::new(),
            num_computed: 0,
            num_scheduled: 0,
            table: BlockTable::new(max_len, request.cache_salt.as_deref()),
            prefill: Some(Prefill { cached_tokens: 0, scores }),
            chooser,
            logprobs: request.logprobs,
            updates,
            stalled_since: None,
            finished: false,
            _place: place,
        };
        (sequence, receiver)
    }

    pub(super) fn is_over(&self) -> bool {
        self.finished || self.updates.is_closed()
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.stalled_since.is_some()
    }

    /// Tokens that it could still run in this step.
    pub(super) fn num_pending(&self) -> usize {
        if self.is_stalled() { 0 } else { self.tokens.len() - self.num_computed - self.num_scheduled }
    }

    /// Whether all that it runs in this step is its answer's newest token.
    pub(super) fn runs_newest_token(&self) -> bool {
        self.prefill.is_none() && self.num_scheduled == 1 && self.num_computed + 1 == self.tokens.len()
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.num_pending() == 1
    }

    /// Pauses while the client is behind, and gives up on one that stays behind.
    pub(super) fn watch_reader(&mut self, now: Instant, limit: Duration) {
        self.stalled_since = (self.updates.capacity() < UPDATE_RESERVE).then(|| self.stalled_since.unwrap_or(now));
        if !self.finished && self.stalled_since.is_some_and(|since| now - since >= limit) {
            self.fail(Error::new(
                ErrorKind::Failed,
                format!("the answer was dropped because it was not read for {limit:?}"),
            ));
        }
    }

    /// Takes blocks for all its tokens, cached ones first, if that leaves `reserve` available.
    pub(super) fn start(&mut self, pool: &mut BlockPool, reserve: usize) -> bool {
        // A cached position has no logits, so those that need them are computed again.
        let reusable = self.num_scored().unwrap_or(self.tokens.len() - 1);
        self.num_computed = pool.reuse(&mut self.table, &self.tokens[..reusable]);
        if !pool.grow(&mut self.table, self.tokens.len(), reserve) {
            self.give_back(pool);
            return false;
        }
        if let Some(prefill) = self.prefill.as_mut().filter(|prefill| prefill.scores.is_none()) {
            prefill.cached_tokens = self.num_computed;
        }
        true
    }

    pub(super) fn grow(&mut self, pool: &mut BlockPool) -> bool {
        pool.grow(&mut self.table, self.tokens.len(), 0)
    }

    pub(super) fn give_back(&mut self, pool: &mut BlockPool) {
        pool.release(&mut self.table);
        self.num_computed = 0;
    }

    /// Takes up to `most` more rows of this step, and says how many.
    pub(super) fn take_rows(&mut self, most: usize) -> usize {
        let rows = self.num_pending().min(most);
        self.num_scheduled += rows;
        rows
    }

    /// Puts its rows into the batch, and returns their positions.
    pub(super) fn enter(&self, batch: &mut Batch) -> Range<usize> {
        let (start, end) = (self.num_computed, self.num_computed + self.num_scheduled);
        if start < end {
            let tokens = self.tokens[start..end].iter().copied().chain(self.guesses.rows());
            batch.push(start, self.table.blocks(), tokens.zip(start..).map(|(token, at)| (token, self.want(at))));
            batch.set_window_blocks(self.table.window_blocks());
        }
        start..end + self.guesses.rows().len()
    }

    fn num_scored(&self) -> Option<usize> {
        Some(self.prefill.as_ref()?.scores.as_ref()?.len())
    }

    fn want(&self, position: usize) -> Want {
        if position + 1 < self.tokens.len() {
            if self.num_scored().is_some_and(|scored| position >= scored) { Want::Logits } else { Want::Nothing }
        } else if self.chooser.takes_arg_max(position + 1) && self.logprobs.is_none() {
            Want::ArgMax
        } else {
            Want::Logits
        }
    }

    /// Takes what the model makes of the token at `position`: the score of a known successor, or a new one.
    pub(super) fn accept(&mut self, position: usize, output: Output<'_>, sampler: &mut Sampler) {
        if self.finished || position >= self.num_computed + self.num_scheduled {
            return;
        }
        let (id, score) = match output {
            Output::NotFinite => return self.fail(not_finite()),
            Output::ArgMax(id) => (id, None),
            Output::Logits(logits) => {
                let known = self.tokens.get(position + 1).copied();
                let id = match known.map_or_else(|| self.chooser.choose(sampler, logits, &self.tokens), Ok) {
                    Ok(id) => id,
                    Err(error) => return self.fail(error),
                };
                (id, self.logprobs.map(|num_top| Score::new(logits, id, num_top, known.is_some())))
            }
        };
        if position + 1 < self.tokens.len() {
            if let Some(Prefill { scores: Some(scores), .. }) = &mut self.prefill {
                scores.extend(score);
            }
            return;
        }
        if let Some(Prefill { cached_tokens, scores }) = self.prefill.take() {
            self.send(Update::Prefilled { cached_tokens, scores: scores.unwrap_or_default() });
        }
        if self.tokens.len() == self.max_len {
            self.finished = true;
        } else {
            self.append(id, score);
        }
    }

    fn append(&mut self, id: u32, score: Option<Score>) {
        self.tokens.push(id);
        let ending = if self.chooser.is_end(id) {
            Some(Ending::EndToken)
        } else {
            (self.tokens.len() == self.max_len).then_some(Ending::Length)
        };
        self.finished = ending.is_some();
        let was_guessed = self.guesses.judge(id);
        self.num_scheduled += usize::from(was_guessed);
        self.send(Update::Token { id, score, ending, was_guessed });
    }

    pub(super) fn finish_step(&mut self, pool: &mut BlockPool) {
        self.num_computed += std::mem::take(&mut self.num_scheduled);
        self.guesses.clear();
        pool.settle_draft(&mut self.table, self.num_computed);
        pool.advance(&mut self.table, &self.tokens[..self.num_computed]);
    }

    /// For work on what one request has asked for, such as its grammar: a panic in that fails this request alone.
    pub(crate) fn alone<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(|| work(self))).ok();
        if result.is_none() {
            self.fail(Error::bug());
        }
        result
    }

    fn fail(&mut self, error: Error) {
        self.finished = true;
        self.send(Update::Failed(error));
    }

    fn send(&self, update: Update) {
        // The reserve guarantees room, and a client that has left is noticed at the next step.
        _ = self.updates.try_send(update);
    }
}
