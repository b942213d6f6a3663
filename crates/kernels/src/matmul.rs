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
        self.matmul_groups_on(isa, x, 1, |_| (0..x.count(), matrix), epilogue, out);
    }

    /// Multiplies each of `num_groups` runs of rows by a matrix of its own, all in one job. The runs follow each other,
    /// and may be empty. A row gets the bits that [`Cpu::matmul`] would give it.
    pub fn matmul_groups<'a>(
        &mut self,
        x: &Rows,
        num_groups: usize,
        group: impl Fn(usize) -> (Range<usize>, &'a Matrix) + Sync,
        epilogue: Epilogue,
        out: &mut Rows,
    ) {
        self.matmul_groups_on(self.isa, x, num_groups, group, epilogue, out);
    }

    fn matmul_groups_on<'a>(
        &mut self,
        isa: Isa,
        x: &Rows,
        num_groups: usize,
        group: impl Fn(usize) -> (Range<usize>, &'a Matrix) + Sync,
        epilogue: Epilogue,
        out: &mut Rows,
    ) {
        let panels = out.width().div_ceil(crate::epilogue::panel_columns(epilogue));
        match epilogue {
            Epilogue::Add => assert_eq!(out.count(), x.count()),
            _ => out.reset(x.count()),
        }
        self.reserve(x.count(), x.width());
        self.bands.clear();
        for index in 0..num_groups {
            let (rows, matrix) = group(index);
            assert!(rows.start == self.bands.last().map_or(0, |(last, _)| last.end));
            assert!(x.width() == matrix.in_features && matrix.panels() == panels);
            let count = rows.len().div_ceil(BAND_ROWS);
            let edge = |band: usize| rows.start + rows.len() * band / count;
            self.bands.extend((0..count).map(|band| (edge(band)..edge(band + 1), index)));
        }
        assert!(x.count() == self.bands.last().map_or(0, |(last, _)| last.end));
        self.multiply_bands(isa, x, &|index| group(index).1, panels, epilogue, out);
    }

    /// Each task is one panel for one of `self.bands`.
    fn multiply_bands<'a>(
        &mut self,
        isa: Isa,
        x: &Rows,
        matrix_of: &(dyn Fn(usize) -> &'a Matrix + Sync),
        panels: usize,
        epilogue: Epilogue,
        out: &mut Rows,
    ) {
        self.convert_input(isa, x, matrix_of);
        let out = out.share();
        let Self { pool, sums, bands, quantized, rounded, .. } = self;
        pool.run_with(sums, bands.len() * panels, |sums, task| {
            let (rows, group) = &bands[task / panels];
            let (matrix, panel) = (matrix_of(*group), task % panels);
            let sums = &mut sums[..rows.len()];
            multiply_panel(isa, &Band { x, quantized, rounded, rows: rows.clone() }, matrix, panel, sums);
            dispatch!(isa, |s| {
                if let Some(bias) = matrix.bias.get(panel) {
                    sums.iter_mut().for_each(|line| *line = line.plus(s, bias));
                }
                // SAFETY: no other task has both this band and this panel.
                unsafe { crate::epilogue::store(epilogue, s, sums, &out, rows.start, panel) }
            })
        });
    }

    /// Quantises or rounds `x`, if the matrices want it so.
    fn convert_input<'a>(&mut self, isa: Isa, x: &Rows, matrix_of: &(dyn Fn(usize) -> &'a Matrix + Sync)) {
        let Self { pool, bands, quantized, rounded, .. } = self;
        let rows = x.count();
        let has_format = |wanted: fn(Format) -> bool| bands.iter().any(|&(_, group)| wanted(matrix_of(group).format));
        if has_format(Format::is_integer) {
            let lines = |strip: usize, group: usize| {
                let factors = matrix_of(group).factors.get(strip).unwrap_or(&Line::ZERO);
                #[inline(always)]
                move |row: usize| QuantizedLine::new(&x.strip(strip)[row], factors)
            };
            convert(isa, pool, &mut quantized[..x.strips() * rows], bands, lines);
        }
        if isa.rounds_to_bf16() && has_format(|format| matches!(format, Format::Bf16 | Format::Bf16In12)) {
            let line = |strip: usize, row: usize| x.lines().get(strip * rows + row).unwrap_or(&Line::ZERO);
            let lines = |two: usize, _| {
                #[inline(always)]
                move |row: usize| pairs::round_together([line(2 * two, row), line(2 * two + 1, row)])
            };
            convert(isa, pool, &mut rounded[..x.strips().div_ceil(2) * rows], bands, lines);
        }
    }
}

/// Fills `out`, which is `[strip, row]`. `lines(strip, group)` converts the rows of one band in one strip.
#[inline(always)]
fn convert<T: Send, F: Fn(usize) -> T>(
    isa: Isa,
    pool: &mut Pool,
    out: &mut [T],
    bands: &[(Range<usize>, usize)],
    lines: impl Fn(usize, usize) -> F + Sync,
) {
    let Some(rows) = bands.last().map(|(last, _)| last.end) else { return };
    // A piece is one band's rows in one strip.
    let pieces = out.len() / rows * bands.len();
    let pieces_per_task = (LINES_PER_TASK * bands.len()).div_ceil(rows);
    let out = Disjoint::new(out);
    pool.run(pieces.div_ceil(pieces_per_task), |task| {
        dispatch!(isa.for_shuffles(), |_s| {
            for piece in task * pieces_per_task..pieces.min((task + 1) * pieces_per_task) {
                let (strip, (band, group)) = (piece / bands.len(), &bands[piece % bands.len()]);
                let line = lines(strip, *group);
                // SAFETY: each task has its own pieces.
                let out = unsafe { out.slice(strip * rows + band.start..strip * rows + band.end) };
                for (out, row) in out.iter_mut().zip(band.clone()) {
                    *out = line(row);
                }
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
