//! A paged KV cache (Kwon et al., 2023), for full attention or for a sliding window.
//!
//! Rejected draft tokens need no undoing here: the next step writes over their keys and values.

use std::ops::Range;

use tailrace_backend::{BLOCK_TOKENS, Batch, Capacity, first_visible_block, window_span};

use super::group::{CacheGroup, ResumePoints, SequenceId, Usage};
use super::pool::Pool;
use super::prefix::PrefixId;
use super::slots::Eviction;

pub(super) struct PagedGroup {
    pool: Pool,
    window: Option<usize>,
    /// The most blocks that one sequence holds at a time.
    span: usize,
    tables: Vec<BlockTable>,
}

#[derive(Clone, Default)]
struct BlockTable {
    /// The blocks are in order of position.
    blocks: Vec<u32>,
    /// The blocks before this one are behind the window, and have been released.
    first_held: usize,
    num_published: usize,
}

impl PagedGroup {
    pub fn new(blocks: usize, window: Option<usize>, capacity: &Capacity) -> Self {
        Self {
            pool: Pool::new(blocks),
            window,
            span: window.map_or(usize::MAX, |window| window_span(window, capacity.step_tokens)),
            tables: vec![BlockTable::default(); capacity.max_batch],
        }
    }
}

impl CacheGroup for PagedGroup {
    fn longest_hit(&self, prefixes: &[PrefixId]) -> usize {
        if self.window.is_none() {
            return prefixes.iter().take_while(|prefix| self.pool.has(prefix)).count();
        }
        // Only the blocks that the next token sees must still be there.
        let mut hit = 0;
        let mut cached_from = 0;
        for (end, prefix) in (1..).zip(prefixes) {
            if !self.pool.has(prefix) {
                cached_from = end;
            }
            if cached_from <= first_visible_block(self.window, end * BLOCK_TOKENS) {
                hit = end;
            }
        }
        hit
    }

    fn start(&mut self, id: SequenceId, hit: &[PrefixId], _: Option<ResumePoints>) {
        let table = &mut self.tables[id.0];
        table.first_held = first_visible_block(self.window, hit.len() * BLOCK_TOKENS);
        table.blocks.resize(table.first_held, 0);
        table.blocks.extend(hit[table.first_held..].iter().map(|prefix| self.pool.hold_cached(prefix)));
        table.num_published = hit.len();
    }

    fn reserve(&mut self, id: SequenceId, tokens: usize, drafts: usize, watermark: usize) -> bool {
        let table = &mut self.tables[id.0];
        let wanted = (tokens + drafts).div_ceil(BLOCK_TOKENS).min(table.first_held.saturating_add(self.span));
        let missing = wanted.saturating_sub(table.blocks.len());
        if missing > 0 && missing + watermark > self.pool.available() {
            return false;
        }
        table.blocks.extend((0..missing).map(|_| self.pool.take()));
        true
    }

    fn would_fit(&self, tokens: usize, leaving: &[SequenceId], watermark: usize) -> bool {
        let tables = leaving.iter().map(|id| &self.tables[id.0]);
        let held = tables.flat_map(|table| &table.blocks[table.first_held..]);
        let freed = held.filter(|&&block| self.pool.has_one_holder(block)).count();
        tokens.div_ceil(BLOCK_TOKENS).min(self.span) + watermark <= self.pool.available() + freed
    }

    fn push_table(&mut self, id: SequenceId, _: Range<usize>, batch: &mut Batch) {
        batch.push_blocks(&self.tables[id.0].blocks);
    }

    fn push_draft_table(&self, id: SequenceId, _: usize, batch: &mut Batch) {
        batch.push_blocks(&self.tables[id.0].blocks);
    }

    fn commit(&mut self, id: SequenceId, accepted: usize, prefixes: &[PrefixId]) {
        let table = &mut self.tables[id.0];
        for (block, &prefix) in table.blocks.iter_mut().zip(prefixes).skip(table.num_published) {
            *block = self.pool.publish(*block, prefix);
            table.num_published += 1;
        }
        while table.first_held < first_visible_block(self.window, accepted) {
            self.pool.release(table.blocks[table.first_held]);
            table.first_held += 1;
        }
    }

    fn release(&mut self, id: SequenceId, eviction: Eviction) {
        let table = &mut self.tables[id.0];
        let held = &mut table.blocks[table.first_held..];
        // Full attention resumes from a sequence's first blocks, and a window from its last. Those must be evicted last.
        if self.window.is_none() == (eviction == Eviction::Last) {
            held.reverse();
        }
        held.iter().for_each(|&block| self.pool.release_as(block, eviction));
        table.blocks.clear();
    }

    fn usage(&self) -> Usage {
        self.pool.usage()
    }
}
