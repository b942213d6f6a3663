//! What becomes of a product as it is stored.

use crate::rows::{Line, SharedRows, WIDTH};
use crate::simd::{Simd, math};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    Store,
    /// Added to what the output holds.
    Add,
    Activate(Activation),
    /// `activation(gate) * up`, of a matrix packed as [`Fusion::Gated`](crate::Fusion).
    Gate(Activation),
}

/// All of them keep zero, and so leave padding as it is.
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

impl Activation {
    #[inline(always)]
    fn of<S: Simd>(self, s: S, x: S::Floats) -> S::Floats {
        match self {
            Self::Silu => math::silu(s, x),
            Self::Gelu => math::gelu(s, x),
            Self::GeluTanh => math::gelu_tanh(s, x),
            Self::Relu => s.max(s.splat(0.0), x),
            Self::Tanh { cap } => math::soft_cap(s, x, cap),
        }
    }
}

impl Epilogue {
    /// The output columns that one panel gives.
    #[inline(always)]
    pub(crate) fn columns(self) -> usize {
        if let Self::Gate(_) = self { WIDTH / 2 } else { WIDTH }
    }

    /// # Safety
    /// No other task writes this panel's columns of these rows.
    #[inline(always)]
    pub(crate) unsafe fn store<S: Simd>(self, s: S, sums: &[Line], out: &SharedRows, first_row: usize, panel: usize) {
        for (row, sums) in (first_row..).zip(sums) {
            // SAFETY: passed on to the caller.
            let piece = |columns: usize| unsafe { out.piece(row, panel * columns, columns) };
            match self {
                Self::Store => piece(WIDTH).copy_from_slice(&**sums),
                Self::Add => piece(WIDTH).iter_mut().zip(sums.iter()).for_each(|(out, sum)| *out += sum),
                Self::Activate(activation) => {
                    let out = piece(WIDTH);
                    for at in (0..WIDTH).step_by(S::LANES) {
                        s.write(out, at, activation.of(s, s.read(&**sums, at)));
                    }
                }
                Self::Gate(activation) => {
                    let out = piece(WIDTH / 2);
                    for at in (0..WIDTH / 2).step_by(S::LANES) {
                        s.write(out, at, s.mul(activation.of(s, s.read(&**sums, at)), s.read(&**sums, WIDTH / 2 + at)));
                    }
                }
            }
        }
    }
}
