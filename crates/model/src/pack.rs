//! From a checkpoint's tensors to packed matrices.

use std::io;
use std::sync::{Arc, OnceLock};

use tailrace_checkpoint::{Block, Dtype, ModelSpec, Tensor, Tensors};
use tailrace_kernels::{CodedBlock, Cpu, Format, Fusion, Matrix, Part, Rows, Shape};

use crate::calibrate::calibrate;
use crate::cpu::Processor;
use crate::device::Hardware;
use crate::parts::{MatrixSpec, PartSpec, Role, VectorSpec};
use crate::weights::{Convert, Weights};
use crate::{Error, Precision};

/// A model's weights as a checkpoint has them.
pub(crate) type Found = Weights<FoundMatrix, FoundVector>;

#[derive(Clone)]
pub(crate) struct FoundMatrix {
    pub spec: MatrixSpec,
    /// Each part's weights, `[columns, depth]`, and its bias.
    parts: Vec<(Tensor, Option<Tensor>)>,
    /// The mean square of each input, once it has been measured. Clones share it.
    pub input_squares: Arc<OnceLock<Vec<f32>>>,
}

pub(crate) struct FoundVector {
    pub name: String,
    pub tensor: Tensor,
}

impl Found {
    /// Checks that every tensor is there with the right shape.
    pub fn find(spec: &ModelSpec, tensors: &Tensors) -> Result<Self, Error> {
        // One layer first, so that absurd sizes in a config are refused before they are multiplied out.
        if spec.layers.len() > 1 {
            Self::find_all(&ModelSpec { layers: spec.layers[..1].to_vec(), ..spec.clone() }, tensors)?;
        }
        check_tie(spec, tensors)?;
        Self::find_all(spec, tensors)
    }

    fn find_all(spec: &ModelSpec, tensors: &Tensors) -> Result<Self, Error> {
        Weights::of(spec).convert(&mut Finder { spec, tensors })
    }

    /// As a CPU holds them.
    pub fn bytes(&self, precision: Precision) -> usize {
        self.matrices().map(|matrix| Processor::matrix_bytes(matrix.shape(precision))).sum()
    }
}

/// A head that was trained apart from its embedding must not be passed over.
fn check_tie(spec: &ModelSpec, tensors: &Tensors) -> Result<(), Error> {
    let [embedding, head] = [spec.names.embedding, spec.names.output]
        .map(|name| tensors.get(&format!("{name}.weight"), &[spec.vocab_size, spec.width]));
    let (true, Ok(embedding), Ok(head)) = (spec.tied_embeddings, embedding, head) else { return Ok(()) };
    let [mut ours, mut theirs] = [vec![0.0; spec.width], vec![0.0; spec.width]];
    for row in 0..spec.vocab_size {
        embedding.read(row, &mut ours)?;
        head.read(row, &mut theirs)?;
        if ours != theirs {
            let name = spec.names.output;
            return Err(Error::Settings(format!(
                "`tie_word_embeddings` is true, and `{name}.weight` differs from the embedding; set it to false in config.json"
            )));
        }
    }
    Ok(())
}

fn read_blocks(weights: &Tensor, column: usize, out: &mut [CodedBlock]) -> io::Result<()> {
    let mut blocks = vec![Block::default(); out.len()];
    weights.read_blocks(column, &mut blocks)?;
    for (out, Block { codes, scale, offset, scale_steps, offset_steps }) in out.iter_mut().zip(blocks) {
        *out = CodedBlock { codes, scale, offset, scale_steps, offset_steps };
    }
    Ok(())
}

impl FoundMatrix {
    pub fn pack(&self, cpu: &mut Cpu, mut format: Format) -> Result<Matrix, Error> {
        if let Format::Coded(bits) = format {
            match self.fuse(read_blocks, |fusion| cpu.pack_coded(fusion, self.spec.depth, bits))? {
                Some(matrix) => return Ok(matrix),
                None => format = Format::F32,
            }
        }
        self.fuse(Tensor::read, |fusion| {
            cpu.pack(fusion, self.spec.depth, format, self.input_squares.get().map(Vec::as_slice))
        })
    }

