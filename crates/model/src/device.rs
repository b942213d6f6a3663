//! The operations that the forward pass is written in.

use std::ops::Range;

use tailrace_checkpoint::ModelSpec;
pub(crate) use tailrace_kernels::Epilogue;

use crate::{Batch, Capacity, Error, Output, Want};

pub(crate) trait Device: Send {
    /// Activations, `[row, width]`.
    type Rows: Send;
    type Matrix: Send;
    type Vector: Send;
    /// The KV cache, and which of it the present batch uses.
    type Attention: Send;

    fn describe(&self) -> String;
    fn new_rows(&mut self, capacity: usize, width: usize) -> Self::Rows;
    fn new_attention(&mut self, spec: &ModelSpec, capacity: Capacity) -> Result<Self::Attention, Error>;

    // Nothing below allocates.

    fn embed(&mut self, embedding: &Self::Matrix, tokens: &[u32], out: &mut Self::Rows);
    fn norm(&mut self, x: &Self::Rows, rows: Range<usize>, weight: &Self::Vector, epsilon: f32, out: &mut Self::Rows);
    fn project(&mut self, x: &Self::Rows, matrix: &Self::Matrix, epilogue: Epilogue, out: &mut Self::Rows);
    fn begin_attention(&mut self, attention: &mut Self::Attention, batch: &Batch);
    /// Rotates, caches and attends.
    fn attend(&mut self, attention: &mut Self::Attention, layer: usize, qkv: &Self::Rows, out: &mut Self::Rows);
    /// Keeps only the given rows, which ascend.
    fn retain(&mut self, x: &mut Self::Rows, rows: &[usize]);
    fn output(&mut self, logits: &Self::Rows, row: usize, want: Want) -> Output<'_>;
}
