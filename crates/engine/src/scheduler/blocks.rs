//! The pool of KV blocks, and the prefix cache that lives in it.
//!
//! A full block is published under its tokens and the block before it. Keys are compared whole, so
//! no hash collision can hand one request another's past. A published block that nobody holds stays
//! until its room is needed, least recently used first.

use std::collections::HashMap;

use tailrace_model::BLOCK_TOKENS;

/// Names a published prefix. Unlike a block's index, it is never used again.
type Serial = u64;
const EMPTY_PREFIX: Serial = 0;

type Key = (Serial, [u32; BLOCK_TOKENS]);

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    published: Option<(Key, Serial)>,
    /// Whether the draft model has keys and values for all its tokens.
    is_drafted: bool,
    /// Neighbours in the ring of evictable blocks.
    older: u32,
    newer: u32,
}

/// A sequence's blocks, in order of position.
pub(super) struct BlockTable {
    blocks: Vec<u32>,
    num_published: usize,
    /// Tokens that the draft model has keys and values for.
    pub num_drafted: usize,
}

impl BlockTable {
    pub fn with_room_for(tokens: usize) -> Self {
        Self { blocks: Vec::with_capacity(tokens.div_ceil(BLOCK_TOKENS)), num_published: 0, num_drafted: 0 }
    }

    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }
}

pub(crate) struct BlockPool {
    /// One more than there are blocks: the last closes the ring.
    blocks: Vec<Block>,
    /// A stack, so that memory which is already resident is used again first.
    free: Vec<u32>,
    num_evictable: usize,
    by_prefix: HashMap<Key, u32>,
    last_serial: Serial,
    caches_prefixes: bool,
}

impl BlockPool {
    pub(super) fn new(num_blocks: usize, caches_prefixes: bool) -> Self {
        let ring = num_blocks as u32;
        Self {
            blocks: vec![Block { older: ring, newer: ring, ..Block::default() }; num_blocks + 1],
            free: (0..ring).rev().collect(),
            num_evictable: 0,
            // At half full, the map clears out removed entries in place and never grows.
            by_prefix: HashMap::with_capacity(if caches_prefixes { 2 * num_blocks + 2 } else { 0 }),
            last_serial: EMPTY_PREFIX,
            caches_prefixes,
        }
    }

    pub(super) fn available(&self) -> usize {
        self.free.len() + self.num_evictable
    }

    /// Starts an empty table with the cached blocks that `tokens` begins with. Returns how many tokens they hold.
    pub(super) fn reuse(&mut self, table: &mut BlockTable, tokens: &[u32]) -> usize {
        for chunk in tokens.as_chunks().0 {
            let Some(&block) = self.by_prefix.get(&(self.serial(table), *chunk)) else { break };
            self.hold(block);
            table.blocks.push(block);
            table.num_published += 1;
        }
        let drafted = table.blocks.iter().take_while(|&&block| self.blocks[block as usize].is_drafted);
        table.num_drafted = drafted.count() * BLOCK_TOKENS;
        table.num_published * BLOCK_TOKENS
    }

    /// Extends `table` to hold `num_tokens`, if that leaves `reserve` blocks available.
    pub(super) fn grow(&mut self, table: &mut BlockTable, num_tokens: usize, reserve: usize) -> bool {
        let needed = num_tokens.div_ceil(BLOCK_TOKENS).saturating_sub(table.blocks.len());
        if needed + reserve > self.available() {
            return false;
        }
        for _ in 0..needed {
            let block = self.free.pop().unwrap_or_else(|| self.evict());
            self.blocks[block as usize] = Block { holders: 1, ..Block::default() };
            table.blocks.push(block);
        }
        true
    }

    /// Forgets what the draft read beyond the tokens that are now confirmed.
    pub(super) fn settle_draft(&mut self, table: &mut BlockTable, num_confirmed: usize) {
        table.num_drafted = table.num_drafted.min(num_confirmed);
        for &block in &table.blocks[..table.num_drafted / BLOCK_TOKENS] {
            self.blocks[block as usize].is_drafted = true;
        }
    }

    /// Offers the full blocks among the `computed` tokens to later sequences.
    pub(super) fn publish(&mut self, table: &mut BlockTable, computed: &[u32]) {
        if !self.caches_prefixes {
            return;
        }
        for chunk in &computed.as_chunks().0[table.num_published..] {
            let (key, own) = ((self.serial(table), *chunk), table.blocks[table.num_published]);
            let block = *self.by_prefix.entry(key).or_insert(own);
            if block == own {
                self.last_serial += 1;
                self.blocks[own as usize].published = Some((key, self.last_serial));
            } else {
                // Another sequence computed the same bits first.
                self.hold(block);
                self.let_go(own);
                table.blocks[table.num_published] = block;
                if !self.blocks[block as usize].is_drafted {
                    table.num_drafted = table.num_drafted.min(table.num_published * BLOCK_TOKENS);
                }
            }
            table.num_published += 1;
        }
    }

    pub(super) fn release(&mut self, table: &mut BlockTable) {
        // Last block first, so that a prefix outlives its continuations.
        while let Some(block) = table.blocks.pop() {
            self.let_go(block);
        }
        (table.num_published, table.num_drafted) = (0, 0);
    }

    /// The name of the table's published prefix.
    fn serial(&self, table: &BlockTable) -> Serial {
        let last = table.blocks[..table.num_published].last();
        last.and_then(|&block| self.blocks[block as usize].published).map_or(EMPTY_PREFIX, |(_, serial)| serial)
    }

    fn ring(&self) -> u32 {
        self.blocks.len() as u32 - 1
    }

    fn hold(&mut self, block: u32) {
        if self.blocks[block as usize].holders == 0 {
            self.unlink(block);
        }
        self.blocks[block as usize].holders += 1;
    }

    fn let_go(&mut self, block: u32) {
        let state = &mut self.blocks[block as usize];
        state.holders -= 1;
        match (state.holders, state.published) {
            (0, None) => self.free.push(block),
            (0, Some(_)) => {
                self.join(self.blocks[self.ring() as usize].older, block);
                self.join(block, self.ring());
                self.num_evictable += 1;
            }
            _ => {}
        }
    }

    fn evict(&mut self) -> u32 {
        let oldest = self.blocks[self.ring() as usize].newer;
        self.unlink(oldest);
        if let Some((key, _)) = self.blocks[oldest as usize].published.take() {
            self.by_prefix.remove(&key);
        }
        oldest
    }

    fn unlink(&mut self, block: u32) {
        let Block { older, newer, .. } = self.blocks[block as usize];
        self.join(older, newer);
        self.num_evictable -= 1;
    }

    fn join(&mut self, older: u32, newer: u32) {
        self.blocks[older as usize].newer = newer;
        self.blocks[newer as usize].older = older;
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
        pool.publish(&mut table, &tokens);
        pool.release(&mut table);
        cached
    }

    #[test]
    fn evicts_the_least_recently_used_from_its_end() {
        let mut pool = BlockPool::new(5, true);
        assert_eq!([1, 2, 1, 3, 1, 2].map(|token| visit(&mut pool, token)), [0, 0, 32, 0, 32, 16]);
        assert_eq!(pool.available(), 5);
    }
}
