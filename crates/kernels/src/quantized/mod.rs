//! int8 and int4 weights, multiplied with int8 activations on integer dot products.
//!
//! Every group of 64 values along the depth has its own scale, and is first turned by a Hadamard
//! matrix, in the weights and the activations alike. The turn leaves their dot product as it was,
//! and spreads any outlier over its whole group, so that it no longer sets the scale for the rest.
//!
//! A slab is 64 f16 scales, one for each column, then its codes as `[depth / 4, column, depth % 4]`.
//! In int4 a byte holds two codes, four depths apart.

mod activations;
mod encode;
mod tile;

use std::array::from_fn;

pub(crate) use activations::{QuantizedLine, quantize_rows};
pub(crate) use encode::pack;
use half::f16;
pub(crate) use tile::multiply_panel;

use crate::rows::WIDTH;

const SCALE_BYTES: usize = WIDTH * 2;
/// Four depths of every column.
const RUN: usize = WIDTH * 4;

/// How a weight, divided by its scale, becomes a code.
pub(crate) trait Coding {
    const BITS: usize;
    const SLAB_BYTES: usize = SCALE_BYTES + WIDTH * WIDTH * Self::BITS / 8;
    /// Added to a level to make it the unsigned byte that is multiplied.
    const BIAS: i32;
    /// The levels that the search for a scale tries to put a group's largest weight on.
    const PEAKS: &[f32];

    fn nearest_level(value: f32) -> f32;
    fn code(level: f32) -> u8;
    fn level(code: u8) -> f32;

    /// The byte that holds a code, and the code's shift in it.
    #[inline(always)]
    fn place(depth: usize, column: usize) -> (usize, usize) {
        let (run, per_byte) = (depth / 4, 8 / Self::BITS);
        (SCALE_BYTES + run / per_byte * RUN + column * 4 + depth % 4, run % per_byte * Self::BITS)
    }

    /// One column of a slab, as the checkpoint had it but for rounding.
    fn column(slab: &[u8], column: usize) -> [f32; WIDTH] {
        let scale = f16::from_le_bytes([slab[2 * column], slab[2 * column + 1]]).to_f32();
        turn(&from_fn(|depth| {
            let (at, shift) = Self::place(depth, column);
            scale * Self::level(slab[at] >> shift & (u8::MAX >> (8 - Self::BITS)))
        }))
    }
}

pub(crate) struct Int8;

impl Coding for Int8 {
    const BITS: usize = 8;
    const BIAS: i32 = 128;
    const PEAKS: &[f32] = &[127.4, 127.0, 126.5, 126.0, 125.5, 125.0];

    #[inline(always)]
    fn nearest_level(value: f32) -> f32 {
        (value.clamp(-127.0, 127.0) + ROUNDER) - ROUNDER
    }

    #[inline(always)]
    fn code(level: f32) -> u8 {
        ((level + ROUNDER).to_bits() as u8 ^ 0x80).max(1)
    }

    fn level(code: u8) -> f32 {
        f32::from(code) - 128.0
    }
}

pub(crate) struct Int4;

impl Int4 {
    /// Turned weights are close to normal, so the levels are denser near zero. These minimise the
    /// squared error of normal samples under our search for a scale (Lloyd's algorithm).
    const LEVELS: [i8; 16] = [-64, -50, -39, -30, -23, -16, -9, -3, 3, 9, 16, 23, 30, 38, 47, 58];
    const BYTES: [u8; 16] = {
        let mut bytes = [0; 16];
        let mut code = 0;
        while code < bytes.len() {
            bytes[code] = (Self::LEVELS[code] as i32 + Self::BIAS) as u8;
            code += 1;
        }
        bytes
    };
}

impl Coding for Int4 {
    const BITS: usize = 4;
    const BIAS: i32 = 64;
    const PEAKS: &[f32] = &[-56.0, -60.0, -64.0, -68.0, -73.0, 50.0, 54.0, 58.0, 62.0, 66.0];

    #[inline(always)]
    fn nearest_level(value: f32) -> f32 {
        let levels = Self::LEVELS.map(f32::from);
        (1..16).fold(
            levels[0],
            |level, code| if value > (levels[code - 1] + levels[code]) / 2.0 { levels[code] } else { level },
        )
    }

    #[inline(always)]
    fn code(level: f32) -> u8 {
        Self::LEVELS.iter().map(|&other| u32::from(f32::from(other) < level)).sum::<u32>() as u8
    }

    fn level(code: u8) -> f32 {
        f32::from(Self::LEVELS[usize::from(code)])
    }
}

/// Adding this to a small number rounds it to an integer, which the low bits then hold.
const ROUNDER: f32 = (3 << 22) as f32;

/// Multiplies by the orthonormal Hadamard matrix, which is its own inverse.
#[inline(always)]
fn turn(values: &[f32; WIDTH]) -> [f32; WIDTH] {
    let mut values = values.map(|value| value / 8.0);
    // The same perfect shuffle six times, because compilers vectorise that well.
    for _ in 0..WIDTH.ilog2() {
        let before = values;
        for (index, pair) in values.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let (a, b) = (before[index], before[index + WIDTH / 2]);
            *pair = [a + b, a - b];
        }
    }
    values
}
