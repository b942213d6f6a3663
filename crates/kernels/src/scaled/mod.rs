//! Weights that a checkpoint has quantised already: GGUF's types, AWQ, GPTQ, MXFP4, NVFP4 and FP8.
//!
//! They keep their [codes] and [scales], and so their exact values. One layout serves two products: in [floats], each
//! weight is decoded to meet f32 activations, and in [integers], the codes meet activations of 8 bits.

mod activations;
mod codes;
mod floats;
mod integers;
mod on_unit;
mod scales;

use std::array::from_fn;
use std::ops::Range;

use tailrace_backend::scheme::{Levels, Offsets, ScaleType, ScaledBlock, Scheme};

pub(crate) use self::activations::BlockLine;
pub(crate) use self::on_unit::tile_depth;
use self::scales::{Layout, SlabScales};
use crate::ahead::CACHE_LINE;
use crate::line::Columns;
use crate::matrix::planes::{RUN, Runs};
use crate::rows::{Line, Rows, WIDTH};
use crate::simd::dot::Dot;
use crate::simd::{self, Isa, Simd, dispatch, dispatch_dot};
use crate::tile::Sums;

/// One column of a slab has this many blocks.
const BLOCKS: usize = WIDTH / ScaledBlock::LEN;
/// Scales are prefetched this many slabs ahead, since those of the last of four slabs may be needed by the first.
const SCALES_AHEAD: usize = 6;
/// In f32, a reordered matrix gathers its inputs for this many rows at a time.
const GATHERED_ROWS: usize = 36;

/// What the layout of a scheme's scales depends on: their type, what lies beside them, and the size of a group.
type ScaleKind = (ScaleType, Offsets, u8);

pub(crate) const fn code_bytes(scheme: Scheme) -> usize {
    codes::stored_runs(scheme.levels) * RUN
}

pub(crate) const fn scale_bytes(scheme: Scheme) -> usize {
    Layout::of(scheme).slab_bytes()
}

/// Whether a scheme's levels are integers of at most 8 bits, apart from a common factor.
pub(crate) fn suits_integer_products(scheme: Scheme) -> bool {
    scheme.levels != Levels::E4m3
}

/// Packs `blocks`, which is `[column, padded depth]`, into the zeroed `panel`. Returns the columns' factors, if the
/// scheme has them.
pub(crate) fn pack(scheme: Scheme, blocks: &[ScaledBlock], panel: &mut [u8]) -> Option<Line> {
    let layout = Layout::of(scheme);
    let columns = blocks.as_chunks::<BLOCKS>().0;
    let strips = columns.len() / WIDTH;
    for (strip, slab) in panel.chunks_exact_mut(panel.len() / strips).enumerate() {
        let (runs, scales) = slab.split_at_mut(code_bytes(scheme));
        for (column, blocks) in columns[strip..].iter().step_by(strips).enumerate() {
            let mut codes = [0; WIDTH];
            codes.as_chunks_mut().0.iter_mut().zip(blocks).for_each(|(codes, block)| *codes = block.codes);
            codes::set_column(scheme.levels, runs, column, &codes);
            layout.write(blocks, strip, column, scales);
        }
    }
    (scheme.scale == ScaleType::E4m3).then(|| Line(from_fn(|column| columns[column * strips][0].factor)))
}

/// Returns the values of one row at up to 64 `inputs`, and then zeros.
#[inline(always)]
pub(crate) fn gather(x: &Rows, row: usize, inputs: &[u32]) -> Line {
    let mut line = Line::ZERO;
    line.iter_mut().zip(inputs).for_each(|(value, &input)| *value = x.value(row, input as usize));
    line
}

/// One panel of a matrix, apart from its codes.
#[derive(Clone, Copy)]
pub(crate) struct Panel<'a> {
    pub scheme: Scheme,
    /// The scales of all its slabs, first to last.
    pub scales: &'a [u8],
    pub column_factors: &'a Line,
    /// The input feature at each depth. It is empty if they are in order.
    pub input_order: &'a [u32],
}

