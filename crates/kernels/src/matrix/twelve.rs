//! bf16 weights in 12 bits, with nothing lost.
//!
//! The high byte of a weight (its sign and seven exponent bits) takes few values, so a nibble
//! picks it from the panel's sixteen most common. The rare weight whose high byte is not among
//! them is stored as the smallest value that fits, and put right from a side list.
//!
//! A step is three runs of 256 bytes: the low bytes of its first four depths, those of its last
//! four, and the nibbles of both. Bytes are ordered so that zipping low with high bytes gives the
//! pairs of [`Bf16`](super::plain::Bf16).

use std::ops::Range;

use half::bf16;

use super::Format;
use super::pairs::{PairSlab, round_to_bf16};
use super::planes::{RUN, Runs};
use crate::line::Columns;
use crate::rows::{Line, WIDTH};
use crate::simd::Simd;
use crate::tile::STEP;

const STEP_BYTES: usize = 3 * RUN;
const SLAB_BYTES: usize = Format::Bf16In12.slab_bytes();

#[derive(Clone, Copy)]
struct Outlier {
    depth: u32,
    column: u8,
    weight: bf16,
}

/// What a panel needs beside its slabs.
#[derive(Clone, Default)]
pub(crate) struct Codebook {
    /// The panel's sixteen most common high bytes, by rising magnitude.
    high_bytes: [u8; 16],
    outliers: Vec<Outlier>,
}

/// Where a weight's low byte and nibble are in a slab, and the nibble's shift.
#[inline(always)]
fn locate(depth: usize, column: usize) -> (usize, usize, usize) {
    let step = depth / STEP * STEP_BYTES;
    let half = depth % STEP / 4;
    let in_run = column / 4 * 16 + depth % 4 / 2 * 8 + column % 4 * 2 + depth % 2;
    (step + half * RUN + in_run, step + 2 * RUN + in_run, 4 * half)
}

impl Codebook {
    /// Packs `weights`, which is `[column, padded depth]`, into the zeroed `panel`.
    pub fn pack(weights: &[f32], panel: &mut [u8]) -> Self {
        let mut book = Self { high_bytes: most_common_high_bytes(weights).0, outliers: Vec::new() };
        const MISS: u8 = 16;
        let mut nibble_of = [MISS; 256];
        for (nibble, &high) in (0u8..).zip(&book.high_bytes) {
            nibble_of[usize::from(high)] = nibble;
        }
        let groups = weights.as_chunks::<WIDTH>().0;
        let slabs = panel.as_chunks_mut::<SLAB_BYTES>().0;
        for (index, slab) in slabs.iter_mut().enumerate() {
            for column in 0..WIDTH {
                let rounded = round_to_bf16(&groups[column * (groups.len() / WIDTH) + index]);
                let (mut lows, mut nibbles) = ([0; WIDTH], [0; WIDTH]);
                for (depth, bits) in rounded.into_iter().enumerate() {
                    (lows[depth], nibbles[depth]) = (bits as u8, nibble_of[usize::from(bits >> 8)]);
                }
                if nibbles.iter().fold(0, |all, nibble| all | nibble) >= MISS {
                    for depth in 0..WIDTH {
                        if nibbles[depth] == MISS {
                            (lows[depth], nibbles[depth]) = (0, 0);
                            let weight = bf16::from_bits(rounded[depth]);
                            let depth = (index * WIDTH + depth) as u32;
                            book.outliers.push(Outlier { depth, column: column as u8, weight });
                        }
                    }
                }
                for step in (0..WIDTH).step_by(STEP) {
                    for depth in [step, step + 2] {
                        let (first, nibble_at, _) = locate(depth, column);
                        let (second, ..) = locate(depth + 4, column);
                        let both = |at: usize| nibbles[at] | nibbles[at + 4] << 4;
                        slab[first..first + 2].copy_from_slice(&lows[depth..depth + 2]);
                        slab[second..second + 2].copy_from_slice(&lows[depth + 4..depth + 6]);
                        slab[nibble_at..nibble_at + 2].copy_from_slice(&[both(depth), both(depth + 1)]);
                    }
                }
            }
        }
        book.outliers.shrink_to_fit();
        book
    }

    /// Writes the table, the number of outliers as a u32, and for each its depth (u32), column (u8) and weight.
    pub fn write_to(&self, out: &mut Vec<u8>) {
        out.extend(self.high_bytes.into_iter().chain((self.outliers.len() as u32).to_le_bytes()));
        for Outlier { depth, column, weight } in &self.outliers {
            out.extend(depth.to_le_bytes().into_iter().chain([*column]).chain(weight.to_le_bytes()));
        }
    }

    pub fn read_from(bytes: &mut &[u8], in_features: usize) -> Option<Self> {
        let (&high_bytes, rest) = bytes.split_first_chunk()?;
        let (&count, rest) = rest.split_first_chunk()?;
        let (outliers, rest) = rest.split_at_checked(7 * u32::from_le_bytes(count) as usize)?;
        *bytes = rest;
        let outlier = |&[a, b, c, d, column, low, high]: &[u8; 7]| {
            let depth = u32::from_le_bytes([a, b, c, d]);
            let weight = bf16::from_le_bytes([low, high]);
            let is_inside = (depth as usize) < in_features.next_multiple_of(WIDTH) && usize::from(column) < WIDTH;
            is_inside.then_some(Outlier { depth, column, weight })
        };
        Some(Self { high_bytes, outliers: outliers.as_chunks().0.iter().map(outlier).collect::<Option<_>>()? })
    }

