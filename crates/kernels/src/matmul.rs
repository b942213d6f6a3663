//! Rows times a packed matrix.

use std::ops::Range;

use crate::matrix::pairs::{Apart, PairLine};
use crate::matrix::planes::Runs;
use crate::matrix::{Format, Matrix, coded, plain};
use crate::quantized::{self, Int4, Int8, QuantizedLine};
use crate::rows::{Line, Rows};
use crate::simd::dot::dispatch_dot;
use crate::simd::{Isa, dispatch};
use crate::tile::{self, Multiplier, Slab, Sums};
use crate::{Cpu, Epilogue};
#[cfg(target_arch = "x86_64")]
use crate::{matrix::pairs::Together, simd::Detected, tile::compile};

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
        self.reserve(rows, matrix.depth);
        if matrix.format.is_integer() {
            x.convert(
                isa,
                &mut self.pool,
                &mut self.quantized,
                #[inline(always)]
                |line, strip| QuantizedLine::new(line, &matrix.factors[strip]),
            );
        } else if isa.rounds_to_bf16() && matches!(matrix.format, Format::Bf16 | Format::Bf16In12) {
            x.convert(
                isa,
                &mut self.pool,
                &mut self.rounded,
                #[inline(always)]
                |line, _| PairLine::round(line),
            );
        }
        let (out, bands) = (out.share(), rows.div_ceil(BAND_ROWS));
        let (quantized, rounded) = (&self.quantized[..], &self.rounded[..]);
        self.pool.run_with(&mut self.sums, bands * panels, |sums, task| {
            let (band, panel) = (task / panels, task % panels);
            let band = rows * band / bands..rows * (band + 1) / bands;
            let (first_row, sums) = (band.start, &mut sums[..band.len()]);
            multiply_panel(isa, &Band { x, quantized, rounded, rows: band }, matrix, panel, sums);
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

/// Some rows of a product's input, in each form that a matrix may want.
struct Band<'a> {
    x: &'a Rows,
    quantized: &'a [QuantizedLine],
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    rounded: &'a [PairLine],
    rows: Range<usize>,
}

impl Band<'_> {
    /// Picks the band's part of a strip from `lines`, which are `[strip, row]`.
    #[inline(always)]
    fn of<'a, X>(&self, lines: &'a [X]) -> impl Fn(usize) -> &'a [X] + Copy {
        move |strip| &lines[strip * self.x.count()..][self.rows.clone()]
    }
}

fn multiply_panel(isa: Isa, band: &Band, matrix: &Matrix, panel: usize, sums: &mut [Line]) {
    let (slabs, x, quantized) = (matrix.panel(panel), band.of(band.x.lines()), band.of(band.quantized));
    match (matrix.format, isa.0) {
        #[cfg(target_arch = "x86_64")]
        (Format::Bf16, Detected::Avx512Bf16(m)) => {
            compile!(m, multiply_slabs(m, band.of(band.rounded), slabs, |runs| Together(plain::Bf16(runs)), sums))
        }
        #[cfg(target_arch = "x86_64")]
        (Format::Bf16In12, Detected::Avx512Bf16(m)) => {
            let (codebook, x) = (&matrix.codebooks[panel], band.of(band.rounded));
            compile!(m, multiply_slabs(m, x, slabs, |runs| Together(codebook.slab(runs)), sums));
            codebook.correct(x, PairLine::value, sums);
        }
        (Format::F32, _) => dispatch!(isa, |s| multiply_slabs(s, x, slabs, plain::F32, sums)),
        (Format::F16, _) => dispatch!(isa, |s| multiply_slabs(s, x, slabs, plain::F16, sums)),
        (Format::Bf16, _) => dispatch!(isa, |s| multiply_slabs(s, x, slabs, |runs| Apart(plain::Bf16(runs)), sums)),
        (Format::Bf16In12, _) => {
            let codebook = &matrix.codebooks[panel];
            dispatch!(isa, |s| multiply_slabs(s, x, slabs, |runs| Apart(codebook.slab(runs)), sums));
            codebook.correct(x, |line, depth| line[depth], sums);
        }
        (Format::Coded(bits), _) => {
            coded::multiply_panel(isa, bits, band.x, band.rows.clone(), slabs, matrix.scalings[panel], sums)
        }
        (Format::Int8, _) => dispatch_dot!(isa, |d| quantized::multiply_panel::<_, Int8>(d, quantized, slabs, sums)),
        (Format::Int4, _) => dispatch_dot!(isa, |d| quantized::multiply_panel::<_, Int4>(d, quantized, slabs, sums)),
    }
}

#[inline(always)]
fn multiply_slabs<'a, M: Multiplier, W: Slab, const DEPTH: usize>(
    m: M,
    x: impl Fn(usize) -> &'a [Line<DEPTH>],
    slabs: impl Iterator<Item = (Runs<'a>, &'a [u8])>,
    as_slab: impl Fn(Runs<'a>) -> W,
    sums: &mut [Line],
) {
    for (strip, (runs, _)) in slabs.enumerate() {
        let mode = if strip == 0 { Sums::Start } else { Sums::Continue };
        tile::multiply(m, x(strip), as_slab(runs), sums, mode, runs.ahead());
    }
}
