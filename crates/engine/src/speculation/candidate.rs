//! A decoding sequence, while draft tokens are chosen for it.

use super::cost_model::StepEstimate;
use super::proposal::MAX_DRAFT_TOKENS;
use crate::cache::{ModelCaches, SequenceId};
use crate::sampling::Sampler;
use crate::sequence::Sequence;

pub(super) struct Candidate<'a> {
    pub id: SequenceId,
    pub sequence: &'a mut Sequence,
    /// How many more draft tokens it may be given.
    pub room: usize,
}

impl<'a> Candidate<'a> {
    pub fn new(id: SequenceId, sequence: &'a mut Sequence) -> Self {
        // The masks for draft tokens are computed within the step, which slow ones would hold up.
        let has_slow_masks = sequence.sampler().is_some_and(Sampler::has_slow_masks);
        // A step yields one token more than it accepts.
        let room = if has_slow_masks { 0 } else { MAX_DRAFT_TOKENS.min(sequence.num_left() - 1) };
        Self { id, sequence, room }
    }

    /// Gives rows to its next draft tokens for as long as that pays and the caches have room. Says whether all got one.
    pub fn take_rows(&mut self, estimate: &mut StepEstimate, caches: &mut ModelCaches) -> bool {
        let (tokens, proposal) = self.sequence.tokens_and_proposal();
        while let Some(chance) = proposal.next_chance() {
            let drafts = proposal.rows().len() + 1;
            if !estimate.pays(chance, 0.0) || !caches.reserve(self.id, tokens.len(), drafts, estimate.sequences) {
                return false;
            }
            proposal.take_row();
            estimate.add_row(chance);
        }
        true
    }
}
