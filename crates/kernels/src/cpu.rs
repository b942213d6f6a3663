use std::ops::Range;

use crate::low_rank::Updates;
use crate::matmul::Converted;
use crate::memory::{Arena, Pages};
use crate::pool::{Awake, Pinned, Pinning, Pool};
use crate::rows::Line;
use crate::simd::choose_prefetch_level;
use crate::{Error, Isa};

/// One task of a product takes this many rows: enough to pay for widening each slab, few enough to stay in the L2
/// cache.
pub(crate) const BAND_ROWS: usize = 96;

/// Each thread's scratch ends with this many rows that it never uses. A processor prefetches past the end of a loop,
/// and would keep taking the next thread's lines from it. On Zen 5 that costs a product a tenth of its speed or more.
pub(crate) const GUARD_ROWS: usize = 64;

/// An instruction set and a pool of threads. The kernels are its methods.
pub struct Cpu {
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
    pub(crate) arena: Arena,
    /// `[thread, row]`: the running sums of a panel.
    pub(crate) sums: Vec<[Line; BAND_ROWS + GUARD_ROWS]>,
    /// The present product's rows, cut into bands, each with the index of its matrix.
    pub(crate) bands: Vec<(Range<usize>, usize)>,
    pub(crate) converted: Converted,
    pub(crate) updates: Updates,
    pub(crate) has_integer_products: bool,
}

impl Cpu {
    /// Starts the threads. Other crates use [`Cpu::new`], which checks the kernels first.
    pub(crate) fn unchecked(isa: Isa, pinning: Pinning) -> Result<Self, Error> {
        choose_prefetch_level();
        Ok(Self::on(isa, Pool::new(pinning).map_err(Error::Thread)?))
    }

    /// Shares the thread pool, for a second model that alternates with this one. Two pools would spin against each
    /// other.
    pub fn with_same_threads(&self) -> Self {
        Self::on(self.isa, self.pool.clone()).with_integer_products(self.has_integer_products)
    }

    fn on(isa: Isa, pool: Pool) -> Self {
        let sums = vec![[Line::ZERO; BAND_ROWS + GUARD_ROWS]; pool.threads()];
        let arena = Arena::new(if pool.pinning().spans_nodes() { Pages::Small } else { Pages::Huge });
        Self {
            isa,
            pool,
            arena,
            sums,
            bands: Vec::new(),
            converted: Converted::default(),
            updates: Updates::default(),
            has_integer_products: false,
        }
    }

    /// Chooses whether a checkpoint's own codes meet activations of 8 bits on integer dot products, or f32 activations.
    pub fn with_integer_products(self, has_integer_products: bool) -> Self {
        Self { has_integer_products, ..self }
    }

    /// Lends the threads to work that is no kernel. After a failure, items that have not begun are skipped.
    pub fn try_each<T: Sync, E: Send + Sync>(
        &mut self,
        items: &[T],
        work: impl Fn(&T) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        self.pool.try_run(items.len(), |(), index| work(&items[index]))
    }

    /// Runs `tasks` tasks that are no kernel, and lends each thread its own element of `scratch`. It allocates nothing.
    pub fn run_tasks<T: Send>(&mut self, scratch: &mut [T], tasks: usize, task: impl Fn(&mut T, usize) + Sync) {
        self.pool.run_with(scratch, tasks, task);
    }

    /// Readies the threads for a step, which lasts until the result is dropped.
    pub fn keep_awake(&self) -> Awake {
        self.pool.keep_awake()
    }

    /// Puts the calling thread where the first compute thread belongs, until the result is dropped.
    pub fn pin_caller(&self) -> Option<Pinned> {
        self.pool.pin_caller()
    }

    pub fn pinning(&self) -> &Pinning {
        self.pool.pinning()
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }
}
