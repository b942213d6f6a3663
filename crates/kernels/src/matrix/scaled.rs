//! The scales of weights that follow a [`Scheme`], beside their [codes](super::codes).
//!
//! After its runs a slab has, for [`ScaleType::Steps`], an f16 factor for each column. Then each group along the depth
//! has a scale for each column in the scheme's type, and a byte of zero point for each column if the scheme has those.

use std::array::from_fn;
use std::ops::Range;

use half::f16;
use tailrace_backend::scheme::{ScaleType, ScaledBlock, Scheme, widen_e8m0};

use super::codes::{self, E4M3_PER_F16, Factors, QUARTER};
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
    groups: usize,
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
        Self { scheme, groups: WIDTH / scheme.group as usize, factors_len: factor_size * WIDTH, scales_len, group_len }
    }

    pub const fn bytes(self) -> usize {
        self.factors_len + self.groups * self.group_len
    }

    fn write(self, blocks: &[ScaledBlock; BLOCKS], column: usize, out: &mut [u8]) {
        let put = |out: &mut [u8], bytes: &[u8]| out[column * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        let (factors, groups) = out.split_at_mut(self.factors_len);
        if self.scheme.scale == ScaleType::Steps {
            put(factors, &f16::from_f32(blocks[0].factor).to_le_bytes());
        }
        for (block, group) in blocks.iter().step_by(BLOCKS / self.groups).zip(groups.chunks_mut(self.group_len)) {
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
        assert!(bytes.len() == self.bytes());
        let quarters = usize::from(self.scheme.group) / QUARTER;
        for group in 0..self.groups {
            let scales = bytes[self.factors_len + group * self.group_len..].as_ptr();
            for column in (0..WIDTH).step_by(S::LANES) {
                // SAFETY: the layout has a scale for each column, and a factor and a zero point wherever those are read.
                let (scale, zero) = unsafe {
                    let halves = |start: *const u8| start.cast::<u16>().wrapping_add(column);
                    let scale = match self.scheme.scale {
                        ScaleType::F32 => s.load(scales.cast::<f32>().add(column)),
                        ScaleType::F16 => s.load_f16(halves(scales)),
                        ScaleType::Bf16 => s.to_floats(s.shift_left(s.load_u16(halves(scales)), 16)),
                        ScaleType::E8m0 => {
                            s.max(s.to_floats(s.shift_left(s.load_u8(scales.add(column)), 23)), s.splat(widen_e8m0(0)))
                        }
                        ScaleType::E4m3 => {
                            let scale = s.mul(s.load_e4m3(scales.add(column)), s.splat(E4M3_PER_F16));
                            s.mul(scale, s.read(&**column_factors, column))
                        }
                        ScaleType::Steps => {
                            // Shifted into the top byte, a step keeps its sign.
                            let steps = s.convert(s.shift_left(s.load_u8(scales.add(column)), 24));
                            s.mul(s.mul(steps, s.splat(1.0 / (1 << 24) as f32)), s.load_f16(halves(bytes.as_ptr())))
                        }
                    };
                    match self.scheme.has_zeros {
                        true => (scale, s.convert(s.load_u8(scales.add(self.scales_len + column)))),
                        false => (scale, s.splat(f32::from(bias + self.scheme.levels.zero()))),
                    }
                };
                let scale = s.mul(scale, s.splat(unit));
                let offset = s.sub(s.splat(0.0), s.mul(zero, scale));
                for [scales, offsets] in &mut out[group * quarters..][..quarters] {
                    s.write(&mut **scales, column, scale);
                    s.write(&mut **offsets, column, offset);
                }
            }
        }
    }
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
        let (levels, layout) = (self.scheme.levels, Layout::of(self.scheme));
        let mut factors = [[Line::ZERO; 2]; 4];
        let mut gathered = self.scheme.is_reordered.then(blank_lines);
        let mut inputs = self.input_order.chunks(WIDTH);
        dispatch!(isa, |s| {
            for (strip, (codes, scales)) in slabs.enumerate() {
                layout.expand(s, scales, self.column_factors, &mut factors);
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
