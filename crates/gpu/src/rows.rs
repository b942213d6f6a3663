//! Activations and vectors of weights in a GPU's memory.

use std::ops::Range;

use tailrace_kernels::Rows;

use crate::driver::{Address, GpuBuffer};

/// Activations, as `[row, width]` in f32.
pub struct GpuRows {
    buffer: GpuBuffer,
    pub(crate) count: usize,
    pub(crate) width: usize,
}

/// Some rows of activations, for a product to read or write.
#[derive(Clone, Copy)]
pub(crate) struct RowSpan {
    pub address: Address,
    pub count: usize,
    pub width: usize,
}

/// A vector of weights, and the copy that the host routes with.
pub struct GpuVector(pub(crate) GpuBuffer, pub(crate) Rows);

impl GpuRows {
    /// Takes a buffer for its rows, of which none is in use yet.
    pub(crate) fn new(buffer: GpuBuffer, width: usize) -> Self {
        Self { buffer, count: 0, width }
    }

    pub(crate) fn address(&self) -> Address {
        self.buffer.address
    }

    pub(crate) fn row(&self, row: usize) -> Address {
        self.address().plus::<f32>(row * self.width)
    }

    pub(crate) fn span(&self, rows: Range<usize>) -> RowSpan {
        RowSpan { address: self.row(rows.start), count: rows.len(), width: self.width }
    }

    pub(crate) fn reset(&mut self, count: usize) {
        assert!(count * self.width * size_of::<f32>() <= self.buffer.bytes, "more rows than there is room for");
        self.count = count;
    }
}

/// Returns the number of threads for a block that works on one row.
pub(crate) fn row_threads(width: usize) -> usize {
    width.div_ceil(4).next_multiple_of(32).min(1024)
}
