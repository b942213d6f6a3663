//! What is done to logits before the temperature: bias, penalties and masks.

use std::collections::HashMap;

use tailrace_core::Sampling;

/// No penalty may turn a logit infinite.
const LIMIT: f32 = 1e30;
const LANES: usize = 16;

pub(super) fn has_effect(sampling: &Sampling) -> bool {
    !sampling.logit_bias.is_empty() || penalises(sampling)
}

pub(super) fn penalises(sampling: &Sampling) -> bool {
    sampling.repetition_penalty.is_some_and(|penalty| penalty != 1.0)
        || [sampling.presence_penalty, sampling.frequency_penalty, sampling.share_penalty] != [0.0; 3]
}

/// The largest value is sought in lanes, so that the loop vectorises.
pub(super) fn largest(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        lanes.iter_mut().zip(chunk).for_each(|(lane, &value)| *lane = if value > *lane { value } else { *lane });
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// How often a sequence's prompt and its answer have each token.
#[derive(Default)]
pub(super) struct Occurrences {
    by_token: HashMap<u32, [u32; 2]>,
    len: usize,
}

impl Occurrences {
    /// Counts those of `tokens` that have come since the last call.
    pub fn catch_up(&mut self, tokens: &[u32], prompt_len: usize) {
        for (position, &token) in tokens.iter().enumerate().skip(self.len) {
            self.by_token.entry(token).or_default()[usize::from(position >= prompt_len)] += 1;
        }
        self.len = tokens.len();
    }
}

pub(super) struct LogitsProcessor {
    values: Vec<f32>,
}

impl LogitsProcessor {
    pub fn new(vocab_size: usize) -> Self {
        Self { values: vec![0.0; vocab_size] }
    }

    pub fn begin(&mut self, logits: &[f32], sampling: &Sampling) {
        self.values.copy_from_slice(logits);
        sampling.logit_bias.iter().for_each(|(&token, bias)| self.values[token as usize] += bias);
    }

    /// A token that the model does not have is passed over.
    pub fn add(&mut self, token: u32, bias: f32) {
        if let Some(logit) = self.values.get_mut(token as usize) {
            *logit = (*logit + bias).clamp(-LIMIT, LIMIT);
        }
    }

    pub fn penalise(&mut self, sampling: &Sampling, occurrences: &Occurrences) {
        let repetition = sampling.repetition_penalty.unwrap_or(1.0);
        for (&token, &[asked, answered]) in &occurrences.by_token {
            let logit = &mut self.values[token as usize];
            *logit = if *logit < 0.0 { *logit * repetition } else { *logit / repetition }.clamp(-LIMIT, LIMIT);
            *logit -= sampling.presence_penalty * answered.min(1) as f32
                + sampling.frequency_penalty * answered as f32
                + sampling.share_penalty * (asked + answered) as f32 / occurrences.len as f32;
        }
    }

    /// `allowed` has a bit for each token.
    pub fn keep_only(&mut self, allowed: &[u32]) {
        for (values, word) in self.values.chunks_mut(32).zip(allowed) {
            for (bit, value) in values.iter_mut().enumerate() {
                *value = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *value };
            }
        }
    }

    /// Rules these tokens out, unless no other is left.
    pub fn avoid(&mut self, tokens: &[u32]) {
        let is_other = |(token, value): (u32, &f32)| value.is_finite() && !tokens.contains(&token);
        if (0..).zip(&self.values).any(is_other) {
            for &token in tokens {
                if let Some(logit) = self.values.get_mut(token as usize) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
    }

    /// Leaves only these tokens, each as likely as the others. Does nothing, and says so, if all of them are ruled out.
    pub fn force(&mut self, tokens: &[u32]) -> bool {
        let is_allowed = |token: &u32| self.values.get(*token as usize).is_some_and(|logit| logit.is_finite());
        if !tokens.iter().any(is_allowed) {
            return false;
        }
        for (token, logit) in (0..).zip(&mut self.values) {
            *logit = if logit.is_finite() && tokens.contains(&token) { 0.0 } else { f32::NEG_INFINITY };
        }
        true
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub fn arg_max(&self) -> u32 {
        let max = largest(&self.values);
        self.values.iter().position(|&value| value == max).unwrap_or(0) as u32
    }
}
