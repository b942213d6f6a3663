//! A matrix of small integers, packed into the elements of an array.

use std::io;

use super::stored::Stored;

/// One read gives at most this many fields.
pub(super) const MAX_FIELDS: usize = 4096;
/// AWQ puts each of a word's eight rows into this nibble.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Which neighbours share an element. Fields follow each other from the lowest bit on, and may straddle two elements.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Packing {
    /// The array is `[rows, elements]`.
    AlongRows,
    /// The array is `[elements, columns]`, of 32 bits each.
    AcrossRows,
    /// As `AcrossRows`, with the rows of a word in AWQ's order.
    Awq,
}

#[derive(Clone)]
pub(crate) struct Fields {
    pub array: Stored,
    pub bits: u8,
    pub packing: Packing,
    /// This is added to each field, which then wraps around within its bits.
    pub addend: u8,
}

impl Fields {
    pub fn new(array: Stored, bits: u8, packing: Packing) -> Self {
        Self { array, bits, packing, addend: 0 }
    }

    /// The shape that the array must have for a matrix of this shape.
    pub fn array_shape(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        let elements = |fields: usize| (fields * usize::from(self.bits)).div_ceil(8 * self.array.element.unit().1);
        match self.packing {
            Packing::AlongRows => [rows, elements(columns)],
            Packing::AcrossRows | Packing::Awq => [elements(rows), columns],
        }
    }

    pub fn held(&self) -> io::Result<Self> {
        Ok(Self { array: self.array.held()?, ..*self })
    }

    /// Fills `out` with fields of one row, from the column `start` on. `scratch` has room for four bytes a field, and 8 more.
    pub fn read(&self, row: usize, start: usize, out: &mut [u8], scratch: &mut [u8]) -> io::Result<()> {
        let bits = usize::from(self.bits);
        match self.packing {
            Packing::AlongRows => self.read_along(row, start, out, scratch)?,
            Packing::AcrossRows => self.read_across(row * bits, start, out, scratch)?,
            Packing::Awq => self.read_across((row - row % 8 + AWQ_NIBBLES[row % 8]) * bits, start, out, scratch)?,
        }
        let mask = u8::MAX >> (8 - bits);
        out.iter_mut().for_each(|field| *field = field.wrapping_add(self.addend) & mask);
        Ok(())
    }

    /// Leaves the bits above each field as they come.
    fn read_along(&self, row: usize, start: usize, out: &mut [u8], scratch: &mut [u8]) -> io::Result<()> {
        let (bits, size) = (usize::from(self.bits), self.array.element.unit().1);
        let (first_element, first_bit) = (start * bits / (8 * size), start * bits % (8 * size));
        let len = (first_bit + out.len() * bits).div_ceil(8 * size) * size;
        self.array.read_row_bytes(row, first_element, &mut scratch[..len])?;
        match (bits, first_bit, out.as_chunks_mut()) {
            (8, 0, _) => out.copy_from_slice(&scratch[..out.len()]),
            (4, 0, (pairs, [])) => pairs.iter_mut().zip(&*scratch).for_each(|(pair, &byte)| *pair = [byte, byte >> 4]),
            _ => {
                for (field, bit) in out.iter_mut().zip((first_bit..).step_by(bits)) {
                    *field = (u16::from_le_bytes([scratch[bit / 8], scratch[bit / 8 + 1]]) >> (bit % 8)) as u8;
                }
            }
        }
        Ok(())
    }

    /// `bit` is where the row's fields begin in each column. Leaves the bits above each field as they come.
    fn read_across(&self, bit: usize, start: usize, out: &mut [u8], scratch: &mut [u8]) -> io::Result<()> {
        let (word, shift) = (bit / 32, bit % 32);
        let bytes = &mut scratch[..4 * out.len()];
        self.array.read_row_bytes(word, start, bytes)?;
        let words = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        out.iter_mut().zip(words).for_each(|(field, word)| *field = (word >> shift) as u8);
        if shift + usize::from(self.bits) > 32 {
            self.array.read_row_bytes(word + 1, start, bytes)?;
            out.iter_mut().zip(bytes.iter().step_by(4)).for_each(|(field, low)| *field |= low << (32 - shift));
        }
        Ok(())
    }
}
