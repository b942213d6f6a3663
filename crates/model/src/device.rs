//! The operations that the forward pass is written in.

use std::ops::Range;

use tailrace_checkpoint::Mixture;
pub(crate) use tailrace_kernels::{Activation, AttentionSpec, Epilogue, Room, Segment};

use crate::weights::Norm;
use crate::{Error, Output, Want};

/// What sets one layer's attention apart from that of the others in its cache.
pub(crate) struct Attending<'a, Vector> {
    /// Among them.
    pub index: usize,
    pub score_scale: f32,
    pub head_norms: Option<&'a [Norm<Vector>; 2]>,
    pub epsilon: f32,
}

pub(crate) trait Device: Send {
    /// Activations, `[row, width]`.
    type Rows: Send;
    type Matrix: Send;
    type Vector: Send;
    /// A KV cache, and which of it the present batch uses.
    type Attention: Send;
    /// Which rows each expert has.
    type Routing: Send;

    fn describe(&self) -> String;
    /// For rows that will be multiplied, or not.
    fn new_rows(&mut self, capacity: usize, width: usize, is_input: bool) -> Self::Rows;
    fn new_attention(&mut self, spec: AttentionSpec<'_>, room: Room) -> Result<Self::Attention, Error>;
    fn new_routing(&mut self, max_rows: usize, mixture: Mixture) -> Self::Routing;

    // Nothing below allocates.

    fn embed(&mut self, table: &Self::Matrix, ids: &[u32], out: &mut Self::Rows);
    fn project(&mut self, x: &Self::Rows, matrix: &Self::Matrix, epilogue: Epilogue, out: &mut Self::Rows);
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

    fn route(&mut self, routing: &mut Self::Routing, logits: &Self::Rows);
    /// Copies an expert's rows. Says whether it has any.
    fn gather(&mut self, routing: &Self::Routing, expert: usize, x: &Self::Rows, out: &mut Self::Rows) -> bool;
    /// Adds an expert's results, weighted, to the rows that they are for.
    fn scatter(&mut self, routing: &Self::Routing, expert: usize, results: &Self::Rows, out: &mut Self::Rows);

    fn output(&mut self, logits: &Self::Rows, row: usize, want: Want) -> Output<'_>;
}