    /// Returns the codebook for the slabs of these depths alone.
    pub fn within(&self, depths: &Range<usize>) -> Self {
        let end = depths.end.next_multiple_of(WIDTH);
        let inside = self.outliers.iter().filter(|outlier| (depths.start..end).contains(&(outlier.depth as usize)));
        let moved = inside.map(|&outlier| Outlier { depth: outlier.depth - depths.start as u32, ..outlier });
        Self { high_bytes: self.high_bytes, outliers: moved.collect() }
    }

    pub fn count_outliers(weights: &[f32]) -> usize {
        weights.len() - most_common_high_bytes(weights).1
    }

    #[inline(always)]
    pub fn slab<'a>(&self, runs: Runs<'a>) -> Twelve<'a> {
        Twelve { runs, high_bytes: self.high_bytes }
    }

    /// Returns a weight as its slab has it: for an outlier, the stand-in.
    pub fn weight(&self, slab: Runs<'_>, depth: usize, column: usize) -> f32 {
        let (low_at, nibble_at, shift) = locate(depth, column);
        bf16::from_le_bytes([slab.byte(low_at), self.high_bytes[usize::from(slab.byte(nibble_at) >> shift & 15)]])
            .to_f32()
    }

    pub fn high_bytes(&self) -> [u8; 16] {
        self.high_bytes
    }

    /// Returns the column, the depth and the true weight of each outlier.
    pub fn outliers(&self) -> impl Iterator<Item = (usize, usize, f32)> {
        self.outliers.iter().map(|it| (it.column.into(), it.depth as usize, it.weight.to_f32()))
    }

    /// Returns the depth and the true weight of each outlier in a column.
    pub fn outliers_of(&self, column: usize) -> impl Iterator<Item = (usize, f32)> {
        let own = self.outliers.iter().filter(move |outlier| usize::from(outlier.column) == column);
        own.map(|outlier| (outlier.depth as usize, outlier.weight.to_f32()))
    }

    /// Adds what the stand-ins left out. `x(depth)` is each row's value at that depth.
    #[inline(always)]
    pub fn correct<X: Iterator<Item = f32>>(&self, x: impl Fn(usize) -> X, columns: Columns, sums: &mut [Line]) {
        let stand_in = bf16::from_le_bytes([0, self.high_bytes[0]]).to_f32();
        for outlier in self.outliers.iter().filter(|outlier| columns.range().contains(&outlier.column.into())) {
            let depth = outlier.depth as usize;
            let missing = outlier.weight.to_f32() - stand_in;
            for (sums, x) in sums.iter_mut().zip(x(depth)) {
                sums[usize::from(outlier.column) % WIDTH] += x * missing;
            }
        }
    }
}

/// Returns the sixteen most common high bytes, and how many weights have one of them.
fn most_common_high_bytes(weights: &[f32]) -> ([u8; 16], usize) {
    // Each byte has several counters, or every increment would wait for the one before.
    let mut counts = [[0u32; 4]; 256];
    for four in weights.as_chunks::<4>().0 {
        for (counter, weight) in four.iter().enumerate() {
            counts[(weight.to_bits() >> 24) as usize][counter] += 1;
        }
    }
    let mut bytes: [u8; 256] = std::array::from_fn(|byte| byte as u8);
    bytes.sort_by_key(|&byte| std::cmp::Reverse(counts[usize::from(byte)].iter().sum::<u32>()));
    bytes[..16].sort_by_key(|byte| byte & 0x7f);
    let covered = bytes[..16].iter().flat_map(|&byte| counts[usize::from(byte)]).sum::<u32>();
    (std::array::from_fn(|nibble| bytes[nibble]), covered as usize)
}

#[derive(Clone, Copy)]
pub(crate) struct Twelve<'a> {
    runs: Runs<'a>,
    high_bytes: [u8; 16],
}

impl PairSlab for Twelve<'_> {
    const DECODING_REGISTERS: usize = 5;

    #[inline(always)]
    unsafe fn load_pairs<S: Simd>(&self, s: S, step: usize, pair: usize, column: usize) -> S::Bits {
        // SAFETY: the caller keeps the position inside the slab.
        let (low, nibbles) = unsafe {
            let run = |run: usize| self.runs.pointer(3 * step + run, column * 4);
            (s.load_bits(run(pair / 2)), s.load_bits(run(2)))
        };
        let nibbles = if pair < 2 { nibbles } else { s.shift_right(nibbles, 4) };
        let high = s.look_up(&self.high_bytes, s.and(nibbles, 0x0f0f_0f0f));
        if pair.is_multiple_of(2) { s.zip_low(low, high) } else { s.zip_high(low, high) }
    }
}
