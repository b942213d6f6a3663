//! Packs a checkpoint's tensors, a panel at a time, so that loading never holds a second copy.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use super::planes::Planes;
use super::twelve::Codebook;
use super::{Format, Matrix, plain};
use crate::pool::Disjoint;
use crate::quantized::{self, Int4, Int8, balance};
use crate::rows::{Line, WIDTH};
use crate::{Cpu, Error};

/// Past one outlier in this many weights, correcting them costs more than 12 bits save.
const WEIGHTS_PER_OUTLIER: usize = 500;
const SAMPLED_PANELS: usize = 4;

/// Fills the slice with a column's weights, and those of the columns after it.
pub type ReadColumns<'a> = dyn Fn(usize, &mut [f32]) -> io::Result<()> + Sync + 'a;

/// One linear layer of a checkpoint.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub columns: usize,
    pub read: &'a ReadColumns<'a>,
    pub bias: Option<&'a [f32]>,
}

/// How layers with the same input become one matrix.
#[derive(Clone, Copy)]
pub enum Fusion<'a> {
    /// Their columns follow each other.
    Stacked(&'a [Part<'a>]),
    /// Each panel has 32 columns of `gate`, then the same 32 of `up`, for [`Epilogue::GatedSilu`](crate::Epilogue).
    Gated { gate: Part<'a>, up: Part<'a> },
}

impl<'a> Fusion<'a> {
    /// The columns of a gated matrix whose gate has this many.
    pub fn gated_columns(gate_columns: usize) -> usize {
        gate_columns.div_ceil(WIDTH / 2) * WIDTH
    }

    fn columns(self) -> usize {
        match self {
            Self::Stacked(parts) => parts.iter().map(|part| part.columns).sum(),
            Self::Gated { gate, .. } => Self::gated_columns(gate.columns),
        }
    }

    /// What fills a panel: a part, which of its columns, and where in the panel they go.
    fn sources(self, panel: usize) -> Vec<(Part<'a>, Range<usize>, usize)> {
        let mut sources = Vec::new();
        match self {
            Self::Stacked(parts) => {
                let mut first = 0;
                for &part in parts {
                    let (start, end) = (first.max(panel * WIDTH), (first + part.columns).min((panel + 1) * WIDTH));
                    if start < end {
                        sources.push((part, start - first..end - first, start % WIDTH));
                    }
                    first += part.columns;
                }
            }
            Self::Gated { gate, up } => {
                let columns = panel * WIDTH / 2..gate.columns.min((panel + 1) * WIDTH / 2);
                sources.extend([(gate, columns.clone(), 0), (up, columns, WIDTH / 2)]);
            }
        }
        sources
    }

    /// Reads a panel into `weights` as `[column, padded depth]`.
    fn read(self, panel: usize, depth: usize, weights: &mut Vec<f32>) -> io::Result<()> {
        let padded = depth.next_multiple_of(WIDTH);
        weights.clear();
        weights.resize(WIDTH * padded, 0.0);
        for (part, columns, place) in self.sources(panel) {
            let target = &mut weights[place * padded..][..columns.len() * padded];
            if padded == depth {
                (part.read)(columns.start, target)?;
            } else {
                for (column, target) in columns.zip(target.chunks_exact_mut(padded)) {
                    (part.read)(column, &mut target[..depth])?;
                }
            }
        }
        Ok(())
    }

    fn bias(self) -> Vec<Line> {
        let mut lines = Vec::new();
        let panels = self.columns().div_ceil(WIDTH);
        for panel in 0..panels {
            for (part, columns, place) in self.sources(panel) {
                if let Some(bias) = part.bias {
                    lines.resize(panels, Line::ZERO);
                    lines[panel][place..place + columns.len()].copy_from_slice(&bias[columns]);
                }
            }
        }
        lines
    }

    /// Shows `look` a few panels, spread over the matrix.
    fn sample(self, depth: usize, mut look: impl FnMut(&[f32])) -> io::Result<()> {
        let (panels, mut weights) = (self.columns().div_ceil(WIDTH), Vec::new());
        (0..panels)
            .step_by(panels.div_ceil(SAMPLED_PANELS))
            .try_for_each(|panel| self.read(panel, depth, &mut weights).map(|()| look(&weights)))
    }

