/// An architecture as data: all that the one decoder needs to know about a family of models.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub num_layers: usize,
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub norm_epsilon: f32,
    /// The angle per position of each rotated pair of a head's dimensions, scaling included.
    pub rope_frequencies: Vec<f32>,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    /// The output layer uses the embedding matrix.
    pub tied_embeddings: bool,
    pub names: &'static TensorNames,
}

/// What a family calls its tensors, less the final `.weight` or `.bias`.
#[derive(Debug, PartialEq)]
pub struct TensorNames {
    pub embedding: &'static str,
    pub final_norm: &'static str,
    pub output: &'static str,
    /// A layer's tensors are `{layers}.{index}.{name}`, with the names below.
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub attention_out: &'static str,
    pub mlp_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
}
