//! The pool of KV blocks, and the prefix cache that lives in it.
//!
//! A full block is published under its tokens and the block before it, or else its request's
//! `cache_salt`. Keys are compared whole, so no hash collision can hand one request another's past. A
//! published block that nobody holds stays until its room is needed, least recently used first.

use std::collections::HashMap;
use std::sync::Arc;

use tailrace_model::{BLOCK_TOKENS, Capacity};

use super::slots::Slots;
use super::window::{WindowPool, WindowTable};

/// Names a published prefix. Unlike a block's index, it is never used again.
type Serial = u64;

/// What a block's tokens follow.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Parent {
    /// The start of a sequence that has this salt.
    Start(Option<Arc<str>>),
    Prefix(Serial),
}

type Key = (Parent, [u32; BLOCK_TOKENS]);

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
    salt: Option<Arc<str>>,
    num_published: usize,
    /// Tokens that the draft model has keys and values for.
    pub num_drafted: usize,
}

impl BlockTable {
    pub fn new(max_tokens: usize, salt: Option<&str>) -> Self {
        Self {
            blocks: Vec::with_capacity(max_tokens.div_ceil(BLOCK_TOKENS)),
            window: WindowTable::default(),
            salt: salt.map(Arc::from),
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
            last_serial: 0,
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
            let Some(&block) = self.by_prefix.get(&(self.parent(table), *chunk)) else { break };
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
            let (key, own) = ((self.parent(table), *chunk), table.blocks[table.num_published]);
            let block = *self.by_prefix.entry(key.clone()).or_insert(own);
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

    /// What the first block after the table's published prefix follows.
    fn parent(&self, table: &BlockTable) -> Parent {
        let last = table.blocks[..table.num_published].last();
        match last.and_then(|&block| self.blocks[block as usize].published.as_ref()) {
            Some(&(_, serial)) => Parent::Prefix(serial),
            None => Parent::Start(table.salt.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a prompt of two blocks through the pool, and says how many of its tokens were cached.
    fn visit(pool: &mut BlockPool, token: u32, salt: Option<&str>) -> usize {
        let (mut table, tokens) = (BlockTable::new(32, salt), [token; 32]);
        let cached = pool.reuse(&mut table, &tokens);
        assert!(pool.grow(&mut table, 32, 0));
        pool.advance(&mut table, &tokens);
        pool.release(&mut table);
        cached
    }

    #[test]
    fn evicts_the_least_recently_used_from_its_end() {
        let mut pool = BlockPool::new(crate::testing::capacity(5, 1), true);
        assert_eq!([1, 2, 1, 3, 1, 2].map(|token| visit(&mut pool, token, None)), [0, 0, 32, 0, 32, 16]);
        assert_eq!(pool.num_used(), 0);
    }

    #[test]
    fn a_prefix_is_shared_only_under_the_same_salt() {
        let mut pool = BlockPool::new(crate::testing::capacity(8, 1), true);
        let salts = [Some("a"), None, Some("b"), Some("a"), None, Some("b")];
        assert_eq!(salts.map(|salt| visit(&mut pool, 1, salt)), [0, 0, 0, 32, 32, 32]);
    }
}
