//! Activations are quantised by row, never by batch, so a row's result stays its own.

use super::{ROUNDER, turn};
use crate::pool::{Disjoint, Pool};
use crate::rows::{Line, Rows, WIDTH};
use crate::simd::{Isa, Simd, dispatch};

const LINES_PER_TASK: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct QuantizedLine {
    /// Signed.
    pub codes: [u8; WIDTH],
    pub scale: f32,
    /// Of the codes, to take the weights' bias out again.
    pub sum: i32,
}

impl QuantizedLine {
    pub const ZERO: Self = Self { codes: [0; WIDTH], scale: 0.0, sum: 0 };

    /// A NaN fills the whole turned line, and so ends up in the scale.
    #[inline(always)]
    fn new<S: Simd>(s: S, line: &Line) -> Self {
        let turned = turn(line);
        let mut peak = s.splat(0.0);
        for at in (0..WIDTH).step_by(S::LANES) {
            peak = s.max(peak, s.to_floats(s.and(s.to_bits(s.read(&turned, at)), u32::MAX >> 1)));
        }
        let peak = s.max_lane(peak);
        let inverse = if peak > 1e-30 { 127.0 / peak } else { 0.0 };
        let (mut codes, mut sum) = ([0; WIDTH], 0i32);
        for (code, value) in codes.iter_mut().zip(turned) {
            *code = (value * inverse + ROUNDER).to_bits() as u8;
            sum += i32::from(*code as i8);
        }
        Self { codes, scale: peak / 127.0, sum }
    }
}

/// Fills the start of `out`, as `[strip, row]`.
pub(crate) fn quantize_rows(isa: Isa, pool: &mut Pool, x: &Rows, out: &mut [QuantizedLine]) {
    let (lines, out) = (x.lines(), Disjoint::new(out));
    pool.run(lines.len().div_ceil(LINES_PER_TASK), |task| {
        let range = task * LINES_PER_TASK..lines.len().min((task + 1) * LINES_PER_TASK);
        // SAFETY: each task has its own lines.
        let out = unsafe { out.slice(range.clone()) };
        dispatch!(isa, |s| {
            for (out, line) in out.iter_mut().zip(&lines[range]) {
                *out = QuantizedLine::new(s, line);
            }
        })
    });
}
