//! The codes of a checkpoint's own quantisation in a slab, and their product with f32 rows.
//!
//! A slab's runs are `[column]` of 32-bit words. A word holds as many codes along the depth as fit, lowest first; 3-bit
//! codes are their two low bits in four runs, and their high bit in two more. A lane is thus a column, and a mask turns
//! a word into four byte-sized integers, which is what an integer dot product takes. 4-bit floats become small integers
//! through a table of 16 bytes.
//!
//! E4M3 codes have no such form, and are bytes in the order `[depth, column]`.

use std::array::from_fn;

use tailrace_backend::scheme::{DOUBLED_E2M1, Levels, NON_LINEAR};

use super::planes::{RUN, Runs};
use crate::rows::{Line, WIDTH};
use crate::simd::{Simd, enter};
use crate::tile::{self, STEP, Slab, Sums};

/// This many depths share a line of [`Factors`].
pub(super) const QUARTER: usize = WIDTH / 4;
/// This is added to a table's entries to make them unsigned.
const TABLE_BIAS: u8 = 128;
const E2M1_TABLE: [u8; 16] = biased(DOUBLED_E2M1);
const NON_LINEAR_TABLE: [u8; 16] = biased(NON_LINEAR);
/// An E4M3 value is this many times what [`Simd::load_e4m3`] gives.
pub(super) const E4M3_PER_F16: f32 = 256.0;

/// What each number that the kernel decodes is multiplied by, and what is then added: `[quarter of the depth, 2]`.
pub(super) type Factors = [[Line; 2]; 4];

const fn biased(levels: [i8; 16]) -> [u8; 16] {
    let mut table = [0; 16];
    let mut code = 0;
    while code < 16 {
        table[code] = TABLE_BIAS.wrapping_add_signed(levels[code]);
        code += 1;
    }
    table
}

/// Returns `(bias, unit)`: a code's level is `(the number that the kernel decodes - bias) * unit`.
pub(super) fn bias_and_unit(levels: Levels) -> (u8, f32) {
    match levels {
        Levels::Integer(_) => (0, 1.0),
        Levels::E2m1 => (TABLE_BIAS, 0.5),
        Levels::NonLinear => (TABLE_BIAS, 1.0),
        Levels::E4m3 => (0, E4M3_PER_F16),
    }
}

pub(super) const fn runs(bits: u8) -> usize {
    if bits == 3 { 6 } else { WIDTH.div_ceil(32 / bits as usize) }
}

/// The run and the shift of the code at `depth`.
#[inline(always)]
const fn locate(bits: u8, depth: usize) -> (usize, u32) {
    let per_word = 32 / bits as usize;
    (depth / per_word, (depth % per_word) as u32 * bits as u32)
}

/// Writes one column's codes into a slab whose runs lie end to end.
pub(super) fn set_column(levels: Levels, slab: &mut [u8], column: usize, codes: &[u8; WIDTH]) {
    fn set<const BITS: usize>(runs: &mut [u8], column: usize, codes: &[u8; WIDTH]) {
        for (codes, run) in codes.chunks(32 / BITS).zip(runs.as_chunks_mut::<RUN>().0) {
            let word = codes.iter().rev().fold(0, |word, &code| word << BITS | u32::from(code) & ((1 << BITS) - 1));
            run.as_chunks_mut().0[column] = word.to_le_bytes();
        }
    }
    match (levels, levels.bits()) {
        (Levels::E4m3, _) => slab[column..].iter_mut().step_by(WIDTH).zip(codes).for_each(|(to, code)| *to = *code),
        (_, 2) => set::<2>(slab, column, codes),
        (_, 3) => {
            set::<2>(slab, column, codes);
            set::<1>(&mut slab[runs(2) * RUN..], column, &codes.map(|code| code >> 2));
        }
        (_, 4) => set::<4>(slab, column, codes),
        (_, 5) => set::<5>(slab, column, codes),
        (_, 6) => set::<6>(slab, column, codes),
        _ => set::<8>(slab, column, codes),
    }
}

pub(super) fn column(levels: Levels, slab: Runs<'_>, column: usize) -> [u8; WIDTH] {
    let field = |first_run: usize, bits: u8, depth: usize| {
        let (run, shift) = locate(bits, depth);
        let word = u32::from_le_bytes(from_fn(|byte| slab.byte((first_run + run) * RUN + column * 4 + byte)));
        (word >> shift & ((1 << bits) - 1)) as u8
    };
    from_fn(|depth| match levels {
        Levels::E4m3 => slab.byte(depth * WIDTH + column),
        Levels::Integer(3) => field(0, 2, depth) | field(runs(2), 1, depth) << 2,
        _ => field(0, levels.bits(), depth),
    })
}

