//! Draft tokens from a forward pass that is cheaper than the model's: that of a smaller model, or of the back end's
//! built-in drafter, which works on the model's own caches.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use tailrace_backend::{Backend, Batch, Capacity, Error, Output, Sink, Want};

use super::candidate::Candidate;
use super::cost_model::StepEstimate;
use super::draft_model::DraftModel;
use super::proposal::{Priors, Source};
use crate::cache::CacheManager;
use crate::sampling::{Sampler, SamplerScratch};

/// How far each timing moves the estimate of the drafter's cost.
const LEARNING_RATE: f32 = 0.1;
/// A drafter that is thought too slow is never timed again, so its estimate fades back to the prior at this rate.
const FADING_RATE: f32 = 0.002;

pub(super) struct Drafter {
    /// This is `None` for a built-in drafter.
    model: Option<DraftModel>,
    /// The priors of greedy and of sampled answers.
    priors: [Priors; 2],
    context: usize,
    vocab_size: usize,
    target_vocab_size: usize,
    /// What each of its rows asks for: its logits, or a draw from them.
    want: Want,
    batch: Batch,
    scratch: SamplerScratch,
    /// The time of its step, as a share of the target model's.
    relative_cost: f32,
    /// The same share, going by their sizes alone.
    prior_cost: f32,
}

impl Drafter {
    pub fn separate(backend: Box<dyn Backend>, target: &Capacity) -> Self {
        let own = backend.capacity();
        assert!(own.max_batch >= target.max_batch);
        let drafter = Self::new(own, own.weight_bytes, Priors::of(None), target);
        Self { model: Some(DraftModel { backend }), ..drafter }
    }

    pub fn builtin(target: &Capacity) -> Option<Self> {
        target.drafter.map(|drafter| Self::new(target, drafter.weight_bytes, Priors::of(Some(drafter.kind)), target))
    }

    fn new(own: &Capacity, weight_bytes: usize, priors: [Priors; 2], target: &Capacity) -> Self {
        let prior_cost = weight_bytes as f32 / target.weight_bytes as f32;
        Self {
            model: None,
            priors,
            context: own.context,
            vocab_size: own.vocab_size,
            target_vocab_size: target.vocab_size,
            want: if own.draws_tokens { Want::Draw } else { Want::Logits },
            batch: Batch::new(own),
            scratch: SamplerScratch::new(own.vocab_size),
            relative_cost: prior_cost,
            prior_cost,
        }
    }