    fn fuse<T: Copy, R>(
        &self,
        read: fn(&Tensor, usize, &mut [T]) -> io::Result<()>,
        pack: impl FnOnce(Fusion<'_, T>) -> Result<R, tailrace_kernels::Error>,
    ) -> Result<R, Error> {
        let (mut contents, mut columns) = (Vec::new(), 0..);
        for (weights, bias) in &self.parts {
            let mut bias = bias.as_ref().map(Tensor::to_vec).transpose()?;
            for (value, column) in bias.iter_mut().flatten().zip(&mut columns) {
                if self.spec.unbiased.iter().any(|range| range.contains(&column)) {
                    *value = 0.0;
                }
            }
            contents.push((move |column, out: &mut [T]| read(weights, column, out), bias));
        }
        let both = self.spec.parts.iter().zip(&contents);
        let parts = Vec::from_iter(both.map(|(part, (read, bias))| Part {
            columns: part.columns(),
            read,
            bias: bias.as_deref(),
        }));
        Ok(pack(match self.spec.role {
            Role::Gated => Fusion::Gated { gate: parts[0], up: parts[1] },
            _ => Fusion::Stacked(&parts),
        })?)
    }

    pub fn shape(&self, precision: Precision) -> Shape {
        self.spec.shape(precision.format(self.dtype(), self.spec.role))
    }

    pub fn first_part(&self) -> &Tensor {
        &self.parts[0].0
    }

    /// One that holds all its parts exactly.
    fn dtype(&self) -> Dtype {
        self.parts.iter().fold(self.first_part().dtype(), |so_far, (weights, _)| match (so_far, weights.dtype()) {
            (Dtype::Quantized(a), Dtype::Quantized(b)) => Dtype::Quantized(if a.bits() < b.bits() { b } else { a }),
            (a, b) if a == b => a,
            _ => Dtype::F32,
        })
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
        let find = |&PartSpec { ref name, stored_columns: columns, ref picked }: &PartSpec| {
            let pick = |tensor: Tensor| picked.iter().fold(tensor, |tensor, picked| tensor.pick(picked));
            let weights = match spec.is_transposed {
                true => self.tensors.get(&self.weight_name(name), &[spec.depth, columns])?.transposed(),
                false => self.tensors.get(&self.weight_name(name), &[columns, spec.depth])?,
            };
            let bias = spec.has_bias.then(|| self.tensors.get(&format!("{name}.bias"), &[columns])).transpose()?;
            Ok((pick(weights), bias.map(pick)))
        };
        let parts = spec.parts.iter().map(find).collect::<Result<_, Error>>()?;
        Ok(FoundMatrix { spec: spec.clone(), parts, input_squares: Arc::default() })
    }

    fn vector(&mut self, VectorSpec { name, len, addend }: &VectorSpec) -> Result<FoundVector, Error> {
        Ok(FoundVector { name: name.clone(), tensor: self.tensors.get(name, &[*len])?.plus(*addend) })
    }
}

pub(crate) struct Packer<'a> {
    cpu: &'a mut Cpu,
    pub precision: Precision,
    /// For matrices that are only on their way to shards: each gets memory of its own, which is freed with it.
    pub in_passing: Option<fn(Format) -> Format>,
}

impl<'a> Packer<'a> {
    pub fn new(spec: &ModelSpec, found: &Found, precision: Precision, cpu: &'a mut Cpu) -> Result<Self, Error> {
        if matches!(precision, Precision::Int8 | Precision::Int4) {
            calibrate(spec, found, cpu)?;
        }
        Ok(Self { cpu, precision, in_passing: None })
    }
}

impl Convert<FoundMatrix, FoundVector> for Packer<'_> {
    type Matrix = Matrix;
    type Vector = Rows;

    fn matrix(&mut self, found: &FoundMatrix) -> Result<Matrix, Error> {
        let format = found.shape(self.precision).format;
        match self.in_passing {
            Some(packed_as) => found.pack(&mut self.cpu.with_same_threads(), packed_as(format)),
            None => found.pack(self.cpu, format),
        }
    }

    fn vector(&mut self, found: &FoundVector) -> Result<Rows, Error> {
        found.to_row()
    }
}
