//! Where a slab's codes lie.
//!
//! A dot product takes a *quad*: the four neighbouring depths of each column, as the bytes of its lane. A slab has 16.
//! A code is one bit field, or a low and a high one: 6 bits are 4 and 2, 5 are 4 and 1, and 3 are 2 and 1. The runs of
//! the low fields come first, and each byte of a run has that field of as many quads as fit, lowest first. So a shift
//! and a mask give a quad, whatever the width.
//!
//! E4M3 codes are never multiplied as integers, and are bytes in the order `[depth, column]`.

use std::array::from_fn;

use tailrace_backend::scheme::{DOUBLED_E2M1, Levels, NON_LINEAR};

use crate::matrix::planes::{RUN, Runs};
use crate::rows::WIDTH;
use crate::simd::Simd;

const QUADS: usize = WIDTH / 4;
/// These are added to the entries of the two tables to make them unsigned.
const E2M1_BIAS: u8 = 12;
const NON_LINEAR_BIAS: u8 = 128;
const E2M1_NUMBERS: [u8; 16] = biased(DOUBLED_E2M1, E2M1_BIAS);
const NON_LINEAR_NUMBERS: [u8; 16] = biased(NON_LINEAR, NON_LINEAR_BIAS);
/// An E4M3 value is this many times what [`Simd::load_e4m3`] gives.
pub(super) const E4M3_PER_F16: f32 = 256.0;

const fn biased(levels: [i8; 16], bias: u8) -> [u8; 16] {
    let mut table = [0; 16];
    let mut code = 0;
    while code < 16 {
        table[code] = bias.wrapping_add_signed(levels[code]);
        code += 1;
    }
    table
}

/// Returns `(bias, unit)`: a code's level is `(the number that a kernel loads - bias) * unit`.
pub(super) const fn bias_and_unit(levels: Levels) -> (u8, f32) {
    match levels {
        Levels::Integer(_) => (0, 1.0),
        Levels::E2m1 => (E2M1_BIAS, 0.5),
        Levels::NonLinear => (NON_LINEAR_BIAS, 1.0),
        Levels::E4m3 => (0, E4M3_PER_F16),
    }
}

pub(super) const fn stored_runs(levels: Levels) -> usize {
    QUADS * levels.bits() as usize / 8
}

/// Some of the bits of every code.
#[derive(Clone, Copy)]
struct Field {
    first_run: usize,
    lowest_bit: u32,
    width: u32,
}

impl Field {
    /// The low and the high field of a code. The high one may have no width.
    #[inline(always)]
    const fn both(bits: u8) -> [Self; 2] {
        let width = 1 << bits.ilog2();
        let high = Self { first_run: QUADS * width as usize / 8, lowest_bit: width, width: bits as u32 - width };
        [Self { first_run: 0, lowest_bit: 0, width }, high]
    }

    /// The run that has this field of a quad, and the field's shift in each byte.
    #[inline(always)]
    const fn locate(self, quad: usize) -> (usize, u32) {
        let bit = quad * self.width as usize;
        (self.first_run + bit / 8, (bit % 8) as u32)
    }

    /// The field's mask, at the bottom of each of four bytes.
    #[inline(always)]
    const fn mask(self) -> u32 {
        ((1 << self.width) - 1) * 0x0101_0101
    }

    /// Loads this field of a quad, moved to its place in the codes.
    ///
    /// # Safety
    /// The conditions of [`Codes::load`] hold.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, runs: Runs<'_>, quad: usize, column: usize) -> S::Bits {
        let (run, shift) = self.locate(quad);
        // SAFETY: passed on to the caller.
        let bytes = unsafe { s.load_bits(runs.pointer(run, column * 4)) };
        let moved = match shift.checked_sub(self.lowest_bit) {
            Some(down) => s.shift_right(bytes, down),
            None => s.shift_left(bytes, self.lowest_bit - shift),
        };
        s.and(moved, self.mask() << self.lowest_bit)
    }
}

/// Writes one column's codes into a zeroed slab whose runs lie end to end.
pub(super) fn set_column(levels: Levels, slab: &mut [u8], column: usize, codes: &[u8; WIDTH]) {
    if levels == Levels::E4m3 {
        return slab[column..].iter_mut().step_by(WIDTH).zip(codes).for_each(|(to, code)| *to = *code);
    }
    for field in Field::both(levels.bits()).into_iter().filter(|field| field.width > 0) {
        for (quad, &four) in codes.as_chunks().0.iter().enumerate() {
            let (run, shift) = field.locate(quad);
            let lane = &mut slab[run * RUN..].as_chunks_mut().0[column];
            let bits = u32::from_le_bytes(four) >> field.lowest_bit & field.mask();
            *lane = (u32::from_le_bytes(*lane) | bits << shift).to_le_bytes();
        }
    }
}

