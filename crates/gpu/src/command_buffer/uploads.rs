//! Data on its way to a GPU. It is written into pinned memory, which the GPU copies without the host's help.

use std::sync::Arc;

use tailrace_model::Error;

use crate::driver::{Address, CudaContext, GpuBuffer, PinnedBuffer};

/// Each piece starts at a multiple of this, so that kernels can read it in wide loads.
const ALIGN: usize = 16;
const LEAST_BYTES: usize = 1 << 20;
/// Room for more than this is given back, since only a new adapter or a large picture needs it.
const MOST_KEPT_BYTES: usize = 128 << 20;

/// Pinned memory, and the GPU memory that its first `used` bytes are copied to.
struct Chunk {
    host: PinnedBuffer,
    gpu: GpuBuffer,
    used: usize,
}

#[derive(Default)]
pub(super) struct Uploads {
    chunks: Vec<Chunk>,
    /// The most that one run has uploaded. One chunk is made so large, so that addresses stay the same from step to
    /// step.
    most_bytes: usize,
}

impl Uploads {
    /// Returns bytes to fill, and where they will be on the GPU.
    pub fn reserve(&mut self, context: &Arc<CudaContext>, bytes: usize) -> Result<(Address, &mut [u8]), Error> {
        let usual_bytes = self.most_bytes.next_power_of_two().clamp(LEAST_BYTES, MOST_KEPT_BYTES);
        if self.bytes() == 0 {
            self.chunks.truncate(1);
            self.chunks.retain(|chunk| chunk.gpu.bytes == usual_bytes);
        }
        let padded = bytes.next_multiple_of(ALIGN);
        if self.chunks.last().is_none_or(|chunk| chunk.used + padded > chunk.gpu.bytes) {
            let size = padded.max(usual_bytes).max(self.bytes());
            self.chunks.push(Chunk {
                host: context.allocate_pinned(size)?,
                gpu: context.allocate::<u8>(size)?,
                used: 0,
            });
        }
        let chunk = self.chunks.last_mut().expect("there is one by now");
        let start = chunk.used;
        chunk.used += padded;
        Ok((chunk.gpu.address.plus::<u8>(start), &mut chunk.host.bytes_mut()[start..start + bytes]))
    }

    pub fn bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.used).sum()
    }

    /// Each copy's target, source and length.
    pub fn copies(&self) -> impl Iterator<Item = (Address, &PinnedBuffer, usize)> {
        self.chunks.iter().filter(|chunk| chunk.used > 0).map(|chunk| (chunk.gpu.address, &chunk.host, chunk.used))
    }

    /// The GPU must be done with what it held.
    pub fn clear(&mut self) {
        self.most_bytes = self.most_bytes.max(self.bytes());
        self.chunks.iter_mut().for_each(|chunk| chunk.used = 0);
    }
}
