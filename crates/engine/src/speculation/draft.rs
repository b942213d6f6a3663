//! Guesses from a smaller model. It has a KV cache of its own, which the same block tables index.

use std::time::Instant;

use tailrace_model::{Backend, Batch, Capacity, Error, Output, Want};

use super::costs::Outlook;
use super::odds::Kind;
use crate::sampler::Sampler;
use crate::scheduler::Sequence;

/// The draft reads a sequence only once it is to guess for it, and only if that would add at most
/// this share to the answer's time, were no guess ever right.
const MAX_CATCH_UP_SHARE: f32 = 0.03;
/// An answer is not counted on to go on for longer than this.
const HORIZON_TOKENS: usize = 192;
/// How far each timing moves the estimate of the draft's cost.
const LEARNING_RATE: f32 = 0.1;
const FADING_RATE: f32 = 0.002;

pub(super) struct Draft {
    backend: Box<dyn Backend>,
    capacity: Capacity,
    target_vocab_size: usize,
    batch: Batch,
    sampler: Sampler,
    /// Its time for a step, as a share of the model's.
    relative_cost: f32,
    /// The same, by their sizes alone.
    prior_cost: f32,
    /// The sequences that it is guessing for: each one's index, and the most guesses that it has room for.
    active: Vec<(usize, usize)>,
}

impl Draft {
    pub fn new(backend: Box<dyn Backend>, target: Capacity) -> Self {
        let capacity = backend.capacity();
        assert!(capacity.kv_blocks >= target.kv_blocks && capacity.max_batch >= target.max_batch);
        let prior_cost = capacity.weight_bytes as f32 / target.weight_bytes as f32;
        Self {
            backend,
            capacity,
            target_vocab_size: target.vocab_size,
            batch: Batch::new(capacity),
            sampler: Sampler::new(capacity.vocab_size),
            relative_cost: prior_cost,
            prior_cost,
            active: Vec::with_capacity(target.max_batch),
        }
    }

    /// Takes on a sequence if that promises more than its lookup does, and than it costs.
    pub fn takes_over(&mut self, index: usize, sequence: &mut Sequence, room: usize, outlook: &Outlook) -> bool {
        let span = sequence.num_generated() + sequence.num_left().min(HORIZON_TOKENS);
        let catch_up = (sequence.len() - 1 - sequence.num_drafted()) as f32 * self.relative_cost * outlook.row_seconds;
        let room = room.min(self.capacity.context.saturating_sub(sequence.len()));
        let guesses = sequence.guessing().1;
        let is_better = room > 0
            && catch_up * outlook.sequences as f32 <= MAX_CATCH_UP_SHARE * span as f32 * outlook.plain_seconds
            && guesses.next_chance().is_none_or(|lookup| lookup < guesses.draft_chance())
            && outlook.pays(guesses.draft_chance(), self.seconds_per_guess(outlook));
        if is_better {
            guesses.clear();
            self.active.push((index, room));
        }
        is_better
    }

    fn seconds_per_guess(&self, outlook: &Outlook) -> f32 {
        self.relative_cost * outlook.plain_seconds / outlook.sequences as f32
    }

    /// Guesses a token at a time for the sequences that it took on, each for as long as that pays.
    pub fn guess(
        &mut self,
        sequences: &mut [Sequence],
        outlook: &mut Outlook,
        clock: &dyn Fn() -> Instant,
    ) -> Result<(), Error> {
        // A draft that is thought too slow is never timed again, so that thought must fade.
        self.relative_cost += FADING_RATE * (self.prior_cost - self.relative_cost);
        self.catch_up(sequences)?;
        while !self.active.is_empty() {
            self.batch.clear();
            for &(index, _) in &self.active {
                sequences[index].enter_draft(&mut self.batch, self.capacity.vocab_size, usize::MAX, Want::Logits);
            }
            let (began, mut active) = (clock(), self.active.iter_mut());
            self.backend.step(&self.batch, &mut |_, output| {
                let Some((index, room)) = active.next() else { return };
                let (sequence, Output::Logits(logits)) = (&mut sequences[*index], output) else { return *room = 0 };
                // With the model's own seed and position, a sampled guess tends to fall as its draw will.
                let Some(token) = sequence.alone(|it| it.draw_guess(&mut self.sampler, logits)) else {
                    return *room = 0;
                };
                let confidence = libm::expf(logits.values[token as usize] - logits.log_sum_exp);
                *room -= 1;
                match (token as usize) < self.target_vocab_size {
                    true => sequence.guessing().1.push(token, Kind::Draft { confidence }),
                    false => *room = 0,
                }
            })?;
            let seconds = (clock() - began).as_secs_f32();
            let more_rows = self.batch.tokens().len() as f32 - outlook.sequences as f32;
            let measured = seconds / (outlook.plain_seconds + more_rows * outlook.row_seconds).max(f32::MIN_POSITIVE);
            self.relative_cost += LEARNING_RATE * (measured.min(2.0 * self.relative_cost) - self.relative_cost);
            outlook.spend(seconds);

            let next_guess = self.seconds_per_guess(outlook);
            self.active.retain(|&(index, room)| {
                let guesses = sequences[index].guessing().1;
                outlook.bet(guesses) && room > 0 && outlook.pays(guesses.draft_chance(), next_guess)
            });
        }
        Ok(())
    }

    /// Reads ahead in whole steps until what each sequence lacks fits into one step with the others'.
    fn catch_up(&mut self, sequences: &mut [Sequence]) -> Result<(), Error> {
        let share = self.capacity.step_tokens / self.active.len().max(1);
        for &(index, _) in &self.active {
            let sequence = &mut sequences[index];
            while sequence.len() - sequence.num_drafted() > share {
                let rows = self.capacity.step_tokens.min(sequence.len() - 1 - sequence.num_drafted());
                self.batch.clear();
                sequence.enter_draft(&mut self.batch, self.capacity.vocab_size, rows, Want::Nothing);
                self.backend.step(&self.batch, &mut |_, _| ())?;
            }
        }
        Ok(())
    }
}
