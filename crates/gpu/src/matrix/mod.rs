//! Weights in a GPU's memory, laid out as `cuda/weights.cu` reads them.
//!
//! Quantised weights keep their codes, in four bits or eight. All others become f16, the one 16-bit format that every
//! GPU from the T4 on multiplies.

mod arena;
mod coding;
mod load;

use std::sync::{Arc, OnceLock};

use tailrace_kernels::{Format, Shape};

use self::arena::Allocation;
pub(crate) use self::arena::Arena;
use self::coding::Layout;
pub(crate) use self::load::load;
use crate::driver::{Address, GpuBuffer};
use crate::kernels::{Coding, GROUP, Weights};

/// Clones share the weights.
#[derive(Clone)]
pub struct GpuMatrix(Arc<Stored>);

/// A vector of weights, padded with zeros. Clones share it.
#[derive(Clone)]
pub struct GpuVector {
    pub(crate) buffer: Arc<GpuBuffer>,
    pub(crate) len: usize,
}

pub struct Stored {
    /// Runs of its columns. Only a few files that mix their types give a matrix more than one.
    pub(crate) sections: Vec<(Coding, Weights)>,
    /// If it is the first of a product's groups, the tables of them all.
    pub(crate) group_tables: OnceLock<Vec<GroupTable>>,
    _memory: Allocation,
}

/// One section of each of a product's groups, for one kernel. Those in another coding have no columns here.
pub(crate) struct GroupTable {
    pub coding: Coding,
    pub weights: GpuBuffer,
    pub most_columns: usize,
    /// A group has smoothing factors or an order of its own.
    pub arranges_inputs: bool,
}

impl std::ops::Deref for GpuMatrix {
    type Target = Stored;

    fn deref(&self) -> &Stored {
        &self.0
    }
}

impl Stored {
    /// Its output features, padded to a multiple of `GROUP`.
    pub(crate) fn columns(&self) -> usize {
        self.sections.iter().map(|(_, weights)| weights.columns).sum()
    }
}

impl GpuVector {
    pub(crate) fn address(&self) -> Address {
        self.buffer.address
    }

    pub(crate) fn address_of(vector: Option<&Self>) -> Address {
        vector.map_or(Address::NULL, Self::address)
    }
}

/// The memory that a matrix takes. For one with sections, whose formats its shape does not tell, it is a bound.
pub(crate) fn bytes(shape: Shape) -> usize {
    let of_format = |format| Layout::of(Shape { format, ..shape }).bytes();
    let weights = match shape.format {
        Format::Sections { .. } => {
            // No code grows by more than three and a half bits, with its scales.
            let count = shape.out_features.next_multiple_of(GROUP) * shape.in_features.next_multiple_of(GROUP);
            of_format(Format::F16)
                .min(shape.format.matrix_bytes(shape.out_features, shape.in_features) + count * 7 / 16)
        }
        Format::Coded(_) => of_format(Format::F16),
        format => of_format(format),
    };
    Arena::footprint(weights + 2 * shape.out_features.next_multiple_of(GROUP) * size_of::<f32>())
}