/// Returns the numbers that a kernel loads for one column.
pub(super) fn column(levels: Levels, slab: Runs<'_>, column: usize) -> [f32; WIDTH] {
    let field_at = |field: Field, depth: usize| {
        let (run, shift) = field.locate(depth / 4);
        (slab.byte(run * RUN + column * 4 + depth % 4) >> shift & field.mask() as u8) << field.lowest_bit
    };
    let fields = Field::both(levels.bits());
    let code = |depth: usize| match levels {
        Levels::E4m3 => slab.byte(depth * WIDTH + column),
        _ => fields.iter().filter(|field| field.width > 0).map(|&field| field_at(field, depth)).sum(),
    };
    let (bias, unit) = bias_and_unit(levels);
    from_fn(|depth| levels.of(code(depth)) / unit + f32::from(bias))
}

/// One kind of code, whose numbers are unsigned bytes.
pub(super) trait Codes: Copy {
    const BITS: usize;
    /// No number is larger.
    const LARGEST: u8;

    /// Loads one quad of the columns from `column` on.
    ///
    /// # Safety
    /// `runs` is a whole slab of these codes, `quad < 16`, and `column` is a multiple of `LANES` below 64.
    unsafe fn load<S: Simd>(self, s: S, runs: Runs<'_>, quad: usize, column: usize) -> S::Bits;
}

/// Codes that are their own numbers.
#[derive(Clone, Copy)]
pub(super) struct Integers<const BITS: u8>;

impl<const BITS: u8> Codes for Integers<BITS> {
    const BITS: usize = BITS as usize;
    const LARGEST: u8 = u8::MAX >> (8 - BITS);

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, runs: Runs<'_>, quad: usize, column: usize) -> S::Bits {
        let [low, high] = const { Field::both(BITS) };
        // SAFETY: passed on to the caller.
        unsafe {
            let low = low.load(s, runs, quad, column);
            if high.width == 0 { low } else { s.or(low, high.load(s, runs, quad, column)) }
        }
    }
}

/// 4-bit codes, whose numbers are in a table.
#[derive(Clone, Copy)]
pub(super) struct Tabled<const LARGEST: u8>(&'static [u8; 16]);

pub(super) const E2M1: Tabled<{ 2 * E2M1_BIAS }> = Tabled(&E2M1_NUMBERS);
pub(super) const IQ4: Tabled<{ u8::MAX }> = Tabled(&NON_LINEAR_NUMBERS);

impl<const LARGEST: u8> Codes for Tabled<LARGEST> {
    const BITS: usize = 4;
    const LARGEST: u8 = LARGEST;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, runs: Runs<'_>, quad: usize, column: usize) -> S::Bits {
        // SAFETY: passed on to the caller.
        s.look_up(self.0, unsafe { Integers::<4>.load(s, runs, quad, column) })
    }
}

/// Evaluates `$kernel` with `$codes` bound to the [`Codes`] value of `$levels`, or `$e4m3` for those levels.
macro_rules! with_codes {
    ($levels:expr, |$codes:ident| $kernel:expr, $e4m3:expr) => {
        with_codes!(@ $levels, $codes, $kernel, $e4m3;
            Integer(2) => Integers::<2>, Integer(3) => Integers::<3>, Integer(4) => Integers::<4>,
            Integer(5) => Integers::<5>, Integer(6) => Integers::<6>, Integer(8) => Integers::<8>,
            E2m1 => E2M1, NonLinear => IQ4)
    };
    (@ $levels:expr, $codes:ident, $kernel:expr, $e4m3:expr; $($pattern:pat => $value:expr),*) => {{
        use tailrace_backend::scheme::Levels::*;
        use $crate::scaled::codes::{E2M1, IQ4, Integers};
        match $levels {
            $($pattern => {
                let $codes = $value;
                $kernel
            })*
            E4m3 => $e4m3,
            Integer(bits) => unreachable!("no matrix is made with {bits} bits"),
        }
    }};
}
pub(super) use with_codes;
