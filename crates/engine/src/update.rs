//! What the engine's thread tells a request's own end.

use std::time::Instant;

use tailrace_backend::{Drawn, Logits};
use tailrace_core::{Error, ErrorKind};
use tokio::sync::mpsc;

use crate::sampling::likeliest;

pub(crate) type Updates = mpsc::Receiver<Update>;

#[derive(Debug)]
pub(crate) enum Update {
    /// This comes before the first token. `scores` has one entry for each prompt token after the first, if they were
    /// asked for.
    Prefilled {
        cached_tokens: usize,
        scores: Vec<Score>,
        scheduled_at: Option<Instant>,
    },
    Token {
        id: u32,
        score: Option<Score>,
        ending: Option<Ending>,
        /// Speculation had proposed this token.
        was_drafted: bool,
    },
    /// This is the only update of a text that is classified or embedded.
    Pooled {
        pooled: Pooled,
        scheduled_at: Option<Instant>,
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
    /// The rank is counted only for a token of the prompt.
    pub rank: Option<usize>,
    pub top: Vec<(u32, f32)>,
}

#[derive(Debug)]
pub(crate) struct Pooled {
    pub values: Vec<f32>,
    pub arg_max: usize,
    pub log_sum_exp: f32,
}

impl Score {
    pub fn new(logits: Logits<'_>, token: u32, num_top: usize, is_ranked: bool) -> Self {
        let own = logits.values[token as usize];
        let logprob = |id: u32| logits.values[id as usize] - logits.log_sum_exp;
        Self {
            logprob: logprob(token),
            rank: is_ranked.then(|| logits.values.iter().filter(|&&other| other > own).count() + 1),
            top: likeliest(logits.values, num_top).into_iter().map(|id| (id, logprob(id))).collect(),
        }
    }

    pub fn of_drawn(drawn: Drawn<'_>, is_ranked: bool) -> Self {
        Self { logprob: drawn.logprob, rank: is_ranked.then_some(drawn.num_likelier + 1), top: drawn.top.to_vec() }
    }
}

impl From<Logits<'_>> for Pooled {
    fn from(logits: Logits<'_>) -> Self {
        Self { values: logits.values.to_vec(), arg_max: logits.arg_max as usize, log_sum_exp: logits.log_sum_exp }
    }
}

/// What it means when the updates end before the answer does.
pub(crate) fn engine_stopped() -> Error {
    Error::new(ErrorKind::Unavailable, "the engine has stopped after an internal error or a failure of its device")
}
