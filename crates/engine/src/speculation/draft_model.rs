//! Draft tokens from a smaller model. Its caches are further groups, which read a sequence only once it drafts for it.

use std::time::Instant;

use tailrace_backend::{Backend, Batch, Capacity, Error, Logits, Output, Want};

use super::candidate::Candidate;
use super::cost_model::StepEstimate;
use super::proposal::Source;
use crate::cache::{CacheManager, ModelCaches};
use crate::sampling::SamplerScratch;

/// The draft model reads a sequence only if that would add at most this share to the answer's time, were no draft token
/// ever accepted.
const MAX_CATCH_UP_SHARE: f32 = 0.03;
/// An answer is not counted on to go on for longer than this.
const HORIZON_TOKENS: usize = 192;
/// How far each timing moves the estimate of the draft model's cost.
const LEARNING_RATE: f32 = 0.1;
/// A draft model that is thought too slow is never timed again, so its estimate fades back to the prior at this rate.
const FADING_RATE: f32 = 0.002;

pub(super) struct DraftModel {
    backend: Box<dyn Backend>,
    target_vocab_size: usize,
    batch: Batch,
    scratch: SamplerScratch,
    /// The time of its step, as a share of the target model's.
    relative_cost: f32,
    /// The same share, going by their sizes alone.
    prior_cost: f32,
}

impl DraftModel {
    pub fn new(backend: Box<dyn Backend>, target: &Capacity) -> Self {
        let capacity = backend.capacity();
        assert!(capacity.max_batch >= target.max_batch);
        let prior_cost = capacity.weight_bytes as f32 / target.weight_bytes as f32;
        Self {
            target_vocab_size: target.vocab_size,
            batch: Batch::new(capacity),
            scratch: SamplerScratch::new(capacity.vocab_size),
            relative_cost: prior_cost,
            prior_cost,
            backend,
        }
    }

    /// Takes a sequence on if that promises more than its lookup does, and than it costs.
    pub fn takes_over(&self, candidate: &mut Candidate<'_>, caches: &ModelCaches, estimate: &StepEstimate) -> bool {
        let sequence = &mut *candidate.sequence;
        let len = sequence.tokens().len();
        let room = candidate.room.min(self.backend.capacity().context.saturating_sub(len));

        let num_unread = len - 1 - caches.num_read(candidate.id);
        let catch_up_seconds = num_unread as f32 * self.relative_cost * estimate.row_seconds;
        let answer_len = sequence.num_generated() + sequence.num_left().min(HORIZON_TOKENS);
        let answer_seconds = answer_len as f32 * estimate.plain_seconds;
        let can_catch_up = catch_up_seconds * estimate.sequences as f32 <= MAX_CATCH_UP_SHARE * answer_seconds;

        let chance = sequence.proposal.draft_model_chance();
        let beats_lookup = sequence.proposal.next_chance().is_none_or(|lookup| lookup < chance);
        let takes_over =
            room > 0 && can_catch_up && beats_lookup && estimate.pays(chance, self.seconds_per_token(estimate));
        if takes_over {
            sequence.proposal.clear();
            candidate.room = room;
        }
        takes_over
    }

    fn seconds_per_token(&self, estimate: &StepEstimate) -> f32 {
        self.relative_cost * estimate.plain_seconds / estimate.sequences as f32
    }

    /// Drafts a token at a time for the sequences that it took on, each for as long as that pays.
    pub fn propose(
        &mut self,
        mut active: Vec<Candidate<'_>>,
        caches: &mut CacheManager,
        estimate: &mut StepEstimate,
        clock: &dyn Fn() -> Instant,
    ) -> Result<(), Error> {
        let CacheManager { target, draft: Some(own), .. } = caches else { return Ok(()) };
        self.relative_cost += FADING_RATE * (self.prior_cost - self.relative_cost);
        let rows_each = self.backend.capacity().step_tokens / active.len().max(1);
        for candidate in &mut active {
            self.catch_up(candidate, own, rows_each)?;
        }
        loop {
            active.retain(|candidate| candidate.room > 0 && reserve(candidate, own));
            if active.is_empty() {
                return Ok(());
            }
            let began = clock();
            self.draft_one_token(&mut active, own)?;
            let seconds = (clock() - began).as_secs_f32();
            self.learn_cost(seconds, estimate);
            estimate.spend(seconds);

            let next_seconds = self.seconds_per_token(estimate);
            active.retain_mut(|candidate| {
                let has_rows = candidate.take_rows(estimate, target);
                has_rows && estimate.pays(candidate.sequence.proposal.draft_model_chance(), next_seconds)
            });
        }
    }

