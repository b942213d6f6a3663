//! What a kind of device must provide: the operations that the forward pass is written in, and a way to load weights.

use std::ops::Range;

pub use tailrace_checkpoint::Mixture;
use tailrace_kernels::{AttentionSpec, Cpu, Epilogue, Format, Heads, Matrix, Piece, Room, Rows, Segment, Shape};

pub use crate::agreement::check_against_cpu;
pub use crate::weights::Norm;
use crate::{Error, Output, Want};

/// What sets one layer's attention apart from that of the others in its cache.
pub struct Attending<'a, Vector> {
    /// Among them.
    pub index: usize,
    pub score_scale: f32,
    pub head_norms: Option<&'a [Norm<Vector>; 2]>,
    pub epsilon: f32,
}

/// One shard's device. It may put operations off until it is asked for a result, and only then report a failure.
pub trait Device: Send + Sized {
    /// Activations, `[row, width]`.
    type Rows: Send;
    type Matrix: Send;
    type Vector: Send;
    /// A KV cache, and which of it the present batch uses.
    type Attention: Send;
    /// Which rows each expert has.
    type Routing: Send;

    /// Rows whose logits are held at once. Scoring a prompt wants them for every row of a step.
    const LOGIT_ROWS: usize;
    const IS_GPU: bool;

    /// For people to read, as the first of so many shards.
    fn describe(&self, shards: usize) -> String;
    /// For rows that will be multiplied, or not.
    fn new_rows(&mut self, capacity: usize, width: usize, is_input: bool) -> Result<Self::Rows, Error>;
    fn new_attention(&mut self, spec: AttentionSpec<'_>, room: Room) -> Result<Self::Attention, Error>;
    fn new_routing(&mut self, max_rows: usize, mixture: Mixture) -> Result<Self::Routing, Error>;

    // Nothing below allocates the device's memory.

    fn embed(&mut self, table: &Self::Matrix, ids: &[u32], out: &mut Self::Rows);
    fn project(&mut self, x: &Self::Rows, matrix: &Self::Matrix, epilogue: Epilogue, out: &mut Self::Rows);
    /// As `project`, but `x` is never rounded to bf16. It is for the products that choose an expert or a token,
    /// where a near tie would go the other way.
    fn project_in_f32(&mut self, x: &Self::Rows, matrix: &Self::Matrix, epilogue: Epilogue, out: &mut Self::Rows) {
        self.project(x, matrix, epilogue, out);
    }
    fn norm(
        &mut self,
        x: &Self::Rows,
        rows: Range<usize>,
        norm: &Norm<Self::Vector>,
        epsilon: f32,
        out: &mut Self::Rows,
    );
    /// Makes it so many rows of zeros.
    fn clear(&mut self, x: &mut Self::Rows, rows: usize);
    /// `out += factor * x`.
    fn add(&mut self, x: &Self::Rows, factor: f32, out: &mut Self::Rows);
    /// Keeps only the given rows, which ascend.
    fn retain(&mut self, x: &mut Self::Rows, rows: &[usize]);

    fn begin_attention<'a>(&mut self, attention: &mut Self::Attention, segments: impl Iterator<Item = Segment<'a>>);
    /// Rotates, caches and attends.
    fn attend(
        &mut self,
        attention: &mut Self::Attention,
        layer: Attending<'_, Self::Vector>,
        qkv: &Self::Rows,
        out: &mut Self::Rows,
    );

    fn route(&mut self, routing: &mut Self::Routing, logits: &Self::Rows) -> Result<(), Error>;
    /// Copies an expert's rows. Says whether it has any.
    fn gather(&mut self, routing: &Self::Routing, expert: usize, x: &Self::Rows, out: &mut Self::Rows) -> bool;
    /// Adds an expert's results, weighted, to the rows that they are for.
    fn scatter(&mut self, routing: &Self::Routing, expert: usize, results: &Self::Rows, out: &mut Self::Rows);

    /// Leaves in the rows of every shard the sum of them all.
    fn sum<S>(shards: &mut [S], rows_of: impl Fn(&mut S) -> (&mut Self, &mut Self::Rows));
    /// Sets all shards to work on what was put off. One that was asked for a result alone would wait in a sum forever.
    fn start<S>(_shards: &mut [S], _device_of: impl Fn(&mut S) -> &mut Self) {}
    /// Calls `sink` for each row in turn.
    fn outputs(
        &mut self,
        logits: &Self::Rows,
        wants: &[Want],
        sink: &mut dyn FnMut(usize, Output<'_>),
    ) -> Result<(), Error>;
    /// Waits for all that was put off.
    fn finish(&mut self) -> Result<(), Error> {
        Ok(())
    }
}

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
#[derive(Clone, Copy)]
pub struct StepSize {
    pub tokens: usize,
    /// In all of its rows.
    pub values: usize,
    /// Of its matrices.
    pub deepest: usize,
    pub has_integers: bool,
    pub heads: Heads,
    pub caches: usize,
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
    fn working_bytes(step: StepSize) -> usize;
    /// A device for each shard, sharing the threads of `cpu`.
    fn open(&self, shards: usize, step_tokens: usize, cpu: &Cpu) -> Result<Vec<Self::Device>, Error>;
}
