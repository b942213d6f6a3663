//! What the planner knows of a CPU.

use tailrace_backend::{Heads, KvType};
use tailrace_kernels::{Cpu, Format, Matrix, Shape};

use super::CpuDevice;
use crate::hardware::{Hardware, Memory, StepSize};
use crate::{Error, Precision, memory};

/// All the cores, as one device. Its shards run on them one after the other.
pub(crate) struct Processor;

impl Hardware for Processor {
    type Device = CpuDevice<Matrix>;

    /// More tokens would not multiply any faster, and would make running answers wait longer behind a new prompt.
    const STEP_TOKENS: usize = 192;
    /// The tokenizer and the server take most of this memory, and a step little.
    const RESERVED_BYTES: usize = 200 << 20;

    fn memory(&self) -> Result<Memory, Error> {
        Ok(Memory::Shared(memory::available()))
    }

    fn packed_as(format: Format) -> Format {
        format
    }

    fn matrix_bytes(shape: Shape) -> usize {
        shape.format.matrix_bytes(shape.out_features, shape.in_features)
    }

    fn block_bytes(heads: Heads, layers: usize, kv_type: KvType) -> Result<usize, Error> {
        Ok(tailrace_kernels::kv_block_bytes(heads, layers, kv_type))
    }

    fn check_splitting(&self) -> Result<(), Error> {
        Ok(())
    }

    fn step_bytes(_step: &StepSize) -> usize {
        0
    }

    fn open(&self, shards: usize, precision: Precision, cpu: &Cpu) -> Result<Vec<Self::Device>, Error> {
        let device = |_| CpuDevice::new(cpu.with_same_threads().with_integer_products(precision == Precision::Auto));
        Ok((0..shards).map(device).collect())
    }
}
