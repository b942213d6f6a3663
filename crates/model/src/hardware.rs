//! What a kind of device must provide beside its operations: its memory, its sizes, and a way to load weights.

use tailrace_backend::{Device, Heads};
use tailrace_kernels::{Cpu, Format, Matrix, Piece, Rows, Shape};

use crate::Error;

/// A device that takes its weights from those that the CPU has packed.
pub trait Load: Device {
    fn load_matrix(&mut self, whole: &Matrix, piece: &Piece) -> Result<Self::Matrix, Error>;
    fn load_vector(&mut self, vector: &Rows) -> Result<Self::Vector, Error>;
}

/// What is free for weights and caches.
pub enum Memory {
    /// The machine's, which all shards share with everything else. `None` where the system does not say.
    Shared(Option<usize>),
    /// That of each device that there is.
    Own(Vec<usize>),
}

/// What one shard works on in the largest step.
pub struct StepSize {
    pub tokens: usize,
    /// The values in all of its rows.
    pub values: usize,
    /// The most input features that any of its matrices has.
    pub max_in_features: usize,
    pub has_integers: bool,
    /// Its heads in each paged cache group.
    pub caches: Vec<Heads>,
}

/// A machine's devices of one kind.
pub trait Hardware {
    type Device: Load;

    /// Tokens in one step, unless more sequences than half of this run at once.
    const STEP_TOKENS: usize;

    fn memory(&self) -> Result<Memory, Error>;
    /// What the CPU packs a matrix as, on its way to the device.
    fn packed_as(format: Format) -> Format;
    fn matrix_bytes(shape: Shape) -> usize;
    /// The size of one KV block, over so many layers.
    fn block_bytes(heads: Heads, layers: usize) -> Result<usize, Error>;
    /// What a device needs beside weights and caches.
    fn working_bytes(step: &StepSize) -> usize;
    /// A device for each shard, sharing the threads of `cpu`.
    fn open(&self, shards: usize, step_tokens: usize, cpu: &Cpu) -> Result<Vec<Self::Device>, Error>;
}
