//! Cuts a packed matrix, so that a shard has the very weights that the whole model has.

use std::ops::Range;

use super::planes::Planes;
use super::{Format, Fusion, Matrix, Part, Shape};
use crate::pool::Disjoint;
use crate::rows::{Rows, WIDTH};
use crate::{Cpu, Error};

#[derive(Clone, Debug, PartialEq)]
pub enum MatrixPiece {
    Whole,
    /// The piece has these ranges of output features, one after the other (column parallelism).
    OutFeatures(Vec<Range<usize>>),
    /// The piece has this range of input features (row parallelism). The products of such pieces add up to that of the
    /// whole, so only the first has the bias.
    InFeatures(Range<usize>),
}

impl MatrixPiece {
    pub fn shape(&self, whole: Shape) -> Shape {
        let format = match whole.format {
            format if self.follows_slabs(whole) => format,
            Format::Int8 | Format::Int4 => Format::F16,
            Format::Coded(_) | Format::Scaled(_) | Format::Sections { .. } => Format::F32,
            floats => floats,
        };
        match self {
            Self::Whole => whole,
            Self::OutFeatures(ranges) => Shape { format, out_features: ranges.iter().map(Range::len).sum(), ..whole },
            Self::InFeatures(range) => {
                Shape { format, in_features: range.len(), has_bias: whole.has_bias && range.start == 0, ..whole }
            }
        }
    }

    /// Says whether the piece is made of whole slabs. If not, the weights are packed anew, in a format that needs no
    /// scales.
    fn follows_slabs(&self, whole: Shape) -> bool {
        let follows = |range: &Range<usize>, len| {
            range.start.is_multiple_of(WIDTH) && (range.end.is_multiple_of(WIDTH) || range.end == len)
        };
        match self {
            Self::Whole => true,
            Self::OutFeatures(ranges) => ranges.iter().all(|range| follows(range, whole.out_features)),
            Self::InFeatures(range) => {
                let keeps_scales =
                    [range.start, range.end].iter().all(|edge| edge.is_multiple_of(whole.format.in_features_unit()));
                follows(range, whole.in_features) && keeps_scales && !is_reordered(whole.format)
            }
        }
    }
}

/// Each slab of such a matrix has inputs from all over.
fn is_reordered(format: Format) -> bool {
    matches!(format, Format::Scaled(scheme) if scheme.is_reordered)
}

impl Cpu {
    /// Cuts a piece from a matrix. The piece is copied, but the whole shares its slabs, unless they are a file's and
    /// each NUMA node needs its columns in its own memory.
    pub fn cut(&mut self, whole: &Matrix, piece: &MatrixPiece) -> Result<Matrix, Error> {
        let (columns, in_features): (Vec<usize>, _) = match piece {
            MatrixPiece::Whole if self.pinning().spans_nodes() && whole.slabs.is_of_file() => {
                let all = 0..whole.out_features;
                return self.cut(whole, &MatrixPiece::OutFeatures(vec![all]));
            }
            MatrixPiece::Whole => return Ok(whole.clone()),
            MatrixPiece::OutFeatures(ranges) => (ranges.iter().cloned().flatten().collect(), 0..whole.in_features),
            MatrixPiece::InFeatures(range) => ((0..whole.out_features).collect(), range.clone()),
        };
        let shape = piece.shape(whole.shape());
        match piece.follows_slabs(whole.shape()) {
            true if whole.sections.is_empty() => self.copy_slabs(whole, shape, &columns, in_features),
            true => self.cut_sections(whole, piece, &columns),
            false => self.pack_anew(whole, shape, &columns, in_features),
        }
    }

    /// Decodes a matrix into f32 weights.
    pub fn decode(&mut self, whole: &Matrix) -> Result<Matrix, Error> {
        let shape = Shape { format: Format::F32, ..whole.shape() };
        self.pack_anew(whole, shape, &Vec::from_iter(0..shape.out_features), 0..shape.in_features)
    }

    fn cut_sections(&mut self, whole: &Matrix, piece: &MatrixPiece, columns: &[usize]) -> Result<Matrix, Error> {
        let panels = Vec::from_iter(columns.iter().step_by(WIDTH).map(|column| whole.locate_panel(column / WIDTH)));
        let sections = panels.chunk_by(|a, b| a.0 == b.0).map(|panels| {
            let section = &whole.sections[panels[0].0];
            let features = |&(_, panel): &(usize, usize)| panel * WIDTH..section.out_features.min((panel + 1) * WIDTH);
            match piece {
                MatrixPiece::OutFeatures(_) => {
                    self.cut(section, &MatrixPiece::OutFeatures(panels.iter().map(features).collect()))
                }
                _ => self.cut(section, piece),
            }
        });
        sections.collect::<Result<_, _>>().map(Matrix::from_sections)
    }

    fn copy_slabs(
        &mut self,
        whole: &Matrix,
        shape: Shape,
        columns: &[usize],
        in_features: Range<usize>,
    ) -> Result<Matrix, Error> {
        let panels = Vec::from_iter(columns.iter().step_by(WIDTH).map(|column| column / WIDTH));
        let strips = in_features.start / WIDTH..in_features.end.div_ceil(WIDTH);
        let mut slabs = self.arena.take(shape.format.matrix_bytes(shape.out_features, shape.in_features))?;
        let planes = Planes::new(shape.format, panels.len() * strips.len());
        let shared = Disjoint::new(slabs.bytes_mut());
        self.pool.run(panels.len(), |panel| {
            let taken = whole.panel(panels[panel]).skip(strips.start).take(strips.len());
            for (index, (runs, scales)) in (panel * strips.len()..).zip(taken) {
                // SAFETY: each task has a panel of its own.
                unsafe { planes.copy(&shared, index, runs, scales) }
            }
        });
        Ok(Matrix {
            codebooks: pick(&whole.codebooks, &panels).map(|codebook| codebook.within(&in_features)).collect(),
            scalings: pick(&whole.scalings, &panels).copied().collect(),
            factors: whole.factors.get(strips).unwrap_or_default().to_vec(),
            bias: pick(&whole.bias, &panels).filter(|_| shape.has_bias).copied().collect(),
            column_factors: pick(&whole.column_factors, &panels).copied().collect(),
            input_order: whole.input_order.clone(),
            ..Matrix::bare(shape.format, shape.out_features, shape.in_features, slabs.freeze())
        })
    }

    fn pack_anew(
        &mut self,
        whole: &Matrix,
        shape: Shape,
        columns: &[usize],
        in_features: Range<usize>,
    ) -> Result<Matrix, Error> {
        let read = |first: usize, out: &mut [f32]| {
            let mut row = Rows::new(1, whole.in_features);
            for (&column, out) in columns[first..].iter().zip(out.chunks_exact_mut(in_features.len())) {
                whole.read_column(column, &mut row, 0);
                row.read(0, in_features.start, out);
            }
            Ok(())
        };
        let bias = shape.has_bias.then(|| Vec::from_iter(columns.iter().map(|at| whole.bias[at / WIDTH][at % WIDTH])));
        let part = Part { out_features: shape.out_features, read: &read, bias: bias.as_deref() };
        self.pack(Fusion::Stacked(&[part]), shape.in_features, shape.format, None)
    }
}

/// Picks the given panels' items from a list that has an item for each panel, or none at all.
fn pick<'a, T>(items: &'a [T], panels: &'a [usize]) -> impl Iterator<Item = &'a T> {
    panels.iter().filter_map(|&panel| items.get(panel))
}
