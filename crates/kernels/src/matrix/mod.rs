//! Weight matrices, packed once into the order in which they are read.
//!
//! A *column* is one output feature, and a *depth* is one input feature. A matrix is a row of panels, each 64 output
//! columns wide; a panel is a stack of slabs, each 64 deep. Both dimensions are padded with zeros. Every instruction
//! set reads the same bytes.

pub(crate) mod coded;
mod export;
mod fusion;
mod names;
mod pack;
pub(crate) mod pairs;
mod piece;
pub(crate) mod plain;
pub(crate) mod planes;
mod sections;
mod stored;
pub(crate) mod twelve;

use std::array::from_fn;
use std::ops::Range;

pub use fusion::{Fusion, Part};
pub use piece::MatrixPiece;
pub use stored::Shape;
use tailrace_backend::scheme::{ScaleType, Scheme};

use self::planes::{Planes, Runs};
use crate::memory::Mapped;
use crate::quantized::{Coding, Int4, Int8, SCALE_BYTES};
use crate::rows::{Line, Rows, SharedRows, WIDTH};
use crate::{Isa, scaled};

/// How a matrix stores its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// bf16 values in 12 bits, with nothing lost.
    Bf16In12,
    /// Integer codes and their scales take 8.25 bits a weight.
    Int8,
    /// Integer codes and their scales take 4.25 bits a weight.
    Int4,
    /// A GGUF file's codes of this many bits, as release 0.1.0 compiled them.
    Coded(u8),
    /// A checkpoint's own codes, scales and zero points.
    Scaled(Scheme),
    /// Runs of panels, each in a format of its own.
    Sections {
        mean_slab_bytes: u16,
    },
}

impl Format {
    /// Any weights can be packed into these formats.
    pub const ALL: [Self; 6] = [Self::F32, Self::F16, Self::Bf16, Self::Bf16In12, Self::Int8, Self::Int4];

    pub const fn is_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }

    /// Whether its weights are codes that have scales.
    pub const fn is_quantized(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::Bf16 | Self::Bf16In12)
    }

    pub(crate) const fn slab_bytes(self) -> usize {
        match self {
            Self::F32 => WIDTH * WIDTH * 4,
            Self::F16 | Self::Bf16 => WIDTH * WIDTH * 2,
            Self::Bf16In12 => WIDTH * WIDTH * 3 / 2,
            Self::Int8 => Int8::SLAB_BYTES,
            Self::Int4 => Int4::SLAB_BYTES,
            Self::Coded(bits) => coded::runs(bits) * planes::RUN + self.scale_bytes(),
            Self::Scaled(scheme) => scaled::code_bytes(scheme) + self.scale_bytes(),
            Self::Sections { mean_slab_bytes } => mean_slab_bytes as usize,
        }
    }

    /// The part of `slab_bytes` that is scales.
    pub(crate) const fn scale_bytes(self) -> usize {
        match self {
            Self::Int8 | Self::Int4 => SCALE_BYTES,
            Self::Coded(_) => coded::SCALE_BYTES,
            Self::Scaled(scheme) => scaled::scale_bytes(scheme),
            _ => 0,
        }
    }

    /// A matrix, or a piece of one, must have a multiple of this many input features.
    pub(crate) const fn in_features_unit(self) -> usize {
        match self {
            Self::Scaled(scheme) if scheme.scale.has_steps() => ScaleType::INPUTS_PER_FACTOR,
            _ => 1,
        }
    }

    /// The size of a matrix of this shape, padding included.
    pub fn matrix_bytes(self, out_features: usize, in_features: usize) -> usize {
        out_features.div_ceil(WIDTH) * in_features.div_ceil(WIDTH) * self.slab_bytes()
    }
}

#[derive(Clone)]
pub struct Matrix {
    pub(crate) format: Format,
    pub(crate) out_features: usize,
    pub(crate) in_features: usize,
    /// The slabs are in the order `[panel, slab]`, and dealt out to planes.
    pub(crate) slabs: Mapped,
    /// A `Bf16In12` matrix has one codebook for each panel.
    pub(crate) codebooks: Vec<twelve::Codebook>,
    /// A `Coded` matrix has one set of scalings for each panel.
    pub(crate) scalings: Vec<[coded::Scaling; coded::GROUPS]>,
    /// An integer matrix has a line of SmoothQuant factors for each strip, which multiply its inputs.
    pub(crate) factors: Vec<Line>,
    /// A `Scaled` matrix with E4M3 scales has a line of factors for each panel, which multiply those.
    pub(crate) column_factors: Vec<Line>,
    /// A reordered `Scaled` matrix has the input feature at each depth.
    pub(crate) input_order: Vec<u32>,
    /// A `Sections` matrix has these in place of slabs.
    pub(crate) sections: Vec<Matrix>,
    /// The bias has one line for each panel, or is empty.
    pub(crate) bias: Vec<Line>,
}

impl Matrix {
    /// A matrix with nothing beside its slabs.
    fn bare(format: Format, out_features: usize, in_features: usize, slabs: Mapped) -> Self {
        Self {
            format,
            out_features,
            in_features,
            slabs,
            codebooks: Vec::new(),
            scalings: Vec::new(),
            factors: Vec::new(),
            column_factors: Vec::new(),
            input_order: Vec::new(),
            sections: Vec::new(),
            bias: Vec::new(),
        }
    }

    pub fn shape(&self) -> Shape {
        Shape {
            format: self.format,
            out_features: self.out_features,
            in_features: self.in_features,
            has_bias: !self.bias.is_empty(),
        }
    }

