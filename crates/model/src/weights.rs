//! A model's weights in any form: as found in files, as packed, or as a device holds them.

use tailrace_arch::{self as arch, MatrixSpec, Role, WeightId};
use tailrace_backend::Norm;
use tailrace_kernels::{Format, Fusion, Shape};

/// An entry of the weight table.
#[derive(Clone)]
pub(crate) enum Weight<M, V> {
    Matrix(M),
    Vector(V),
}

impl<M, V> Weight<M, V> {
    pub fn as_matrix(&self) -> Option<&M> {
        if let Self::Matrix(matrix) = self { Some(matrix) } else { None }
    }
}

/// One shard's weights, by [`WeightId`]. An entry is `None` if the shard has no part of that matrix.
pub(crate) struct ShardWeights<M, V>(pub Vec<Option<Weight<M, V>>>);

impl<M, V> ShardWeights<M, V> {
    pub fn has(&self, id: WeightId) -> bool {
        self.0[id.0].is_some()
    }

    pub fn matrix(&self, id: WeightId) -> &M {
        self.0[id.0].as_ref().and_then(Weight::as_matrix).expect("the shard has a part of this matrix")
    }

    pub fn vector(&self, id: WeightId) -> &V {
        let Some(Weight::Vector(vector)) = &self.0[id.0] else { unreachable!("every shard has every vector") };
        vector
    }

    pub fn norm(&self, norm: arch::Norm) -> Norm<'_, V> {
        Norm { weight: self.vector(norm.weight), bias: norm.bias.map(|id| self.vector(id)), epsilon: norm.epsilon }
    }
}

/// Returns the output features of the packed matrix. A gate and what it gates are interleaved, and padded to whole
/// panels.
pub(crate) fn packed_out_features(matrix: &MatrixSpec) -> usize {
    match matrix.role {
        Role::Gated => Fusion::gated_out_features(matrix.parts[0].out_features()),
        _ => matrix.out_features(),
    }
}

pub(crate) fn packed_shape(matrix: &MatrixSpec, format: Format) -> Shape {
    Shape {
        format,
        out_features: packed_out_features(matrix),
        in_features: matrix.in_features,
        has_bias: matrix.has_bias,
    }
}
