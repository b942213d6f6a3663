//! Rows times a packed matrix.

use std::ops::Range;

use crate::cpu::{BAND_ROWS, Cpu};
use crate::matrix::pairs::{self, Apart};
use crate::matrix::planes::Runs;
use crate::matrix::{Format, Matrix, coded, plain};
use crate::pool::{Disjoint, Pool};
use crate::quantized::{self, Int4, Int8, QuantizedLine};
use crate::rows::{Line, Rows, WIDTH};
use crate::simd::{Isa, dispatch, dispatch_dot};
use crate::tile::{self, Multiplier, Slab, Sums};
#[cfg(target_arch = "x86_64")]
use crate::{matrix::pairs::Together, simd::Detected, tile::compile};
use tailrace_backend::Epilogue;

const LINES_PER_TASK: usize = 64;

impl Cpu {
    /// Multiplies `x` by `matrix`, adds its bias, and puts the result into `out` through `epilogue`.
    /// An instruction set that [rounds to bf16](Isa::rounds_to_bf16) does so to `x`, if the matrix is in bf16.
    pub fn matmul(&mut self, x: &Rows, matrix: &Matrix, epilogue: Epilogue, out: &mut Rows) {
        self.matmul_on(self.isa, x, matrix, epilogue, out);
    }

    /// Multiplies as [`Cpu::matmul`] does, but `x` is never rounded to bf16.
    pub fn matmul_in_f32(&mut self, x: &Rows, matrix: &Matrix, epilogue: Epilogue, out: &mut Rows) {
        self.matmul_on(self.isa.without_rounding(), x, matrix, epilogue, out);
    }

    fn matmul_on(&mut self, isa: Isa, x: &Rows, matrix: &Matrix, epilogue: Epilogue, out: &mut Rows) {
        let rows = x.count();
        let panels = matrix.panels();
        assert!(
            x.width() == matrix.in_features && out.width().div_ceil(crate::epilogue::panel_columns(epilogue)) == panels
        );
        match epilogue {
            Epilogue::Add => assert_eq!(out.count(), rows),
            _ => out.reset(rows),
        }
        self.reserve(rows, matrix.in_features);
        if matrix.format.is_integer() {
            let quantized = &mut self.quantized[..x.strips() * rows];
            convert(
                isa,
                &mut self.pool,
                quantized,
                rows,
                #[inline(always)]
                |strip, row| QuantizedLine::new(&x.strip(strip)[row], &matrix.factors[strip]),
            );
        } else if isa.rounds_to_bf16() && matches!(matrix.format, Format::Bf16 | Format::Bf16In12) {
            let rounded = &mut self.rounded[..x.strips().div_ceil(2) * rows];
            let line = |strip: usize, row: usize| x.lines().get(strip * rows + row).unwrap_or(&Line::ZERO);
            convert(
                isa,
                &mut self.pool,
                rounded,
                rows,
                #[inline(always)]
                |two, row| pairs::round_together([line(2 * two, row), line(2 * two + 1, row)]),
            );
        }
        let out = out.share();
        let bands = rows.div_ceil(BAND_ROWS);
        let quantized = &self.quantized[..];
        let rounded = &self.rounded[..];
        self.pool.run_with(&mut self.sums, bands * panels, |sums, task| {
            let (band, panel) = (task / panels, task % panels);
            let band = rows * band / bands..rows * (band + 1) / bands;
            let first_row = band.start;
            let sums = &mut sums[..band.len()];
            multiply_panel(isa, &Band { x, quantized, rounded, rows: band }, matrix, panel, sums);
            dispatch!(isa, |s| {
                if let Some(bias) = matrix.bias.get(panel) {
                    sums.iter_mut()
                        .for_each(|line| line.iter_mut().zip(bias.iter()).for_each(|(sum, bias)| *sum += bias));
                }
                // SAFETY: no other task has both this band and this panel.
                unsafe { crate::epilogue::store(epilogue, s, sums, &out, first_row, panel) }
            })
        });
    }
}

