//! All that the one forward pass needs to know about a model.

use tailrace_backend::{AttentionMask, Heads, IndexerSpec, RecurrentSpec};

use crate::op::{CacheLayer, Norm, Op};
use crate::pooler::{Pooler, Pooling};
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
    pub streams: Option<Streams>,
    pub blocks: Vec<Block>,
    pub head: Head,
    /// The MTP head that its family may ship. Only a checkpoint's tensors tell whether it is there.
    pub mtp: Option<Box<MtpHead>>,
}

/// A multi-token prediction head (DeepSeek-AI, 2024): a model of one layer, with the embedding and the output layer of
/// the model that it drafts for. Its input at a position is
///
/// ```text
/// x = proj(embedding_norm(embedding[token]), hidden_norm(the model's normed last hidden state, one position back))
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct MtpHead {
    pub spec: ModelSpec,
    pub embedding_norm: Norm,
    pub hidden_norm: Norm,
    pub proj: WeightId,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CacheSpec {
    Paged(PagedCache),
    Recurrent(RecurrentCache),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrentCache {
    pub spec: RecurrentSpec,
    /// Each layer also remembers this many of the latest tokens.
    pub token_history: usize,
    /// Every shard runs its layers. Otherwise the first does.
    pub is_replicated: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PagedCache {
    pub heads: Heads,
    pub layers: usize,
    pub rope: Rope,
    pub mask: AttentionMask,
    /// A picture's tokens also attend to its later ones.
    pub images_see_ahead: bool,
    /// Attention scores become `cap * tanh(score / cap)`.
    pub score_cap: Option<f32>,
    pub indexer: Option<IndexerSpec>,
    /// Tensor parallelism deals its heads out. Otherwise the first shard has them all.
    pub is_sharded: bool,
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
    pub per_layer: Option<PerLayerEmbedding>,
}

/// A token's input to each layer, side by side: `table_scale * table[token] + norm(projection(x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PerLayerEmbedding {
    pub table: WeightId,
    pub table_scale: f32,
    /// A picture's rows look up this token.
    pub image_token: usize,
    pub projection: WeightId,
    /// It norms each layer's part by itself.
    pub norm: Norm,
}

/// Several residual streams in place of one, as in hyper-connections (Zhu et al., 2024). Each starts as the input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Streams {
    pub count: usize,
    /// It makes what the head reads.
    pub output: StreamMixer,
}

/// Makes one row of the streams: the mean of `sigmoid(up(silu(down(n)))) * n`, where `n` is each stream normed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StreamMixer {
    pub norm: Norm,
    pub down_proj: WeightId,
    pub up_proj: WeightId,
    /// A block's result is added to each stream with the weight `2 * sigmoid(inject(n))`.
    pub inject_proj: Option<WeightId>,
}

/// `x = output_scale * norm_after_add(x + scale * post_norm(the sum of the branches))`. All branches read the same `x`.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    /// With several residual streams, this gives the branches their `x`, and takes their sum.
    pub mixer: Option<StreamMixer>,
    pub branches: Vec<Branch>,
    pub post_norm: Option<Norm>,
    pub scale: f32,
    pub norm_after_add: Option<Norm>,
    /// A vector of one value.
    pub output_scale: Option<WeightId>,
    /// A picture's rows then gain this plane of their [`Encoding`](tailrace_backend::Encoding).
    pub image_plane: Option<usize>,
}

/// `post_norm(op(pre_norm(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    pub pre_norm: Option<Norm>,
    pub op: Op,
    pub post_norm: Option<Norm>,
}

/// What becomes of the residual stream after the last block: `task(norm(x))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub norm: Option<Norm>,
    pub task: Task,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    /// A logit for each token: `cap * tanh(scale * output(x) / cap)`.
    Lm {
        output: WeightId,
        scale: f32,
        cap: Option<f32>,
    },
    Pool(Pooler),
    /// A vision tower's rows go to the projectors of its [`Vision`](crate::Vision).
    Project,
}

