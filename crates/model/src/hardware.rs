//! What a kind of device must provide beside its operations: its memory, its sizes, and a way to load weights.

use tailrace_backend::{Device, Heads, IndexerSpec, KvType};
use tailrace_kernels::{Cpu, Format, LowRank, Matrix, MatrixPiece, Rows, Shape};

use crate::{Error, Precision};

/// A device that takes its weights from those that the CPU has packed.
pub trait Load: Device<Matrix: Clone, Vector: Clone, LowRank = LowRank> + 'static {
    fn load_matrix(&mut self, whole: &Matrix, piece: &MatrixPiece) -> Result<Self::Matrix, Error>;
    fn load_vector(&mut self, vector: &Rows) -> Result<Self::Vector, Error>;
    /// Another device that can use this one's weights. The two must take turns.
    fn sibling(&self) -> Self;
    /// What may be allocated now, or `None` where the system does not say.
    fn free_bytes(&self) -> Option<usize>;
}

/// What is free for weights and caches.
pub enum Memory {
    /// The machine's memory, which all shards share with everything else. `None` where the system does not say.
    Shared(Option<usize>),
    /// Each device has memory of its own, with this many bytes free. A model takes them from the first on.
    Own(Vec<usize>),
}

/// What one shard works on in the largest step.
pub struct StepSize {
    pub tokens: usize,
    /// All of the shard's activations hold this many values.
    pub values: usize,
    /// The most input features that any of the shard's matrices has.
    pub max_in_features: usize,
    /// The most values that one product stores.
    pub max_product: usize,
    pub is_quantized: bool,
    /// The shard's heads in each paged cache group, and that group's indexer.
    pub caches: Vec<(Heads, Option<IndexerSpec>)>,
    pub context: usize,
}

/// A machine's devices of one kind.
pub trait Hardware {
    type Device: Load;

    /// One step takes this many tokens, unless more sequences than half of this run at once.
    const STEP_TOKENS: usize;
    /// A device needs this much beside its models, however many those are.
    const RESERVED_BYTES: usize;
    /// This part of that is taken by the time that the weights have been loaded.
    const OPENING_BYTES: usize = 0;

    fn memory(&self) -> Result<Memory, Error>;
    /// What the CPU packs a matrix as, on its way to the device.
    fn packed_as(format: Format) -> Format;
    fn matrix_bytes(shape: Shape) -> usize;
    /// The size of one KV block, over so many layers.
    fn block_bytes(heads: Heads, layers: usize, kv_type: KvType) -> Result<usize, Error>;
    /// Says why no model can be split over several devices, if none can.
    fn check_splitting(&self) -> Result<(), Error>;
    /// What a model's steps need beside its weights, its caches and the reserve.
    fn step_bytes(step: &StepSize) -> usize;
    /// Opens a device for each shard, sharing the threads of `cpu`.
    fn open(&self, shards: usize, precision: Precision, cpu: &Cpu) -> Result<Vec<Self::Device>, Error>;
}
