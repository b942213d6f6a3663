//! The parameters of a device's operations.

use std::ops::Range;

/// What becomes of a matrix product as it is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    Store,
    /// The product is added to what the output holds.
    Add,
    Activate(Activation),
    /// `activation(gate) * up`, of a matrix that was packed from those two.
    Gate(Activation),
}

/// All activations keep zero, and so leave padding as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    /// GELU as GPT-2 approximated it.
    GeluTanh,
    Relu,
    /// `cap * tanh(x / cap)`.
    Tanh {
        cap: f32,
    },
}

/// RMSNorm: `x / sqrt(mean(x²) + epsilon) * weight`. With a bias it is a LayerNorm, which first takes away the mean.
#[derive(Debug)]
pub struct Norm<'a, Vector> {
    pub weight: &'a Vector,
    pub bias: Option<&'a Vector>,
    pub epsilon: f32,
}

impl<Vector> Clone for Norm<'_, Vector> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Vector> Copy for Norm<'_, Vector> {}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    /// The query heads that share each KV head.
    #[inline(always)]
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    /// The size of all queries, keys and values of one token.
    pub fn qkv_size(self) -> usize {
        (self.query + 2 * self.kv) * self.dim
    }
}

/// Which positions a token attends to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttentionMask {
    Causal,
    /// The window counts the token's own position.
    SlidingWindow(usize),
    Bidirectional,
}

impl AttentionMask {
    /// The positions that the token at `position` attends to, in a sequence of `len` tokens so far.
    #[inline(always)]
    pub fn visible(self, position: usize, len: usize) -> Range<usize> {
        match self {
            Self::Causal => 0..position + 1,
            Self::SlidingWindow(window) => (position + 1).saturating_sub(window)..position + 1,
            Self::Bidirectional => 0..len,
        }
    }

    pub fn window(self) -> Option<usize> {
        if let Self::SlidingWindow(window) = self { Some(window) } else { None }
    }
}

/// What the attention layers of one cache group have in common.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec<'a> {
    pub heads: Heads,
    pub layers: usize,
    /// RoPE's angles per position. Dimensions beyond twice as many are not rotated.
    pub frequencies: &'a [f32],
    /// RoPE also multiplies by this.
    pub rotary_scale: f32,
    pub mask: AttentionMask,
    /// Scores become `cap * tanh(score / cap)`.
    pub score_cap: Option<f32>,
}

impl<'a> AttentionSpec<'a> {
    pub fn causal(heads: Heads, layers: usize, frequencies: &'a [f32]) -> Self {
        Self { heads, layers, frequencies, rotary_scale: 1.0, mask: AttentionMask::Causal, score_cap: None }
    }
}

/// How large a paged KV cache is, and the batches that it must take.
#[derive(Clone, Copy, Debug)]
pub struct CacheRoom {
    pub num_blocks: usize,
    pub max_rows: usize,
    /// The most blocks that the tables of one batch can list.
    pub max_table_entries: usize,
}

/// What sets one attention layer apart from the others of its cache group.
#[derive(Debug)]
pub struct AttentionLayer<'a, Vector> {
    /// This layer's index among the layers that share its KV cache.
    pub index: usize,
    pub score_scale: f32,
    /// QK-norm: the norms of each query head and of each key head, before RoPE.
    pub qk_norm: Option<[Norm<'a, Vector>; 2]>,
}

impl<Vector> Clone for AttentionLayer<'_, Vector> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Vector> Copy for AttentionLayer<'_, Vector> {}

impl<Vector> AttentionLayer<'_, Vector> {
    pub fn plain(index: usize, heads: Heads) -> Self {
        Self { index, score_scale: 1.0 / (heads.dim as f32).sqrt(), qk_norm: None }
    }
}

/// How a mixture of experts routes its tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mixture {
    pub experts: usize,
    /// The experts that each token goes to.
    pub active: usize,
    /// The weights of a token's experts are scaled to add up to 1.
    pub renormalises: bool,
}

/// What the short convolutions of one cache group have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConvSpec {
    pub channels: usize,
    /// From 2 to [`ConvSpec::MAX_KERNEL_SIZE`].
    pub kernel_size: usize,
    pub layers: usize,
}

impl ConvSpec {
    pub const MAX_KERNEL_SIZE: usize = 8;

    /// The values of one sequence's state: each layer's inputs at the positions that the next token still sees.
    pub fn state_len(self) -> usize {
        self.layers * (self.kernel_size - 1) * self.channels
    }
}

/// One short convolution's own part.
#[derive(Debug)]
pub struct ConvLayer<'a, Vector> {
    /// This layer's index among the layers that share its states.
    pub index: usize,
    /// `[tap, channel]`, with the tap for the oldest input first.
    pub kernel: &'a Vector,
    pub bias: Option<&'a Vector>,
}
