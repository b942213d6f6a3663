//! A matrix in a GPU's memory, laid out as `cuda/matrices.cu` reads it.
//!
//! Integer weights keep the codes that the CPU has. All others become f16, the one 16-bit format that every GPU from the
//! T4 on multiplies. Each column is first divided by a power of two, which lets f16 hold bf16 weights exactly.

use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};

use half::f16;
use half::slice::HalfFloatSliceExt;
use tailrace_kernels::{Cpu, Format, Matrix, Rows, Shape};
use tailrace_model::Error;

use crate::driver::{GpuBuffer, Stream};
use crate::kernels::GROUP;

/// What the driver rounds a large allocation up to.
const PAGE_BYTES: usize = 2 << 20;
/// A column is scaled to give this exponent to its largest weight, or to its largest scale, which a level of up to 2^7
/// multiplies.
const WEIGHT_EXPONENT: i32 = 14;
const SCALE_EXPONENT: i32 = 7;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GpuCoding {
    F16 = 16,
    Int8 = 8,
    Int4 = 4,
}

impl GpuCoding {
    fn of(format: Format) -> Self {
        match format {
            Format::Int8 => Self::Int8,
            Format::Int4 => Self::Int4,
            _ => Self::F16,
        }
    }

    pub fn pick<T>(self, [f16, int8, int4]: [T; 3]) -> T {
        match self {
            Self::F16 => f16,
            Self::Int8 => int8,
            Self::Int4 => int4,
        }
    }

    /// Returns one column's bytes of codes, and its number of scales.
    fn column_sizes(self, groups: usize) -> [usize; 2] {
        [groups * GROUP * self as usize / 8, if self == Self::F16 { 0 } else { groups }]
    }
}

pub struct GpuMatrix {
    pub(crate) coding: GpuCoding,
    /// The output features are padded to a multiple of `GROUP`.
    pub(crate) out_features: usize,
    pub(crate) groups: usize,
    pub(crate) codes: GpuBuffer,
    pub(crate) group_scales: GpuBuffer,
    pub(crate) column_scales: GpuBuffer,
    pub(crate) bias: GpuBuffer,
    pub(crate) factors: GpuBuffer,
}

/// One column's part of each buffer.
struct ColumnBuffers<'a> {
    index: usize,
    codes: &'a mut [u8],
    group_scales: &'a mut [f16],
    scale: &'a mut f32,
}

pub(crate) fn bytes(Shape { format, out_features, in_features, .. }: Shape) -> usize {
    let [codes, scales] = GpuCoding::of(format).column_sizes(in_features.div_ceil(GROUP));
    let out_features = out_features.next_multiple_of(GROUP);
    let allocated = |bytes: usize| if bytes > PAGE_BYTES / 2 { bytes.next_multiple_of(PAGE_BYTES) } else { bytes };
    allocated(out_features * codes)
        + allocated(2 * out_features * scales)
        + size_of::<f32>() * (2 * out_features + in_features)
}

impl GpuMatrix {
    pub(crate) fn upload(matrix: &Matrix, cpu: &mut Cpu, stream: &Stream) -> Result<Self, Error> {
        let shape = matrix.shape();
        let coding = GpuCoding::of(shape.format);
        let out_features = shape.out_features.next_multiple_of(GROUP);
        let groups = shape.in_features.div_ceil(GROUP);
        let [code_bytes, scales] = coding.column_sizes(groups);
        let mut codes = vec![0; out_features * code_bytes];
        let mut group_scales = vec![f16::ZERO; out_features * scales];
        let mut column_scales = vec![0.0; out_features];
        let mut spare = &mut group_scales[..];
        let parts = codes.chunks_exact_mut(code_bytes).zip(&mut column_scales).take(shape.out_features).enumerate();
        let mut parts = Vec::from_iter(parts.map(|(index, (codes, scale))| ColumnBuffers {
            index,
            codes,
            group_scales: spare.split_off_mut(..scales).unwrap_or_default(),
            scale,
        }));
        // A panel's columns share cache lines, so one thread takes them all.
        let Ok(()) = cpu.try_each(&Vec::from_iter(parts.chunks_mut(GROUP).map(Mutex::new)), |panel| {
            let mut panel = panel.lock().unwrap_or_else(PoisonError::into_inner);
            panel.iter_mut().for_each(|column| match coding {
                GpuCoding::F16 => column.fill_with_halves(matrix),
                _ => column.fill_with_codes(matrix, coding),
            });
            Ok::<_, Infallible>(())
        });
        Ok(Self {
            coding,
            out_features,
            groups,
            codes: stream.upload(&codes)?,
            group_scales: stream.upload(&group_scales)?,
            column_scales: stream.upload(&column_scales)?,
            bias: stream.upload(&matrix.bias())?,
            factors: stream.upload(&matrix.factors())?,
        })
    }
}

/// Divides by the power of two that gives the largest value this exponent, and returns that power.
fn narrow(values: &mut [f32], exponent: i32, out: &mut [f16]) -> f32 {
    let peak = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
    let scale = 2f32.powi((peak >> 23).max(32) as i32 - 127 - exponent);
    values.iter_mut().for_each(|value| *value /= scale);
    out.convert_from_f32_slice(values);
    scale
}

impl ColumnBuffers<'_> {
    fn fill_with_halves(&mut self, matrix: &Matrix) {
        let in_features = matrix.shape().in_features;
        let mut row = Rows::new(1, in_features);
        let mut values = vec![0.0; in_features];
        let mut halves = vec![f16::ZERO; in_features];
        matrix.read_column(self.index, &mut row, 0);
        row.read(0, 0, &mut values);
        *self.scale = narrow(&mut values, WEIGHT_EXPONENT, &mut halves);
        self.codes.as_chunks_mut().0.iter_mut().zip(halves).for_each(|(bytes, half)| *bytes = half.to_le_bytes());
    }

    fn fill_with_codes(&mut self, matrix: &Matrix, coding: GpuCoding) {
        let mut scales = Vec::with_capacity(self.group_scales.len());
        for ((codes, scale), out) in matrix.codes(self.index).zip(self.codes.chunks_exact_mut(8 * coding as usize)) {
            match coding {
                GpuCoding::Int4 => {
                    out.iter_mut().zip(codes.as_chunks().0).for_each(|(byte, [low, high])| *byte = low | high << 4)
                }
                _ => out.copy_from_slice(&codes),
            }
            scales.push(scale);
        }
        *self.scale = narrow(&mut scales, SCALE_EXPONENT, self.group_scales);
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn bf16_weights_far_outside_f16s_range_are_held_exactly() {
        for peak in [3e-20, 1e-6, 0.7, 4e9] {
            let weights = [1.0, -0.37, 1e-3, -1e-9].map(|share| bf16::from_f32(peak * share).to_f32());
            let mut halves = [f16::ZERO; 4];
            let scale = narrow(&mut weights.clone(), WEIGHT_EXPONENT, &mut halves);
            assert_eq!(halves.map(|half| half.to_f32() * scale), weights);
        }
    }
}
