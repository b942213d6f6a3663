//! The ops that a block's branches are made of. Each names its weights, and where it keeps its state.

use tailrace_backend::{Activation, GateFunction, Mixture, ScanSpec};

use crate::weights::WeightId;

/// An RMSNorm, or with a bias a LayerNorm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub epsilon: f32,
}

/// Where one layer keeps its state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheLayer {
    /// An index into [`ModelSpec::caches`](crate::ModelSpec).
    pub group: usize,
    /// The layer's index among those of its group.
    pub index: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Attention(Attention),
    LatentAttention(LatentAttention),
    Mlp(Mlp),
    Moe(Moe),
    ShortConv(ShortConv),
    GatedDeltaNet(GatedDeltaNet),
    Mamba2(Mamba2),
    PerLayerInput(PerLayerInput),
    NgramEmbedding(NgramEmbedding),
    ClippedAttention(ClippedAttention),
    ClippedMlp(ClippedMlp),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// All queries, then all keys, then all values. A layer that reuses KV has only the queries.
    pub qkv_proj: WeightId,
    pub qk_norm: Option<QkNorm>,
    /// The epsilon of a weightless RMSNorm of each head of values.
    pub value_norm: Option<f32>,
    pub cache: CacheLayer,
    /// The layer caches nothing, and reads the keys and values of the earlier layer that owns `cache`.
    pub reuses_kv: bool,
    pub score_scale: f32,
    /// A logit for each head, which joins its softmax and has no value.
    pub sinks: Option<WeightId>,
    /// See [`AttentionLayer::position_bias`](tailrace_backend::AttentionLayer).
    pub position_bias: Option<WeightId>,
    pub indexer: Option<Indexer>,
    pub output_gate: Option<OutputGate>,
    pub o_proj: WeightId,
}

/// The norms of queries and of keys, before RoPE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QkNorm {
    PerHead([Norm; 2]),
    AcrossHeads([Norm; 2]),
}

/// Multiplies what attention gives by `sigmoid(proj(x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutputGate {
    pub proj: WeightId,
    /// The features that share a gate: one, or a whole head.
    pub group: usize,
}

/// What chooses the positions that sparse attention reads. Its sizes are in the cache group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Indexer {
    /// All queries, then the one key.
    pub qk_proj: WeightId,
    pub q_norm: Norm,
    pub k_norm: Norm,
}

