//! Which of a checkpoint's tensors go into each matrix and vector.
//!
//! Compiled models hold the outcome: the names, the order of columns, and what is added or left out. A change to any of
//! those needs a new format version.

use std::ops::Range;
use std::sync::Arc;

use tailrace_checkpoint::{Dtype, MlpNames, ModelSpec, NormKind, Qkv, Residual, unzipped};
use tailrace_kernels::{Format, Fusion, Shape};

use crate::Precision;
use crate::weights::{Ends, Layer, Norm, Pair, Weights};

/// Linear layers that read the same input, and so are multiplied as one matrix.
#[derive(Clone)]
pub(crate) struct MatrixSpec {
    pub parts: Vec<PartSpec>,
    pub depth: usize,
    pub has_bias: bool,
    pub is_transposed: bool,
    pub role: Role,
    /// Columns whose bias is left out.
    pub unbiased: Vec<Range<usize>>,
}

#[derive(Clone)]
pub(crate) struct PartSpec {
    /// Less `.weight` or `.bias`.
    pub name: String,
    pub stored_columns: usize,
    /// Which of those it takes, unless that is all of them in order.
    pub picked: Option<Arc<[usize]>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Linear,
    /// The parts are a gate and what it gates.
    Gated,
    /// A column for each token.
    Vocabulary,
    /// Too small to be worth rounding.
    Small,
}

pub(crate) struct VectorSpec {
    pub name: String,
    pub len: usize,
    /// To the stored values.
    pub addend: f32,
}

impl PartSpec {
    fn whole(name: String, columns: usize) -> Self {
        Self { name, stored_columns: columns, picked: None }
    }

    fn pick(self, columns: impl IntoIterator<Item = usize>) -> Self {
        Self { picked: Some(columns.into_iter().collect()), ..self }
    }

    pub fn columns(&self) -> usize {
        self.picked.as_ref().map_or(self.stored_columns, |picked| picked.len())
    }
}

impl MatrixSpec {
    pub fn name(&self) -> String {
        let mut names = Vec::from_iter(self.parts.iter().map(|part| part.name.as_str()));
        names.dedup();
        names.join("+")
    }

    pub fn shape(&self, format: Format) -> Shape {
        Shape { format, columns: self.columns(), depth: self.depth, has_bias: self.has_bias }
    }

    /// Without a look at the checkpoint, which is taken to be in bf16.
    pub fn assumed_shape(&self, precision: Precision) -> Shape {
        self.shape(precision.format(Dtype::Bf16, self.role))
    }

    pub fn columns(&self) -> usize {
        match self.role {
            Role::Gated => Fusion::gated_columns(self.parts[0].columns()),
            _ => self.parts.iter().map(PartSpec::columns).sum(),
        }
    }
}

/// Names the tensors under one prefix.
struct Namer<'a> {
    spec: &'a ModelSpec,
    prefix: String,
}

