//! From a checkpoint's tensors to packed matrices, at one precision.

use tailrace_arch::ModelSpec;
use tailrace_kernels::{Cpu, Format, Matrix, Rows};

use super::calibrate::calibrate;
use super::find::Found;
use super::matrix::FoundMatrix;
use super::vector::FoundVector;
use crate::weights::Weight;
use crate::{Error, Precision};

pub(crate) struct Packer<'a> {
    cpu: &'a mut Cpu,
    pub precision: Precision,
    /// This is set for matrices that are only on their way to shards: each gets memory of its own, which is freed with
    /// it.
    pub in_passing: Option<fn(Format) -> Format>,
}

impl<'a> Packer<'a> {
    pub fn new(spec: &ModelSpec, found: &Found, precision: Precision, cpu: &'a mut Cpu) -> Result<Self, Error> {
        if matches!(precision, Precision::Int8 | Precision::Int4) {
            calibrate(spec, found, cpu)?;
        }
        Ok(Self { cpu, precision, in_passing: None })
    }

    pub fn pack(&mut self, weight: &Weight<FoundMatrix, FoundVector>) -> Result<Weight<Matrix, Rows>, Error> {
        match weight {
            Weight::Matrix(matrix) => self.matrix(matrix).map(Weight::Matrix),
            Weight::Vector(vector) => vector.to_row().map(Weight::Vector),
        }
    }

    pub fn matrix(&mut self, found: &FoundMatrix) -> Result<Matrix, Error> {
        let format = found.shape(self.precision).format;
        match self.in_passing {
            Some(packed_as) => found.pack(&mut self.cpu.with_same_threads(), packed_as(format)),
            None => found.pack(self.cpu, format),
        }
    }
}
