//! The blocks or state slots of one cache group, and which prefix each of them holds.
//!
//! A published slot that nobody holds stays until its room is needed, least recently used first.

use std::collections::HashMap;

use super::group::Usage;
use super::prefix::PrefixId;
use super::slots::{Eviction, Slots};

pub(super) struct Pool {
    slots: Slots,
    prefix_of: Vec<Option<PrefixId>>,
    by_prefix: HashMap<PrefixId, u32>,
}

impl Pool {
    pub fn new(count: usize) -> Self {
        // At half full, the map clears out removed entries in place and never grows.
        Self {
            slots: Slots::new(count),
            prefix_of: vec![None; count],
            by_prefix: HashMap::with_capacity(2 * count + 2),
        }
    }

    /// The slots that are free, or can be evicted.
    pub fn available(&self) -> usize {
        self.slots.available()
    }

    pub fn usage(&self) -> Usage {
        let total = self.prefix_of.len();
        Usage { used: total - self.available(), total }
    }

    pub fn has(&self, prefix: &PrefixId) -> bool {
        self.by_prefix.contains_key(prefix)
    }

    pub fn has_one_holder(&self, slot: u32) -> bool {
        self.slots.num_holders(slot) == 1
    }

    /// Holds the slot with this prefix, which must be cached.
    pub fn hold_cached(&mut self, prefix: &PrefixId) -> u32 {
        let slot = self.by_prefix[prefix];
        self.slots.hold(slot);
        slot
    }

    /// Holds a slot to write to. One must be available.
    pub fn take(&mut self) -> u32 {
        let slot = self.slots.take();
        self.unpublish(slot);
        slot
    }

    /// Offers a held slot, which is never written again, under `prefix`. If another sequence has computed the same bits
    /// first, its slot is held and returned in place of this one.
    pub fn publish(&mut self, slot: u32, prefix: PrefixId) -> u32 {
        if self.has(&prefix) {
            self.release(slot);
            return self.hold_cached(&prefix);
        }
        self.by_prefix.insert(prefix, slot);
        self.prefix_of[slot as usize] = Some(prefix);
        slot
    }

    pub fn release(&mut self, slot: u32) {
        self.release_as(slot, Eviction::Last);
    }

    pub fn release_as(&mut self, slot: u32, eviction: Eviction) {
        self.slots.release(slot, self.prefix_of[slot as usize].map(|_| eviction));
    }

    /// Counts a prefix as just used, if it is cached.
    pub fn refresh(&mut self, prefix: &PrefixId) {
        if self.has(prefix) {
            let slot = self.hold_cached(prefix);
            self.release(slot);
        }
    }

    /// Evicts a prefix ahead of its turn.
    pub fn evict(&mut self, prefix: &PrefixId) {
        if self.has(prefix) {
            let slot = self.hold_cached(prefix);
            self.unpublish(slot);
            self.release(slot);
        }
    }

    fn unpublish(&mut self, slot: u32) {
        if let Some(prefix) = self.prefix_of[slot as usize].take() {
            self.by_prefix.remove(&prefix);
        }
    }
}
