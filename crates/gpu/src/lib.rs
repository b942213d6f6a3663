//! The device operations on NVIDIA GPUs. Building needs no toolkit: the libraries are loaded, and the kernels in
//! `cuda/` compiled, at run time.

#![deny(unsafe_code)]

mod adapters;
mod attention;
mod columns;
mod command_buffer;
mod cubins;
mod device;
#[allow(unsafe_code, reason = "it calls C")]
mod driver;
mod experts;
mod kernels;
mod matrix;
mod product;
mod recurrent;
mod sampling;
mod streams;

use std::cell::{Cell, OnceCell};
use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tailrace_backend::{Heads, KvType};
use tailrace_kernels::{Cpu, Format, Shape};
use tailrace_model::hardware::{Hardware, Memory, StepSize};
use tailrace_model::{Error, Precision, check_against_cpu};

use crate::cubins::Cubins;
use crate::device::Gpu;
pub use crate::driver::{CompiledKernels, Compiler, Search, companions};
use crate::driver::{CudaContext, Driver, Failure};

/// GPUs whose free memory differs by less than this part of the most are as good as each other, and keep their order.
const FREE_MEMORY_STEPS: usize = 32;

/// A machine's GPUs. A model takes those that have the most free memory.
pub struct Gpus {
    driver: Driver,
    cubins: Cubins,
    /// The cards in the order in which a model takes them, as its memory was first looked at.
    order: OnceCell<Vec<usize>>,
    /// This many GPUs last passed the check against the CPU together. One alone is checked anew, since only then are
    /// graphs replayed.
    checked: Cell<usize>,
    failed_captures: Arc<AtomicUsize>,
    /// NCCL may take this long to connect the GPUs.
    pub nccl_deadline: Duration,
}

impl Gpus {
    /// Finds the GPUs. Compiled kernels are kept in `cache`.
    pub fn find(search: Search, cache: Option<PathBuf>) -> Result<Self, Error> {
        Ok(Self {
            driver: Driver::open(search)?,
            cubins: Cubins::new(cache),
            order: OnceCell::new(),
            checked: Cell::new(0),
            failed_captures: Arc::default(),
            nccl_deadline: Duration::from_secs(120),
        })
    }

    /// Each card's free bytes. One that is too old, or that another process has to itself, matters only if all are so.
    fn free_bytes(&self) -> Result<Vec<usize>, Error> {
        let of_card = |card: usize| {
            self.driver.cards[card].check_capability()?;
            CudaContext::open(&self.driver, card, &Failure::default())?.free_bytes()
        };
        let mut free = Vec::from_iter((0..self.driver.cards.len()).map(of_card));
        match free.iter().any(Result::is_ok) {
            true => Ok(free.into_iter().map(Result::unwrap_or_default).collect()),
            false => free.remove(0).map(|bytes| vec![bytes]),
        }
    }
}

/// The cards with the most free memory come first.
fn by_free_memory(free: &[usize]) -> Vec<usize> {
    let most = free.iter().copied().max().unwrap_or(0);
    let mut order = Vec::from_iter(0..free.len());
    order.sort_by_key(|&card| Reverse((free[card] * FREE_MEMORY_STEPS).div_ceil(most.max(1))));
    order
}

impl Hardware for Gpus {
    type Device = Gpu;

    /// Fewer tokens would leave the tensor cores idle, and more would make running answers wait.
    const STEP_TOKENS: usize = 2048;
    /// This is for cuBLAS, NCCL, graphs, uploads and adapters' results.
    const RESERVED_BYTES: usize = 1 << 30;
    /// This is for the libraries' own memory, and for the buffers that weights pass through.
    const OPENING_BYTES: usize = 256 << 20;

    fn memory(&self) -> Result<Memory, Error> {
        let free = self.free_bytes()?;
        Ok(Memory::Own(self.order.get_or_init(|| by_free_memory(&free)).iter().map(|&card| free[card]).collect()))
    }

    fn packed_as(format: Format) -> Format {
        if format == Format::Bf16In12 { Format::Bf16 } else { format }
    }

    fn matrix_bytes(shape: Shape) -> usize {
        matrix::bytes(shape)
    }

    fn block_bytes(heads: Heads, layers: usize, kv_type: KvType) -> Result<usize, Error> {
        attention::block_bytes(heads, layers, kv_type)
    }

    fn check_splitting(&self) -> Result<(), Error> {
        self.driver.nccl().map(drop)
    }

    fn step_bytes(step: &StepSize) -> usize {
        // Rows that are multiplied have halves beside their values.
        let rows = step.values * (size_of::<f32>() + size_of::<u16>());
        rows + product::working_bytes(step) + attention::working_bytes(step)
    }

    fn open(&self, shards: usize, precision: Precision, cpu: &Cpu) -> Result<Vec<Gpu>, Error> {
        if self.order.get().is_none() {
            self.memory()?;
        }
        let cards = &self.order.get().expect("looking at the memory has set it")[..shards];
        let streams = streams::open(&self.driver, cards, &self.cubins, self.nccl_deadline)?;
        let gpus = |rounds_sums| {
            let gpu = |(&card, stream): (&usize, _)| {
                Gpu::new(
                    self.driver.cards[card].name.clone(),
                    Arc::clone(stream),
                    Arc::clone(&self.failed_captures),
                    rounds_sums,
                    cpu,
                )
            };
            Vec::from_iter(cards.iter().zip(&streams).map(gpu))
        };
        if self.checked.get() != shards {
            check_against_cpu(&mut gpus(true), &attention::KERNELS.map(|(dim, _)| dim))?;
            self.checked.set(shards);
        }
        // Sums in f16 take a model a quarter further from its f32 answers, which `exact` is there to give.
        Ok(gpus(precision != Precision::Exact))
    }
}
