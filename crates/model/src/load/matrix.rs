//! Finds a matrix of a spec among a checkpoint's tensors, and packs it.

use std::io;
use std::sync::{Arc, OnceLock};

use tailrace_arch::{self as arch, FusedExperts, MatrixSpec, Role};
use tailrace_checkpoint::{Block, Dtype, Tensor, Tensors};
use tailrace_kernels::{CodedBlock, Cpu, Format, Fusion, Matrix, Part, Shape};

use crate::weights::packed_shape;
use crate::{Error, Precision};

#[derive(Clone)]
pub(crate) struct FoundMatrix {
    pub spec: MatrixSpec,
    /// Each part's weights, `[out_features, in_features]`, and its bias.
    parts: Vec<(Tensor, Option<Tensor>)>,
    /// The mean square of each input, once it has been measured. Clones share it.
    pub input_squares: Arc<OnceLock<Vec<f32>>>,
}

/// An embedding that is tied to the `lm_head` may have been saved under either name. If it was saved under both they
/// must agree, since a head that was trained apart must not be passed over.
fn find_tied(tensors: &Tensors, embedding: &str, lm_head: &str, shape: [usize; 2]) -> Result<Tensor, Error> {
    let lm_head = format!("{lm_head}.weight");
    if !tensors.contains(embedding) && tensors.contains(&lm_head) {
        return Ok(tensors.get(&lm_head, &shape)?);
    }
    let embedding = tensors.get(embedding, &shape)?;
    let Ok(head) = tensors.get(&lm_head, &shape) else { return Ok(embedding) };
    let [rows, row_len] = shape;
    let mut embedding_row = vec![0.0; row_len];
    let mut head_row = vec![0.0; row_len];
    for row in 0..rows {
        embedding.read(row, &mut embedding_row)?;
        head.read(row, &mut head_row)?;
        if embedding_row != head_row {
            return Err(Error::Settings(format!(
                "`tie_word_embeddings` is true, and `{lm_head}` differs from the embedding; set it to false in config.json"
            )));
        }
    }
    Ok(embedding)
}

/// One expert's weights and bias, from the tensors that hold those of all experts.
fn find_fused(spec: &MatrixSpec, fused: &FusedExperts, tensors: &Tensors) -> Result<(Tensor, Option<Tensor>), Error> {
    let FusedExperts { name, expert, num_experts, stored_rows, order, is_transposed } = fused;
    let weights = tensors.expert(name, *expert, [*num_experts, *stored_rows, spec.in_features], *is_transposed)?;
    let biases = spec.has_bias.then(|| tensors.get(&format!("{name}_bias"), &[*num_experts, *stored_rows]));
    Ok((weights.in_order(order), biases.transpose()?.map(|biases| biases.slice(*expert).in_order(order))))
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
    pub fn find(spec: &MatrixSpec, tensors: &Tensors) -> Result<Self, Error> {
        let find = |arch::Part { name, stored_rows, order, fused }: &arch::Part| {
            let weight_name = format!("{name}.weight");
            if let Some(fused) = fused.as_ref().filter(|fused| tensors.contains(&fused.name)) {
                return find_fused(spec, fused, tensors);
            }
            let weights = match &spec.tied_with {
                Some(lm_head) => find_tied(tensors, &weight_name, lm_head, [*stored_rows, spec.in_features])?,
                None if spec.is_transposed => {
                    tensors.get(&weight_name, &[spec.in_features, *stored_rows])?.transposed()
                }
                None => tensors.get(&weight_name, &[*stored_rows, spec.in_features])?,
            };
            let bias = spec.has_bias.then(|| tensors.get(&format!("{name}.bias"), &[*stored_rows])).transpose()?;
            Ok((weights.in_order(order), bias.map(|bias| bias.in_order(order))))
        };
        let parts = spec.parts.iter().map(find).collect::<Result<_, Error>>()?;
        Ok(Self { spec: spec.clone(), parts, input_squares: Arc::default() })
    }

    pub fn pack(&self, cpu: &mut Cpu, mut format: Format) -> Result<Matrix, Error> {
        if let Format::Coded(bits) = format {
            match self.fuse(read_blocks, |fusion| cpu.pack_coded(fusion, self.spec.in_features, bits))? {
                Some(matrix) => return Ok(matrix),
                None => format = Format::F32,
            }
        }
        self.fuse(Tensor::read, |fusion| {
            cpu.pack(fusion, self.spec.in_features, format, self.input_squares.get().map(Vec::as_slice))
        })
    }

    fn fuse<T: Copy, R>(
        &self,
        read: fn(&Tensor, usize, &mut [T]) -> io::Result<()>,
        pack: impl FnOnce(Fusion<'_, T>) -> Result<R, tailrace_kernels::Error>,
    ) -> Result<R, Error> {
        let mut contents = Vec::new();
        let mut columns = 0..;
        for (weights, bias) in &self.parts {
            let mut bias = bias.as_ref().map(Tensor::to_vec).transpose()?;
            for (value, column) in bias.iter_mut().flatten().zip(&mut columns) {
                if self.spec.idle_key_bias.is_some_and(|idle| idle.covers(column)) {
                    *value = 0.0;
                }
            }
            let weights = weights.for_reading()?;
            contents.push((move |column, out: &mut [T]| read(&weights, column, out), bias));
        }
        let both = self.spec.parts.iter().zip(&contents);
        let parts = Vec::from_iter(both.map(|(part, (read, bias))| Part {
            out_features: part.out_features(),
            read,
            bias: bias.as_deref(),
        }));
        Ok(pack(match self.spec.role {
            Role::Gated => Fusion::Gated { gate: parts[0], up: parts[1] },
            _ => Fusion::Stacked(&parts),
        })?)
    }

    pub fn shape(&self, precision: Precision) -> Shape {
        packed_shape(&self.spec, precision.format(self.dtype(), self.spec.role))
    }

    pub fn first_part(&self) -> &Tensor {
        &self.parts[0].0
    }

    /// A type that holds all its parts exactly.
    fn dtype(&self) -> Dtype {
        self.parts.iter().fold(self.first_part().dtype(), |so_far, (weights, _)| match (so_far, weights.dtype()) {
            (Dtype::Quantized(a), Dtype::Quantized(b)) => Dtype::Quantized(if a.bits() < b.bits() { b } else { a }),
            (a, b) if a == b => a,
            _ => Dtype::F32,
        })
    }
}