    pub(crate) fn panels(&self) -> usize {
        self.out_features.div_ceil(WIDTH)
    }

    /// Each of a panel's slabs, with its scales.
    #[inline(always)]
    pub(crate) fn panel(&self, panel: usize) -> impl Iterator<Item = (Runs<'_>, &[u8])> {
        let strips = self.in_features.div_ceil(WIDTH);
        let bytes = &*self.slabs;
        let planes = Planes::new(self.format, self.panels() * strips);
        (panel * strips..(panel + 1) * strips)
            .map(move |index| (planes.slab(bytes, index), planes.scales(bytes, index, 1)))
    }

    pub(crate) fn scaled_panel(&self, scheme: Scheme, panel: usize) -> scaled::Panel<'_> {
        let column_factors = self.column_factors.get(panel).unwrap_or(&Line::ZERO);
        let strips = self.in_features.div_ceil(WIDTH);
        let scales = Planes::new(self.format, self.panels() * strips).scales(&self.slabs, panel * strips, strips);
        scaled::Panel { scheme, scales, column_factors, input_order: &self.input_order }
    }

    /// A panel's slabs two at a time, and how many each is: an odd one is left alone.
    #[inline(always)]
    pub(crate) fn panel_in_twos(&self, panel: usize) -> impl Iterator<Item = (Runs<'_>, usize)> {
        let strips = self.in_features.div_ceil(WIDTH);
        let bytes = &*self.slabs;
        let planes = Planes::new(self.format, self.panels() * strips);
        let counted = (0..strips).step_by(2).map(move |strip| (panel * strips + strip, (strips - strip).min(2)));
        counted.map(move |(first, count)| (planes.slabs(bytes, first, count), count))
    }

    /// Returns the bias of each output feature and of the padding. It is empty if the matrix has none.
    pub fn bias(&self) -> Vec<f32> {
        self.bias.iter().flat_map(|line| line.0).collect()
    }

    /// Returns what an integer matrix's inputs, and their padding, are multiplied by before the Hadamard rotation.
    /// Other formats have no factors.
    pub fn factors(&self) -> Vec<f32> {
        self.factors.iter().flat_map(|line| line.0).collect()
    }

    /// Returns one column of an integer matrix: for each 64 rotated depths, their codes and their scale.
    pub fn codes(&self, column: usize) -> impl Iterator<Item = ([u8; WIDTH], f32)> {
        assert!(self.format.is_integer());
        self.panel(column / WIDTH).map(move |(slab, scales)| match self.format {
            Format::Int8 => Int8::codes(slab, scales, column % WIDTH),
            _ => Int4::codes(slab, scales, column % WIDTH),
        })
    }

    /// Copies the weights of one output column into a row. This is how an embedding is looked up,
    /// so that a model with tied embeddings holds them once.
    pub fn read_column(&self, column: usize, out: &mut Rows, row: usize) {
        assert!(out.width() == self.in_features);
        // SAFETY: nothing else holds the rows.
        unsafe { self.read_strips(column, 0..out.strips(), &out.share(), row) }
    }

    /// Does a part of [`Matrix::read_column`]: that of these strips of depths.
    ///
    /// # Safety
    /// No other task reads any of these strips into this row, or touches the row otherwise.
    pub(crate) unsafe fn read_strips(&self, column: usize, strips: Range<usize>, out: &SharedRows, row: usize) {
        assert!(column < self.out_features);
        let (panel, column) = (column / WIDTH, column % WIDTH);
        if !self.sections.is_empty() {
            let (section, panel) = self.locate_panel(panel);
            // SAFETY: passed on to the caller.
            return unsafe { self.sections[section].read_strips(panel * WIDTH + column, strips, out, row) };
        }
        // SAFETY: passed on to the caller. Each depth is another input feature.
        let write = |input: usize, weights: &[f32]| unsafe { out.write(row, input, weights) };
        for (strip, (slab, scales)) in strips.clone().zip(self.panel(panel).skip(strips.start)) {
            let mut weights = match self.format {
                Format::F32 => from_fn(|depth| plain::F32::weight(slab, depth, column)),
                Format::F16 => from_fn(|depth| plain::F16::weight(slab, depth, column)),
                Format::Bf16 => from_fn(|depth| plain::Bf16::weight(slab, depth, column)),
                Format::Bf16In12 => from_fn(|depth| self.codebooks[panel].weight(slab, depth, column)),
                Format::Int8 => Int8::column(slab, scales, column),
                Format::Int4 => Int4::column(slab, scales, column),
                Format::Coded(bits) => coded::column(bits, slab, scales, self.scalings[panel], column),
                Format::Scaled(scheme) => self.scaled_panel(scheme, panel).column(Isa::vectors(), strip, slab, column),
                Format::Sections { .. } => unreachable!("a section is of one format"),
            };
            if let Some(factors) = self.factors.get(strip) {
                weights.iter_mut().zip(factors.iter()).for_each(|(weight, factor)| *weight *= factor);
            }
            match self.input_order.chunks(WIDTH).nth(strip) {
                Some(inputs) => {
                    inputs.iter().zip(weights).for_each(|(&input, weight)| write(input as usize, &[weight]))
                }
                // Rounding leaves quantised padding a little off zero, so it is not copied.
                None => write(strip * WIDTH, &weights[..WIDTH.min(self.in_features - strip * WIDTH)]),
            }
        }
        let outliers = self.codebooks.get(panel).into_iter().flat_map(|codebook| codebook.outliers_of(column));
        outliers
            .filter(|(depth, _)| strips.contains(&(depth / WIDTH)))
            .for_each(|(depth, weight)| write(depth, &[weight]));
    }
}
