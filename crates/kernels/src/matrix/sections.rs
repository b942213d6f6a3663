//! A matrix whose panels are of several formats.
//!
//! A checkpoint may give the layers that read one input different types: a GGUF file spends more bits on values than
//! on queries, and quantisers pass over small layers. One format that held them all would waste memory.
//!
//! In a file, each section is a header of 64 bytes and then its own bytes, padded to a multiple of 64. The header has its
//! output features and its number of bytes, each in 8, and its format's name, padded with zeros.

use super::{Format, Matrix, Shape};
use crate::memory::Mapped;
use crate::rows::WIDTH;

const HEADER_BYTES: usize = 64;

impl Format {
    /// Every section but the last must have a multiple of this many output features.
    pub const SECTION_FEATURES: usize = WIDTH;

    /// The format of a matrix that has these sections, each with so many output features.
    pub fn of_sections(sections: impl Iterator<Item = (Self, usize)>) -> Self {
        let (panels, bytes) = sections.fold((0, 0), |(panels, bytes), (format, out_features)| {
            (panels + out_features.div_ceil(WIDTH), bytes + format.matrix_bytes(out_features, WIDTH))
        });
        Self::Sections { mean_slab_bytes: bytes.div_ceil(panels) as u16 }
    }
}

impl Matrix {
    /// Makes one matrix of several, whose output features follow each other. They must take f32 activations.
    pub fn from_sections(sections: Vec<Self>) -> Self {
        assert!(can_join(&sections));
        let format = Format::of_sections(sections.iter().map(|section| (section.format, section.out_features)));
        let out_features = sections.iter().map(|section| section.out_features).sum();
        let no_slabs = sections[0].slabs.slice(0..0).expect("an empty range is in every mapping");
        let whole = Self::bare(format, out_features, sections[0].in_features, no_slabs);
        Self { bias: sections.iter().flat_map(|section| section.bias.clone()).collect(), sections, ..whole }
    }

    /// Returns the index of the section that has this panel, and the panel's index there.
    pub(crate) fn locate_panel(&self, mut panel: usize) -> (usize, usize) {
        let mut section = 0;
        while let Some(later) = panel.checked_sub(self.sections[section].panels()) {
            (section, panel) = (section + 1, later);
        }
        (section, panel)
    }

    pub(super) fn sections_to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for section in &self.sections {
            let start = bytes.len();
            let (slabs, rest) = section.to_bytes();
            bytes.extend([section.out_features, slabs.len() + rest.len()].map(|it| (it as u64).to_le_bytes()).concat());
            bytes.extend(section.format.to_string().bytes());
            bytes.resize(start + HEADER_BYTES, 0);
            bytes.extend_from_slice(slabs);
            bytes.extend(rest);
            bytes.resize(bytes.len().next_multiple_of(HEADER_BYTES), 0);
        }
        bytes
    }

    pub(super) fn map_sections(whole: Shape, bytes: &Mapped) -> Option<Self> {
        let mut sections = Vec::new();
        let mut at = 0;
        while at < bytes.len() {
            let (numbers, name) = bytes.get(at..at + HEADER_BYTES)?.split_at(16);
            let number = |index: usize| usize::try_from(u64::from_le_bytes(numbers.as_chunks().0[index])).ok();
            let out_features = number(0).filter(|count| (1..=whole.out_features).contains(count))?;
            let format = Format::named(str::from_utf8(name).ok()?.trim_end_matches('\0')).filter(suits_a_section)?;
            let own = at + HEADER_BYTES..(at + HEADER_BYTES).checked_add(number(1)?)?;
            sections.push(Self::map(Shape { format, out_features, ..whole }, &bytes.slice(own.clone())?)?);
            at = own.end.next_multiple_of(HEADER_BYTES);
        }
        can_join(&sections).then(|| Self::from_sections(sections)).filter(|matrix| matrix.shape() == whole)
    }
}

fn suits_a_section(format: &Format) -> bool {
    !format.is_integer() && !matches!(format, Format::Sections { .. })
}

fn can_join(sections: &[Matrix]) -> bool {
    let Some((last, others)) = sections.split_last() else { return false };
    let is_alike =
        |other: &Matrix| other.in_features == last.in_features && other.bias.is_empty() == last.bias.is_empty();
    sections.iter().all(|section| suits_a_section(&section.format))
        && others.iter().all(|other| is_alike(other) && other.out_features.is_multiple_of(WIDTH))
}
