//! A matrix as bytes in a file, to be mapped again on any processor.
//!
//! The slabs come first, as they are in memory. Then, little-endian: the bias as 64 f32 for each
//! panel, if there is one; for an integer format, 64 f32 factors for each strip; for `Coded`, a byte
//! of scaling for each 16 columns; and for `Bf16In12`, each panel's codebook.

use super::coded::{GROUPS, Scaling};
use super::twelve::Codebook;
use super::{Format, Matrix};
use crate::memory::Mapped;
use crate::rows::{Line, WIDTH};

/// All that is needed to read a matrix's bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub format: Format,
    pub out_features: usize,
    pub in_features: usize,
    pub has_bias: bool,
}

impl Matrix {
    /// Returns the slabs, and the bytes that follow them in a file.
    pub fn to_bytes(&self) -> (&[u8], Vec<u8>) {
        let mut rest: Vec<u8> =
            self.bias.iter().chain(&self.factors).flat_map(|line| line.0).flat_map(f32::to_le_bytes).collect();
        rest.extend(self.scalings.as_flattened().iter().map(|&scaling| scaling as u8));
        self.codebooks.iter().for_each(|codebook| codebook.write_to(&mut rest));
        (&self.slabs, rest)
    }

    /// Uses the slabs where they are. `None` unless `bytes` is exactly a matrix of this shape.
    pub fn map(Shape { format, out_features, in_features, has_bias }: Shape, bytes: &Mapped) -> Option<Self> {
        let panels = out_features.div_ceil(WIDTH);
        let slabs = bytes.slice(0..format.matrix_bytes(out_features, in_features))?;
        let mut rest = &bytes[slabs.len()..];
        let mut lines = |count: usize| {
            let bytes = rest.split_off(..count * size_of::<Line>())?.as_chunks().0.as_chunks().0;
            Some(Vec::from_iter(bytes.iter().map(|line| Line(line.map(f32::from_le_bytes)))))
        };
        let bias = lines(if has_bias { panels } else { 0 })?;
        let factors = lines(if format.is_integer() { in_features.div_ceil(WIDTH) } else { 0 })?;
        let scalings = rest.split_off(..if Format::CODED.contains(&format) { panels * GROUPS } else { 0 })?;
        let scalings: Vec<_> =
            scalings.iter().map(|&byte| Scaling::ALL.get(usize::from(byte)).copied()).collect::<Option<_>>()?;
        let scalings = scalings.as_chunks().0.to_vec();
        let num_codebooks = if format == Format::Bf16In12 { panels } else { 0 };
        let codebooks =
            (0..num_codebooks).map(|_| Codebook::read_from(&mut rest, in_features)).collect::<Option<_>>()?;
        rest.is_empty().then_some(Self { format, out_features, in_features, slabs, codebooks, scalings, factors, bias })
    }
}