/// Its cache group has one KV head: the rotated key, and then the latent vector.
#[derive(Clone, Debug, PartialEq)]
pub struct LatentAttention {
    /// With low-rank queries, this projection and its norm come before `q_proj`.
    pub q_down: Option<(WeightId, Norm)>,
    /// The part of every head's query that is not rotated, and then every head's rotated part.
    pub q_proj: WeightId,
    /// The key that is rotated, and then the latent vector.
    pub kv_down: WeightId,
    pub latent_norm: Norm,
    /// For each head, the transpose of the matrix that expands a latent vector to a key.
    pub key_up: Vec<WeightId>,
    /// For each head, the matrix that expands a latent vector to a value.
    pub value_up: Vec<WeightId>,
    pub cache: CacheLayer,
    pub score_scale: f32,
    pub o_proj: WeightId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mlp {
    /// In a gated MLP, this is the gate's projection too.
    pub up_proj: WeightId,
    pub is_gated: bool,
    pub activation: Activation,
    pub intermediate_size: usize,
    pub down_proj: WeightId,
    /// The result is multiplied by the sigmoid of this projection's one output. `down_proj` then has no bias.
    pub output_gate: Option<WeightId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Moe {
    /// The norms of what the router reads, and of what the experts read, if those differ.
    pub norms: Option<[Norm; 2]>,
    pub router: WeightId,
    pub mixture: Mixture,
    /// See [`RouterLayer`](tailrace_backend::RouterLayer).
    pub choice_bias: Option<WeightId>,
    pub expert_scales: Option<WeightId>,
    /// The projections into and out of a narrower space, if the experts work in one.
    pub latent: Option<[WeightId; 2]>,
    /// All experts have the same size.
    pub experts: Vec<Mlp>,
}

/// A causal depthwise convolution, and its layer's place in a recurrent cache group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conv {
    pub kernel: WeightId,
    pub bias: Option<WeightId>,
    pub cache: CacheLayer,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ShortConv {
    /// Its outputs are `B`, `C` and `x`, side by side.
    pub in_proj: WeightId,
    pub conv: Conv,
    pub out_proj: WeightId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GatedDeltaNet {
    pub sizes: ScanSpec,
    /// All queries, keys and values, and then `z`.
    pub qkvz_proj: WeightId,
    pub ba_proj: WeightId,
    pub conv: Conv,
    pub a_log: WeightId,
    pub dt_bias: WeightId,
    /// The norm of each head's output, which `gate(z)` then multiplies.
    pub norm: Norm,
    pub gate: GateFunction,
    pub out_proj: WeightId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mamba2 {
    pub sizes: ScanSpec,
    /// Its outputs are `x`, `B`, `C`, `z` and `dt`, side by side.
    pub in_proj: WeightId,
    pub conv: Conv,
    pub a_log: WeightId,
    pub dt_bias: WeightId,
    pub dt_limits: [f32; 2],
    pub skip: WeightId,
    /// The norm of each group of heads that share `B` and `C`.
    pub norm: Norm,
    pub out_proj: WeightId,
}

/// Reads one layer's part of the [`PerLayerEmbedding`](crate::PerLayerEmbedding).
#[derive(Clone, Debug, PartialEq)]
pub struct PerLayerInput {
    pub gate_proj: WeightId,
    pub activation: Activation,
    /// Where the layer's part starts.
    pub first: usize,
    pub out_proj: WeightId,
}

/// A linear layer that keeps what it reads and what it gives within learned bounds, if it has any.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClippedLinear {
    pub proj: WeightId,
    /// The lowest and the highest input, and then the same of the outputs. Each is a vector of one value.
    pub bounds: Option<[[WeightId; 2]; 2]>,
}

/// The attention of Gemma 4's vision tower, whose scores are not scaled.
#[derive(Clone, Debug, PartialEq)]
pub struct ClippedAttention {
    pub qkv_proj: [ClippedLinear; 3],
    pub qk_norm: [Norm; 2],
    pub cache: CacheLayer,
    pub o_proj: ClippedLinear,
}

/// The MLP of Gemma 4's vision tower, whose gate is GELU's approximation by tanh.
#[derive(Clone, Debug, PartialEq)]
pub struct ClippedMlp {
    pub gate_proj: ClippedLinear,
    pub up_proj: ClippedLinear,
    pub down_proj: ClippedLinear,
}

/// It reads the residual streams and adds to them itself.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramEmbedding {
    pub hash: NgramHash,
    /// The pieces of the table, which follow each other. All but the last have the same number of rows.
    pub table: Vec<WeightId>,
    pub key_proj: WeightId,
    pub value_proj: WeightId,
    pub key_norm: Norm,
    pub query_norm: Norm,
    pub conv_norm: Norm,
    pub conv: Conv,
}

/// How the latest tokens choose rows of an n-gram table.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramHash {
    /// There is one for each token of the longest n-gram, newest first.
    pub multipliers: Vec<u64>,
    /// The tensor in which a checkpoint may have them too.
    pub multipliers_name: String,
    /// Each head's number of rows. The heads of the bigrams come first, and each n-gram has as many.
    pub head_sizes: Vec<u64>,
    /// An n-gram does not reach back past this token, which also stands for all before it.
    pub end_token: u32,
}

impl NgramHash {
    pub const MAX_NGRAM: usize = 8;
}

impl Op {
    /// Where it keeps what later tokens need, if anything.
    pub fn cache(&self) -> Option<CacheLayer> {
        match self {
            Self::Attention(op) => (!op.reuses_kv).then_some(op.cache),
            Self::LatentAttention(op) => Some(op.cache),
            Self::ClippedAttention(op) => Some(op.cache),
            Self::ShortConv(ShortConv { conv, .. })
            | Self::GatedDeltaNet(GatedDeltaNet { conv, .. })
            | Self::Mamba2(Mamba2 { conv, .. })
            | Self::NgramEmbedding(NgramEmbedding { conv, .. }) => Some(conv.cache),
            Self::Mlp(_) | Self::Moe(_) | Self::PerLayerInput(_) | Self::ClippedMlp(_) => None,
        }
    }

    /// The cache layer that it writes or reads, if any.
    pub(crate) fn cache_mut(&mut self) -> Option<&mut CacheLayer> {
        match self {
            Self::Attention(Attention { cache, .. })
            | Self::LatentAttention(LatentAttention { cache, .. })
            | Self::ClippedAttention(ClippedAttention { cache, .. }) => Some(cache),
            Self::ShortConv(ShortConv { conv, .. })
            | Self::GatedDeltaNet(GatedDeltaNet { conv, .. })
            | Self::Mamba2(Mamba2 { conv, .. })
            | Self::NgramEmbedding(NgramEmbedding { conv, .. }) => Some(&mut conv.cache),
            Self::Mlp(_) | Self::Moe(_) | Self::PerLayerInput(_) | Self::ClippedMlp(_) => None,
        }
    }
}
