//! Which matrices and vectors make up the decoder, and how a checkpoint's layers are fused into them.

use tailrace_checkpoint::ModelSpec;
use tailrace_kernels::Fusion;

use crate::Error;

/// A decoder's matrices `M` and vectors `V`: first by name, then as found in files, then as a device holds them.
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
pub(crate) struct MatrixSpec {
    /// Each layer's name, less `.weight` or `.bias`, and its columns.
    pub parts: Vec<(String, usize)>,
    pub depth: usize,
    pub has_bias: bool,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Linear,
    /// The parts are a gate and what it gates.
    Gated,
    /// A column for each token.
    Vocabulary,
}

impl MatrixSpec {
    pub fn name(&self) -> String {
        self.parts.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join("+")
    }

    pub fn columns(&self) -> usize {
        match self.role {
            Role::Gated => Fusion::gated_columns(self.parts[0].1),
            Role::Linear | Role::Vocabulary => self.parts.iter().map(|(_, columns)| columns).sum(),
        }
    }
}

pub(crate) struct VectorSpec {
    pub name: String,
    pub len: usize,
}

/// Takes a decoder's weights from one form to the next.
pub(crate) trait Convert<M, V> {
    type Matrix;
    type Vector;

    fn matrix(&mut self, matrix: &M) -> Result<Self::Matrix, Error>;
    fn vector(&mut self, vector: &V) -> Result<Self::Vector, Error>;
}

impl Weights<MatrixSpec, VectorSpec> {
    pub fn of(spec: &ModelSpec) -> Self {
        let (names, width) = (spec.names, spec.width);
        let (query_width, kv_width) = (spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim);
        let norm = |prefix: &str, name: &str| VectorSpec { name: format!("{prefix}{name}.weight"), len: width };
        let matrix = |prefix: &str, parts: &[(&str, usize)], depth: usize, has_bias: bool| {
            let parts = parts.iter().map(|&(name, columns)| (format!("{prefix}{name}"), columns)).collect();
            MatrixSpec { parts, depth, has_bias, role: Role::Linear }
        };
        let layer = |index: usize| {
            let prefix = &format!("{}.{index}.", names.layers);
            let qkv = [(names.query, query_width), (names.key, kv_width), (names.value, kv_width)];
            let gate_up = [(names.gate, spec.mlp_width), (names.up, spec.mlp_width)];
            Layer {
                attention_norm: norm(prefix, names.attention_norm),
                qkv: matrix(prefix, &qkv, width, spec.attention_bias),
                attention_out: matrix(prefix, &[(names.attention_out, width)], query_width, spec.attention_bias),
                mlp_norm: norm(prefix, names.mlp_norm),
                gate_up: MatrixSpec { role: Role::Gated, ..matrix(prefix, &gate_up, width, spec.mlp_bias) },
                down: matrix(prefix, &[(names.down, width)], spec.mlp_width, spec.mlp_bias),
            }
        };
        let table =
            |name| MatrixSpec { role: Role::Vocabulary, ..matrix("", &[(name, spec.vocab_size)], width, false) };
        Self {
            embedding: table(names.embedding),
            layers: (0..spec.num_layers).map(layer).collect(),
            final_norm: norm("", names.final_norm),
            output: (!spec.tied_embeddings).then(|| table(names.output)),
        }
    }
}

impl<M, V> Weights<M, V> {
    pub fn matrices(&self) -> impl Iterator<Item = &M> {
        let layers =
            self.layers.iter().flat_map(|layer| [&layer.qkv, &layer.attention_out, &layer.gate_up, &layer.down]);
        layers.chain([&self.embedding]).chain(&self.output)
    }

    /// Goes in the order of use, so that the end of one matrix prefetches the start of the next.
    pub fn convert<C: Convert<M, V>>(&self, with: &mut C) -> Result<Weights<C::Matrix, C::Vector>, Error> {
        let mut layers = Vec::new();
        for layer in &self.layers {
            layers.push(Layer {
                attention_norm: with.vector(&layer.attention_norm)?,
                qkv: with.matrix(&layer.qkv)?,
                attention_out: with.matrix(&layer.attention_out)?,
                mlp_norm: with.vector(&layer.mlp_norm)?,
                gate_up: with.matrix(&layer.gate_up)?,
                down: with.matrix(&layer.down)?,
            });
        }
        Ok(Weights {
            layers,
            final_norm: with.vector(&self.final_norm)?,
            output: self.output.as_ref().map(|output| with.matrix(output)).transpose()?,
            embedding: with.matrix(&self.embedding)?,
        })
    }
}
