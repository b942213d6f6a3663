//! What a back end was built to hold.

use crate::kv_type::KvType;

/// The positions in one KV block. The prefix cache works in these units too.
pub const BLOCK_TOKENS: usize = 16;

#[derive(Clone, Debug)]
pub struct Capacity {
    pub vocab_size: usize,
    pub context: usize,
    /// The cache groups, in the order in which a batch lists their tables.
    pub caches: Vec<CacheCapacity>,
    pub kv_type: KvType,
    /// The most sequences in one step.
    pub max_batch: usize,
    /// The most rows in one step, which is more than `max_batch`.
    pub step_tokens: usize,
    /// The most rows that must share a step, since they attend to each other: a whole text, or a picture's tokens.
    /// A step has room for so many beyond its usual size.
    pub indivisible_rows: usize,
    /// A text is run in one step, and no prefix of it can be cached.
    pub runs_whole_texts: bool,
    /// Rows may want a [`Draw`](crate::Draw), so that their logits need not leave the device.
    pub draws_tokens: bool,
    /// The threads that may call a sink at the same time.
    pub workers: usize,
    /// The bytes that a step reads, and so a first estimate of how long it takes.
    pub weight_bytes: usize,
    /// The position at which a token's attention takes as many operations as its matrix products.
    pub attention_break_even: usize,
    /// What [`Backend::draft`](crate::Backend::draft) runs, if the back end has that.
    pub drafter: Option<BuiltinDrafter>,
}

/// A source of draft tokens that works on the model's own caches, and so has no prompt to read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BuiltinDrafter {
    pub kind: DrafterKind,
    /// The bytes that a draft step reads.
    pub weight_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DrafterKind {
    /// The model itself, in 4 bits.
    Copy,
    /// The checkpoint's multi-token prediction head.
    Mtp,
}

/// The room in one cache group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheCapacity {
    /// Keys and values, in blocks. With a sliding `window`, only so many of the last tokens are needed.
    Paged { blocks: usize, window: Option<usize> },
    /// States of a fixed size, each of which sums up all tokens so far.
    Recurrent { slots: usize },
    /// Recurrent states that only the drafter reads. A sequence that resumes where there is no snapshot goes without.
    DraftState { slots: usize },
}

impl Capacity {
    /// The longest sequence that every cache group can hold.
    pub fn cached_tokens_limit(&self) -> usize {
        let limit = |cache: &CacheCapacity| match *cache {
            CacheCapacity::Paged { blocks, window } => {
                let slides_freely = window.is_some_and(|window| blocks >= window_span(window, self.step_tokens));
                (!slides_freely).then_some(blocks * BLOCK_TOKENS)
            }
            CacheCapacity::Recurrent { .. } | CacheCapacity::DraftState { .. } => None,
        };
        self.caches.iter().filter_map(limit).min().unwrap_or(usize::MAX)
    }

    /// The most entries that one batch's tables can have, in one cache group.
    pub fn table_entries(&self) -> usize {
        self.max_batch * self.context.min(self.cached_tokens_limit()).div_ceil(BLOCK_TOKENS)
    }
}

/// The most blocks of a sliding window that one sequence needs in a step.
pub fn window_span(window: usize, step_tokens: usize) -> usize {
    (window + step_tokens).div_ceil(BLOCK_TOKENS) + 1
}

/// The index of the first block that the token at `position` attends to.
pub fn first_visible_block(window: Option<usize>, position: usize) -> usize {
    window.map_or(0, |window| (position + 1).saturating_sub(window) / BLOCK_TOKENS)
}
