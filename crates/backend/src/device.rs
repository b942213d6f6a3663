//! The operations that the forward pass is written in.

use std::ops::Range;

use crate::adapter::AdapterWeights;
use crate::attention::{AttentionLayer, AttentionSpec, CacheRoom};
use crate::backend::{Placement, Sink};
use crate::batch::{AttentionSegment, StateSegment, Want};
use crate::columns::{Area, Gating, GroupNorm, Repeat};
use crate::descriptors::{Epilogue, Grouping, Norm, Reduction};
use crate::draw::Draw;
use crate::error::Error;
use crate::mixture::{Mixture, RouterLayer};
use crate::recurrent::{ConvLayer, RecurrentSpec, ScanLayer};

/// One shard's device. It may put operations off until it is asked for a result, and only then report a failure.
pub trait Device: Send + Sized {
    /// Activations, `[row, feature]`.
    type Rows: Send;
    type Matrix: Send + Sync;
    type Vector: Send + Sync;
    /// A LoRA adapter's update of one matrix.
    type LowRank: Send + Sync + 'static;
    /// A paged KV cache, and the present batch's tables in it.
    type KvCache: Send;
    /// The slots of a recurrent cache group.
    type States: Send;
    /// The rows that each expert has.
    type Routing: Send + Sync;

    /// The rows whose logits are held at once. Scoring a prompt wants them for every row of a step.
    const LOGIT_ROWS: usize;
    const IS_GPU: bool;

    /// Describes the device, as the first of so many shards.
    fn placement(&self, shards: usize) -> Placement;
    /// Allocates activations. `is_input` adds room for the quantised copy that a matrix product makes of them.
    fn new_rows(&mut self, capacity: usize, width: usize, is_input: bool) -> Result<Self::Rows, Error>;
    fn new_kv_cache(&mut self, spec: AttentionSpec<'_>, room: CacheRoom) -> Result<Self::KvCache, Error>;
    fn new_states(&mut self, spec: RecurrentSpec, slots: usize) -> Result<Self::States, Error>;
    fn new_routing(&mut self, max_rows: usize, mixture: Mixture) -> Result<Self::Routing, Error>;

    /// Readies the device for a step, which lasts until the result is dropped.
    fn begin_step(&self) -> impl Sized + use<Self> {}

    fn embed(&mut self, table: &Self::Matrix, ids: &[u32], out: &mut Self::Rows);
    /// A linear layer.
    fn project(&mut self, x: &Self::Rows, matrix: &Self::Matrix, epilogue: Epilogue, out: &mut Self::Rows);
    /// As `project`, but `x` is never rounded to bf16. It is for the products that choose an expert or a token,
    /// where a near tie would go the other way.
    fn project_in_f32(&mut self, x: &Self::Rows, matrix: &Self::Matrix, epilogue: Epilogue, out: &mut Self::Rows) {
        self.project(x, matrix, epilogue, out);
    }
    /// Multiplies each group of rows by the matrix that `matrix_of` gives it. A group may be empty.
    fn project_groups<'a>(
        &mut self,
        x: &Self::Rows,
        grouping: Grouping<'_, Self::Routing>,
        matrix_of: impl Fn(usize) -> &'a Self::Matrix + Sync,
        epilogue: Epilogue,
        out: &mut Self::Rows,
    ) where
        Self::Matrix: 'a;
    /// Has the next product of `x` add to each row the update that its token's adapter has for its group. The closures
    /// are `adapter_of(token, num_tokens)` and `update_of(adapter, group)`.
    fn adapt<'a>(
        &mut self,
        x: &Self::Rows,
        grouping: Grouping<'_, Self::Routing>,
        adapter_of: impl Fn(usize, usize) -> Option<&'a AdapterWeights>,
        update_of: impl Fn(&'a AdapterWeights, usize) -> Option<&'a Self::LowRank>,
    );