/// Fills `out`, which is `[strip, row]`.
#[inline(always)]
fn convert<T: Send>(isa: Isa, pool: &mut Pool, out: &mut [T], rows: usize, line: impl Fn(usize, usize) -> T + Sync) {
    let len = out.len();
    let out = Disjoint::new(out);
    pool.run(len.div_ceil(LINES_PER_TASK), |task| {
        let range = task * LINES_PER_TASK..len.min((task + 1) * LINES_PER_TASK);
        // SAFETY: each task has its own lines.
        let out = unsafe { out.slice(range.clone()) };
        dispatch!(isa.for_shuffles(), |_s| {
            for (out, index) in out.iter_mut().zip(range) {
                *out = line(index / rows, index % rows);
            }
        })
    });
}

/// Some rows of a product's input, in each form that a matrix may want.
struct Band<'a> {
    x: &'a Rows,
    quantized: &'a [QuantizedLine],
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    rounded: &'a [Line],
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
    if !matrix.sections.is_empty() {
        let (section, panel) = matrix.locate_panel(panel);
        return multiply_panel(isa.without_rounding(), band, &matrix.sections[section], panel, sums);
    }
    let slabs = matrix.panel(panel);
    let x = band.of(band.x.lines());
    let quantized = band.of(band.quantized);
    match (matrix.format, isa.0) {
        #[cfg(target_arch = "x86_64")]
        (Format::Bf16, Detected::Avx512Bf16(m)) => {
            let as_slab = |runs, count| Together { slabs: plain::Bf16(runs), count };
            compile!(m, multiply_slabs(m, band.of(band.rounded), matrix.panel_in_twos(panel), as_slab, sums))
        }
        #[cfg(target_arch = "x86_64")]
        (Format::Bf16In12, Detected::Avx512Bf16(m)) => {
            let codebook = &matrix.codebooks[panel];
            let x = band.of(band.rounded);
            let as_slab = |runs, count| Together { slabs: codebook.slab(runs), count };
            compile!(m, multiply_slabs(m, x, matrix.panel_in_twos(panel), as_slab, sums));
            codebook
                .correct(|depth| x(depth / WIDTH / 2).iter().map(move |line| pairs::rounded_value(line, depth)), sums);
        }
        (Format::F32, _) => dispatch!(isa, |s| multiply_slabs(s, x, slabs, |runs, _| plain::F32(runs), sums)),
        (Format::F16, _) => dispatch!(isa, |s| multiply_slabs(s, x, slabs, |runs, _| plain::F16(runs), sums)),
        (Format::Bf16, _) => dispatch!(isa, |s| multiply_slabs(s, x, slabs, |runs, _| Apart(plain::Bf16(runs)), sums)),
        (Format::Bf16In12, _) => {
            let codebook = &matrix.codebooks[panel];
            dispatch!(isa, |s| multiply_slabs(s, x, slabs, |runs, _| Apart(codebook.slab(runs)), sums));
            codebook.correct(|depth| x(depth / WIDTH).iter().map(move |line| line[depth % WIDTH]), sums);
        }
        (Format::Coded(bits), _) => {
            coded::multiply_panel(isa, bits, band.x, band.rows.clone(), slabs, matrix.scalings[panel], sums)
        }
        (Format::Scaled(scheme), _) => {
            matrix.scaled_panel(scheme, panel).multiply(isa, band.x, band.rows.clone(), slabs, sums)
        }
        (Format::Sections { .. }, _) => unreachable!("a section is of one format"),
        (Format::Int8, _) => dispatch_dot!(isa, |d| quantized::multiply_panel::<_, Int8>(d, quantized, slabs, sums)),
        (Format::Int4, _) => dispatch_dot!(isa, |d| quantized::multiply_panel::<_, Int4>(d, quantized, slabs, sums)),
    }
}

#[inline(always)]
fn multiply_slabs<'a, M: Multiplier, W: Slab, T>(
    m: M,
    x: impl Fn(usize) -> &'a [Line],
    slabs: impl Iterator<Item = (Runs<'a>, T)>,
    as_slab: impl Fn(Runs<'a>, T) -> W,
    sums: &mut [Line],
) {
    for (strip, (runs, beside)) in slabs.enumerate() {
        let mode = if strip == 0 { Sums::Start } else { Sums::Continue };
        tile::multiply(m, x(strip), as_slab(runs, beside), sums, mode, runs.ahead());
    }
}
