//! Activations are quantised by row, never by batch, so a row's result stays its own.

use std::num::Wrapping;
use std::ops::Add;

use super::{BIAS, MAX_LENGTH, ROUNDER, RUNS, hadamard_rotate};
use crate::rows::Line;
use crate::simd::from_fn;

/// Rounding 16 values can add this much to their length.
const ROUNDING_LENGTH: f32 = 2.0;

#[derive(Clone, Copy)]
pub(crate) struct QuantizedLine {
    /// The four signed bytes of each run.
    pub runs: [u32; RUNS],
    pub scale: f32,
    /// A 32-bit sum starts from this value, which takes the weights' bias out again.
    pub start: u32,
    /// A pair of 16-bit sums starts from `paired_start` over all runs, and from `half_starts` over each half of them.
    pub paired_start: u32,
    pub half_starts: [u32; 2],
}

impl QuantizedLine {
    pub const ZERO: Self = Self { runs: [0; RUNS], scale: 0.0, start: 0, paired_start: 0, half_starts: [0; 2] };

    /// Smooths, rotates and quantises a line. A NaN fills the whole rotated line, and so ends up in the scale.
    #[inline(always)]
    pub fn new(line: &Line, factors: &Line) -> Self {
        let rotated = hadamard_rotate(&from_fn(|depth| line[depth] * factors[depth]));
        let byte = |byte: usize, run: usize| rotated[byte * RUNS + run];
        // A pair's sum must fit a byte too, or its product with two unsigned bytes would saturate.
        let mask = |a: f32, b: f32| larger(larger(a.abs(), b.abs()), (a + b).abs());
        let reaches: [f32; RUNS] =
            from_fn(|run| larger(mask(byte(0, run), byte(1, run)), mask(byte(2, run), byte(3, run))));
        let peak = fold_eight(from_fn(|run| larger(reaches[run], reaches[run + 8])), larger);
        let square = |value: f32| value * value;
        let squares = |pair: usize| {
            let squares = from_fn(|run| square(byte(2 * pair, run)) + square(byte(2 * pair + 1, run)));
            let [first, second] = sum_halves(squares);
            larger(first, second)
        };
        let longest = larger(squares(0), squares(1)).sqrt();
        let scale = larger(peak / 127.0, longest / (MAX_LENGTH - ROUNDING_LENGTH));
        // Below this, the squares may have underflowed.
        let inverse = if scale > 1e-18 { 1.0 / scale } else { 0.0 };

        let codes: [i32; 4 * RUNS] =
            from_fn(|depth| (rotated[depth] * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32);
        let code = |byte: usize, run: usize| codes[byte * RUNS + run];
        // Two sums share one integer. Each is far within 16 bits.
        let pairs = from_fn(|run| {
            Wrapping(code(0, run)) + Wrapping(code(1, run)) + ((Wrapping(code(2, run)) + Wrapping(code(3, run))) << 16)
        });
        let apart = |Wrapping(both): Wrapping<i32>| {
            [both as i16, (both.wrapping_add(1 << 15) >> 16) as i16].map(|sum| -BIAS * i32::from(sum))
        };
        let paired = |[low, high]: [i32; 2]| u32::from(low as u16) | (high as u32) << 16;
        let halves = sum_halves(pairs);
        let whole = apart(halves[0] + halves[1]);
        Self {
            runs: from_fn(|run| (0..4).fold(0, |bytes, byte| bytes | (code(byte, run) as u32 & 0xff) << (8 * byte))),
            scale,
            start: (whole[0] + whole[1]) as u32,
            paired_start: paired(whole),
            half_starts: halves.map(|half| paired(apart(half))),
        }
    }
}

/// Returns the larger value in one instruction, unlike `f32::max`. The result is NaN if both are.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn fold_eight<T: Copy>(eight: [T; 8], join: impl Fn(T, T) -> T) -> T {
    let four: [T; 4] = from_fn(|i| join(eight[i], eight[i + 4]));
    join(join(four[0], four[2]), join(four[1], four[3]))
}

#[inline(always)]
fn sum_halves<T: Copy + Add<Output = T>>(runs: [T; RUNS]) -> [T; 2] {
    [fold_eight(from_fn(|run| runs[run]), T::add), fold_eight(from_fn(|run| runs[run + 8]), T::add)]
}
