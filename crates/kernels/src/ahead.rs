//! Prefetching, paced so that memory is read while the multipliers are busy.

use crate::simd::prefetch_each;

pub(crate) const CACHE_LINE: usize = 64;

/// Memory to pull into the cache while a slab is multiplied: four equal runs, since a core reads
/// several streams faster than one.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    runs: [*const u8; 4],
    len: usize,
    per_iteration: usize,
    /// `due` bytes of each run should have been prefetched by now, and `done` bytes have been.
    due: usize,
    done: usize,
}

impl Ahead {
    pub const NOTHING: Self = Self::new([std::ptr::null(); 4], 0);

    #[inline(always)]
    pub const fn new(runs: [*const u8; 4], len: usize) -> Self {
        Self { runs, len, per_iteration: len, due: 0, done: 0 }
    }

    /// Paces the requests evenly over `iterations` calls of `advance`.
    #[inline(always)]
    pub fn spread_over(&mut self, iterations: usize) {
        self.per_iteration = (self.len as u32).div_ceil(iterations as u32) as usize;
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.due = self.len.min(self.due + self.per_iteration);
        while self.done < self.due {
            prefetch_each(self.runs.iter().map(|run| run.wrapping_add(self.done)));
            self.done += CACHE_LINE;
        }
    }
}
