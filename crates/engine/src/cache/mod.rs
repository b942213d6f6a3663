//! Who holds which KV blocks and recurrent states, and the prefix cache that lives in them.
//!
//! A sequence's state is a list of cache groups: full attention, a sliding window, recurrent state, and the same again
//! for a draft model. The calls for one sequence come in this order:
//!
//! ```text
//! start, then for each step { reserve, any number of { reserve, push_draft }, push_segment, commit }, then release
//! ```

mod group;
mod model;
mod paged;
mod pool;
mod prefix;
mod recurrent;
mod slots;

pub(crate) use group::SequenceId;
pub(crate) use model::ModelCaches;
pub(crate) use prefix::{Landmarks, PrefixChain, PrefixExtras, PrefixId};
pub(crate) use slots::Eviction;
use tailrace_backend::Capacity;

/// The cache groups of a model and of its draft.
pub(crate) struct CacheManager {
    pub target: ModelCaches,
    pub draft: Option<ModelCaches>,
    free_ids: Vec<SequenceId>,
}

impl CacheManager {
    pub fn new(target: &Capacity, draft: Option<&Capacity>) -> Self {
        Self {
            target: ModelCaches::new(target),
            draft: draft.map(ModelCaches::new),
            free_ids: (0..target.max_batch).rev().map(SequenceId).collect(),
        }
    }

    /// Starts a sequence on the longest cached part of its first `reusable` tokens. `None` if the batch is full.
    pub fn start(&mut self, prefixes: &PrefixChain, reusable: usize) -> Option<SequenceId> {
        let id = self.free_ids.pop()?;
        self.models().for_each(|caches| caches.start(id, prefixes, reusable));
        Some(id)
    }

    /// Keeps the state of the first `accepted` tokens. Rejected draft tokens leave no trace, in either model.
    pub fn commit(&mut self, id: SequenceId, accepted: usize, prefixes: &PrefixChain) {
        self.models().for_each(|caches| caches.commit(id, accepted, prefixes));
    }

    pub fn release(&mut self, id: SequenceId, eviction: Eviction) {
        self.models().for_each(|caches| caches.release(id, eviction));
        self.free_ids.push(id);
    }

    fn models(&mut self) -> impl Iterator<Item = &mut ModelCaches> {
        [&mut self.target].into_iter().chain(&mut self.draft)
    }
}
