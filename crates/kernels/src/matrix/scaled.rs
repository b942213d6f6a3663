//! The scales of weights that follow a [`Scheme`], beside their [codes](super::codes).
//!
//! After its runs a slab has, for [`ScaleType::Steps`], an f16 factor for each column. Then each group along the depth
//! has a scale for each column in the scheme's type, and a byte of zero point for each column if the scheme has those.

use std::array::from_fn;
use std::ops::Range;

use half::f16;
use tailrace_backend::scheme::{ScaleType, ScaledBlock, Scheme, widen_e8m0};

use super::codes::{self, E4M3_PER_F16, Factors, QUARTER, e4m3_as_f16};
use super::planes::{RUN, Runs};
use crate::rows::{Line, Rows, WIDTH};
use crate::simd::{self, Isa, Simd, dispatch};
use crate::tile::Sums;

const BLOCKS: usize = WIDTH / ScaledBlock::LEN;
/// A reordered matrix gathers its inputs for this many rows at a time.
const GATHERED_ROWS: usize = 36;

/// Where a slab's scales lie.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    scheme: Scheme,
    factors_len: usize,
    scales_len: usize,
    group_len: usize,
}

impl Layout {
    #[inline(always)]
    pub const fn of(scheme: Scheme) -> Self {
        let (factor_size, scale_size) = match scheme.scale {
            ScaleType::F32 => (0, 4),
            ScaleType::F16 | ScaleType::Bf16 => (0, 2),
            ScaleType::E8m0 | ScaleType::E4m3 => (0, 1),
            ScaleType::Steps => (2, 1),
        };
        let scales_len = scale_size * WIDTH;
        let group_len = scales_len + if scheme.has_zeros { WIDTH } else { 0 };
        Self { scheme, factors_len: factor_size * WIDTH, scales_len, group_len }
    }

    #[inline(always)]
    const fn groups(self) -> usize {
        WIDTH / self.scheme.group as usize
    }

    pub const fn bytes(self) -> usize {
        self.factors_len + self.groups() * self.group_len
    }

    fn write(self, blocks: &[ScaledBlock; BLOCKS], column: usize, out: &mut [u8]) {
        let put = |out: &mut [u8], bytes: &[u8]| out[column * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        let (factors, groups) = out.split_at_mut(self.factors_len);
        if self.scheme.scale == ScaleType::Steps {
            put(factors, &f16::from_f32(blocks[0].factor).to_le_bytes());
        }
        for (block, group) in blocks.iter().step_by(BLOCKS / self.groups()).zip(groups.chunks_mut(self.group_len)) {
            let (scales, zeros) = group.split_at_mut(self.scales_len);
            match self.scheme.scale {
                ScaleType::F32 => put(scales, &block.scale.to_le_bytes()),
                ScaleType::F16 => put(scales, &f16::from_f32(block.scale).to_le_bytes()),
                ScaleType::Bf16 => put(scales, &block.scale.to_le_bytes()[2..]),
                ScaleType::E8m0 => put(scales, &[(block.scale.to_bits() >> 23) as u8]),
                ScaleType::E4m3 => {
                    let half = f16::from_f32(block.scale / E4M3_PER_F16).to_bits();
                    put(scales, &[(half >> 8 & 0x80 | half >> 7 & 0x7f) as u8]);
                }
                ScaleType::Steps => put(scales, &[block.scale as i8 as u8]),
            }
            if self.scheme.has_zeros {
                put(zeros, &[block.zero]);
            }
        }
    }

    /// Decodes a slab's scales. `column_factors` are those of [`ScaleType::E4m3`].
    #[inline(always)]
    fn expand<S: Simd>(self, s: S, bytes: &[u8], column_factors: &Line, out: &mut Factors) {
        let (bias, unit) = codes::bias_and_unit(self.scheme.levels);
        let (factors, groups) = bytes.split_at(self.factors_len);
        for (group, quarters) in groups.chunks_exact(self.group_len).zip(out.chunks_exact_mut(BLOCKS / self.groups())) {
            let (stored, zeros) = group.split_at(self.scales_len);
            let scales = match self.scheme.scale {
                ScaleType::F32 => each(stored, f32::from_le_bytes),
                ScaleType::F16 => widen(s, each(stored, u16::from_le_bytes)),
                ScaleType::Bf16 => each(stored, |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)),
                ScaleType::E8m0 => each(stored, |[exponent]| widen_e8m0(exponent)),
                ScaleType::E4m3 => {
                    let scales = widen(s, each(stored, |[code]| e4m3_as_f16(code)));
                    simd::from_fn(|column| scales[column] * E4M3_PER_F16 * column_factors[column])
                }
                ScaleType::Steps => {
                    let steps = each(stored, |[step]| f32::from(step as i8));
                    let factors = widen(s, each(factors, u16::from_le_bytes));
                    simd::from_fn(|column| steps[column] * factors[column])
                }
            };
            let zeros = match self.scheme.has_zeros {
                true => each(zeros, |[zero]| f32::from(zero)),
                false => [f32::from(bias + self.scheme.levels.zero()); WIDTH],
            };
            for column in (0..WIDTH).step_by(S::LANES) {
                let scale = s.mul(s.read(&scales, column), s.splat(unit));
                let offset = s.sub(s.splat(0.0), s.mul(s.read(&zeros, column), scale));
                for [scales, offsets] in quarters.iter_mut() {
                    s.write(&mut **scales, column, scale);
                    s.write(&mut **offsets, column, offset);
                }
            }
        }
    }
}

