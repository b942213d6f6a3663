//! Speculative decoding: proposes a sequence's next tokens, so that one step can verify several.
//!
//! A draft token is accepted only if it equals the token that the model then samples. So nothing here can change an
//! answer, only how soon it comes.

mod candidate;
mod cost_model;
mod draft_model;
mod drafter;
mod lookup;
mod proposal;

use std::time::{Duration, Instant};

use tailrace_backend::{Backend, Capacity, Error};

use self::candidate::Candidate;
use self::cost_model::CostModel;
use self::drafter::Drafter;
pub(crate) use self::lookup::Lookup;
pub(crate) use self::proposal::{MAX_DRAFT_TOKENS, Proposal};
use crate::cache::{CacheManager, SequenceId};
use crate::sequence::Sequence;

/// Where draft tokens come from.
pub enum Speculation {
    Off,
    /// Prompt lookup: what followed the last tokens when they were seen before, in the prompt or the answer.
    Lookup,
    /// A smaller model with the same tokenizer, and lookup where that does better.
    Draft(Box<dyn Backend>),
    /// The back end's own drafter if it has one, and lookup where that does better.
    Builtin,
}

impl Speculation {
    pub(crate) fn draft_capacity(&self) -> Option<&Capacity> {
        if let Self::Draft(backend) = self { Some(backend.capacity()) } else { None }
    }
}

pub(crate) struct Speculator {
    cost_model: CostModel,
    drafter: Option<Drafter>,
    step_tokens: usize,
}

impl Speculator {
    pub fn new(speculation: Speculation, target: &Capacity) -> Option<Self> {
        let drafter = match speculation {
            Speculation::Off => return None,
            Speculation::Lookup => None,
            Speculation::Draft(backend) => Some(Drafter::separate(backend, target)),
            Speculation::Builtin => Drafter::builtin(target),
        };
        Some(Self { cost_model: CostModel::default(), drafter, step_tokens: target.step_tokens })
    }

    /// Adds to a step in which `decoding` only decode the draft tokens that are likely to pay for their rows.
    pub fn propose<'a>(
        &mut self,
        decoding: impl ExactSizeIterator<Item = (SequenceId, &'a mut Sequence)>,
        target: &mut dyn Backend,
        caches: &mut CacheManager,
        clock: &dyn Fn() -> Instant,
    ) -> Result<(), Error> {
        let Some(mut estimate) = self.cost_model.estimate(decoding.len(), self.step_tokens) else { return Ok(()) };
        let mut for_drafter = Vec::new();
        for (id, sequence) in decoding {
            let mut candidate = Candidate::new(id, sequence);
            candidate.sequence.look_up(candidate.room);
            if self.drafter.as_ref().is_some_and(|drafter| drafter.takes_over(&mut candidate, caches, &estimate)) {
                for_drafter.push(candidate);
            } else {
                candidate.take_rows(&mut estimate, &mut caches.target);
            }
        }
        match &mut self.drafter {
            Some(drafter) => drafter.propose(for_drafter, target, caches, &mut estimate, clock),
            None => Ok(()),
        }
    }

    /// Learns from a step in which so many sequences decoded, and no prompt ran.
    pub fn observe(&mut self, sequences: usize, rows: usize, took: Duration) {
        self.cost_model.observe(sequences, rows, took.as_secs_f32());
    }
}
