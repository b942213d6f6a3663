//! Runs operations on made-up values, which are the same on every device.

use std::slice;

use tailrace_kernels::{Cpu, Format, Fusion, Matrix, MatrixPiece, Part, Rows};

use crate::Error;
use crate::hardware::Load;

/// More than a GPU multiplies without cuBLAS.
pub(super) const MAX_ROWS: usize = 80;
/// Tolerances are shares of the largest value. The CPU rounds the input of an integer product to 8 bits, and a GPU
/// rounds any input to 11.
pub(super) const INTEGER_TOLERANCE: f32 = 0.03;
pub(super) const TOLERANCE: f32 = 0.004;

pub(super) struct Finding {
    pub operation: String,
    pub tolerance: f32,
    pub values: Vec<f32>,
}

/// Whatever a probe makes must live until the next finding has been noted, since a device may put operations off.
pub(super) struct Probe<'a, D: Load> {
    pub device: &'a mut D,
    pub cpu: Cpu,
    pub random: fastrand::Rng,
    pub findings: Vec<Finding>,
}

impl<'a, D: Load> Probe<'a, D> {
    pub fn new(device: &'a mut D, cpu: &Cpu, seed: u64) -> Self {
        Self { device, cpu: cpu.with_same_threads(), random: fastrand::Rng::with_seed(seed), findings: Vec::new() }
    }

    /// From -1 to 1.
    pub fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| 2.0 * self.random.f32() - 1.0).collect()
    }

    pub fn vector(&mut self, len: usize) -> Result<D::Vector, Error> {
        let values = self.values(len);
        self.device.load_vector(&Rows::single(&values))
    }

    pub fn matrix(&mut self, format: Format, out_features: usize, in_features: usize) -> Result<D::Matrix, Error> {
        let mut weights = self.values(out_features * in_features);
        // A few are too small for the codebook of `Bf16In12`, and a few too large.
        weights
            .iter_mut()
            .step_by(509)
            .zip([1e-9, 9.0, -1e-7, -9.0].iter().cycle())
            .for_each(|(weight, factor)| *weight *= factor);
        let bias = self.values(out_features);
        let squares = Vec::from_iter(self.values(in_features).iter().map(|input| input * input));
        let read = |column: usize, out: &mut [f32]| {
            out.copy_from_slice(&weights[column * in_features..][..out.len()]);
            Ok(())
        };
        let part = Part { out_features, read: &read, bias: Some(&bias) };
        let packed = self.cpu.pack(Fusion::Stacked(slice::from_ref(&part)), in_features, format, Some(&squares))?;
        self.load(&packed)
    }

    pub fn load(&mut self, packed: &Matrix) -> Result<D::Matrix, Error> {
        self.device.load_matrix(packed, &MatrixPiece::Whole)
    }

    pub fn rows(&mut self, count: usize, width: usize) -> Result<D::Rows, Error> {
        let values = self.values(count * width);
        let mut rows = self.device.new_rows(count, width, true)?;
        self.fill(&mut rows, &values, width);
        Ok(rows)
    }

    pub fn fill(&mut self, rows: &mut D::Rows, values: &[f32], width: usize) {
        self.device.clear(rows, values.len() / width);
        values.chunks(width).enumerate().for_each(|(row, values)| self.device.write(values, rows, row, 0));
    }

    pub fn room(&mut self, width: usize) -> Result<D::Rows, Error> {
        Ok(self.device.new_rows(MAX_ROWS, width, true)?)
    }

    pub fn note(&mut self, operation: &str, tolerance: f32, rows: &D::Rows) -> Result<(), Error> {
        let values = self.device.read(rows)?;
        self.findings.push(Finding { operation: operation.to_owned(), tolerance, values });
        Ok(())
    }
}
