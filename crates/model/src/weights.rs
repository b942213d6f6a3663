//! Which of a checkpoint's tensors make up the decoder, and how they are fused.

use tailrace_checkpoint::{Dtype, ModelSpec, Tensor, Tensors};

use crate::Error;
use crate::device::Device;

/// A decoder's matrices `M` and vectors `V`: first as found in the checkpoint, then as a device holds them.
pub(crate) struct Weights<M, V> {
    pub embedding: M,
    pub layers: Vec<Layer<M, V>>,
    pub final_norm: V,
    /// `None` if it is the embedding.
    pub output: Option<M>,
}

pub(crate) struct Layer<M, V> {
    pub attention_norm: V,
    pub qkv: M,
    pub attention_out: M,
    pub mlp_norm: V,
    pub gate_up: M,
    pub down: M,
}

/// Linear layers that read the same input, and so are multiplied as one matrix.
pub(crate) struct MatrixSource {
    pub parts: Vec<Linear>,
    pub depth: usize,
    /// The parts are a gate and what it gates.
    pub gated: bool,
}

pub(crate) struct Linear {
    /// `[columns, depth]`.
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub columns: usize,
}

impl MatrixSource {
    pub fn columns(&self) -> usize {
        self.parts.iter().map(|part| part.columns).sum()
    }

    /// The narrowest type that holds every part exactly.
    pub fn dtype(&self) -> Dtype {
        let first = self.parts[0].weight.dtype();
        if self.parts.iter().all(|part| part.weight.dtype() == first) { first } else { Dtype::F32 }
    }
}

impl Weights<MatrixSource, Tensor> {
    /// Checks that every tensor is there with the right shape, and reads none.
    pub fn find(spec: &ModelSpec, tensors: &Tensors) -> Result<Self, Error> {
        let (names, width) = (spec.names, spec.width);
        let (query_width, kv_width) = (spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim);
        let norm = |prefix: &str, name: &str| tensors.get(&format!("{prefix}{name}.weight"), &[width]);
        let matrix = |prefix: &str, parts: &[(&str, usize)], depth: usize, has_bias: bool| {
            let linear = |&(name, columns): &(&str, usize)| {
                let weight = tensors.get(&format!("{prefix}{name}.weight"), &[columns, depth])?;
                let bias = has_bias.then(|| tensors.get(&format!("{prefix}{name}.bias"), &[columns])).transpose()?;
                Ok(Linear { weight, bias, columns })
            };
            let parts = parts.iter().map(linear).collect::<Result<_, Error>>()?;
            Ok::<_, Error>(MatrixSource { parts, depth, gated: false })
        };
        let layer = |index: usize| {
            let prefix = &format!("{}.{index}.", names.layers);
            let qkv = [(names.query, query_width), (names.key, kv_width), (names.value, kv_width)];
            let gate_up = [(names.gate, spec.mlp_width), (names.up, spec.mlp_width)];
            Ok(Layer {
                attention_norm: norm(prefix, names.attention_norm)?,
                qkv: matrix(prefix, &qkv, width, spec.attention_bias)?,
                attention_out: matrix(prefix, &[(names.attention_out, width)], query_width, spec.attention_bias)?,
                mlp_norm: norm(prefix, names.mlp_norm)?,
                gate_up: MatrixSource { gated: true, ..matrix(prefix, &gate_up, width, spec.mlp_bias)? },
                down: matrix(prefix, &[(names.down, width)], spec.mlp_width, spec.mlp_bias)?,
            })
        };
        let table = |name| matrix("", &[(name, spec.vocab_size)], width, false);
        // A tied pair may have been saved under either name.
        let is_saved = |name| tensors.contains(&format!("{name}.weight"));
        let only_as_output = spec.tied_embeddings && !is_saved(names.embedding) && is_saved(names.output);
        Ok(Self {
            embedding: table(if only_as_output { names.output } else { names.embedding })?,
            layers: (0..spec.num_layers).map(layer).collect::<Result<_, Error>>()?,
            final_norm: norm("", names.final_norm)?,
            output: (!spec.tied_embeddings).then(|| table(names.output)).transpose()?,
        })
    }

    pub fn matrices(&self) -> impl Iterator<Item = &MatrixSource> {
        let layers =
            self.layers.iter().flat_map(|layer| [&layer.qkv, &layer.attention_out, &layer.gate_up, &layer.down]);
        layers.chain([&self.embedding]).chain(&self.output)
    }

    /// Loads in the order of use, so that the end of one matrix prefetches the start of the next.
    pub fn load<D: Device>(&self, device: &mut D) -> Result<Weights<D::Matrix, D::Vector>, Error> {
        let mut layers = Vec::new();
        for layer in &self.layers {
            layers.push(Layer {
                attention_norm: device.load_vector(&layer.attention_norm)?,
                qkv: device.load_matrix(&layer.qkv)?,
                attention_out: device.load_matrix(&layer.attention_out)?,
                mlp_norm: device.load_vector(&layer.mlp_norm)?,
                gate_up: device.load_matrix(&layer.gate_up)?,
                down: device.load_matrix(&layer.down)?,
            });
        }
        Ok(Weights {
            layers,
            final_norm: device.load_vector(&self.final_norm)?,
            output: self.output.as_ref().map(|output| device.load_matrix(output)).transpose()?,
            embedding: device.load_matrix(&self.embedding)?,
        })
    }
}
