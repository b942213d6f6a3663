//! What is done to logits before the temperature: bias, penalties and masks. They are first written down as
//! [`LogitEdits`], which need no logits, so that a GPU can apply them too.

use std::collections::HashMap;

use tailrace_backend::{Adjustment, LogitEdits};
use tailrace_core::Sampling;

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

/// Leaves the edited `logits` in `out`, and returns the first token that has the largest.
pub(super) fn apply(edits: &LogitEdits, logits: &[f32], out: &mut [f32]) -> u32 {
    if edits.is_flat {
        out.fill(0.0);
    } else {
        out.copy_from_slice(logits);
        edits.adjustments.iter().for_each(|it| out[it.token as usize] = it.apply(out[it.token as usize]));
    }
    for (values, word) in out.chunks_mut(32).zip(&edits.allowed) {
        for (bit, value) in values.iter_mut().enumerate() {
            *value = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *value };
        }
    }
    let max = largest(out);
    out.iter().position(|&value| value == max).unwrap_or(0) as u32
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

    /// Takes back the count of the answer's tokens after the first `len` of `tokens`.
    pub fn rewind(&mut self, tokens: &[u32], len: usize) {
        for token in tokens.iter().take(self.len).skip(len) {
            match self.by_token.get_mut(token) {
                Some([0, 1]) | None => _ = self.by_token.remove(token),
                Some([_, answered]) => *answered -= 1,
            }
        }
        self.len = self.len.min(len);
    }
}

/// Writes down the edits of one row: first its biases, then its penalties, then its masks.
pub(super) struct LogitsProcessor<'a> {
    pub edits: &'a mut LogitEdits,
    pub vocab_size: usize,
}

impl LogitsProcessor<'_> {
    /// A token that the model does not have is passed over.
    pub fn add(&mut self, token: u32, bias: f32) {
        if (token as usize) < self.vocab_size {
            self.edits.adjustments.push(Adjustment::bias(token, bias));
        }
    }

    /// Adds the penalties to the biases, and leaves each token one adjustment.
    pub fn penalise(&mut self, sampling: &Sampling, occurrences: &Occurrences) {
        let adjustments = &mut self.edits.adjustments;
        let has_biases = !adjustments.is_empty();
        let repetition = sampling.repetition_penalty.unwrap_or(1.0);
        adjustments.extend(occurrences.by_token.iter().map(|(&token, &[asked, answered])| {
            let penalty = sampling.presence_penalty * answered.min(1) as f32
                + sampling.frequency_penalty * answered as f32
                + sampling.share_penalty * (asked + answered) as f32 / occurrences.len as f32;
            Adjustment { token, bias: 0.0, repetition, penalty }
        }));
        if has_biases {
            adjustments.sort_by_key(|adjustment| adjustment.token);
            adjustments.dedup_by(|later, kept| {
                let is_same = later.token == kept.token;
                if is_same {
                    *kept = Adjustment { bias: kept.bias + later.bias, ..*later };
                }
                is_same
            });
        }
    }

    /// `allowed` has a bit for each token.
    pub fn keep_only(&mut self, allowed: &[u32]) {
        self.mask().iter_mut().zip(allowed).for_each(|(word, allowed)| *word &= allowed);
    }

    /// Rules these tokens out, unless no other is left.
    pub fn avoid(&mut self, tokens: &[u32]) {
        let is_other = |token: u32| self.is_allowed(token) && !tokens.contains(&token);
        if !tokens.is_empty() && (0..self.vocab_size as u32).any(is_other) {
            let mask = self.mask();
            for &token in tokens {
                if let Some(word) = mask.get_mut(token as usize / 32) {
                    *word &= !(1 << (token % 32));
                }
            }
        }
    }

    /// Leaves only these tokens, each as likely as the others. Does nothing, and says so, if all of them are ruled out.
    pub fn force(&mut self, tokens: &[u32]) -> bool {
        let forced = Vec::from_iter(tokens.iter().filter(|&&token| self.is_allowed(token)));
        if !forced.is_empty() {
            let mask = self.mask();
            mask.fill(0);
            forced.iter().for_each(|&&token| mask[token as usize / 32] |= 1 << (token % 32));
            self.edits.is_flat = true;
        }
        !forced.is_empty()
    }

    fn is_allowed(&self, token: u32) -> bool {
        let word = self.edits.allowed.get(token as usize / 32);
        (token as usize) < self.vocab_size && word.is_none_or(|word| word & 1 << (token % 32) != 0)
    }

    fn mask(&mut self) -> &mut [u32] {
        self.edits.allowed.resize(self.vocab_size.div_ceil(32), u32::MAX);
        &mut self.edits.allowed
    }
}
