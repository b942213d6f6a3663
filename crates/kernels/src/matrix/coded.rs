//! Weights that a checkpoint has quantised already. They keep their codes and scales, and so their
//! exact values, and are multiplied in f32.
//!
//! A slab's runs are `[column]` of 32-bit words. A word holds as many codes along the depth as fit,
//! lowest first; 3-bit codes are their two low bits in four runs, and their high bit in two more.
//! The scales are 128 bytes for each 16 columns: 16 f16 scales, 16 f16 offsets, and 64 bytes that
//! depend on their [`Scaling`].

use std::ops::Range;

use half::f16;

use super::planes::{RUN, Runs};
use crate::rows::{Line, Rows, WIDTH};
use crate::simd::{Isa, Simd, dispatch};
use crate::tile::{self, STEP, Slab, Sums};

/// This many columns share a [`Scaling`], and this many depths share a scale.
const GROUP: usize = 16;
pub(super) const GROUPS: usize = WIDTH / GROUP;
const GROUP_BYTES: usize = 128;
const OFFSETS_AT: usize = 32;
const REST_AT: usize = 64;
pub(super) const SCALE_BYTES: usize = GROUPS * GROUP_BYTES;

/// 32 weights along the depth. Weight `i` is `scale * scale_steps[i / 16] * codes[i] + offset * offset_steps[i / 16]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CodedBlock {
    pub codes: [u8; 32],
    pub scale: f16,
    pub offset: f16,
    pub scale_steps: [i8; 2],
    pub offset_steps: [i8; 2],
}

/// What the rest of a group's scales is. The discriminants are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Scaling {
    /// There are no steps: the rest is the scales and offsets of the slab's second half.
    #[default]
    Halves = 0,
    /// The rest is a word for each column, with a byte of scale step and one of offset step for each half.
    BytePairs = 1,
    /// Each column's word has one byte for both steps of each quarter.
    Bytes = 2,
    /// Each column's word has a nibble for either step of each quarter.
    NibblePairs = 3,
}

impl Scaling {
    pub const ALL: [Self; 4] = [Self::Halves, Self::BytePairs, Self::Bytes, Self::NibblePairs];

    /// Where in the word a quarter's scale step and offset step are, and their mask.
    #[inline(always)]
    fn fields(self, quarter: u32) -> ([u32; 2], u32) {
        match self {
            Self::Halves | Self::BytePairs => ([quarter / 2 * 16, quarter / 2 * 16 + 8], 0xff),
            Self::Bytes => ([quarter * 8; 2], 0xff),
            Self::NibblePairs => ([quarter * 8, quarter * 8 + 4], 0x0f),
        }
    }

