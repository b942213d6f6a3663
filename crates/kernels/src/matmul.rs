//! Rows times a packed matrix.

use std::ops::Range;

use crate::matrix::planes::Runs;
use crate::matrix::{Format, Matrix, coded, plain};
use crate::quantized::{self, Int4, Int8, QuantizedLine};
use crate::rows::{Line, Rows};
use crate::simd::dot::dispatch_dot;
use crate::simd::{Isa, Simd, dispatch};
use crate::tile::{self, Slab, Sums};
use crate::{Cpu, Epilogue};

/// Rows in one task: enough to pay for widening each slab, few enough to stay in the L2 cache.
pub(crate) const BAND_ROWS: usize = 96;

impl Cpu {
    /// Multiplies `x` by `matrix`, adds its bias, and puts the result into `out` through `epilogue`.
    pub fn matmul(&mut self, x: &Rows, matrix: &Matrix, epilogue: Epilogue, out: &mut Rows) {
        let (isa, rows, panels) = (self.isa, x.count(), matrix.panels());
        assert!(x.width() == matrix.depth && out.width().div_ceil(epilogue.columns()) == panels);
        match epilogue {
            Epilogue::Add => assert_eq!(out.count(), rows),
            _ => out.reset(rows),
        }
        if matrix.format.is_integer() {
            self.reserve(rows, matrix.depth);
            quantized::quantize_rows(isa, &mut self.pool, x, &matrix.factors, &mut self.quantized);
        }
        let (out, bands, quantized) = (out.share(), rows.div_ceil(BAND_ROWS), &self.quantized);
        self.pool.run_with(&mut self.sums, bands * panels, |sums, task| {
            let (band, panel) = (task / panels, task % panels);
            let band = rows * band / bands..rows * (band + 1) / bands;
            let (first_row, sums) = (band.start, &mut sums[..band.len()]);
            multiply_panel(isa, x, quantized, band, matrix, panel, sums);
            dispatch!(isa, |s| {
                if let Some(bias) = matrix.bias.get(panel) {
                    sums.iter_mut()
                        .for_each(|line| line.iter_mut().zip(bias.iter()).for_each(|(sum, bias)| *sum += bias));
                }
                // SAFETY: no other task has both this band and this panel.
                unsafe { epilogue.store(s, sums, &out, first_row, panel) }
            })
        });
    }
}

fn multiply_panel(
    isa: Isa,
    x: &Rows,
    quantized: &[QuantizedLine],
    band: Range<usize>,
    matrix: &Matrix,
    panel: usize,
    sums: &mut [Line],
) {
    let slabs = matrix.panel(panel);
    let strip = |strip: usize| &quantized[strip * x.count()..][band.clone()];
    match matrix.format {
        Format::F32 => dispatch!(isa, |s| multiply_slabs(s, x, band, slabs, plain::F32, sums)),
        Format::F16 => dispatch!(isa, |s| multiply_slabs(s, x, band, slabs, plain::F16, sums)),
        Format::Bf16 => dispatch!(isa, |s| multiply_slabs(s, x, band, slabs, plain::Bf16, sums)),
        Format::Bf16In12 => {
            let codebook = &matrix.codebooks[panel];
            dispatch!(isa, |s| multiply_slabs(s, x, band.clone(), slabs, |runs| codebook.slab(runs), sums));
            codebook.correct(x, band.start, sums);
        }
        Format::Coded(bits) => coded::multiply_panel(isa, bits, x, band, slabs, matrix.scalings[panel], sums),
        Format::Int8 => dispatch_dot!(isa, |d| quantized::multiply_panel::<_, Int8>(d, strip, slabs, sums)),
        Format::Int4 => dispatch_dot!(isa, |d| quantized::multiply_panel::<_, Int4>(d, strip, slabs, sums)),
    }
}

#[inline(always)]
fn multiply_slabs<'a, S: Simd, W: Slab>(
    s: S,
    x: &Rows,
    band: Range<usize>,
    slabs: impl Iterator<Item = (Runs<'a>, &'a [u8])>,
    as_slab: impl Fn(Runs<'a>) -> W,
    sums: &mut [Line],
) {
    for (strip, (runs, _)) in slabs.enumerate() {
        let mode = if strip == 0 { Sums::Start } else { Sums::Continue };
        tile::multiply(s, &x.strip(strip)[band.clone()], as_slab(runs), sums, mode, runs.ahead());
    }
}
