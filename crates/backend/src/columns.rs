//! The parameters of the operations that work on some columns of each row, such as its heads.

use std::ops::Range;

/// A rectangle of activations.
#[derive(Clone, Debug)]
pub struct Area {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Area {
    /// `len` columns from `first` on, of the first `num_rows`.
    pub fn new(num_rows: usize, first: usize, len: usize) -> Self {
        Self { rows: 0..num_rows, columns: first..first + len }
    }

    /// The same, so many times `[rows, columns]` further on.
    pub fn moved(&self, times: usize, [rows, columns]: [usize; 2]) -> Self {
        let moved = |range: &Range<usize>, step: usize| range.start + times * step..range.end + times * step;
        Self { rows: moved(&self.rows, rows), columns: moved(&self.columns, columns) }
    }
}

/// Repeats a move from one area to another, such as for each head. The steps are `[rows, columns]`, and no two of the
/// areas that are written may overlap.
#[derive(Clone, Copy, Debug)]
pub struct Repeat {
    pub count: usize,
    pub from_step: [usize; 2],
    pub to_step: [usize; 2],
}

impl Repeat {
    pub const ONCE: Self = Self { count: 1, from_step: [0; 2], to_step: [0; 2] };
}

/// An RMSNorm of each group of `size` columns: `scale * weight * x / sqrt(mean(x²) + epsilon)`.
#[derive(Debug)]
pub struct GroupNorm<'a, Vector> {
    pub size: usize,
    /// It is as long as one group, or as all of them.
    pub weight: Option<&'a Vector>,
    pub scale: f32,
    pub epsilon: f32,
}

impl<Vector> GroupNorm<'_, Vector> {
    pub fn weightless(size: usize, epsilon: f32) -> Self {
        Self { size, weight: None, scale: 1.0, epsilon }
    }
}

/// Multiplies column `c` by `function(gates[first + c / group])`.
#[derive(Clone, Copy, Debug)]
pub struct Gating {
    pub function: GateFunction,
    pub first: usize,
    pub group: usize,
}

impl Gating {
    /// Each column has a gate of its own.
    pub fn each(function: GateFunction, first: usize) -> Self {
        Self { function, first, group: 1 }
    }

    /// Each `group` of columns shares a gate.
    pub fn groups(function: GateFunction, group: usize) -> Self {
        Self { function, first: 0, group }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GateFunction {
    Identity,
    Sigmoid,
    Silu,
    GeluTanh,
    /// `sigmoid(sign(g) * sqrt(max(|g|, 1e-6)))`.
    SigmoidOfRoot,
}