    fn norm(&mut self, x: &Self::Rows, rows: Range<usize>, norm: Norm<'_, Self::Vector>, out: &mut Self::Rows);
    /// Makes `x` so many rows of zeros.
    fn clear(&mut self, x: &mut Self::Rows, rows: usize);
    /// `out += factor * x`.
    fn add(&mut self, x: &Self::Rows, factor: f32, out: &mut Self::Rows);
    /// Keeps only the given rows, which ascend.
    fn retain(&mut self, x: &mut Self::Rows, rows: &[usize]);
    /// Makes a row of `out` from each of `groups` of the rows of `x`.
    fn pool(&mut self, x: &Self::Rows, groups: &[Range<usize>], reduction: Reduction, out: &mut Self::Rows);

    /// Norms the groups of `columns` in place.
    fn norm_groups(&mut self, x: &mut Self::Rows, columns: Range<usize>, norm: GroupNorm<'_, Self::Vector>);
    /// Sets each column of `out` to `factor` times the sum of a group of the columns of `x`.
    fn sum_groups(&mut self, x: &Self::Rows, factor: f32, out: &mut Self::Rows);
    fn gate(&mut self, x: &mut Self::Rows, gates: &Self::Rows, gating: Gating);
    /// Multiplies `x` by the one value of `factor`.
    fn scale(&mut self, x: &mut Self::Rows, factor: &Self::Vector);
    /// Keeps `x` between the one values of `bounds`.
    fn clamp(&mut self, x: &mut Self::Rows, bounds: [&Self::Vector; 2]);
    /// `x = (x - bias) * scale`, column by column.
    fn standardise(&mut self, x: &mut Self::Rows, bias: &Self::Vector, scale: &Self::Vector);
    /// `out[to] += factor * x[from]`. If one area is several times as wide as the other, the narrow one repeats.
    fn add_area(&mut self, x: &Self::Rows, from: Area, factor: f32, out: &mut Self::Rows, to: Area) {
        self.add_areas(x, from, factor, out, to, Repeat::ONCE);
    }
    fn add_areas(&mut self, x: &Self::Rows, from: Area, factor: f32, out: &mut Self::Rows, to: Area, repeat: Repeat);
    /// Copies some rows to `first_row` on. Copies and writes that follow each other must not depend on each other.
    fn copy_rows(&mut self, x: &Self::Rows, rows: Range<usize>, out: &mut Self::Rows, first_row: usize);
    /// Copies values from the host into one row, from the column `first` on.
    fn write(&mut self, values: &[f32], out: &mut Self::Rows, row: usize, first: usize);

    /// Takes the block tables for all layers that run before the device next gives a result or finishes.
    fn begin_attention<'a>(&mut self, cache: &mut Self::KvCache, segments: impl Iterator<Item = AttentionSegment<'a>>);
    /// Applies RoPE, caches the keys and values, and attends.
    fn attend(
        &mut self,
        cache: &mut Self::KvCache,
        layer: AttentionLayer<'_, Self::Vector>,
        qkv: &Self::Rows,
        out: &mut Self::Rows,
    );
    /// Caches the indexer's keys, and selects the positions that the next `attend` sees. A row of `qk` is the indexer's
    /// queries, and then its key. `key_norm` is for the mean of a group's keys.
    fn select_keys(
        &mut self,
        cache: &mut Self::KvCache,
        layer: usize,
        key_norm: Norm<'_, Self::Vector>,
        qk: &Self::Rows,
    );

    /// A causal convolution, which loads and saves the segments' states.
    fn convolve<'a>(
        &mut self,
        states: &mut Self::States,
        layer: ConvLayer<'_, Self::Vector>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        x: &Self::Rows,
        out: &mut Self::Rows,
    );
    /// A linear recurrence, which loads and saves the segments' states.
    fn scan<'a>(
        &mut self,
        states: &mut Self::States,
        layer: ScanLayer<'_, Self::Vector>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        qkv: &Self::Rows,
        gates: &Self::Rows,
        out: &mut Self::Rows,
    );

    /// Picks each row's experts from the router's logits. The picks are in the order of their experts.
    fn route(&mut self, routing: &mut Self::Routing, layer: RouterLayer<'_, Self::Vector>, logits: &Self::Rows);
    /// Gives each pick a copy of its row.
    fn gather(&mut self, routing: &Self::Routing, x: &Self::Rows, out: &mut Self::Rows);
    /// Adds each pick's result, weighted, to the row that it is for.
    fn scatter(&mut self, routing: &Self::Routing, results: &Self::Rows, out: &mut Self::Rows);

    /// Leaves in the rows of every shard the sum of them all.
    fn all_reduce<S>(shards: &mut [S], rows_of: impl Fn(&mut S) -> (&mut Self, &mut Self::Rows));
    /// Sets all shards to work on what was put off. A shard that was asked for a result alone would wait in an
    /// all-reduce forever.
    fn submit<S>(_shards: &mut [S], _device_of: impl Fn(&mut S) -> &mut Self) {}
    /// Gives each row of `logits` to `sink`. Each of `sequences` is a range of rows, and a task for one worker.
    /// `draws` are those of the rows that want one.
    fn outputs(
        &mut self,
        logits: &Self::Rows,
        wants: &[Want],
        draws: &[Draw],
        sequences: &[Range<usize>],
        sink: Sink<'_>,
    ) -> Result<(), Error>;
    /// Copies all rows to the host.
    fn read(&mut self, x: &Self::Rows) -> Result<Vec<f32>, Error>;
    /// Waits for all that was put off.
    fn finish(&mut self) -> Result<(), Error> {
        Ok(())
    }
}
