//! The parameters of the ops that keep a recurrent state: a causal convolution, and the scan that may follow it.

/// What the layers of one recurrent cache group have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrentSpec {
    pub conv: ConvSpec,
    pub scan: Option<ScanSpec>,
    pub layers: usize,
}

/// A causal depthwise convolution. Its state is the inputs that the next token still sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConvSpec {
    pub channels: usize,
    pub kernel_size: usize,
    /// The positions from one tap to the next.
    pub dilation: usize,
}

impl ConvSpec {
    /// The limit of [`ConvSpec::reach`].
    pub const MAX_REACH: usize = 15;

    /// How many positions back the oldest tap lies.
    pub fn reach(self) -> usize {
        (self.kernel_size - 1) * self.dilation
    }
}

/// One convolution's own part.
#[derive(Debug)]
pub struct ConvLayer<'a, Vector> {
    /// This layer's index among the layers that share its states.
    pub index: usize,
    /// `[tap, channel]`, with the tap for the oldest input first.
    pub kernel: &'a Vector,
    pub bias: Option<&'a Vector>,
    pub kind: ConvKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConvKind {
    /// `C * conv(B * x)`, of rows that hold `B`, `C` and `x` side by side.
    Gated,
    /// `silu(conv(x))`, of rows that begin with `x`.
    Silu,
}

/// A linear recurrence, whose state is a matrix `S` of `key_dim` by `value_dim` for each value head:
///
/// ```text
/// S = decay * S + k uᵀ
/// y = Sᵀ q
/// ```
///
/// Neighbouring value heads share a head of keys and queries. A [`ScanRule`] says what `decay` and `u` are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScanSpec {
    pub key_heads: usize,
    /// At most [`ScanSpec::MAX_KEY_DIM`].
    pub key_dim: usize,
    pub value_heads: usize,
    pub value_dim: usize,
}

impl ScanSpec {
    pub const MAX_KEY_DIM: usize = 512;

    /// The size of one token's keys, and of its queries.
    pub fn keys_size(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn values_size(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The size of one token's queries, keys and values.
    pub fn qkv_size(self) -> usize {
        2 * self.keys_size() + self.values_size()
    }
}

/// One scan's own part. Each vector has a value for each value head, as do the last columns `a` of the scan's gates:
///
/// ```text
/// dt    = softplus(a + dt_bias)
/// decay = exp(-exp(a_log) * dt)
/// ```
#[derive(Debug)]
pub struct ScanLayer<'a, Vector> {
    /// This layer's index among the layers that share its states.
    pub index: usize,
    pub a_log: &'a Vector,
    pub dt_bias: &'a Vector,
    pub rule: ScanRule<'a, Vector>,
}

#[derive(Debug)]
pub enum ScanRule<'a, Vector> {
    /// `u = sigmoid(b) * (v - decay * Sᵀ k)`. A row holds `q`, `k` and `v`, and its gates begin with `b`.
    GatedDelta,
    /// `u = dt * v`, and `y` gains `skip * v`. A row holds `v`, `k` and `q`, which Mamba calls `x`, `B` and `C`.
    Mamba2 { skip: &'a Vector, dt_limits: [f32; 2] },
}
