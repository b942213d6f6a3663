//! A packed matrix as it lies in memory, for a device that unpacks it by itself.

use std::ops::Range;

use super::Matrix;
use super::planes::Planes;
use super::twelve::Codebook;
use crate::rows::WIDTH;

impl Matrix {
    /// Returns its parts, each of one format, whose output features follow each other. Most matrices are their one part.
    pub fn sections(&self) -> &[Self] {
        if self.sections.is_empty() { std::slice::from_ref(self) } else { &self.sections }
    }

    /// Returns these panels' bytes in each of the four planes, and then their scales.
    pub fn panel_bytes(&self, panels: Range<usize>) -> [&[u8]; 5] {
        let strips = self.in_features.div_ceil(WIDTH);
        Planes::new(self.format, self.panels() * strips).pieces(
            &self.slabs,
            panels.start * strips,
            panels.len() * strips,
        )
    }

    /// Returns the sixteen high bytes that the nibbles of a `Bf16In12` panel stand for.
    pub fn high_bytes(&self, panel: usize) -> Option<[u8; 16]> {
        self.codebooks.get(panel).map(Codebook::high_bytes)
    }

    /// Returns the weights that a `Bf16In12` panel holds apart, each with its column in the panel and its depth.
    pub fn outliers(&self, panel: usize) -> impl Iterator<Item = (usize, usize, f32)> {
        self.codebooks.get(panel).into_iter().flat_map(Codebook::outliers)
    }

    /// Returns what a panel's E4M3 scales are multiplied by.
    pub fn column_factors(&self, panel: usize) -> Option<[f32; WIDTH]> {
        self.column_factors.get(panel).map(|line| line.0)
    }

    /// Returns the input feature at each depth. It is empty if they are in order.
    pub fn input_order(&self) -> &[u32] {
        &self.input_order
    }
}
