//! The forward pass, written once over a small set of device operations, and the CPU device.
//!
//! The engine sees only [`Backend::step`]: tokens and KV blocks in, logits out.

mod backend;
mod cpu;
mod decoder;
mod device;
mod memory;
mod weights;

use std::num::NonZero;

pub use backend::{BLOCK_TOKENS, Backend, Batch, Capacity, Logits, Output, Segment, Want};
pub use tailrace_checkpoint::TextFiles;
use tailrace_checkpoint::{ModelSpec, Tensors};
pub use tailrace_kernels::Isa;

use crate::cpu::CpuDevice;
use crate::decoder::Decoder;
use crate::device::Device;
use crate::weights::Weights;

/// Tokens in one step, unless more sequences than this run at once. More would not multiply any
/// faster, and would make running answers wait longer behind a new prompt.
const STEP_TOKENS: usize = 192;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] tailrace_checkpoint::Error),
    #[error(transparent)]
    Kernels(#[from] tailrace_kernels::Error),
    #[error(transparent)]
    Read(#[from] std::io::Error),
    /// The settings do not suit this model or this machine.
    #[error("{0}")]
    Settings(String),
}

#[derive(Clone, Debug)]
pub struct Options {
    pub isa: Isa,
    pub threads: usize,
    /// `None` is the model's own.
    pub context: Option<usize>,
    /// `None` sizes the cache from the memory that is free.
    pub kv_cache_bytes: Option<usize>,
    pub max_batch: usize,
}

impl Default for Options {
    fn default() -> Self {
        // This honours the affinity mask and a container's CPU quota, rounded down.
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self { isa: Isa::best(), threads, context: None, kv_cache_bytes: None, max_batch: 64 }
    }
}

/// Packs a checkpoint for the CPU. Everything that can be checked is checked before any weight is read.
pub fn load(spec: &ModelSpec, tensors: &Tensors, options: &Options) -> Result<Box<dyn Backend>, Error> {
    let context = options.context.unwrap_or(spec.context);
    if context > spec.context {
        return Err(Error::Settings(format!("--context {context} is more than the model's {} tokens", spec.context)));
    }
    let found = Weights::find(spec, tensors)?;
    let mut device = CpuDevice::new(options.isa, options.threads)?;
    let weight_bytes = found.matrices().map(|matrix| device.matrix_bytes(matrix)).sum();
    let budget =
        memory::Budget { available: memory::available(), weight_bytes, block_bytes: device.kv_block_bytes(spec) };
    let capacity = Capacity {
        vocab_size: spec.vocab_size,
        context,
        kv_blocks: budget.kv_blocks(options.kv_cache_bytes, context)?,
        max_batch: options.max_batch,
        step_tokens: STEP_TOKENS.max(2 * options.max_batch),
    };
    let weights = found.load(&mut device)?;
    Ok(Box::new(Decoder::new(device, spec, weights, capacity)?))
}
