use std::ops::Range;

use crate::memory::Arena;
use crate::pool::Pool;
use crate::quantized::QuantizedLine;
use crate::rows::{Line, WIDTH};
use crate::{Error, Isa};

/// One task of a product takes this many rows: enough to pay for widening each slab, few enough to stay in the L2
/// cache.
pub(crate) const BAND_ROWS: usize = 96;

/// An instruction set and a pool of threads. The kernels are its methods.
pub struct Cpu {
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
    pub(crate) arena: Arena,
    /// `[thread, row]`: the running sums of a panel.
    pub(crate) sums: Vec<[Line; BAND_ROWS]>,
    /// The present product's rows, cut into bands, each with the index of its matrix.
    pub(crate) bands: Vec<(Range<usize>, usize)>,
    /// `[strip, row]`: the input of an integer product.
    pub(crate) quantized: Vec<QuantizedLine>,
    /// `[strip / 2, row]`: the input of a bf16 product.
    pub(crate) rounded: Vec<Line>,
}

impl Cpu {
    /// Starts the threads. Other crates use [`Cpu::new`], which checks the kernels first.
    pub(crate) fn unchecked(isa: Isa, threads: usize) -> Result<Self, Error> {
        Ok(Self::on(isa, Pool::new(threads).map_err(Error::Thread)?))
    }

    /// Shares the thread pool, for a second model that alternates with this one. Two pools would spin against each
    /// other.
    pub fn with_same_threads(&self) -> Self {
        Self::on(self.isa, self.pool.clone())
    }

    fn on(isa: Isa, pool: Pool) -> Self {
        let sums = vec![[Line::ZERO; BAND_ROWS]; pool.threads()];
        Self { isa, pool, arena: Arena::default(), sums, bands: Vec::new(), quantized: Vec::new(), rounded: Vec::new() }
    }

    /// Makes room to multiply this many rows by any matrix, so that doing so will not allocate.
    pub fn reserve(&mut self, rows: usize, in_features: usize) {
        self.bands.reserve(rows.saturating_sub(self.bands.len()));
        let lines = rows * in_features.div_ceil(WIDTH);
        self.quantized.resize(lines.max(self.quantized.len()), QuantizedLine::ZERO);
        if self.isa.rounds_to_bf16() {
            self.rounded.resize((rows * in_features.div_ceil(2 * WIDTH)).max(self.rounded.len()), Line::ZERO);
        }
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

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }
}