impl Input {
    /// An embedding, and nothing else.
    pub(crate) fn plain(embedding: WeightId) -> Self {
        Self {
            embedding,
            scale: 1.0,
            token_types: None,
            positions: None,
            first_position: 0,
            norm: None,
            per_layer: None,
        }
    }
}

impl CacheSpec {
    pub fn as_paged(&self) -> Option<&PagedCache> {
        if let Self::Paged(cache) = self { Some(cache) } else { None }
    }

    pub fn as_recurrent(&self) -> Option<&RecurrentCache> {
        if let Self::Recurrent(cache) = self { Some(cache) } else { None }
    }
}

impl ModelSpec {
    pub fn pooler(&self) -> Option<&Pooler> {
        if let Task::Pool(pooler) = &self.head.task { Some(pooler) } else { None }
    }

    /// The output layer of a language model.
    pub fn lm_head(&self) -> WeightId {
        let Task::Lm { output, .. } = self.head.task else { unreachable!("only a language model is asked for this") };
        output
    }

    /// The values that the head gives for a row.
    pub fn num_outputs(&self) -> usize {
        match &self.head.task {
            Task::Lm { .. } => self.vocab_size,
            Task::Pool(pooler) => {
                pooler.layers.last().map_or(self.hidden_size, |layer| self.matrix(layer.proj).out_features())
            }
            Task::Project => self.hidden_size,
        }
    }

    /// Whether a text must be run in one step, because its tokens see ahead or its head reads them all.
    pub fn runs_whole_texts(&self) -> bool {
        self.paged_caches().any(|cache| !cache.mask.is_causal())
            || self.pooler().is_some_and(|pooler| pooler.pooling != Pooling::Last)
    }

    /// A RoPE that changes with the length stays in its short form unless a longer context is asked for, and an embedder
    /// reads no more than it was trained on.
    pub fn default_context(&self) -> usize {
        let lengths = self.paged_caches().filter_map(|cache| Some(cache.rope.beyond.as_ref()?.0));
        lengths.chain(self.pooler().and_then(|pooler| pooler.max_tokens)).fold(self.context, usize::min)
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.blocks.iter().flat_map(|block| &block.branches).map(|branch| &branch.op)
    }

    /// The length of a vector.
    pub fn vector_len(&self, id: WeightId) -> usize {
        let WeightSpec::Vector(vector) = &self.weights[id.0] else {
            unreachable!("the builder gave this id to a vector")
        };
        vector.len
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

    /// The same model, with one layer in each cache group, which all the group's layers use in turn. It can read only
    /// whole sequences, each in one step. A layer that reuses KV reads its group's latest, and so still finds it.
    pub fn with_shared_cache_layers(&self) -> Self {
        let mut spec = self.clone();
        for cache in &mut spec.caches {
            match cache {
                CacheSpec::Paged(cache) => cache.layers = 1,
                CacheSpec::Recurrent(cache) => cache.spec.layers = 1,
            }
        }
        let branches = spec.blocks.iter_mut().flat_map(|block| &mut block.branches);
        branches.filter_map(|branch| branch.op.cache_mut()).for_each(|layer| layer.index = 0);
        spec
    }

    pub(crate) fn paged_caches_mut(&mut self) -> impl Iterator<Item = &mut PagedCache> {
        self.caches.iter_mut().filter_map(|cache| if let CacheSpec::Paged(cache) = cache { Some(cache) } else { None })
    }

    /// Adds a matrix to a spec that has been built.
    pub(crate) fn push_matrix(&mut self, matrix: MatrixSpec) -> WeightId {
        self.weights.push(WeightSpec::Matrix(matrix));
        WeightId(self.weights.len() - 1)
    }

    pub fn paged_cache(&self, layer: CacheLayer) -> &PagedCache {
        self.caches[layer.group].as_paged().expect("the builder gave attention a paged group")
    }
}