impl Namer<'_> {
    fn part(&self, name: &str, columns: usize) -> PartSpec {
        PartSpec::whole(format!("{}{name}", self.prefix), columns)
    }

    fn matrix(&self, parts: Vec<PartSpec>, depth: usize, has_bias: bool, role: Role) -> MatrixSpec {
        let is_transposed = self.spec.names.is_transposed && !self.prefix.is_empty();
        MatrixSpec { parts, depth, has_bias, is_transposed, role, unbiased: Vec::new() }
    }

    /// One that reads the residual stream, or is a table of such rows.
    fn single(&self, name: &str, columns: usize, has_bias: bool, role: Role) -> MatrixSpec {
        self.matrix(vec![self.part(name, columns)], self.spec.width, has_bias, role)
    }

    fn norm(&self, name: &str, len: usize) -> Norm<VectorSpec> {
        let vector = |end, addend| VectorSpec { name: format!("{}{name}.{end}", self.prefix), len, addend };
        Norm {
            weight: vector("weight", if self.spec.norm == NormKind::RmsAroundOne { 1.0 } else { 0.0 }),
            bias: (self.spec.norm == NormKind::Layer).then(|| vector("bias", 0.0)),
        }
    }

    /// All query heads, then all keys, then all values.
    fn qkv(&self) -> Vec<PartSpec> {
        let ModelSpec { num_heads, num_kv_heads, head_dim, names, .. } = *self.spec;
        let (queries, keys) = (num_heads * head_dim, num_kv_heads * head_dim);
        match names.qkv {
            Qkv::Apart([query, key, value]) => {
                let turned = |part: PartSpec| match (names.pairs_neighbours, part.columns()) {
                    (true, columns) => part.pick(unzipped(columns, head_dim, 2 * self.spec.rope.frequencies.len())),
                    (false, _) => part,
                };
                vec![turned(self.part(query, queries)), turned(self.part(key, keys)), self.part(value, keys)]
            }
            Qkv::Stacked(name) => vec![self.part(name, queries + 2 * keys)],
            Qkv::ByHead(name) => {
                let of = |kind| (0..queries).map(move |at| (at / head_dim * 3 + kind) * head_dim + at % head_dim);
                vec![self.part(name, 3 * queries).pick((0..3).flat_map(of))]
            }
        }
    }

    /// A bias here adds the same to all of a query's scores, which changes nothing. But it can be so large that
    /// keys with it would lose what tells them apart, when they are stored as f16.
    fn unturned_keys(&self) -> Vec<Range<usize>> {
        let ModelSpec { num_heads, num_kv_heads, head_dim, names, score_cap, ref rope, .. } = *self.spec;
        let is_idle = names.head_norms.is_none() && score_cap.is_none();
        let heads = (num_heads..num_heads + num_kv_heads).filter(|_| is_idle);
        heads.map(|head| head * head_dim + 2 * rope.frequencies.len()..(head + 1) * head_dim).collect()
    }

    fn mlp(&self, names: &MlpNames, width: usize, expert: usize) -> Pair<MatrixSpec> {
        let part = |name: &str, columns| self.part(&name.replace("{}", &expert.to_string()), columns);
        let (parts, role, down) = match *names {
            MlpNames::Plain { up, down } => (vec![part(up, width)], Role::Linear, down),
            MlpNames::Gated { gate, up, down } => (vec![part(gate, width), part(up, width)], Role::Gated, down),
            MlpNames::Stacked { gate_up, down } => {
                ([0, width].map(|first| part(gate_up, 2 * width).pick(first..first + width)).into(), Role::Gated, down)
            }
        };
        Pair {
            up: self.matrix(parts, self.spec.width, self.spec.biases.mlp, role),
            down: self.matrix(vec![part(down, self.spec.width)], width, self.spec.biases.mlp, Role::Linear),
        }
    }

    fn layer(&self, has_experts: bool) -> Layer<MatrixSpec, VectorSpec> {
        let ModelSpec { width, head_dim, biases, names, .. } = *self.spec;
        let (mixture, attention_out) =
            (self.spec.mixture.filter(|_| has_experts), self.part(names.attention_out, width));
        Layer {
            attention_norm: self.norm(names.attention_norm, width),
            attention: Some(Pair {
                up: MatrixSpec {
                    unbiased: self.unturned_keys(),
                    ..self.matrix(self.qkv(), width, biases.qkv, Role::Linear)
                },
                down: self.matrix(
                    vec![attention_out],
                    self.spec.num_heads * head_dim,
                    biases.attention_out,
                    Role::Linear,
                ),
            }),
            head_norms: names.head_norms.map(|names| names.map(|name| self.norm(name, head_dim))),
            mlp_norm: self.norm(names.mlp_norm, width),
            router: mixture.map(|mixture| self.single(names.router, mixture.experts, false, Role::Small)),
            mlps: match mixture {
                Some(mixture) => {
                    (0..mixture.experts).map(|index| Some(self.mlp(&names.expert, mixture.mlp_width, index))).collect()
                }
                None => vec![Some(self.mlp(&names.mlp, self.spec.mlp_width, 0))],
            },
            result_norms: names.result_norms.map(|names| names.map(|name| self.norm(name, width))),
        }
    }
}

impl Weights<MatrixSpec, VectorSpec> {
    pub fn of(spec: &ModelSpec) -> Self {
        let (names, outer) = (spec.names, Namer { spec, prefix: String::new() });
        let within = |index| Namer { spec, prefix: format!("{}.{index}.", names.layers) };
        let mut layers =
            Vec::from_iter(spec.layers.iter().enumerate().map(|(index, layer)| within(index).layer(layer.has_experts)));
        let mut final_norm = outer.norm(names.outer_norm, spec.width);
        if spec.residual == Residual::Normed {
            layers.iter_mut().for_each(|layer| std::mem::swap(&mut layer.attention_norm, &mut final_norm));
        }
        let role = if spec.classifier.is_some() { Role::Small } else { Role::Vocabulary };
        let ends = Ends {
            embedding: outer.single(names.embedding, spec.vocab_size, false, Role::Vocabulary),
            positions: names
                .positions
                .map(|name| outer.single(name, spec.first_position + spec.context, false, Role::Small)),
            token_types: names.token_types.map(|name| outer.single(name, spec.token_types, false, Role::Small)),
            final_norm,
            pooler: names.pooler.map(|name| outer.single(name, spec.width, true, Role::Small)),
            output: (!spec.tied_embeddings)
                .then(|| outer.single(names.output, spec.num_outputs(), spec.biases.output, role)),
        };
        Self { layers, ends }
    }
}
