//! The parameters of matrix products, norms and pooling.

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

/// How a product's rows fall into groups that each have a matrix of their own. The groups follow each other.
pub enum Grouping<'a, Routing> {
    /// Each of so many groups has a row for each token.
    Even(usize),
    /// Each expert has its picks.
    Experts(&'a Routing),
}

impl<Routing> Clone for Grouping<'_, Routing> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Routing> Copy for Grouping<'_, Routing> {}

/// All activations keep zero, and so leave padding as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    /// GELU as GPT-2 approximated it.
    GeluTanh,
    Relu,
    ReluSquared,
    /// `cap * tanh(x / cap)`.
    Tanh {
        cap: f32,
    },
    /// gpt-oss's gate: `g * sigmoid(alpha * g) * (up + 1)`, with `g` at most `limit` and `up` within `±limit`.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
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

/// How several rows become one, column by column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reduction {
    Mean,
    Max,
}
