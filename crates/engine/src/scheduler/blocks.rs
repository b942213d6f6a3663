//! The pool of KV blocks, and the prefix cache that lives in it.
//!
//! A full block is published under its tokens and the block before it. Keys are compared whole, so
//! no hash collision can hand one request another's past. A published block that nobody holds stays
//! until its room is needed, least recently used first.

use std::collections::HashMap;

use tailrace_model::{BLOCK_TOKENS, Capacity};

use super::slots::Slots;
use super::window::{WindowPool, WindowTable};

/// Names a published prefix. Unlike a block's index, it is never used again.
type Serial = u64;
const EMPTY_PREFIX: Serial = 0;

type Key = (Serial, [u32; BLOCK_TOKENS]);

#[derive(Clone, Default)]
struct Block {
    published: Option<(Key, Serial)>,
    /// Whether the draft model has keys and values for all its tokens.
    is_drafted: bool,
}

/// A sequence's blocks, in order of position.
pub(super) struct BlockTable {
    blocks: Vec<u32>,
    window: WindowTable,
    num_published: usize,
    /// Tokens that the draft model has keys and values for.
    pub num_drafted: usize,
}

impl BlockTable {
    pub fn with_room_for(tokens: usize) -> Self {
        Self {
            blocks: Vec::with_capacity(tokens.div_ceil(BLOCK_TOKENS)),
            window: WindowTable::default(),
            num_published: 0,
            num_drafted: 0,
        }
    }

    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    pub fn window_blocks(&self) -> &[u32] {
        &self.window.blocks
    }
}

pub(crate) struct BlockPool {
    blocks: Vec<Block>,
    slots: Slots,
    window: Option<WindowPool>,
    by_prefix: HashMap<Key, u32>,
    last_serial: Serial,
    caches_prefixes: bool,
}

impl BlockPool {
    pub(super) fn new(capacity: Capacity, caches_prefixes: bool) -> Self {
        Self {
            blocks: vec![Block::default(); capacity.kv_blocks],
            slots: Slots::new(capacity.kv_blocks),
            window: WindowPool::new(capacity),
            // At half full, the map clears out removed entries in place and never grows.
            by_prefix: HashMap::with_capacity(if caches_prefixes { 2 * capacity.kv_blocks + 2 } else { 0 }),
            last_serial: EMPTY_PREFIX,
            caches_prefixes,
        }
    }

    /// In both caches.
    pub(super) fn num_used(&self) -> usize {
        self.blocks.len() - self.slots.available() + self.window.as_ref().map_or(0, WindowPool::num_used)
    }

    /// Starts an empty table with the cached blocks that `tokens` begins with. Returns how many tokens they hold.
    pub(super) fn reuse(&mut self, table: &mut BlockTable, tokens: &[u32]) -> usize {
        for chunk in tokens.as_chunks().0 {
            let Some(&block) = self.by_prefix.get(&(self.serial(table), *chunk)) else { break };
            table.blocks.push(block);
            table.num_published += 1;
        }
        if let Some(window) = &mut self.window {
            table.num_published = window.reuse(&mut table.window, &table.blocks);
            table.blocks.truncate(table.num_published);
        }
        table.blocks.iter().for_each(|&block| self.slots.hold(block));
        let drafted = table.blocks.iter().take_while(|&&block| self.blocks[block as usize].is_drafted);
        table.num_drafted = drafted.count() * BLOCK_TOKENS;
        table.num_published * BLOCK_TOKENS
    }

    /// Extends `table` to hold `num_tokens`, if that leaves `reserve` blocks available.
    pub(super) fn grow(&mut self, table: &mut BlockTable, num_tokens: usize, reserve: usize) -> bool {
        let num_blocks = num_tokens.div_ceil(BLOCK_TOKENS);
        let needed = num_blocks.saturating_sub(table.blocks.len());
        let is_short =
            |window: &WindowPool| window.needed(&table.window, num_blocks) + reserve > window.slots.available();
        if needed + reserve > self.slots.available() || self.window.as_ref().is_some_and(is_short) {
            return false;
        }
        for _ in 0..needed {
            let block = self.slots.take();
            if let Some((key, _)) = std::mem::take(&mut self.blocks[block as usize]).published {
                self.by_prefix.remove(&key);
                self.window.iter_mut().for_each(|window| window.forget(block));
            }
            table.blocks.push(block);
        }
        self.window.iter_mut().for_each(|window| window.grow(&mut table.window, num_blocks));
        true
    }

    /// Forgets what the draft read beyond the tokens that are now confirmed.
    pub(super) fn settle_draft(&mut self, table: &mut BlockTable, num_confirmed: usize) {
        table.num_drafted = table.num_drafted.min(num_confirmed);
        for &block in &table.blocks[..table.num_drafted / BLOCK_TOKENS] {
            self.blocks[block as usize].is_drafted = true;
        }
    }

    /// Offers the full blocks among the `computed` tokens to later sequences, and moves the window past them.
    pub(super) fn advance(&mut self, table: &mut BlockTable, computed: &[u32]) {
        if self.caches_prefixes {
            self.publish(table, computed);
        }
        self.window.iter_mut().for_each(|window| window.slide(&mut table.window, computed.len()));
    }

    fn publish(&mut self, table: &mut BlockTable, computed: &[u32]) {
        for chunk in &computed.as_chunks().0[table.num_published..] {
            let (key, own) = ((self.serial(table), *chunk), table.blocks[table.num_published]);
            let block = *self.by_prefix.entry(key).or_insert(own);
            if block == own {
                self.last_serial += 1;
                self.blocks[own as usize].published = Some((key, self.last_serial));
            } else {
                // Another sequence computed the same bits first.
                self.slots.hold(block);
                self.slots.let_go(own, false);
                table.blocks[table.num_published] = block;
                if !self.blocks[block as usize].is_drafted {
                    table.num_drafted = table.num_drafted.min(table.num_published * BLOCK_TOKENS);
                }
            }
            self.window.iter_mut().for_each(|window| window.pair(&table.window, table.num_published, block));
            table.num_published += 1;
        }
    }

    pub(super) fn release(&mut self, table: &mut BlockTable) {
        self.window.iter_mut().for_each(|window| window.release(&mut table.window));
        // Last block first, so that a prefix outlives its continuations.
        while let Some(block) = table.blocks.pop() {
            self.slots.let_go(block, self.blocks[block as usize].published.is_some());
        }
        (table.num_published, table.num_drafted) = (0, 0);
    }

    /// The name of the table's published prefix.
    fn serial(&self, table: &BlockTable) -> Serial {
        let last = table.blocks[..table.num_published].last();
        last.and_then(|&block| self.blocks[block as usize].published).map_or(EMPTY_PREFIX, |(_, serial)| serial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a prompt of two blocks through the pool, and says how many of its tokens were cached.
    fn visit(pool: &mut BlockPool, token: u32) -> usize {
        let (mut table, tokens) = (BlockTable::with_room_for(32), [token; 32]);
        let cached = pool.reuse(&mut table, &tokens);
        assert!(pool.grow(&mut table, 32, 0));
        pool.advance(&mut table, &tokens);
        pool.release(&mut table);
        cached
    }

    #[test]
    fn evicts_the_least_recently_used_from_its_end() {
        let mut pool = BlockPool::new(crate::testing::capacity(5, 1), true);
        assert_eq!([1, 2, 1, 3, 1, 2].map(|token| visit(&mut pool, token)), [0, 0, 32, 0, 32, 16]);
        assert_eq!(pool.num_used(), 0);
    }
}
