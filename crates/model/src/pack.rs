//! From a checkpoint's tensors to packed matrices.

use std::sync::{Arc, OnceLock};

use tailrace_checkpoint::{Dtype, ModelSpec, Tensor, Tensors};
use tailrace_kernels::{Cpu, Format, Fusion, Matrix, Part, Rows};

use crate::calibrate::calibrate;
use crate::weights::{Convert, MatrixSpec, Role, VectorSpec, Weights};
use crate::{Error, Precision};

/// A decoder's weights as a checkpoint has them.
pub(crate) type Found = Weights<FoundMatrix, FoundVector>;

#[derive(Clone)]
pub(crate) struct FoundMatrix {
    pub name: String,
    parts: Vec<Linear>,
    columns: usize,
    depth: usize,
    pub role: Role,
    /// The mean square of each input, once it has been measured. Clones share it.
    pub input_squares: Arc<OnceLock<Vec<f32>>>,
}

#[derive(Clone)]
struct Linear {
    /// `[columns, depth]`.
    weight: Tensor,
    bias: Option<Tensor>,
    columns: usize,
}

pub(crate) struct FoundVector {
    pub name: String,
    pub tensor: Tensor,
}

impl Found {
    /// Checks that every tensor is there with the right shape, and reads none.
    pub fn find(spec: &ModelSpec, tensors: &Tensors) -> Result<Self, Error> {
        Weights::of(spec).convert(&mut Finder { spec, tensors })
    }

    pub fn bytes(&self, precision: Precision) -> usize {
        self.matrices().map(|matrix| matrix.format(precision).matrix_bytes(matrix.columns, matrix.depth)).sum()
    }
}

impl FoundMatrix {
    pub fn pack(&self, cpu: &mut Cpu, format: Format) -> Result<Matrix, Error> {
        let mut contents = Vec::new();
        for Linear { weight, bias, columns } in &self.parts {
            let read = move |column: usize, out: &mut [f32]| weight.read(column * self.depth, out);
            contents.push((*columns, read, bias.as_ref().map(Tensor::to_vec).transpose()?));
        }
        let parts: Vec<_> = contents
            .iter()
            .map(|(columns, read, bias)| Part { columns: *columns, read, bias: bias.as_deref() })
            .collect();
        let fusion = match self.role {
            Role::Gated => Fusion::Gated { gate: parts[0], up: parts[1] },
            Role::Linear | Role::Vocabulary => Fusion::Stacked(&parts),
        };
        Ok(cpu.pack(fusion, self.depth, format, self.input_squares.get().map(Vec::as_slice))?)
    }

    /// Of its first part.
    pub fn read_column(&self, column: usize, out: &mut [f32]) -> std::io::Result<()> {
        self.parts[0].weight.read(column * self.depth, out)
    }

    fn format(&self, precision: Precision) -> Format {
        let first = self.parts[0].weight.dtype();
        // Only f32 holds a mixture exactly.
        let dtype = if self.parts.iter().all(|part| part.weight.dtype() == first) { first } else { Dtype::F32 };
        precision.format(dtype, self.role == Role::Vocabulary)
    }
}

impl FoundVector {
    pub fn to_row(&self) -> Result<Rows, Error> {
        Ok(Rows::single(&self.tensor.to_vec()?))
    }
}

struct Finder<'a> {
    spec: &'a ModelSpec,
    tensors: &'a Tensors,
}

impl Finder<'_> {
    /// A tied pair may have been saved under either name.
    fn weight_name(&self, layer: &str) -> String {
        let (own, output) = (format!("{layer}.weight"), format!("{}.weight", self.spec.names.output));
        let is_tied = self.spec.tied_embeddings && layer == self.spec.names.embedding;
        if is_tied && !self.tensors.contains(&own) && self.tensors.contains(&output) { output } else { own }
    }
}

impl Convert<MatrixSpec, VectorSpec> for Finder<'_> {
    type Matrix = FoundMatrix;
    type Vector = FoundVector;

    fn matrix(&mut self, spec: &MatrixSpec) -> Result<FoundMatrix, Error> {
        let linear = |&(ref name, columns): &(String, usize)| {
            let weight = self.tensors.get(&self.weight_name(name), &[columns, spec.depth])?;
            let bias = spec.has_bias.then(|| self.tensors.get(&format!("{name}.bias"), &[columns])).transpose()?;
            Ok(Linear { weight, bias, columns })
        };
        let parts = spec.parts.iter().map(linear).collect::<Result<_, Error>>()?;
        Ok(FoundMatrix {
            name: spec.name(),
            parts,
            columns: spec.columns(),
            depth: spec.depth,
            role: spec.role,
            input_squares: Arc::default(),
        })
    }

    fn vector(&mut self, VectorSpec { name, len }: &VectorSpec) -> Result<FoundVector, Error> {
        Ok(FoundVector { name: name.clone(), tensor: self.tensors.get(name, &[*len])? })
    }
}

pub(crate) struct Packer<'a> {
    cpu: &'a mut Cpu,
    pub precision: Precision,
}

impl<'a> Packer<'a> {
    pub fn new(spec: &ModelSpec, found: &Found, precision: Precision, cpu: &'a mut Cpu) -> Result<Self, Error> {
        if matches!(precision, Precision::Int8 | Precision::Int4) {
            calibrate(spec, found, cpu)?;
        }
        Ok(Self { cpu, precision })
    }
}

impl Convert<FoundMatrix, FoundVector> for Packer<'_> {
    type Matrix = Matrix;
    type Vector = Rows;

    fn matrix(&mut self, found: &FoundMatrix) -> Result<Matrix, Error> {
        found.pack(self.cpu, found.format(self.precision))
    }

    fn vector(&mut self, found: &FoundVector) -> Result<Rows, Error> {
        found.to_row()
    }
}
