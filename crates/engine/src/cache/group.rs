//! The one interface of every kind of cache.

use std::ops::Range;

use tailrace_backend::Batch;

use super::prefix::PrefixId;
use super::slots::Eviction;

/// The index of a running sequence's tables. It is used again once the sequence has been released.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SequenceId(pub usize);

/// Where later prompts are likely to resume a sequence, in blocks. Only a group that cannot be rewound needs to know.
#[derive(Clone, Copy, Default)]
pub(super) struct ResumePoints {
    /// The point at which this prompt leaves an earlier one.
    pub divergence: usize,
    /// The prompt's [`Landmarks`](super::Landmarks).
    pub landmarks: [usize; 3],
    /// The end of the prompt. From there on, every few blocks of the answer are a point too.
    pub prompt_end: usize,
}

/// Blocks or slots.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// Running sequences hold these. What only the prefix cache keeps does not count.
    pub used: usize,
    pub total: usize,
}

pub(super) trait CacheGroup: Send {
    /// The most blocks of `prefixes` after which a sequence can resume.
    fn longest_hit(&self, prefixes: &[PrefixId]) -> usize;

    /// Whether a sequence can resume anywhere, even where this group has nothing. Such a group has no say in a hit.
    fn is_optional(&self) -> bool {
        false
    }

    /// Starts a sequence after `hit`, which `longest_hit` has just confirmed. `None` asks for nothing to be cached.
    fn start(&mut self, id: SequenceId, hit: &[PrefixId], resume_points: Option<ResumePoints>);

    /// Makes room for a step of a sequence that has `tokens` known tokens, and `drafts` more which may be rejected.
    /// It fails if that would leave under `watermark` blocks for other sequences.
    fn reserve(&mut self, id: SequenceId, tokens: usize, drafts: usize, watermark: usize) -> bool;

    /// Whether a new sequence of `tokens` would fit, with no cached prefix, once those that are `leaving` had gone.
    fn would_fit(&self, tokens: usize, leaving: &[SequenceId], watermark: usize) -> bool;

    /// Gives the batch's last segment, which runs the reserved `positions`, its table.
    fn push_table(&mut self, id: SequenceId, positions: Range<usize>, batch: &mut Batch);

    /// Gives the batch's last segment its table, for a built-in drafter's row at `position`. Room must have been
    /// reserved for the draft token that the row predicts. What the row writes does not harm the state of the committed
    /// tokens.
    fn push_draft_table(&self, id: SequenceId, position: usize, batch: &mut Batch);

    /// Keeps the state of the first `accepted` tokens, and offers it to later sequences under `prefixes`.
    fn commit(&mut self, id: SequenceId, accepted: usize, prefixes: &[PrefixId]);

    fn release(&mut self, id: SequenceId, eviction: Eviction);

    fn usage(&self) -> Usage;
}
