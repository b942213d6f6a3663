//! All cache groups of one model, which move together.

use tailrace_backend::{BLOCK_TOKENS, Batch, CacheCapacity, Capacity, Want};

use super::group::{CacheGroup, ResumePoints, SequenceId, Usage};
use super::paged::PagedGroup;
use super::prefix::{Landmarks, PrefixChain, PrefixId};
use super::recurrent::RecurrentGroup;
use super::slots::Eviction;

pub(crate) struct ModelCaches {
    groups: Vec<Box<dyn CacheGroup>>,
    /// Each sequence has its progress at its id.
    progress: Vec<Progress>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    num_committed: usize,
    /// The tokens that have been put into a batch or found cached, draft tokens included.
    num_read: usize,
}

impl Progress {
    fn at(num_tokens: usize) -> Self {
        Self { num_committed: num_tokens, num_read: num_tokens }
    }
}

impl ModelCaches {
    pub(super) fn new(capacity: &Capacity) -> Self {
        let group = |cache: &CacheCapacity| -> Box<dyn CacheGroup> {
            match *cache {
                CacheCapacity::Paged { blocks, window } => Box::new(PagedGroup::new(blocks, window, capacity)),
                CacheCapacity::Recurrent { slots } => Box::new(RecurrentGroup::new(slots, capacity)),
                CacheCapacity::DraftState { slots } => Box::new(RecurrentGroup::optional(slots, capacity)),
            }
        };
        Self {
            groups: capacity.caches.iter().map(group).collect(),
            progress: vec![Progress::default(); capacity.max_batch],
        }
    }

    /// The tokens that the model has read of a sequence, or found cached.
    pub fn num_read(&self, id: SequenceId) -> usize {
        self.progress[id.0].num_read
    }

    /// The most blocks after which every group can resume. One group's answer may be a length at which another has no
    /// window or no snapshot, so all are asked until they agree.
    pub fn longest_hit(&self, mut prefixes: &[PrefixId]) -> usize {
        loop {
            let agreed = self.required().fold(prefixes.len(), |hit, group| group.longest_hit(&prefixes[..hit]));
            if agreed == prefixes.len() {
                return agreed;
            }
            prefixes = &prefixes[..agreed];
        }
    }

    fn required(&self) -> impl Iterator<Item = &dyn CacheGroup> {
        self.groups.iter().map(|group| &**group).filter(|group| !group.is_optional())
    }

    pub(super) fn start(&mut self, id: SequenceId, chain: &PrefixChain, reusable: usize) {
        let prefixes = chain.within(reusable);
        let hit = self.longest_hit(prefixes);
        let Landmarks { system_end, next_turn, answer_start } = chain.landmarks;
        let resume_points = chain.is_cached().then(|| ResumePoints {
            divergence: self.required().map(|group| group.longest_hit(prefixes)).max().unwrap_or(0),
            landmarks: [system_end, next_turn, answer_start].map(|position| position / BLOCK_TOKENS),
            prompt_end: chain.reusable().len(),
        });
        self.groups.iter_mut().for_each(|group| group.start(id, &prefixes[..hit], resume_points));
        self.progress[id.0] = Progress::at(hit * BLOCK_TOKENS);
    }

    /// See [`CacheGroup::reserve`]. After a failure, some groups keep more room than the sequence needs.
    pub fn reserve(&mut self, id: SequenceId, tokens: usize, drafts: usize, watermark: usize) -> bool {
        self.groups.iter_mut().all(|group| group.reserve(id, tokens, drafts, watermark))
    }

    /// See [`CacheGroup::would_fit`].
    pub fn would_fit(&self, tokens: usize, leaving: &[SequenceId], watermark: usize) -> bool {
        self.groups.iter().all(|group| group.would_fit(tokens, leaving, watermark))
    }

    /// Puts the sequence's next `rows` into the batch, with its table in each group.
    pub fn push_segment(&mut self, id: SequenceId, rows: impl Iterator<Item = (u32, Want)>, batch: &mut Batch) {
        let start = self.progress[id.0].num_read;
        let rows_before = batch.tokens().len();
        batch.push_segment(start, rows);
        let end = start + batch.tokens().len() - rows_before;
        self.groups.iter_mut().for_each(|group| group.push_table(id, start..end, batch));
        self.progress[id.0].num_read = end;
    }

    /// Puts a built-in drafter's row into the batch. It does not count as read. See [`CacheGroup::push_draft_table`].
    pub fn push_draft(&self, id: SequenceId, position: usize, row: (u32, Want), batch: &mut Batch) {
        batch.push_segment(position, [row]);
        self.groups.iter().for_each(|group| group.push_draft_table(id, position, batch));
    }

    /// Keeps the state of the first `accepted` tokens, as far as this model has read them.
    pub fn commit(&mut self, id: SequenceId, accepted: usize, chain: &PrefixChain) {
        // A draft model may be ahead of its target, by what its own prefix cache supplied.
        let Progress { num_committed, num_read } = self.progress[id.0];
        let kept = accepted.clamp(num_committed, num_read);
        self.groups.iter_mut().for_each(|group| group.commit(id, kept, chain.within(kept)));
        self.progress[id.0] = Progress::at(kept);
    }

    pub(super) fn release(&mut self, id: SequenceId, eviction: Eviction) {
        self.groups.iter_mut().for_each(|group| group.release(id, eviction));
    }

    pub fn usage(&self) -> Usage {
        let add = |sum: Usage, group: Usage| Usage { used: sum.used + group.used, total: sum.total + group.total };
        self.groups.iter().map(|group| group.usage()).fold(Usage::default(), add)
    }
}
