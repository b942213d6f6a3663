//! How a row's token is drawn from its logits, as data. A GPU does it where the logits are, and the engine for a CPU.

/// All that decides one row's token, and what is to be said of it.
#[derive(Clone, Debug, Default)]
pub struct Draw {
    pub edits: LogitEdits,
    pub filters: Filters,
    /// This token is scored, and none is drawn: it is the next of a prompt.
    pub given: Option<u32>,
    /// So many of the likeliest tokens are listed.
    pub num_top: usize,
}

/// What is done to logits before the temperature.
#[derive(Clone, Debug, Default)]
pub struct LogitEdits {
    /// No token has more than one.
    pub adjustments: Vec<Adjustment>,
    /// A bit for each token that may be drawn. If it is empty, all may.
    pub allowed: Vec<u32>,
    /// The tokens that may be drawn are all equally likely.
    pub is_flat: bool,
}

/// One token's bias and penalties, which apply in this order.
#[derive(Clone, Copy, Debug)]
pub struct Adjustment {
    pub token: u32,
    pub bias: f32,
    /// This divides a positive logit, and multiplies a negative one.
    pub repetition: f32,
    /// This is subtracted.
    pub penalty: f32,
}

/// The temperature, and then the filters in this order. Each filter keeps the tokens that tie with its last.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filters {
    /// A token's weight is `2^(scale * logit)`. With `None`, the first of the likeliest tokens is taken.
    pub scale: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    /// From 0 to below 1. Going up by id, the token is drawn whose weight takes the sum past this share of the whole.
    pub uniform: f64,
}

/// The result of a [`Draw`]. Its figures are of the logits before any edit.
#[derive(Clone, Copy, Debug)]
pub struct Drawn<'a> {
    pub token: u32,
    pub logprob: f32,
    /// The number of likelier tokens, which is counted only for a [given](Draw::given) one.
    pub num_likelier: usize,
    /// The likeliest tokens first, with their log-probabilities.
    pub top: &'a [(u32, f32)],
}

impl LogitEdits {
    pub fn clear(&mut self) {
        self.adjustments.clear();
        self.allowed.clear();
        self.is_flat = false;
    }
}

impl Adjustment {
    /// No bias or penalty may turn a logit infinite.
    pub const LIMIT: f32 = 1e30;

    pub fn bias(token: u32, bias: f32) -> Self {
        Self { token, bias, repetition: 1.0, penalty: 0.0 }
    }

    pub fn apply(&self, logit: f32) -> f32 {
        let biased = logit + self.bias;
        let repeated = if biased < 0.0 { biased * self.repetition } else { biased / self.repetition };
        repeated.clamp(-Self::LIMIT, Self::LIMIT) - self.penalty
    }
}
