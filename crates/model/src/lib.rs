//! The forward pass, written once over a small set of device operations; the CPU device; and how a model is loaded.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod agreement;
mod compiled;
mod cpu;
mod draft;
pub mod hardware;
mod head;
mod linear;
mod load;
mod memory;
mod ops;
mod precision;
mod rank;
mod runner;
mod shard;
mod table;
mod trace;
mod vision;
mod weights;

use std::num::NonZero;
use std::path::{Path, PathBuf};

pub use agreement::check_against_cpu;
pub use compiled::MANIFEST_FILE;
pub use load::{Footprint, Loaded, LoadedVision, MemorySplit, Model, NoVision, Survey};
pub use precision::Precision;
pub use tailrace_backend::KvType;
pub use tailrace_kernels::{Isa, Topology, TracedJob, keep_heap_lean};
pub use trace::{StepTrace, StepTraces, trace_steps};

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
    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("{0}")]
    Compiled(String),
    /// The machine has no GPU.
    #[error("{0}")]
    NoDevice(String),
    /// A GPU is too old or too small, or a library for it is missing. The CPU can stand in.
    #[error("{0}")]
    UnfitDevice(String),
    /// A device or its driver is broken.
    #[error("{0}")]
    Device(String),
}

impl From<tailrace_backend::Error> for Error {
    fn from(error: tailrace_backend::Error) -> Self {
        Self::Device(error.0)
    }
}

impl From<Error> for tailrace_backend::Error {
    fn from(error: Error) -> Self {
        Self(error.to_string())
    }
}

impl Error {
    fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    /// The precision of the weights. `None` is [`Precision::Auto`], for which a compiled model runs as it was compiled.
    pub precision: Option<Precision>,
    /// The instruction set. `None` is the fastest that the precision allows.
    pub isa: Option<Isa>,
    pub threads: usize,
    /// The cores that threads are pinned to, where that is safe. `None` leaves them all to the system's scheduler.
    pub topology: Option<Topology>,
    /// The context length, in tokens. `None` is the model's own.
    pub context: Option<usize>,
    /// The size of the KV cache. `None` sizes it from the memory that is free.
    pub kv_cache_bytes: Option<usize>,
    /// `None` is f16 for exact weights and on a GPU, and otherwise int16.
    pub kv_type: Option<KvType>,
    pub max_batch: usize,
    pub shards: Shards,
    pub drafting: Drafting,
    /// Why the vision tower is to be left out, if it is.
    pub no_vision: Option<NoVision>,
    /// Compiling calibrates `int4`, unless this is `None`. Loading never does.
    pub calibration: Option<Calibration>,
}

/// What a model must know of its tokenizer, to write the text on which GPTQ calibrates it.
#[derive(Clone, Debug, Default)]
pub struct Calibration {
    /// Every text begins with these tokens.
    pub start_ids: Vec<u32>,
    /// The texts take turns to go on with one of these, which leads the model into a kind of writing.
    pub cues: Vec<Vec<u32>>,
}

/// Which built-in drafter a model is loaded or compiled with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drafting {
    Off,
    /// A 4-bit copy of the model: `--speculate self`.
    Copy,
    /// The checkpoint's multi-token prediction head: `--speculate mtp`.
    Mtp,
    /// That head, if there is one and the memory holds it, and not on a GPU.
    Auto,
}

/// How many devices a model is split over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shards {
    /// The model takes the fewest devices that hold it.
    AsNeeded,
    /// The model has exactly this many shards. A CPU makes any number.
    Exactly(NonZero<usize>),
    /// The model has this many shards, or one for each device if there are fewer. A CPU is one device.
    AtMost(NonZero<usize>),
}

impl Default for Options {
    fn default() -> Self {
        let topology = Topology::detect();
        Self {
            precision: None,
            isa: None,
            threads: topology.default_threads(),
            topology: Some(topology),
            context: None,
            kv_cache_bytes: None,
            kv_type: None,
            max_batch: 64,
            shards: Shards::AsNeeded,
            drafting: Drafting::Auto,
            no_vision: None,
            calibration: Some(Calibration::default()),
        }
    }
}