    fn factors(self, depth: usize, input_squares: Option<&[f32]>) -> io::Result<Vec<Line>> {
        let Some(input_squares) = input_squares else { return Ok(vec![Line([1.0; WIDTH]); depth.div_ceil(WIDTH)]) };
        let mut squares = vec![0.0; depth];
        self.sample(depth, |weights| balance::add_squares(weights, &mut squares))?;
        Ok(balance::factors(&squares, input_squares))
    }

    /// Judged on a few panels. A wrong guess costs speed, never a weight.
    fn suits_twelve_bits(self, depth: usize) -> io::Result<bool> {
        let (mut seen, mut outliers) = (0, 0);
        self.sample(depth, |weights| {
            outliers += Codebook::count_outliers(weights);
            seen += weights.len();
        })?;
        Ok(outliers * WEIGHTS_PER_OUTLIER <= seen)
    }
}

impl Cpu {
    /// Packs a matrix, rounding its weights if `format` cannot hold them. One that does not suit
    /// `Bf16In12` becomes `Bf16`. An integer format does better if it is told the mean square of each input.
    pub fn pack(
        &mut self,
        fusion: Fusion<'_>,
        depth: usize,
        mut format: Format,
        input_squares: Option<&[f32]>,
    ) -> Result<Matrix, Error> {
        let columns = fusion.columns();
        assert!(columns > 0 && depth > 0);
        if format == Format::Bf16In12 && !fusion.suits_twelve_bits(depth).map_err(Error::Read)? {
            format = Format::Bf16;
        }
        let factors =
            if format.is_integer() { fusion.factors(depth, input_squares).map_err(Error::Read)? } else { Vec::new() };
        let (panels, panel_bytes) = (columns.div_ceil(WIDTH), format.matrix_bytes(WIDTH, depth));
        let mut slabs = self.arena.take(panels * panel_bytes)?;
        let mut codebooks = vec![Codebook::default(); if format == Format::Bf16In12 { panels } else { 0 }];
        let (shared_slabs, shared_codebooks) = (Disjoint::new(slabs.bytes_mut()), Disjoint::new(&mut codebooks));
        let (isa, strips, failure) = (self.isa, depth.div_ceil(WIDTH), OnceLock::new());
        self.pool.run_with(
            &mut vec![(Vec::new(), Vec::new()); self.pool.threads()],
            panels,
            |(weights, bytes), panel| {
                if let Err(error) = fusion.read(panel, depth, weights) {
                    _ = failure.set(error);
                    return;
                }
                bytes.clear();
                bytes.resize(panel_bytes, 0);
                match format {
                    Format::F32 => transpose(weights, bytes, plain::F32::set_column),
                    Format::F16 => transpose(weights, bytes, plain::F16::set_column),
                    Format::Bf16 => transpose(weights, bytes, plain::Bf16::set_column),
                    Format::Int8 => quantized::pack::<Int8>(isa, weights, &factors, bytes),
                    Format::Int4 => quantized::pack::<Int4>(isa, weights, &factors, bytes),
                    Format::Bf16In12 => {
                        // SAFETY: each task has a panel of its own.
                        let codebook = unsafe { shared_codebooks.slice(panel..panel + 1) };
                        codebook[0] = Codebook::pack(weights, bytes);
                    }
                }
                for (index, slab) in (panel * strips..).zip(bytes.chunks_exact(format.slab_bytes())) {
                    // SAFETY: each task has a panel of its own.
                    unsafe { Planes::new(format, panels * strips).store(&shared_slabs, index, slab) };
                }
            },
        );
        match failure.into_inner() {
            Some(error) => Err(Error::Read(error)),
            None => {
                Ok(Matrix { format, columns, depth, slabs: slabs.freeze(), codebooks, factors, bias: fusion.bias() })
            }
        }
    }
}

fn transpose(weights: &[f32], panel: &mut [u8], set_column: impl Fn(&mut [u8], usize, &[f32; WIDTH])) {
    let groups = weights.as_chunks().0;
    let slabs = groups.len() / WIDTH;
    for (index, slab) in panel.chunks_exact_mut(panel.len() / slabs).enumerate() {
        (0..WIDTH).for_each(|column| set_column(slab, column, &groups[column * slabs + index]));
    }
}