    /// Takes a sequence on if that pays, and promises a faster step than the sequence's lookup, which costs nothing.
    pub fn takes_over(&self, candidate: &mut Candidate<'_>, caches: &CacheManager, estimate: &StepEstimate) -> bool {
        let room = candidate.room.min(self.context.saturating_sub(candidate.len()));
        let is_ready = |caches| DraftModel::can_catch_up(candidate, caches, self.relative_cost, estimate);
        if room == 0 || !caches.draft.as_ref().is_none_or(is_ready) {
            return false;
        }
        let [greedy, sampled] = self.priors;
        let priors = if candidate.sequence.sampler().is_some_and(Sampler::is_greedy) { greedy } else { sampled };
        let proposal = &mut candidate.sequence.proposal;
        proposal.set_priors(priors);

        let (chance, seconds) = (proposal.drafter_chance(), self.seconds_per_token(estimate));
        let own_rate = estimate.best_rate(std::iter::repeat_n(chance, room), seconds);
        let takes_over = estimate.pays(chance, seconds) && own_rate > estimate.best_rate(proposal.chances(), 0.0);
        if takes_over {
            proposal.clear();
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
        target: &mut dyn Backend,
        caches: &mut CacheManager,
        estimate: &mut StepEstimate,
        clock: &dyn Fn() -> Instant,
    ) -> Result<(), Error> {
        self.relative_cost += FADING_RATE * (self.prior_cost - self.relative_cost);
        if let Some((model, own)) = self.model.as_mut().zip(caches.draft.as_mut()) {
            model.catch_up(&mut active, own, &mut self.batch)?;
        }
        loop {
            active.retain(|candidate| candidate.room > 0 && reserve(candidate, caches, estimate));
            if active.is_empty() {
                return Ok(());
            }
            let began = clock();
            self.fill_batch(&active, caches);
            self.draft_one_token(&mut active, target)?;
            if let Some(own) = &mut caches.draft {
                active.iter().for_each(|candidate| DraftModel::commit_known(candidate, own));
            }
            let seconds = (clock() - began).as_secs_f32();
            self.learn_cost(seconds, estimate);
            estimate.spend(seconds);

            let next_seconds = self.seconds_per_token(estimate);
            active.retain_mut(|candidate| {
                let has_rows = candidate.take_rows(estimate, &mut caches.target);
                has_rows && estimate.pays(candidate.sequence.proposal.drafter_chance(), next_seconds)
            });
        }
    }

    fn fill_batch(&mut self, active: &[Candidate<'_>], caches: &mut CacheManager) {
        self.batch.clear();
        for candidate in active {
            let len = candidate.len();
            match self.model.as_ref().zip(caches.draft.as_mut()) {
                Some((model, own)) => model.push_unread(candidate, own, len, self.want, &mut self.batch),
                None => caches.target.push_draft(candidate.id, len - 1, (candidate.last(), self.want), &mut self.batch),
            }
            if self.want == Want::Draw {
                let filters = candidate.sequence.sampler().map(|sampler| sampler.filters(self.vocab_size, len));
                self.batch.push_draw().filters = filters.unwrap_or_default();
            }
        }
    }

    fn draft_one_token(&mut self, active: &mut [Candidate<'_>], target: &mut dyn Backend) -> Result<(), Error> {
        let Self { model, batch, scratch, target_vocab_size, .. } = self;
        let shared = Mutex::new((active, scratch));
        let sink: Sink<'_> = &|_, row, output| {
            let (active, scratch) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
            extend_proposal(&mut active[batch.segment_of(row)], output, scratch, *target_vocab_size);
        };
        match model {
            Some(model) => model.backend.step(batch, sink),
            None => target.draft(batch, sink),
        }
    }

    /// Learns from the time of the batch that it has just run.
    fn learn_cost(&mut self, seconds: f32, estimate: &StepEstimate) {
        let more_rows = self.batch.tokens().len() as f32 - estimate.sequences as f32;
        let target_seconds = (estimate.plain_seconds + more_rows * estimate.row_seconds).max(f32::MIN_POSITIVE);
        let measured = (seconds / target_seconds).min(2.0 * self.relative_cost);
        self.relative_cost += LEARNING_RATE * (measured - self.relative_cost);
    }
}

/// Makes room to draft one more token. A built-in drafter works in the room that this token will need.
fn reserve(candidate: &Candidate<'_>, caches: &mut CacheManager, estimate: &StepEstimate) -> bool {
    match &mut caches.draft {
        Some(own) => DraftModel::reserve(candidate, own),
        None => candidate.reserve_row(estimate, &mut caches.target),
    }
}

/// Samples with the sequence's own seed and position, so that a draft token tends to fall as the target's will.
fn extend_proposal(candidate: &mut Candidate<'_>, output: Output<'_>, scratch: &mut SamplerScratch, vocab_size: usize) {
    let position = candidate.len();
    let drawn = candidate.sequence.isolated(|sequence| match output {
        Output::Logits(logits) => {
            let token = sequence.sampler()?.draw(scratch, logits, position);
            Some((token, libm::expf(logits.values[token as usize] - logits.log_sum_exp)))
        }
        Output::Drawn(drawn) => Some((drawn.token, libm::expf(drawn.logprob))),
        Output::ArgMax(_) | Output::NotFinite => None,
    });
    match drawn.flatten().filter(|&(token, _)| (token as usize) < vocab_size) {
        Some((token, confidence)) => {
            candidate.sequence.proposal.push(token, Source::Drafter { confidence });
            candidate.room -= 1;
        }
        None => {
            candidate.sequence.proposal.count_failed_draft();
            candidate.room = 0;
        }
    }
}
