//! Where a matrix's bytes lie.
//!
//! A slab is a number of runs of 256 bytes. The four cache lines of each run are dealt out to four
//! planes, each as long as a quarter of the matrix. Whoever reads slabs in order therefore reads
//! four long streams, which a core does half again as fast as one. After the planes come the
//! scales of an integer format.

use super::Format;
use crate::ahead::Ahead;
use crate::line::{Columns, PLANE_COLUMNS, WIDTH};
use crate::pool::Disjoint;
use crate::simd::from_fn;

pub(crate) const RUN: usize = WIDTH * 4;
const PLANES: usize = 4;
const LINE: usize = RUN / PLANES;
/// Prefetches run at least this far ahead in each plane. One slab of 4-bit codes would not cover the latency of memory.
const PREFETCH_BYTES: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) struct Planes {
    /// One slab has this many bytes in each plane.
    piece_len: usize,
    scales_len: usize,
    plane_len: usize,
}

impl Planes {
    #[inline(always)]
    pub fn new(format: Format, slabs: usize) -> Self {
        let piece_len = (format.slab_bytes() - format.scale_bytes()) / PLANES;
        Self { piece_len, scales_len: format.scale_bytes(), plane_len: slabs * piece_len }
    }

    /// Stores the slab with this index, which is given as its runs and then its scales.
    ///
    /// # Safety
    /// No other task stores the same slab.
    pub unsafe fn store(self, matrix: &Disjoint<u8>, index: usize, slab: &[u8]) {
        // SAFETY: passed on to the caller.
        let part = |start: usize, len: usize| unsafe { matrix.slice(start + index * len..start + (index + 1) * len) };
        let (runs, scales) = slab.split_at(PLANES * self.piece_len);
        for plane in 0..PLANES {
            let lines = runs.as_chunks::<LINE>().0[plane..].iter().step_by(PLANES);
            let piece = part(plane * self.plane_len, self.piece_len);
            piece.as_chunks_mut().0.iter_mut().zip(lines).for_each(|(to, from)| *to = *from);
        }
        part(PLANES * self.plane_len, self.scales_len).copy_from_slice(scales);
    }

    /// Stores the slab with this index, by copying a slab of another matrix.
    ///
    /// # Safety
    /// No other task stores the same slab.
    pub unsafe fn copy(self, matrix: &Disjoint<u8>, index: usize, runs: Runs<'_>, scales: &[u8]) {
        let pieces = (0..PLANES).map(|plane| &runs.bytes[plane * runs.plane_len..][..self.piece_len]);
        for (plane, bytes) in pieces.chain([scales]).enumerate() {
            let start = plane * self.plane_len + index * bytes.len();
            // SAFETY: passed on to the caller.
            unsafe { matrix.slice(start..start + bytes.len()) }.copy_from_slice(bytes);
        }
    }

    #[inline(always)]
    pub fn slab(self, matrix: &[u8], index: usize) -> Runs<'_> {
        self.slabs(matrix, index, 1)
    }

    /// Returns the runs of several consecutive slabs, as if they were one slab.
    #[inline(always)]
    pub fn slabs(self, matrix: &[u8], first: usize, count: usize) -> Runs<'_> {
        let bytes = &matrix[first * self.piece_len..][..(PLANES - 1) * self.plane_len + count * self.piece_len];
        Runs { bytes, plane_len: self.plane_len }
    }

    /// Returns the bytes of `count` consecutive slabs in each plane, and then their scales.
    pub fn pieces(self, matrix: &[u8], first: usize, count: usize) -> [&[u8]; PLANES + 1] {
        std::array::from_fn(|plane| match plane {
            PLANES => self.scales(matrix, first, count),
            _ => &matrix[plane * self.plane_len + first * self.piece_len..][..count * self.piece_len],
        })
    }

    /// Returns the scales of `count` consecutive slabs.
    #[inline(always)]
    pub fn scales(self, matrix: &[u8], first: usize, count: usize) -> &[u8] {
        &matrix[PLANES * self.plane_len + first * self.scales_len..][..count * self.scales_len]
    }
}

/// One slab's runs.
#[derive(Clone, Copy)]
pub(crate) struct Runs<'a> {
    /// These bytes reach from the start of the slab's piece in the first plane to the end of that in the last.
    bytes: &'a [u8],
    plane_len: usize,
}

impl<'a> Runs<'a> {
    /// Views a slab whose four pieces lie end to end.
    #[inline(always)]
    pub fn packed(bytes: &'a [u8]) -> Self {
        Self { bytes, plane_len: bytes.len() / PLANES }
    }

    #[inline(always)]
    pub fn count(self) -> usize {
        (self.bytes.len() - (PLANES - 1) * self.plane_len) / LINE
    }

    #[inline(always)]
    pub fn offset(plane_len: usize, run: usize, at: usize) -> usize {
        at / LINE * plane_len + at % LINE + run * LINE
    }

    /// The byte that would be at `at`, if the runs lay end to end.
    pub fn byte(self, at: usize) -> u8 {
        self.bytes[Self::offset(self.plane_len, at / RUN, at % RUN)]
    }

    /// The bytes of one value from `at` on, which must lie in one cache line.
    #[inline(always)]
    pub fn value<const N: usize>(self, at: usize) -> [u8; N] {
        *self.bytes[Self::offset(self.plane_len, at / RUN, at % RUN)..].first_chunk().expect("the value is in the slab")
    }

    /// Returns a pointer into a run, which is valid to the end of its cache line if `run < self.count()` and `at <
    /// RUN`.
    #[inline(always)]
    pub fn pointer(self, run: usize, at: usize) -> *const u8 {
        self.bytes.as_ptr().wrapping_add(Self::offset(self.plane_len, run, at))
    }

    /// Returns the cache line to prefetch while this column of a run is read.
    #[inline(always)]
    pub fn line_ahead(self, run: usize, column: usize) -> *const u8 {
        self.pointer(run, column * 4).wrapping_add(PREFETCH_BYTES)
    }

    /// Returns the prefetch of these columns of a later slab: a thread's next panel follows its last.
    #[inline(always)]
    pub fn ahead(self, columns: Columns) -> Ahead {
        let len = self.count() * LINE;
        let next = |plane: usize| self.pointer(0, plane * LINE).wrapping_add(len.max(PREFETCH_BYTES));
        if columns == Columns::ALL {
            return Ahead::new(from_fn(next), len);
        }
        let own = next(columns.start() / PLANE_COLUMNS);
        Ahead::new(from_fn(|part| own.wrapping_add(part * len / PLANES)), len / PLANES)
    }
}
