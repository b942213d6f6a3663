//! bf16 weights, two depths to a lane. They are widened to f32, or multiplied as they are by
//! activations that were rounded to match.

use crate::rows::{Line, WIDTH};
use crate::simd::{Simd, from_fn};
use crate::tile::{SLAB_STEPS, STEP, Slab};

pub(crate) trait PairSlab: Copy {
    const DECODING_REGISTERS: usize;

    /// The depths `step * STEP + 2 * pair` and the next, in the low and high half of each lane.
    ///
    /// # Safety
    /// `step < SLAB_STEPS`, `pair < STEP / 2`, and `column` is a multiple of `LANES` below 64.
    unsafe fn load_pairs<S: Simd>(&self, s: S, step: usize, pair: usize, column: usize) -> S::Bits;
}

/// Each weight as an f32.
#[derive(Clone, Copy)]
pub(crate) struct Apart<W>(pub W);

impl<W: PairSlab> Slab for Apart<W> {
    const DECODING_REGISTERS: usize = W::DECODING_REGISTERS;

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, step: usize, offset: usize, column: usize) -> S::Floats {
        // SAFETY: the caller keeps the position inside the slab.
        let pairs = unsafe { self.0.load_pairs(s, step, offset / 2, column) };
        s.to_floats(if offset % 2 == 1 { s.and(pairs, 0xffff_0000) } else { s.shift_left(pairs, 16) })
    }
}

/// Each pair as it is, which makes the slab half as deep.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) struct Together<W>(pub W);

impl<W: PairSlab> Slab for Together<W> {
    const DECODING_REGISTERS: usize = W::DECODING_REGISTERS;

    #[inline(always)]
    fn steps(&self) -> usize {
        SLAB_STEPS / 2
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, step: usize, offset: usize, column: usize) -> S::Floats {
        // SAFETY: the caller keeps the position inside the slab.
        s.to_floats(unsafe { self.0.load_pairs(s, 2 * step + offset / (STEP / 2), offset % (STEP / 2), column) })
    }
}

/// A line of activations with two bf16 in each lane.
pub(crate) type PairLine = Line<{ WIDTH / 2 }>;

impl PairLine {
    #[inline(always)]
    pub fn round(line: &Line) -> Self {
        let rounded = round_to_bf16(line);
        Self(from_fn(|pair| f32::from_bits(u32::from(rounded[2 * pair]) | u32::from(rounded[2 * pair + 1]) << 16)))
    }

    #[inline(always)]
    #[cfg(target_arch = "x86_64")]
    pub fn value(&self, depth: usize) -> f32 {
        f32::from_bits(self[depth / 2].to_bits() >> (depth % 2 * 16) << 16)
    }
}

/// To nearest, ties to even. It has no branch, so that it vectorises.
#[inline(always)]
pub(super) fn round_to_bf16(values: &[f32; WIDTH]) -> [u16; WIDTH] {
    let mut rounded = [0; WIDTH];
    for (rounded, value) in rounded.iter_mut().zip(values) {
        let bits = value.to_bits();
        let bits = if value.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        *rounded = (bits >> 16) as u16;
    }
    rounded
}
