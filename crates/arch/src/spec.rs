//! All that the one forward pass needs to know about a model.

use tailrace_backend::{Activation, AttentionMask, ConvSpec, Heads, Mixture, OptionalOp};

use crate::rope::Rope;
use crate::weights::{MatrixSpec, WeightId, WeightSpec};

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// The weights are in the order of their use, so that the end of one matrix prefetches the start of the next.
    pub weights: Vec<WeightSpec>,
    /// The cache groups. Layers that keep the same kind of state share one.
    pub caches: Vec<CacheSpec>,
    pub input: Input,
    pub blocks: Vec<Block>,
    pub head: Head,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CacheSpec {
    Paged(PagedCache),
    /// Recurrent state: the last inputs of short convolutions.
    Conv(ConvSpec),
}

#[derive(Clone, Debug, PartialEq)]
pub struct PagedCache {
    pub heads: Heads,
    pub layers: usize,
    pub rope: Rope,
    pub mask: AttentionMask,
    /// Attention scores become `cap * tanh(score / cap)`.
    pub score_cap: Option<f32>,
    /// Tensor parallelism deals its heads out. Otherwise the first shard has them all.
    pub is_sharded: bool,
}

/// Where one layer keeps its state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheLayer {
    /// An index into [`ModelSpec::caches`].
    pub group: usize,
    /// The layer's index among those of its group.
    pub index: usize,
}

/// `x = norm(scale * embedding + token type + position)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub embedding: WeightId,
    pub scale: f32,
    pub token_types: Option<WeightId>,
    /// A table of learned positions.
    pub positions: Option<WeightId>,
    /// The row of that table which the first token gets.
    pub first_position: usize,
    pub norm: Option<Norm>,
}

/// `x = norm_after_add(x + scale * the sum of the branches)`. All branches read the same `x`.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub branches: Vec<Branch>,
    pub scale: f32,
    pub norm_after_add: Option<Norm>,
}

/// `post_norm(op(pre_norm(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    pub pre_norm: Option<Norm>,
    pub op: Op,
    pub post_norm: Option<Norm>,
}

/// An RMSNorm, or with a bias a LayerNorm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub epsilon: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Attention(Attention),
    Mlp(Mlp),
    Moe(Moe),
    ShortConv(ShortConv),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// All queries, then all keys, then all values.
    pub qkv_proj: WeightId,
    pub qk_norm: Option<QkNorm>,
    pub cache: CacheLayer,
    pub score_scale: f32,
    pub o_proj: WeightId,
}

/// The norms of queries and of keys, before RoPE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QkNorm {
    PerHead([Norm; 2]),
    AcrossHeads([Norm; 2]),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mlp {
    /// In a gated MLP, this is the gate's projection too.
    pub up_proj: WeightId,
    pub is_gated: bool,
    pub activation: Activation,
    pub intermediate_size: usize,
    pub down_proj: WeightId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Moe {
    pub router: WeightId,
    pub mixture: Mixture,
    /// All experts have the same size.
    pub experts: Vec<Mlp>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ShortConv {
    /// Its outputs are `B`, `C` and `x`, side by side.
    pub in_proj: WeightId,
    pub kernel: WeightId,
    pub bias: Option<WeightId>,
    pub cache: CacheLayer,
    pub out_proj: WeightId,
}

/// What turns a row of the residual stream into logits: `output(norm(x))`, with the task's own steps.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub norm: Norm,
    pub output: WeightId,
    pub task: Task,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    /// A logit for each token: `cap * tanh(scale * logit / cap)`.
    Lm { scale: f32, cap: Option<f32> },
    /// A logit for each label, from the text's first token by way of one more layer.
    Classify { pooler: WeightId, activation: Activation, classifier: Classifier },
}

/// What a classifier's logits mean.
#[derive(Clone, Debug, PartialEq)]
pub struct Classifier {
    pub labels: Vec<String>,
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

impl Op {
    /// Where it keeps what later tokens need, if it mixes tokens.
    pub fn cache(&self) -> Option<CacheLayer> {
        match self {
            Self::Attention(Attention { cache, .. }) | Self::ShortConv(ShortConv { cache, .. }) => Some(*cache),
            Self::Mlp(_) | Self::Moe(_) => None,
        }
    }

    /// The operation that it needs, of those that a device may lack.
    pub fn optional_op(&self) -> Option<OptionalOp> {
        match self {
            Self::Attention(Attention { qk_norm: Some(QkNorm::AcrossHeads(_)), .. }) => Some(OptionalOp::NormColumns),
            Self::ShortConv(_) => Some(OptionalOp::ShortConv),
            _ => None,
        }
    }
}

impl CacheSpec {
    pub fn as_paged(&self) -> Option<&PagedCache> {
        if let Self::Paged(cache) = self { Some(cache) } else { None }
    }
}

impl ModelSpec {
    pub fn classifier(&self) -> Option<&Classifier> {
        if let Task::Classify { classifier, .. } = &self.head.task { Some(classifier) } else { None }
    }

    /// The logits in a row.
    pub fn num_outputs(&self) -> usize {
        self.classifier().map_or(self.vocab_size, |classifier| classifier.labels.len())
    }

    /// A RoPE that changes with the length stays in its short form unless a longer context is asked for.
    pub fn default_context(&self) -> usize {
        let lengths = self.paged_caches().filter_map(|cache| Some(cache.rope.beyond.as_ref()?.0));
        lengths.fold(self.context, usize::min)
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.blocks.iter().flat_map(|block| &block.branches).map(|branch| &branch.op)
    }

    pub fn matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        self.weights.iter().filter_map(WeightSpec::as_matrix)
    }

    pub fn matrix(&self, id: WeightId) -> &MatrixSpec {
        self.weights[id.0].as_matrix().expect("the builder gave this id to a matrix")
    }

    pub fn paged_caches(&self) -> impl Iterator<Item = &PagedCache> {
        self.caches.iter().filter_map(CacheSpec::as_paged)
    }

    pub fn paged_cache(&self, layer: CacheLayer) -> &PagedCache {
        self.caches[layer.group].as_paged().expect("the builder gave attention a paged group")
    }
}