/// Decodes a value for each column.
#[inline(always)]
fn each<T: Copy, const SIZE: usize>(bytes: &[u8], decode: impl Fn([u8; SIZE]) -> T) -> [T; WIDTH] {
    let values = &bytes.as_chunks().0[..WIDTH];
    simd::from_fn(|column| decode(values[column]))
}

#[inline(always)]
fn widen<S: Simd>(s: S, halves: [u16; WIDTH]) -> [f32; WIDTH] {
    let mut values = [0.0; WIDTH];
    for column in (0..WIDTH).step_by(S::LANES) {
        // SAFETY: the lanes divide the width.
        s.write(&mut values, column, unsafe { s.load_f16(halves.as_ptr().add(column)) });
    }
    values
}

/// Packs `blocks`, which is `[column, padded depth]`, into `panel`. Returns the columns' factors, if the scheme has them.
pub(super) fn pack(scheme: Scheme, blocks: &[ScaledBlock], panel: &mut [u8]) -> Option<Line> {
    let layout = Layout::of(scheme);
    let columns = blocks.as_chunks::<BLOCKS>().0;
    let strips = columns.len() / WIDTH;
    for (strip, slab) in panel.chunks_exact_mut(panel.len() / strips).enumerate() {
        let (runs, scales) = slab.split_at_mut(codes::runs(scheme.levels.bits()) * RUN);
        for (column, blocks) in columns[strip..].iter().step_by(strips).enumerate() {
            let mut codes = [0; WIDTH];
            codes.as_chunks_mut().0.iter_mut().zip(blocks).for_each(|(codes, block)| *codes = block.codes);
            codes::set_column(scheme.levels, runs, column, &codes);
            layout.write(blocks, column, scales);
        }
    }
    (scheme.scale == ScaleType::E4m3).then(|| Line(from_fn(|column| columns[column * strips][0].factor)))
}

/// One panel of a matrix, apart from its slabs.
#[derive(Clone, Copy)]
pub(crate) struct Panel<'a> {
    pub scheme: Scheme,
    pub column_factors: &'a Line,
    /// The input feature at each depth. It is empty if they are in order.
    pub input_order: &'a [u32],
}

impl Panel<'_> {
    /// Returns the very weights that a product uses.
    pub fn column(self, slab: Runs<'_>, scales: &[u8], column: usize) -> [f32; WIDTH] {
        let levels = self.scheme.levels;
        let (bias, unit) = codes::bias_and_unit(levels);
        let codes = codes::column(levels, slab, column);
        let mut factors = [[Line::ZERO; 2]; 4];
        dispatch!(Isa::PORTABLE, |s| {
            Layout::of(self.scheme).expand(s, scales, self.column_factors, &mut factors);
            simd::from_fn(
                #[inline(always)]
                |depth| {
                    let [scales, offsets] = &factors[depth / QUARTER];
                    (levels.of(codes[depth]) / unit + f32::from(bias)).mul_add(scales[column], offsets[column])
                },
            )
        })
    }

    pub fn multiply<'a>(
        self,
        isa: Isa,
        x: &Rows,
        band: Range<usize>,
        slabs: impl Iterator<Item = (Runs<'a>, &'a [u8])>,
        sums: &mut [Line],
    ) {
        let levels = self.scheme.levels;
        let mut factors = [[Line::ZERO; 2]; 4];
        let mut gathered = self.scheme.is_reordered.then(blank_lines);
        let mut inputs = self.input_order.chunks(WIDTH);
        dispatch!(isa, |s| {
            for (strip, (codes, scales)) in slabs.enumerate() {
                Layout::of(self.scheme).expand(s, scales, self.column_factors, &mut factors);
                let mode = if strip == 0 { Sums::Start } else { Sums::Continue };
                let Some((inputs, gathered)) = inputs.next().zip(gathered.as_mut()) else {
                    codes::multiply(s, levels, &x.strip(strip)[band.clone()], codes, &factors, sums, mode);
                    continue;
                };
                for (first_row, sums) in band.clone().step_by(GATHERED_ROWS).zip(sums.chunks_mut(GATHERED_ROWS)) {
                    let gathered = &mut gathered[..sums.len()];
                    gather(x, first_row, inputs, gathered);
                    codes::multiply(s, levels, gathered, codes, &factors, sums, mode);
                }
            }
        })
    }
}

fn blank_lines() -> [Line; GATHERED_ROWS] {
    [Line::ZERO; GATHERED_ROWS]
}

/// Fills each line of `out` with these `inputs` of one row, and then with zeros.
fn gather(x: &Rows, first_row: usize, inputs: &[u32], out: &mut [Line]) {
    for (depth, input) in inputs.iter().map(|&input| input as usize).enumerate() {
        let rows = &x.strip(input / WIDTH)[first_row..];
        out.iter_mut().zip(rows).for_each(|(out, row)| out[depth] = row[input % WIDTH]);
    }
    out.iter_mut().for_each(|out| out[inputs.len()..].fill(0.0));
}
