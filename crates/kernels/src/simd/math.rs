//! Elementary functions on vectors.

use std::f32::consts::{LN_2, LOG2_E};

use super::Simd;

/// Taylor's series for 2^x, which on [-1/2, 1/2] is good to about one f32 rounding.
const EXP2_SERIES: [f32; 7] = {
    let mut terms = [1.0; 7];
    let mut power = 1;
    while power < terms.len() {
        terms[power] = terms[power - 1] * LN_2 / power as f32;
        power += 1;
    }
    terms
};

/// 2^x for x up to 127; NaN stays NaN. Below -64 the result is 0, which keeps subnormal numbers,
/// and the slow path that processors take on them, out of what follows.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    // Adding this rounds x to an integer, and leaves that integer's biased exponent in the low bits.
    let rounder = s.splat((3 << 22) as f32 + 127.0);
    let rounded = s.add(x, rounder);
    let fraction = s.sub(x, s.sub(rounded, rounder));
    let mut series = s.splat(EXP2_SERIES[6]);
    for power in (0..6).rev() {
        series = s.mul_add(series, fraction, s.splat(EXP2_SERIES[power]));
    }
    let scale = s.zero_if_less(x, s.splat(-64.0), s.to_floats(s.shift_left(s.to_bits(rounded), 23)));
    s.zero_if_less(x, s.splat(-64.0), s.mul(series, scale))
}

/// x / (1 + e^-x).
#[inline(always)]
pub(crate) fn silu<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let exponent = s.min(s.splat(64.0), s.mul(x, s.splat(-LOG2_E)));
    s.div(x, s.add(s.splat(1.0), exp2(s, exponent)))
}
