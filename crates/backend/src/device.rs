//! The operations that the forward pass is written in.

use std::fmt;
use std::ops::Range;

use crate::backend::{Error, Sink};
use crate::batch::{AttentionSegment, StateSegment, Want};
use crate::descriptors::{AttentionLayer, AttentionSpec, CacheRoom, ConvLayer, ConvSpec, Epilogue, Mixture, Norm};

/// An operation that a device may lack. A model that needs it is then refused before any weight is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OptionalOp {
    NormColumns,
    ShortConv,
}

impl fmt::Display for OptionalOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NormColumns => "QK-norm across heads",
            Self::ShortConv => "short convolution",
        })
    }
}

impl OptionalOp {
    pub fn refusal(self) -> Error {
        Error(format!("this model needs a {self}, which this device lacks; use --device cpu"))
    }
}

/// One shard's device. It may put operations off until it is asked for a result, and only then report a failure.
pub trait Device: Send + Sized {
    /// Activations, `[row, feature]`.
    type Rows: Send;
    type Matrix: Send;
    type Vector: Send;
    /// A paged KV cache, and the present batch's tables in it.
    type KvCache: Send;
    /// The slots of a group of short convolutions' states.
    type ConvStates: Send;
    /// The rows that each expert has.
    type Routing: Send;

    /// The rows whose logits are held at once. Scoring a prompt wants them for every row of a step.
    const LOGIT_ROWS: usize;
    const IS_GPU: bool;
    /// The optional operations that it implements.
    const OPTIONAL_OPS: &[OptionalOp];

    /// Names the device for people, as the first of so many shards.
    fn describe(&self, shards: usize) -> String;
    /// Allocates activations. `is_input` adds room for the quantised copy that a matrix product makes of them.
    fn new_rows(&mut self, capacity: usize, width: usize, is_input: bool) -> Result<Self::Rows, Error>;
    fn new_kv_cache(&mut self, spec: AttentionSpec<'_>, room: CacheRoom) -> Result<Self::KvCache, Error>;
    fn new_routing(&mut self, max_rows: usize, mixture: Mixture) -> Result<Self::Routing, Error>;
    fn new_conv_states(&mut self, _spec: ConvSpec, _slots: usize) -> Result<Self::ConvStates, Error> {
        Err(OptionalOp::ShortConv.refusal())
    }

    // Nothing below allocates the device's memory.

    fn embed(&mut self, table: &Self::Matrix, ids: &[u32], out: &mut Self::Rows);
    /// A linear layer.
    fn project(&mut self, x: &Self::Rows, matrix: &Self::Matrix, epilogue: Epilogue, out: &mut Self::Rows);
    /// As `project`, but `x` is never rounded to bf16. It is for the products that choose an expert or a token,
    /// where a near tie would go the other way.
    fn project_in_f32(&mut self, x: &Self::Rows, matrix: &Self::Matrix, epilogue: Epilogue, out: &mut Self::Rows) {
        self.project(x, matrix, epilogue, out);
    }
    fn norm(&mut self, x: &Self::Rows, rows: Range<usize>, norm: Norm<'_, Self::Vector>, out: &mut Self::Rows);
    /// Applies an RMSNorm in place, to as many columns from `first` on as its weight has.
    fn norm_columns(&mut self, _x: &mut Self::Rows, _first: usize, _norm: Norm<'_, Self::Vector>) -> Result<(), Error> {
        Err(OptionalOp::NormColumns.refusal())
    }
    /// Makes `x` so many rows of zeros.
    fn clear(&mut self, x: &mut Self::Rows, rows: usize);
    /// `out += factor * x`.
    fn add(&mut self, x: &Self::Rows, factor: f32, out: &mut Self::Rows);
    /// Keeps only the given rows, which ascend.
    fn retain(&mut self, x: &mut Self::Rows, rows: &[usize]);

    /// Takes the block tables for all layers of this step.
    fn begin_attention<'a>(&mut self, cache: &mut Self::KvCache, segments: impl Iterator<Item = AttentionSegment<'a>>);
    /// Applies RoPE, caches the keys and values, and attends.
    fn attend(
        &mut self,
        cache: &mut Self::KvCache,
        layer: AttentionLayer<'_, Self::Vector>,
        qkv: &Self::Rows,
        out: &mut Self::Rows,
    );

    /// `C * conv(B * x)`, of rows that hold `B`, `C` and `x` side by side. It loads and saves the segments' states.
    fn short_conv<'a>(
        &mut self,
        _states: &mut Self::ConvStates,
        _layer: ConvLayer<'_, Self::Vector>,
        _segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        _bcx: &Self::Rows,
        _out: &mut Self::Rows,
    ) -> Result<(), Error> {
        Err(OptionalOp::ShortConv.refusal())
    }

    /// Chooses each row's experts from the router's logits.
    fn route(&mut self, routing: &mut Self::Routing, logits: &Self::Rows) -> Result<(), Error>;
    /// Copies an expert's rows, and says whether it has any.
    fn gather(&mut self, routing: &Self::Routing, expert: usize, x: &Self::Rows, out: &mut Self::Rows) -> bool;
    /// Adds an expert's results, weighted, to the rows that they are for.
    fn scatter(&mut self, routing: &Self::Routing, expert: usize, results: &Self::Rows, out: &mut Self::Rows);

    /// Leaves in the rows of every shard the sum of them all.
    fn all_reduce<S>(shards: &mut [S], rows_of: impl Fn(&mut S) -> (&mut Self, &mut Self::Rows));
    /// Sets all shards to work on what was put off. A shard that was asked for a result alone would wait in an
    /// all-reduce forever.
    fn submit<S>(_shards: &mut [S], _device_of: impl Fn(&mut S) -> &mut Self) {}
    /// Gives each row of `logits` to `sink`. Each of `sequences` is a range of rows, and a task for one worker.
    fn outputs(
        &mut self,
        logits: &Self::Rows,
        wants: &[Want],
        sequences: &[Range<usize>],
        sink: Sink<'_>,
    ) -> Result<(), Error>;
    /// Waits for all that was put off.
    fn finish(&mut self) -> Result<(), Error> {
        Ok(())
    }
}
