//! The blocks of the layers that see only a window. A sequence lets go of them as its window moves on.
//!
//! One may be paired with a published block of the main cache, which has the same tokens. It is then kept for the
//! prefix cache. Whoever holds it also holds that block.

use tailrace_model::{BLOCK_TOKENS, Capacity, WindowCache};

use super::slots::Slots;

#[derive(Default)]
pub(super) struct WindowTable {
    /// In order of position. Only those from `first` on are held.
    pub blocks: Vec<u32>,
    first: usize,
}

pub(super) struct WindowPool {
    cache: WindowCache,
    span: usize,
    pub slots: Slots,
    /// By the main cache's block.
    partners: Vec<Option<u32>>,
    /// The same, the other way round.
    owners: Vec<Option<u32>>,
}

impl WindowPool {
    pub fn new(capacity: Capacity) -> Option<Self> {
        capacity.window.map(|cache| Self {
            cache,
            span: cache.span(capacity.step_tokens),
            slots: Slots::new(cache.blocks),
            partners: vec![None; capacity.kv_blocks],
            owners: vec![None; cache.blocks],
        })
    }

    pub fn num_used(&self) -> usize {
        self.cache.blocks - self.slots.available()
    }

    /// Starts an empty table after as many of the `cached` blocks as still have their window. Returns that count.
    pub fn reuse(&mut self, table: &mut WindowTable, cached: &[u32]) -> usize {
        let (mut count, mut paired_from) = (0, 0);
        for (end, &block) in (1..).zip(cached) {
            if self.partners[block as usize].is_none() {
                paired_from = end;
            } else if paired_from <= self.cache.first_block(end * BLOCK_TOKENS) {
                count = end;
            }
        }
        table.first = self.cache.first_block(count * BLOCK_TOKENS);
        table.blocks.extend(cached[..count].iter().map(|&block| self.partners[block as usize].unwrap_or(0)));
        table.blocks[table.first..].iter().for_each(|&block| self.slots.hold(block));
        count
    }

    /// What the table lacks for the next step of a sequence that is `num_blocks` long.
    pub fn needed(&self, table: &WindowTable, num_blocks: usize) -> usize {
        num_blocks.min(table.first + self.span).saturating_sub(table.blocks.len())
    }

    pub fn grow(&mut self, table: &mut WindowTable, num_blocks: usize) {
        for _ in 0..self.needed(table, num_blocks) {
            let block = self.slots.take();
            if let Some(owner) = self.owners[block as usize].take() {
                self.partners[owner as usize] = None;
            }
            table.blocks.push(block);
        }
    }

    /// Pairs the table's block at `index` with a published one, unless that has a partner.
    pub fn pair(&mut self, table: &WindowTable, index: usize, published: u32) {
        if self.partners[published as usize].is_none() {
            self.partners[published as usize] = Some(table.blocks[index]);
            self.owners[table.blocks[index] as usize] = Some(published);
        }
    }

    pub fn forget(&mut self, evicted: u32) {
        if let Some(block) = self.partners[evicted as usize].take() {
            self.owners[block as usize] = None;
            self.slots.discard(block);
        }
    }

    /// Lets go of what the token at `position` no longer sees.
    pub fn slide(&mut self, table: &mut WindowTable, position: usize) {
        self.let_go_before(table, self.cache.first_block(position));
    }

    pub fn release(&mut self, table: &mut WindowTable) {
        self.let_go_before(table, table.blocks.len());
        table.blocks.clear();
        table.first = 0;
    }

    fn let_go_before(&mut self, table: &mut WindowTable, end: usize) {
        for &block in &table.blocks[std::mem::replace(&mut table.first, end)..end] {
            self.slots.let_go(block, self.owners[block as usize].is_some());
        }
    }
}
