//! A checkpoint's own codes on integer dot products.
//!
//! Scales change every 32 depths or sooner, so a tile of rows would never run for long. Instead, a block of 32 depths
//! of a few columns is unpacked into registers, and all rows stream past it. A group's sums are exact, and are scaled
//! and added in order of depth, so the bits depend on neither the rows nor the processor.

use std::array;

use tailrace_backend::scheme::Levels;

use super::activations::{self, BLOCK, BlockLine};
use super::codes::{self, Codes, with_codes};
use super::scales::{GroupScales, SlabScales};
use crate::line::{Columns, PLANE_COLUMNS};
use crate::matrix::planes::Runs;
use crate::rows::{Line, WIDTH};
use crate::simd::dot::{Bits, Dot, DotSums, enter_dot};
use crate::simd::{Simd, from_fn, prefetch_each};
use crate::tile::unroll;

const BLOCK_QUADS: usize = BLOCK / 4;
const SLAB_BLOCKS: usize = WIDTH / BLOCK;
/// The smallest group has this many quads.
const GROUP_QUADS: usize = 4;

/// `sums[row] += x[row] * slab`.
#[inline(always)]
pub(super) fn multiply<D: Dot>(
    d: D,
    x: &[BlockLine],
    levels: Levels,
    runs: Runs<'_>,
    scales: &SlabScales,
    columns: Columns,
    sums: &mut [Line],
) {
    assert!(x.len() == sums.len() && runs.count() == codes::stored_runs(levels));
    with_codes!(
        levels,
        |codes| Slab { d, codes, runs, scales, columns }.multiply(x, sums),
        unreachable!("E4M3 codes are no integers")
    )
}

/// Some columns of one slab.
#[derive(Clone, Copy)]
struct Slab<'a, D, C> {
    d: D,
    codes: C,
    runs: Runs<'a>,
    scales: &'a SlabScales,
    columns: Columns,
}

impl<'a, D: Dot, C: Codes> Slab<'a, D, C> {
    /// Tiles are as large as the registers allow, so that there are enough chains of sums to hide a product's latency.
    #[inline(always)]
    fn multiply(self, x: &[BlockLine], sums: &mut [Line]) {
        let vectors = self.columns.len() / D::Simd::LANES;
        let tiled = if const { !D::Simd::HAS_ALL_TILES } {
            0
        } else if const { D::Simd::REGISTERS < 32 } {
            self.multiply_tiles::<1, 2>(x, sums)
        } else if const { D::Simd::LANES == PLANE_COLUMNS } && vectors == 1 {
            self.multiply_tiles::<1, 4>(x, sums)
        } else {
            self.multiply_tiles::<2, 4>(x, sums)
        };
        for (x, sums) in x[tiled..].iter().zip(&mut sums[tiled..]) {
            if const { D::Simd::HAS_ALL_TILES } && vectors >= 4 {
                self.multiply_row::<4>(x, sums)
            } else {
                self.multiply_row::<1>(x, sums)
            }
        }
    }

