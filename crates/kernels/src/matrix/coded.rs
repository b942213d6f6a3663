//! The scales and offsets of GGUF's affine types, beside their [codes](super::codes). The weights keep their exact values.
//!
//! A slab's scales are 128 bytes for each 16 columns: 16 f16 scales, 16 f16 offsets, and 64 bytes that depend on their
//! [`Scaling`].

use std::ops::Range;

use half::f16;
use tailrace_backend::scheme::Levels;

use super::codes::{self, Factors};
use super::planes::{RUN, Runs};
use crate::rows::{Line, Rows, WIDTH};
use crate::simd::{Isa, Simd, dispatch};
use crate::tile::Sums;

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

/// Packs `blocks`, which is `[column, padded depth]`, into the zeroed `panel`. `None` if some 16 columns suit no one scaling.
pub(super) fn pack(bits: u8, blocks: &[CodedBlock], panel: &mut [u8]) -> Option<[Scaling; GROUPS]> {
    let pairs = blocks.as_chunks::<2>().0;
    let codes_len = codes::runs(bits) * RUN;
    let strips = pairs.len() / WIDTH;
    for (strip, slab) in panel.chunks_exact_mut(codes_len + SCALE_BYTES).enumerate() {
        for (column, pair) in pairs[strip..].iter().step_by(strips).enumerate() {
            let mut codes = [0; WIDTH];
            codes.as_chunks_mut().0.iter_mut().zip(pair).for_each(|(codes, block)| *codes = block.codes);
            codes::set_column(Levels::Integer(bits), slab, column, &codes);
        }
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
    let codes = codes::column(Levels::Integer(bits), slab, column);
    std::array::from_fn(|depth| {
        let [scale, offset] = quarters[depth / GROUP];
        f32::from(codes[depth]) * scale + offset
    })
}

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
            expand(s, scales, scalings, &mut factors);
            let mode = if strip == 0 { Sums::Start } else { Sums::Continue };
            codes::multiply(s, Levels::Integer(bits), &x.strip(strip)[band.clone()], codes, &factors, sums, mode);
        }
    })
}
