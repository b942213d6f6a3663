use crate::matmul::BAND_ROWS;
use crate::memory::Arena;
use crate::pool::Pool;
use crate::rows::Line;
use crate::{Error, Isa, self_check};

/// An instruction set and a pool of threads. The kernels are its methods.
pub struct Cpu {
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
    pub(crate) arena: Arena,
    /// `[thread, row]`: the running sums of a panel.
    pub(crate) sums: Vec<[Line; BAND_ROWS]>,
}

impl Cpu {
    /// Starts the threads, after checking the kernels of `isa` against the portable ones.
    pub fn new(isa: Isa, threads: usize) -> Result<Self, Error> {
        self_check::run(isa)?;
        Self::unchecked(isa, threads)
    }

    pub(crate) fn unchecked(isa: Isa, threads: usize) -> Result<Self, Error> {
        let pool = Pool::new(threads).map_err(Error::Thread)?;
        let sums = vec![[Line::ZERO; BAND_ROWS]; pool.threads()];
        Ok(Self { isa, pool, arena: Arena::default(), sums })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }
}
