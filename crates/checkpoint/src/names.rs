/// What a family calls its tensors, less the final `.weight` or `.bias`, and how it lays them out.
#[derive(Debug, PartialEq)]
pub struct TensorNames {
    pub embedding: &'static str,
    pub positions: Option<&'static str>,
    pub token_types: Option<&'static str>,
    /// After the last layer. With [`Residual::Normed`](crate::Residual) it is the one before the first,
    /// and each layer has the `attention_norm` of the next.
    pub outer_norm: &'static str,
    /// A classifier's layer before its `output`.
    pub pooler: Option<&'static str>,
    pub output: &'static str,
    /// A layer's tensors are `{layers}.{index}.{name}`, with the names below.
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub qkv: Qkv,
    /// Of each query and each key.
    pub head_norms: Option<[&'static str; 2]>,
    pub attention_out: &'static str,
    pub mlp_norm: &'static str,
    pub mlp: MlpNames,
    /// Of the results of attention and of the MLP, before they are added.
    pub result_norms: Option<[&'static str; 2]>,
    pub router: &'static str,
    /// `{}` stands for an expert's index.
    pub expert: MlpNames,
    /// A layer's matrices are `[inputs, outputs]`.
    pub is_transposed: bool,
    /// A head's rotated pairs are neighbours, and not half of the rotated dimensions apart.
    pub pairs_neighbours: bool,
}

#[derive(Debug, PartialEq)]
pub enum Qkv {
    Apart([&'static str; 3]),
    /// One matrix: all queries, then all keys, then all values.
    Stacked(&'static str),
    /// One matrix: each head's query, key and value.
    ByHead(&'static str),
}

#[derive(Debug, PartialEq)]
pub enum MlpNames {
    Plain {
        up: &'static str,
        down: &'static str,
    },
    Gated {
        gate: &'static str,
        up: &'static str,
        down: &'static str,
    },
    /// The gate's columns come first.
    Stacked {
        gate_up: &'static str,
        down: &'static str,
    },
}

/// The order of `columns` that takes the first `rotated` of each head from neighbouring pairs to pairs half of them apart.
pub fn unzipped(columns: usize, head_dim: usize, rotated: usize) -> Vec<usize> {
    let source = |dim: usize| if dim < rotated { dim % (rotated / 2) * 2 + dim / (rotated / 2) } else { dim };
    (0..columns).map(|column| column - column % head_dim + source(column % head_dim)).collect()
}
