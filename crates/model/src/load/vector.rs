//! Finds a vector of a spec among a checkpoint's tensors.

use tailrace_arch::VectorSpec;
use tailrace_checkpoint::{Tensor, Tensors};
use tailrace_kernels::Rows;

use crate::Error;

pub(crate) struct FoundVector {
    pub name: String,
    tensor: Tensor,
    factor: f32,
}

impl FoundVector {
    pub fn find(spec: &VectorSpec, tensors: &Tensors) -> Result<Self, Error> {
        let tensor = match spec.taps {
            Some(taps) => tensors.get(&spec.name, &[spec.len / taps, 1, taps])?.taps_first(),
            None => tensors.get(&spec.name, &[spec.len])?,
        };
        Ok(Self { name: spec.name.clone(), tensor: tensor.plus(spec.addend), factor: spec.factor })
    }

    pub fn to_vec(&self) -> Result<Vec<f32>, Error> {
        Ok(self.tensor.to_vec()?.into_iter().map(|value| value * self.factor).collect())
    }

    pub fn to_row(&self) -> Result<Rows, Error> {
        Ok(Rows::single(&self.to_vec()?))
    }
}
