use crate::TensorNames;

/// An architecture as data: all that the one forward pass needs to know about a family of models.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub layers: Vec<LayerSpec>,
    pub norm: NormKind,
    pub norm_epsilon: f32,
    pub residual: Residual,
    pub activation: Activation,
    /// Of the layers that see all of the past.
    pub rope: Rope,
    /// What the other layers see.
    pub window: Option<Window>,
    /// The row of a table of learned positions that the first token gets.
    pub first_position: usize,
    /// The rows of a table of token types. A token gets the first, unless its batch says otherwise.
    pub token_types: usize,
    pub embedding_scale: f32,
    /// Attention scores become `cap * tanh(score / cap)`, and logits likewise.
    pub score_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    pub biases: Biases,
    /// The output layer uses the embedding matrix.
    pub tied_embeddings: bool,
    pub mixture: Option<Mixture>,
    /// With this, every token attends to the whole text, and the first one's output is a logit for each label.
    pub classifier: Option<Classifier>,
    pub names: &'static TensorNames,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerSpec {
    pub is_windowed: bool,
    pub has_experts: bool,
    pub score_scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    Rms,
    /// Its weights are stored less one.
    RmsAroundOne,
    /// With a mean taken away and a bias added.
    Layer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    /// `x += attention(norm(x))`, then `x += mlp(norm(x))`.
    Sequential,
    /// `x += attention(norm(x)) + mlp(norm(x))`.
    Parallel,
    /// As `Sequential`, except that each norm replaces `x`.
    Normed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
    Tanh,
}

/// Rotary positions. They turn nothing if there are no frequencies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rope {
    /// The angle per position of each rotated pair of a head's dimensions, scaling included.
    pub frequencies: Vec<f32>,
    /// Turning also multiplies by this.
    pub scale: f32,
    /// Other frequencies, for contexts over this length.
    pub beyond: Option<(usize, Vec<f32>)>,
}

impl Rope {
    pub fn frequencies_for(&self, context: usize) -> &[f32] {
        self.beyond.as_ref().filter(|(length, _)| context > *length).map_or(&self.frequencies, |(_, long)| long)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    /// A token's own position included.
    pub tokens: usize,
    pub rope: Rope,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Biases {
    pub qkv: bool,
    pub attention_out: bool,
    pub mlp: bool,
    pub output: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mixture {
    pub experts: usize,
    /// For each token.
    pub active: usize,
    pub mlp_width: usize,
    /// The weights of a token's experts add up to 1.
    pub renormalises: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Classifier {
    pub labels: Vec<String>,
    /// Of the layer before the last.
    pub activation: Activation,
    pub scoring: Scoring,
    /// How many token types it tells apart.
    pub token_types: usize,
}

/// How a classifier's logits become its scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    Softmax,
    /// Each label has a probability of its own, and they need not add up to 1.
    Sigmoid,
    /// The logits are the scores, as in a regression.
    Logits,
}

impl ModelSpec {
    /// Logits in a row.
    pub fn num_outputs(&self) -> usize {
        self.classifier.as_ref().map_or(self.vocab_size, |classifier| classifier.labels.len())
    }

    /// A RoPE that changes with the length stays in its short form unless a longer context is asked for.
    pub fn default_context(&self) -> usize {
        self.rope.beyond.as_ref().map_or(self.context, |&(length, _)| length.min(self.context))
    }
}