    /// Multiplies as many rows as make whole tiles, and returns their number.
    #[inline(always)]
    fn multiply_tiles<const VECTORS: usize, const ROWS: usize>(self, x: &[BlockLine], sums: &mut [Line]) -> usize {
        let (x, sums) = (x.as_chunks::<ROWS>().0, sums.as_chunks_mut::<ROWS>().0);
        if x.is_empty() {
            return 0;
        }
        let d = self.d;
        enter_dot!(d, {
            for index in 0..self.num_blocks::<VECTORS>() {
                let block = self.block::<VECTORS>(index);
                let mut held = [[d.simd().splat_bits(0); VECTORS]; BLOCK_QUADS];
                unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] { held[quad] = self.load(&block, quad) });
                let tiles = x.iter().zip(&mut *sums);
                if self.scales.group_len() < BLOCK {
                    for (x, sums) in tiles {
                        block.multiply_halves::<C, ROWS>(x, sums, |quad| held[quad]);
                    }
                } else {
                    for (x, sums) in tiles {
                        block.multiply_whole::<C, ROWS>(x, sums, |quad| held[quad]);
                    }
                }
            }
        });
        x.len() * ROWS
    }

    /// One row waits on memory. It loads each weight as it is needed, which spreads the prefetches evenly.
    #[inline(always)]
    fn multiply_row<const VECTORS: usize>(self, x: &BlockLine, sums: &mut Line) {
        let (d, x, sums) = (self.d, array::from_ref(x), array::from_mut(sums));
        enter_dot!(d, {
            for index in 0..self.num_blocks::<VECTORS>() {
                let block = self.block::<VECTORS>(index);
                if self.scales.group_len() < BLOCK {
                    block.multiply_halves::<C, 1>(
                        x,
                        sums,
                        #[inline(always)]
                        |quad| self.load(&block, quad),
                    );
                } else {
                    block.multiply_whole::<C, 1>(
                        x,
                        sums,
                        #[inline(always)]
                        |quad| self.load(&block, quad),
                    );
                }
            }
        })
    }

    #[inline(always)]
    fn num_blocks<const VECTORS: usize>(self) -> usize {
        SLAB_BLOCKS * self.columns.len() / (VECTORS * D::Simd::LANES)
    }

    /// The blocks go down the depth, and then across the columns.
    #[inline(always)]
    fn block<const VECTORS: usize>(self, index: usize) -> Block<'a, D, VECTORS> {
        let Self { d, scales, .. } = self;
        let (pass, index) = (index / SLAB_BLOCKS, index % SLAB_BLOCKS);
        let lanes = VECTORS * D::Simd::LANES;
        let first_column = (self.columns.start() / lanes + pass) * lanes % WIDTH;
        Block {
            d,
            groups: from_fn(|half| scales.group_at(index * BLOCK + half * BLOCK / 2)),
            zero: scales.zero,
            has_offsets: scales.has_offsets,
            index,
            columns: from_fn(|vector| first_column + vector * D::Simd::LANES),
        }
    }

    /// Prefetches a later slab at the pace of the loads. A block has one run for each bit of a code, so that many of its
    /// quads each ask for one. Which quads do is known at compile time: counting at run time slows a 4-bit row down.
    /// For the same reason, rows that are left over after the tiles ask again for lines that are already on their way.
    #[inline(always)]
    fn prefetch<const VECTORS: usize>(self, block: &Block<'_, D, VECTORS>, quad: usize) {
        let bit = quad * C::BITS;
        if bit % 8 >= C::BITS {
            return;
        }
        let run = block.index * C::BITS + bit / 8;
        let planes = (0..VECTORS * D::Simd::LANES).step_by(PLANE_COLUMNS);
        prefetch_each(planes.map(|offset| self.runs.line_ahead(run, block.columns[0] + offset)));
    }

    /// Loads one of a block's quads.
    #[inline(always)]
    fn load<const VECTORS: usize>(self, block: &Block<'_, D, VECTORS>, quad: usize) -> [Bits<D>; VECTORS] {
        let s = self.d.simd();
        self.prefetch(block, quad);
        let mut weights = [s.splat_bits(0); VECTORS];
        for (weights, column) in weights.iter_mut().zip(block.columns) {
            // SAFETY: `multiply` checked the slab's length, and a block lies inside it.
            *weights = unsafe { self.codes.load(s, self.runs, block.index * BLOCK_QUADS + quad, column) };
        }
        weights
    }
}

/// 32 depths of a few columns.
struct Block<'a, D, const VECTORS: usize> {
    d: D,
    /// The scales of its first 16 depths and of its last, which may be the same.
    groups: [&'a GroupScales; 2],
    /// These two are as in [`SlabScales`].
    zero: u8,
    has_offsets: bool,
    /// Which block of its slab this is.
    index: usize,
    /// The first column of each vector.
    columns: [usize; VECTORS],
}

