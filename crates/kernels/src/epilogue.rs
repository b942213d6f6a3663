//! What becomes of a product as it is stored.

use tailrace_backend::{Activation, Epilogue};

use crate::rows::{Line, SharedRows, WIDTH};
use crate::simd::{Simd, math};

#[inline(always)]
fn activate<S: Simd>(activation: Activation, s: S, x: S::Floats) -> S::Floats {
    match activation {
        Activation::Silu => math::silu(s, x),
        Activation::Gelu => math::gelu(s, x),
        Activation::GeluTanh => math::gelu_tanh(s, x),
        Activation::Relu => s.max(s.splat(0.0), x),
        Activation::ReluSquared => s.mul(s.max(s.splat(0.0), x), s.max(s.splat(0.0), x)),
        Activation::Tanh { cap } => math::soft_cap(s, x, cap),
        Activation::ClampedSwiglu { alpha, limit } => {
            let x = s.min(s.splat(limit), x);
            s.mul(x, math::sigmoid(s, s.mul(x, s.splat(alpha))))
        }
    }
}

#[inline(always)]
fn gated<S: Simd>(activation: Activation, s: S, gate: S::Floats, up: S::Floats) -> S::Floats {
    let up = match activation {
        Activation::ClampedSwiglu { limit, .. } => {
            s.add(s.max(s.splat(-limit), s.min(s.splat(limit), up)), s.splat(1.0))
        }
        _ => up,
    };
    s.mul(activate(activation, s, gate), up)
}

/// The output columns that one panel gives.
#[inline(always)]
pub(crate) fn panel_columns(epilogue: Epilogue) -> usize {
    if let Epilogue::Gate(_) = epilogue { WIDTH / 2 } else { WIDTH }
}

/// # Safety
/// No other task writes this panel's columns of these rows.
#[inline(always)]
pub(crate) unsafe fn store<S: Simd>(
    epilogue: Epilogue,
    s: S,
    sums: &[Line],
    out: &SharedRows,
    first_row: usize,
    panel: usize,
) {
    for (row, sums) in (first_row..).zip(sums) {
        // SAFETY: passed on to the caller.
        let piece = |columns: usize| unsafe { out.piece(row, panel * columns, columns) };
        match epilogue {
            Epilogue::Store => piece(WIDTH).copy_from_slice(&**sums),
            Epilogue::Add => piece(WIDTH).iter_mut().zip(sums.iter()).for_each(|(out, sum)| *out += sum),
            Epilogue::Activate(activation) => {
                let out = piece(WIDTH);
                for at in (0..WIDTH).step_by(S::LANES) {
                    s.write(out, at, activate(activation, s, s.read(&**sums, at)));
                }
            }
            Epilogue::Gate(activation) => {
                let out = piece(WIDTH / 2);
                for at in (0..WIDTH / 2).step_by(S::LANES) {
                    s.write(out, at, gated(activation, s, s.read(&**sums, at), s.read(&**sums, WIDTH / 2 + at)));
                }
            }
        }
    }
}