/// `sums[row] (+)= x[row] * slab`.
pub(super) fn multiply<S: Simd>(
    s: S,
    levels: Levels,
    x: &[Line],
    codes: Runs<'_>,
    factors: &Factors,
    sums: &mut [Line],
    mode: Sums,
) {
    assert!(codes.count() == runs(levels.bits()));
    let ahead = codes.ahead();
    enter!(
        s,
        match levels {
            Levels::Integer(2) => tile::multiply(s, x, Integers::<2> { codes, factors }, sums, mode, ahead),
            Levels::Integer(3) => tile::multiply(s, x, Integers::<3> { codes, factors }, sums, mode, ahead),
            Levels::Integer(4) => tile::multiply(s, x, Integers::<4> { codes, factors }, sums, mode, ahead),
            Levels::Integer(5) => tile::multiply(s, x, Integers::<5> { codes, factors }, sums, mode, ahead),
            Levels::Integer(6) => tile::multiply(s, x, Integers::<6> { codes, factors }, sums, mode, ahead),
            Levels::Integer(8) => tile::multiply(s, x, Integers::<8> { codes, factors }, sums, mode, ahead),
            Levels::Integer(bits) => unreachable!("no matrix is made with {bits} bits"),
            Levels::E2m1 | Levels::NonLinear => {
                let table = if levels == Levels::E2m1 { &E2M1_TABLE } else { &NON_LINEAR_TABLE };
                tile::multiply(s, x, Tabled { codes, table, factors }, sums, mode, ahead)
            }
            Levels::E4m3 => tile::multiply(s, x, Floats { codes, factors }, sums, mode, ahead),
        }
    )
}

/// Turns the numbers that a step's codes decode to into weights.
#[inline(always)]
fn scale<S: Simd>(s: S, numbers: S::Floats, factors: &Factors, step: usize, column: usize) -> S::Floats {
    let [scales, offsets] = &factors[step * STEP / QUARTER % factors.len()];
    s.mul_add(numbers, s.read(&**scales, column), s.read(&**offsets, column))
}

#[derive(Clone, Copy)]
struct Integers<'a, const BITS: u8> {
    codes: Runs<'a>,
    factors: &'a Factors,
}

impl<const BITS: u8> Integers<'_, BITS> {
    /// # Safety
    /// The conditions of [`Slab::load`] hold, and the run is in the slab.
    #[inline(always)]
    unsafe fn field<S: Simd>(&self, s: S, first_run: usize, bits: u8, depth: usize, column: usize) -> S::Floats {
        let (run, shift) = locate(bits, depth);
        // SAFETY: passed on to the caller.
        let words = unsafe { s.load_bits(self.codes.pointer(first_run + run, column * 4)) };
        s.convert(s.and(s.shift_right(words, shift), (1 << bits) - 1))
    }
}

impl<const BITS: u8> Slab for Integers<'_, BITS> {
    const DECODING_REGISTERS: usize = 7;

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, step: usize, offset: usize, column: usize) -> S::Floats {
        let depth = step * STEP + offset;
        // SAFETY: the caller keeps the position inside the slab.
        let codes = unsafe {
            match BITS {
                3 => s.mul_add(
                    self.field(s, runs(2), 1, depth, column),
                    s.splat(4.0),
                    self.field(s, 0, 2, depth, column),
                ),
                _ => self.field(s, 0, BITS, depth, column),
            }
        };
        scale(s, codes, self.factors, step, column)
    }
}

/// 4-bit codes, whose levels are in a table.
#[derive(Clone, Copy)]
struct Tabled<'a> {
    codes: Runs<'a>,
    table: &'a [u8; 16],
    factors: &'a Factors,
}

impl Slab for Tabled<'_> {
    const DECODING_REGISTERS: usize = 12;

    /// A word is one step deep. One look-up serves its even depths, and one its odd depths.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, step: usize, offset: usize, column: usize) -> S::Floats {
        // SAFETY: the caller keeps the position inside the slab.
        let words = unsafe { s.load_bits(self.codes.pointer(step, column * 4)) };
        let levels = s.look_up(self.table, s.and(s.shift_right(words, offset as u32 % 2 * 4), 0x0f0f_0f0f));
        scale(s, s.convert(s.and(s.shift_right(levels, offset as u32 / 2 * 8), 0xff)), self.factors, step, column)
    }
}

/// E4M3 codes. Their offsets are zero.
#[derive(Clone, Copy)]
struct Floats<'a> {
    codes: Runs<'a>,
    factors: &'a Factors,
}

impl Slab for Floats<'_> {
    const DECODING_REGISTERS: usize = 6;

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, step: usize, offset: usize, column: usize) -> S::Floats {
        let at = (step * STEP + offset) * WIDTH;
        let [scales, _] = &self.factors[step * STEP / QUARTER % self.factors.len()];
        // SAFETY: the caller keeps the position inside the slab.
        let values = unsafe { s.load_e4m3(self.codes.pointer(at / RUN, offset * WIDTH % RUN + column)) };
        s.mul(values, s.read(&**scales, column))
    }
}