#[allow(clippy::needless_range_loop, reason = "constant indices are what keeps the block in registers")]
impl<D: Dot, const VECTORS: usize> Block<'_, D, VECTORS> {
    /// Multiplies a block that is one group. `weights(quad)` has that quad of each vector.
    #[inline(always)]
    fn multiply_whole<C: Codes, const ROWS: usize>(
        &self,
        x: &[BlockLine; ROWS],
        sums: &mut [Line; ROWS],
        mut weights: impl FnMut(usize) -> [Bits<D>; VECTORS],
    ) {
        let x_sums = from_fn(|row| x[row].sums[2 * self.index] + x[row].sums[2 * self.index + 1]);
        let dots = self.add_half::<C, ROWS>(self.start::<C, ROWS>(x_sums), x, 0, &mut weights);
        self.scale(self.add_half::<C, ROWS>(dots, x, 1, &mut weights), self.groups[0], x, x_sums, sums);
    }

    /// Multiplies a block in which each 16 depths have their own scales.
    #[inline(always)]
    fn multiply_halves<C: Codes, const ROWS: usize>(
        &self,
        x: &[BlockLine; ROWS],
        sums: &mut [Line; ROWS],
        mut weights: impl FnMut(usize) -> [Bits<D>; VECTORS],
    ) {
        unroll!(half in [0, 1] {
            let x_sums = from_fn(|row| x[row].sums[2 * self.index + half]);
            let dots = self.add_half::<C, ROWS>(self.start::<C, ROWS>(x_sums), x, half, &mut weights);
            self.scale(dots, self.groups[half], x, x_sums, sums);
        });
    }

    /// The value from which dot products start, so that they end up as those of `number - zero`.
    #[inline(always)]
    fn start<C: Codes, const ROWS: usize>(&self, x_sums: [i32; ROWS]) -> [[Bits<D>; VECTORS]; ROWS] {
        let is_centred = D::SUMS == DotSums::Centred || D::SUMS == DotSums::Paired && paired_quads::<C>() == 0;
        let missing = if is_centred { 128 } else { 0 } - i32::from(self.zero);
        from_fn(
            #[inline(always)]
            |row| [self.d.simd().splat_bits((missing * x_sums[row]).cast_unsigned()); VECTORS],
        )
    }

    /// Adds the dot products of the block's first or last 16 depths.
    #[inline(always)]
    fn add_half<C: Codes, const ROWS: usize>(
        &self,
        mut dots: [[Bits<D>; VECTORS]; ROWS],
        x: &[BlockLine; ROWS],
        half: usize,
        weights: &mut impl FnMut(usize) -> [Bits<D>; VECTORS],
    ) -> [[Bits<D>; VECTORS]; ROWS] {
        let (d, s) = (self.d, self.d.simd());
        let paired_quads = const { paired_quads::<C>() };
        let mut paired = [[s.splat_bits(0); VECTORS]; ROWS];
        unroll!(offset in [0, 1, 2, 3] {
            let quad = half * GROUP_QUADS + offset;
            let weights = weights(quad);
            for row in 0..ROWS {
                let four = s.splat_bits(x[row].quad(self.index * BLOCK_QUADS + quad));
                for vector in 0..VECTORS {
                    let (dots, paired) = (&mut dots[row][vector], &mut paired[row][vector]);
                    let weights = weights[vector];
                    if D::SUMS != DotSums::Paired || paired_quads == 0 {
                        *dots = d.wide_dot(*dots, weights, four);
                        continue;
                    }
                    *paired = d.dot(*paired, weights, four);
                    if (offset + 1).is_multiple_of(paired_quads) {
                        *dots = d.widen(*dots, std::mem::replace(paired, s.splat_bits(0)));
                    }
                }
            }
        });
        dots
    }

    #[inline(always)]
    fn scale<const ROWS: usize>(
        &self,
        dots: [[Bits<D>; VECTORS]; ROWS],
        group: &GroupScales,
        x: &[BlockLine; ROWS],
        x_sums: [i32; ROWS],
        sums: &mut [Line; ROWS],
    ) {
        let s = self.d.simd();
        let mut products = [[s.splat(0.0); VECTORS]; ROWS];
        for (vector, column) in self.columns.into_iter().enumerate() {
            for row in 0..ROWS {
                products[row][vector] = s.mul(s.convert(dots[row][vector]), s.read(&*group.scales, column));
            }
        }
        if self.has_offsets {
            for row in 0..ROWS {
                let x_sum = s.convert(s.splat_bits(x_sums[row].cast_unsigned()));
                for (product, column) in products[row].iter_mut().zip(self.columns) {
                    *product = s.mul_add(x_sum, s.read(&*group.offsets, column), *product);
                }
            }
        }
        for row in 0..ROWS {
            let x_scale = s.splat(x[row].scales[self.index]);
            for (product, column) in products[row].into_iter().zip(self.columns) {
                let so_far = s.read(&*sums[row], column);
                s.write(&mut *sums[row], column, s.mul_add(product, x_scale, so_far));
            }
        }
    }
}

/// How many quads of a group can meet in [paired](DotSums::Paired) sums without overflow: 4, 2, or none.
const fn paired_quads<C: Codes>() -> usize {
    match i16::MAX as usize / (2 * activations::LARGEST as usize * C::LARGEST as usize) {
        GROUP_QUADS.. => GROUP_QUADS,
        2.. => 2,
        _ => 0,
    }
}