impl Panel<'_> {
    #[inline(always)]
    fn expand<S: Simd>(self, s: S, strip: usize, columns: Columns, out: &mut SlabScales) {
        Layout::of(self.scheme).expand(s, self.scales, self.column_factors, strip, columns, out);
    }

    /// Expands this strip's scales, and prefetches later ones. The kinds of GGUF's common types get code of their own:
    /// deciding how to read each vector of scales takes a fifth of one row's arithmetic.
    #[inline(always)]
    fn advance_scales<S: Simd>(self, s: S, strip: usize, columns: Columns, out: &mut SlabScales) {
        const Q4_0_AND_Q8_0: ScaleKind = (ScaleType::F16, Offsets::None, 32);
        const Q4_K_AND_Q5_K: ScaleKind = (ScaleType::Steps, Offsets::Minimums, 32);
        const Q6_K: ScaleKind = (ScaleType::Steps, Offsets::None, 16);
        const MXFP4: ScaleKind = (ScaleType::E8m0, Offsets::None, 32);
        const ALL: Columns = Columns::ALL;
        match ((self.scheme.scale, self.scheme.offsets, self.scheme.group), columns) {
            (Q4_0_AND_Q8_0, ALL) => self.advance_scales_of(Q4_0_AND_Q8_0, s, strip, ALL, out),
            (Q4_K_AND_Q5_K, ALL) => self.advance_scales_of(Q4_K_AND_Q5_K, s, strip, ALL, out),
            (Q6_K, ALL) => self.advance_scales_of(Q6_K, s, strip, ALL, out),
            (MXFP4, ALL) => self.advance_scales_of(MXFP4, s, strip, ALL, out),
            (kind, _) => self.advance_scales_of(kind, s, strip, columns, out),
        }
    }

    /// `kind` is the panel's own, and is given apart so that it can be a constant.
    #[inline(always)]
    fn advance_scales_of<S: Simd>(self, kind: ScaleKind, s: S, strip: usize, columns: Columns, out: &mut SlabScales) {
        let (scale, offsets, group) = kind;
        let panel = Self { scheme: Scheme { scale, offsets, group, ..self.scheme }, ..self };
        panel.prefetch_scales(strip);
        panel.expand(s, strip, columns, out);
    }

    /// Prefetches the scales that lie ahead of this strip's. Past the panel's last strip, the next panel's follow.
    #[inline(always)]
    fn prefetch_scales(self, strip: usize) {
        let len = scale_bytes(self.scheme);
        let first = self.scales.as_ptr().wrapping_add((strip + SCALES_AHEAD) * len);
        (0..len).step_by(CACHE_LINE).for_each(|at| simd::prefetch(first.wrapping_add(at)));
    }

    /// Returns the very weights that a product in f32 uses.
    pub fn column(self, isa: Isa, strip: usize, slab: Runs<'_>, column: usize) -> [f32; WIDTH] {
        let numbers = codes::column(self.scheme.levels, slab, column);
        let mut scales = SlabScales::for_floats(self.scheme);
        dispatch!(isa, |s| {
            self.expand(s, strip, Columns::plane_of(column), &mut scales);
            simd::from_fn(
                #[inline(always)]
                |depth| {
                    let group = scales.group_at(depth);
                    (numbers[depth] - group.zeros[column]).mul_add(group.scales[column], group.offsets[column])
                },
            )
        })
    }

    /// `sums = x[band] * panel`, in f32.
    pub fn multiply_floats<'a>(
        self,
        isa: Isa,
        x: &Rows,
        band: Range<usize>,
        slabs: impl Iterator<Item = Runs<'a>>,
        columns: Columns,
        sums: &mut [Line],
    ) {
        let levels = self.scheme.levels;
        let mut scales = SlabScales::for_floats(self.scheme);
        let mut gathered = self.scheme.is_reordered.then(blank_lines);
        let mut inputs = self.input_order.chunks(WIDTH);
        dispatch!(isa, |s| {
            for (strip, codes) in slabs.enumerate() {
                self.expand(s, strip, columns, &mut scales);
                let slab = floats::Slab { levels, codes, scales: &scales, columns };
                let mode = Sums::at(strip);
                let Some((inputs, gathered)) = inputs.next().zip(gathered.as_mut()) else {
                    slab.multiply(s, &x.strip(strip)[band.clone()], sums, mode);
                    continue;
                };
                for (first_row, sums) in band.clone().step_by(GATHERED_ROWS).zip(sums.chunks_mut(GATHERED_ROWS)) {
                    let gathered = &mut gathered[..sums.len()];
                    gathered.iter_mut().zip(first_row..).for_each(|(line, row)| *line = gather(x, row, inputs));
                    slab.multiply(s, gathered, sums, mode);
                }
            }
        })
    }

    /// `sums = x * panel` on integer dot products, where `x(strip)` is the rows' lines in that strip.
    pub fn multiply_integers<'a>(
        self,
        isa: Isa,
        x: impl Fn(usize) -> &'a [BlockLine],
        slabs: impl Iterator<Item = Runs<'a>>,
        columns: Columns,
        sums: &mut [Line],
    ) {
        let mut scales = SlabScales::for_integers(self.scheme);
        dispatch_dot!(isa, |d| {
            columns.clear(d.simd(), sums);
            for (strip, codes) in slabs.enumerate() {
                self.advance_scales(d.simd(), strip, columns, &mut scales);
                integers::multiply(d, x(strip), self.scheme.levels, codes, &scales, columns, sums);
            }
        })
    }
}

fn blank_lines() -> [Line; GATHERED_ROWS] {
    [Line::ZERO; GATHERED_ROWS]
}