    /// Reads ahead in whole steps, until at most `rows` of the sequence are unread.
    fn catch_up(&mut self, candidate: &mut Candidate<'_>, caches: &mut ModelCaches, rows: usize) -> Result<(), Error> {
        let len = candidate.sequence.tokens().len();
        while len - caches.num_read(candidate.id) > rows {
            if !reserve(candidate, caches) {
                candidate.room = 0;
                break;
            }
            let end = (len - 1).min(caches.num_read(candidate.id) + self.backend.capacity().step_tokens);
            self.batch.clear();
            self.push_unread(candidate, caches, end, Want::Nothing);
            self.backend.step(&self.batch, &|_, _, _| ())?;
            caches.commit(candidate.id, end, &candidate.sequence.prefixes);
        }
        Ok(())
    }

    fn draft_one_token(&mut self, active: &mut [Candidate<'_>], caches: &mut ModelCaches) -> Result<(), Error> {
        self.batch.clear();
        for candidate in active.iter() {
            let end = candidate.sequence.tokens().len() + candidate.sequence.proposal.rows().len();
            self.push_unread(candidate, caches, end, Want::Logits);
        }
        self.backend.step_serially(&self.batch, &mut |row, output| {
            let candidate = &mut active[self.batch.segment_of(row)];
            match output {
                Output::Logits(logits) => extend_proposal(candidate, logits, &mut self.scratch, self.target_vocab_size),
                _ => candidate.room = 0,
            }
        })?;
        // Known tokens are committed at once, so that a sliding window moves on before the draft tokens need room.
        for Candidate { id, sequence, .. } in
            active.iter().filter(|candidate| candidate.sequence.proposal.rows().len() == 0)
        {
            caches.commit(*id, sequence.tokens().len(), &sequence.prefixes);
        }
        Ok(())
    }

    /// Puts the known and draft tokens that it has not read into its batch, up to `end`. The last of them wants `want`.
    fn push_unread(&mut self, candidate: &Candidate<'_>, caches: &mut ModelCaches, end: usize, want: Want) {
        let start = caches.num_read(candidate.id);
        let tokens = candidate.sequence.tokens().iter().copied().chain(candidate.sequence.proposal.rows());
        // Models that share a tokenizer may pad their vocabularies differently.
        let last_id = self.backend.capacity().vocab_size as u32 - 1;
        let row = |(token, position): (u32, usize)| {
            (token.min(last_id), if position + 1 == end { want } else { Want::Nothing })
        };
        caches.push_segment(candidate.id, tokens.skip(start).zip(start..end).map(row), &mut self.batch);
    }

    /// Learns from the time of the batch that it has just run.
    fn learn_cost(&mut self, seconds: f32, estimate: &StepEstimate) {
        let more_rows = self.batch.tokens().len() as f32 - estimate.sequences as f32;
        let target_seconds = (estimate.plain_seconds + more_rows * estimate.row_seconds).max(f32::MIN_POSITIVE);
        let measured = (seconds / target_seconds).min(2.0 * self.relative_cost);
        self.relative_cost += LEARNING_RATE * (measured - self.relative_cost);
    }
}

/// Makes room in the draft model's caches for the sequence and its draft tokens so far.
fn reserve(Candidate { id, sequence, .. }: &Candidate<'_>, caches: &mut ModelCaches) -> bool {
    caches.reserve(*id, sequence.tokens().len(), sequence.proposal.rows().len(), 0)
}

/// Samples with the sequence's own seed and position, so that a draft token tends to fall as the target's will.
fn extend_proposal(candidate: &mut Candidate<'_>, logits: Logits<'_>, scratch: &mut SamplerScratch, vocab_size: usize) {
    let position = candidate.sequence.tokens().len() + candidate.sequence.proposal.rows().len();
    let drawn = candidate.sequence.isolated(|sequence| Some(sequence.sampler()?.draw(scratch, logits, position)));
    match drawn.flatten().filter(|&token| (token as usize) < vocab_size) {
        Some(token) => {
            let confidence = libm::expf(logits.values[token as usize] - logits.log_sum_exp);
            candidate.sequence.proposal.push(token, Source::DraftModel { confidence });
            candidate.room -= 1;
        }
        None => candidate.room = 0,
    }
}