    /// Writes one column's scales into its group's. Says whether they read back as they were.
    fn write(self, blocks: &[CodedBlock; 2], column: usize, scales: &mut [u8]) -> bool {
        let mut put =
            |at: usize, bytes: &[u8]| scales[at + column * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        let steps = |quarter: usize| {
            [blocks[quarter / 2].scale_steps, blocks[quarter / 2].offset_steps].map(|it| it[quarter % 2])
        };
        put(0, &blocks[0].scale.to_le_bytes());
        put(OFFSETS_AT, &blocks[0].offset.to_le_bytes());
        if self == Self::Halves {
            put(REST_AT, &blocks[1].scale.to_le_bytes());
            put(REST_AT + OFFSETS_AT, &blocks[1].offset.to_le_bytes());
        } else {
            let mut word = 0;
            for quarter in 0..GROUPS {
                let (shifts, mask) = self.fields(quarter as u32);
                shifts.iter().zip(steps(quarter)).for_each(|(shift, step)| word |= (step as u32 & mask) << shift);
            }
            put(REST_AT, &word.to_le_bytes());
        }
        (0..GROUPS).all(|quarter| {
            let CodedBlock { scale, offset, .. } = blocks[quarter / 2];
            let mut pairs = [scale, offset].into_iter().zip(steps(quarter)).zip(self.read(scales, column, quarter));
            pairs.all(|((factor, step), read)| factor.to_f32() * f32::from(step) == read)
        })
    }

    /// The scale and offset of one quarter of one column, from its group's scales.
    fn read(self, scales: &[u8], column: usize, quarter: usize) -> [f32; 2] {
        let half = |at: usize| f16::from_le_bytes(scales[at..].as_chunks().0[column]).to_f32();
        if self == Self::Halves {
            return [0, OFFSETS_AT].map(|at| half(quarter / 2 * REST_AT + at));
        }
        let word = u32::from_le_bytes(scales[REST_AT..].as_chunks().0[column]);
        let ([scale, offset], mask) = self.fields(quarter as u32);
        [(0, scale), (OFFSETS_AT, offset)].map(|(at, shift)| half(at) * f32::from((word >> shift & mask) as i8))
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

/// Each part of the code at `depth`: its run, its shift there, its bits, and its shift in the code.
fn parts(bits: u8, depth: usize) -> impl Iterator<Item = (usize, u32, u8, u8)> {
    let part = |first: usize, bits: u8, up: u8| (first + locate(bits, depth).0, locate(bits, depth).1, bits, up);
    if bits == 3 { [Some(part(0, 2, 0)), Some(part(runs(2), 1, 2))] } else { [Some(part(0, bits, 0)), None] }
        .into_iter()
        .flatten()
}

/// Packs `blocks`, which is `[column, padded depth]`, into the zeroed `panel`. `None` if some 16 columns suit no one scaling.
pub(super) fn pack(bits: u8, blocks: &[CodedBlock], panel: &mut [u8]) -> Option<[Scaling; GROUPS]> {
    let pairs = blocks.as_chunks::<2>().0;
    let codes_len = runs(bits) * RUN;
    let strips = pairs.len() / WIDTH;
    for (strip, slab) in panel.chunks_exact_mut(codes_len + SCALE_BYTES).enumerate() {
        let mut words = [[0u32; WIDTH]; 16];
        for depth in 0..WIDTH {
            for (run, shift, bits, up) in parts(bits, depth) {
                for (word, pairs) in words[run].iter_mut().zip(pairs.chunks_exact(strips)) {
                    *word |= (u32::from(pairs[strip][depth / 32].codes[depth % 32] >> up) & ((1 << bits) - 1)) << shift;
                }
            }
        }
        slab[..codes_len]
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(words.as_flattened())
            .for_each(|(to, word)| *to = word.to_le_bytes());
    }
    let mut scalings = [Scaling::Halves; GROUPS];
    for (group, chosen) in scalings.iter_mut().enumerate() {
        *chosen = Scaling::ALL.into_iter().find(|scaling| {
            panel.chunks_exact_mut(codes_len + SCALE_BYTES).enumerate().all(|(strip, slab)| {
                let scales = &mut slab[codes_len + group * GROUP_BYTES..][..GROUP_BYTES];
                (0..GROUP)
                    .all(|column| scaling.write(&pairs[(group * GROUP + column) * strips + strip], column, scales))
            })
        })?;
    }
    Some(scalings)
}

pub(super) fn column(
    bits: u8,
    slab: Runs<'_>,
    scales: &[u8],
    scalings: [Scaling; GROUPS],
    column: usize,
) -> [f32; WIDTH] {
    let group = column / GROUP;
    let quarters: [_; GROUPS] =
        std::array::from_fn(|quarter| scalings[group].read(&scales[group * GROUP_BYTES..], column % GROUP, quarter));
    std::array::from_fn(|depth| {
        let word = |run: usize| u32::from_le_bytes([0, 1, 2, 3].map(|byte| slab.byte(run * RUN + column * 4 + byte)));
        let code: u32 =
            parts(bits, depth).map(|(run, shift, bits, up)| (word(run) >> shift & ((1 << bits) - 1)) << up).sum();
        let [scale, offset] = quarters[depth / GROUP];
        code as f32 * scale + offset
    })
}

/// A slab's decoded scales are `[quarter of the depth, scales or offsets]`.
type Factors = [[Line; 2]; GROUPS];

/// Computes what [`Scaling::read`] gives, for a whole slab.
#[inline(always)]
fn expand<S: Simd>(s: S, scales: &[u8], scalings: [Scaling; GROUPS], out: &mut Factors) {
    assert!(scales.len() == SCALE_BYTES);
    for column in (0..WIDTH).step_by(S::LANES) {
        let group = scales[column / GROUP * GROUP_BYTES..].as_ptr();
        let scaling = scalings[column / GROUP];
        for (quarter, lines) in out.iter_mut().enumerate() {
            let (shifts, mask) = scaling.fields(quarter as u32);
            for (index, line) in lines.iter_mut().enumerate() {
                let at = index * OFFSETS_AT + column % GROUP * 2;
                // SAFETY: a vector is at most a group wide, so each load stays inside the group's bytes.
                let factor = unsafe {
                    if scaling == Scaling::Halves {
                        s.load_f16(group.add(quarter / 2 * REST_AT + at).cast())
                    } else {
                        let field = s.shift_right(s.load_bits(group.add(REST_AT + column % GROUP * 4)), shifts[index]);
                        // Shifted into the top byte, the step keeps its sign.
                        let step =
                            s.mul(s.convert(s.shift_left(s.and(field, mask), 24)), s.splat(1.0 / (1 << 24) as f32));
                        s.mul(s.load_f16(group.add(at).cast()), step)
                    }
                };
                s.write(&mut **line, column, factor);
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Coded<'a, const BITS: u8> {
    codes: Runs<'a>,
    factors: &'a Factors,
}

impl<const BITS: u8> Coded<'_, BITS> {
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

impl<const BITS: u8> Slab for Coded<'_, BITS> {
    const DECODING_REGISTERS: usize = 7;

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, step: usize, offset: usize, column: usize) -> S::Floats {
        let depth = step * STEP + offset;
        let [scales, offsets] = &self.factors[step * STEP / GROUP % GROUPS];
        // SAFETY: the caller keeps the position inside the slab.
        unsafe {
            let code = match BITS {
                3 => s.mul_add(
                    self.field(s, runs(2), 1, depth, column),
                    s.splat(4.0),
                    self.field(s, 0, 2, depth, column),
                ),
                _ => self.field(s, 0, BITS, depth, column),
            };
            s.mul_add(code, s.load(scales.as_ptr().add(column)), s.load(offsets.as_ptr().add(column)))
        }
    }
}

pub(crate) fn multiply_panel<'a>(
    isa: Isa,
    bits: u8,
    x: &Rows,
    band: Range<usize>,
    slabs: impl Iterator<Item = (Runs<'a>, &'a [u8])>,
    scalings: [Scaling; GROUPS],
    sums: &mut [Line],
) {
    let mut factors = [[Line::ZERO; 2]; GROUPS];
    dispatch!(isa, |s| {
        for (strip, (codes, scales)) in slabs.enumerate() {
            assert!(codes.count() == runs(bits));
            expand(s, scales, scalings, &mut factors);
            let x = &x.strip(strip)[band.clone()];
            let factors = &factors;
            let ahead = codes.ahead();
            let mode = if strip == 0 { Sums::Start } else { Sums::Continue };
            match bits {
                2 => tile::multiply(s, x, Coded::<2> { codes, factors }, sums, mode, ahead),
                3 => tile::multiply(s, x, Coded::<3> { codes, factors }, sums, mode, ahead),
                4 => tile::multiply(s, x, Coded::<4> { codes, factors }, sums, mode, ahead),
                5 => tile::multiply(s, x, Coded::<5> { codes, factors }, sums, mode, ahead),
                6 => tile::multiply(s, x, Coded::<6> { codes, factors }, sums, mode, ahead),
                8 => tile::multiply(s, x, Coded::<8> { codes, factors }, sums, mode, ahead),
                _ => unreachable!("no matrix is made with {bits} bits"),
            }
        }
    })
}
