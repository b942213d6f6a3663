//! Memory for matrices. The driver rounds an allocation up to 2 MiB, which would waste a fifth of the room for a
//! mixture's thousands of small experts. So matrices of one size share allocations.

use std::collections::HashMap;
use std::sync::Arc;

use tailrace_model::Error;

use crate::driver::{Address, CudaContext, GpuBuffer};

const PAGE_BYTES: usize = 2 << 20;
/// A shared allocation is at most this large, and at most this part of all so far, so that little of it goes unused.
const MOST_SHARED_BYTES: usize = 64 << 20;
const GROWTH_DIVISOR: usize = 64;

pub(super) struct Allocation {
    pub address: Address,
    _buffer: Arc<GpuBuffer>,
}

#[derive(Default)]
pub(crate) struct Arena {
    /// For each size, an allocation that still has room, and how much of it is taken.
    open: HashMap<usize, (Arc<GpuBuffer>, usize)>,
    taken_bytes: usize,
}

impl Arena {
    /// About what a matrix of so many bytes takes.
    pub(super) fn footprint(bytes: usize) -> usize {
        if bytes > MOST_SHARED_BYTES / 2 { bytes.next_multiple_of(PAGE_BYTES) } else { bytes }
    }

    /// `bytes` must be a multiple of the alignment that it needs.
    pub(super) fn take(&mut self, context: &Arc<CudaContext>, bytes: usize) -> Result<Allocation, Error> {
        let (buffer, start) = match self.open.remove(&bytes) {
            Some(open) => open,
            None => {
                let count = (self.taken_bytes / GROWTH_DIVISOR).min(MOST_SHARED_BYTES) / bytes;
                (Arc::new(context.allocate::<u8>(count.max(1) * bytes)?), 0)
            }
        };
        self.taken_bytes += bytes;
        if start + bytes < buffer.bytes {
            self.open.insert(bytes, (Arc::clone(&buffer), start + bytes));
        }
        Ok(Allocation { address: buffer.address.plus::<u8>(start), _buffer: buffer })
    }
}
