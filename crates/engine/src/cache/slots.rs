//! Counts who holds each block of one cache. A block that nobody holds is free, or kept until its room is needed.

/// Where a block that is released joins those that wait to be evicted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Eviction {
    First,
    Last,
}

#[derive(Clone)]
struct Slot {
    holders: u32,
    /// Neighbours in the ring of kept blocks.
    older: u32,
    newer: u32,
}

pub(super) struct Slots {
    /// One more than there are blocks: the last closes the ring.
    slots: Vec<Slot>,
    /// A stack, so that memory which is already resident is used again first.
    free: Vec<u32>,
    num_kept: usize,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        let ring = count as u32;
        Self {
            slots: vec![Slot { holders: 0, older: ring, newer: ring }; count + 1],
            free: (0..ring).rev().collect(),
            num_kept: 0,
        }
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.num_kept
    }

    pub fn num_holders(&self, block: u32) -> u32 {
        self.slots[block as usize].holders
    }

    /// A free block, or else the kept one that was used longest ago. One must be available.
    pub fn take(&mut self) -> u32 {
        if self.free.is_empty() {
            self.discard(self.slots[self.ring() as usize].newer);
        }
        let block = self.free.pop().expect("a block was freed");
        self.slots[block as usize].holders = 1;
        block
    }

    /// Adds a holder to a block that is held or kept.
    pub fn hold(&mut self, block: u32) {
        if self.slots[block as usize].holders == 0 {
            self.unlink(block);
        }
        self.slots[block as usize].holders += 1;
    }

    /// Without an `eviction`, the block is not worth keeping.
    pub fn release(&mut self, block: u32, eviction: Option<Eviction>) {
        self.slots[block as usize].holders -= 1;
        match (self.slots[block as usize].holders, eviction) {
            (0, None) => self.free.push(block),
            (0, Some(eviction)) => {
                let ring = self.ring();
                let (older, newer) = match eviction {
                    Eviction::First => (ring, self.slots[ring as usize].newer),
                    Eviction::Last => (self.slots[ring as usize].older, ring),
                };
                self.join(older, block);
                self.join(block, newer);
                self.num_kept += 1;
            }
            _ => {}
        }
    }

    /// Frees a kept block.
    fn discard(&mut self, block: u32) {
        self.unlink(block);
        self.free.push(block);
    }

    fn ring(&self) -> u32 {
        self.slots.len() as u32 - 1
    }

    fn unlink(&mut self, block: u32) {
        let Slot { older, newer, .. } = self.slots[block as usize];
        self.join(older, newer);
        self.num_kept -= 1;
    }

    fn join(&mut self, older: u32, newer: u32) {
        self.slots[older as usize].newer = newer;
        self.slots[newer as usize].older = older;
    }
}
