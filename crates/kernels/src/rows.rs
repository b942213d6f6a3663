//! Activations, in the layout that the tile kernel both reads and writes.

use std::ops::{Deref, DerefMut, Range};
use std::slice;

use crate::pool::Disjoint;

/// A panel of weights and a strip of activations each have this many columns.
pub(crate) const WIDTH: usize = 64;

/// One row's values in one strip.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [f32; WIDTH]);

impl Line {
    pub const ZERO: Self = Self([0.0; WIDTH]);
}

impl Deref for Line {
    type Target = [f32; WIDTH];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Line {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// A batch of f32 rows, cut into strips of 64 columns. One product's output is the next one's
/// input as it stands: nothing is repacked in between.
#[derive(Clone)]
pub struct Rows {
    /// The lines are `[strip, row]`. Columns past `width` hold zero.
    lines: Box<[Line]>,
    count: usize,
    width: usize,
}

impl Rows {
    /// Makes room for `capacity` rows, all of them in use and zero.
    pub fn new(capacity: usize, width: usize) -> Self {
        Self { lines: vec![Line::ZERO; capacity * width.div_ceil(WIDTH)].into(), count: capacity, width }
    }

    pub fn single(values: &[f32]) -> Self {
        let mut row = Self::new(1, values.len());
        row.write(0, 0, values);
        row
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// Changes the number of rows in use, and leaves their values unspecified.
    pub fn reset(&mut self, count: usize) {
        let strips = self.strips();
        assert!(count * strips <= self.lines.len(), "more rows than there is room for");
        self.count = count;
        if !self.width.is_multiple_of(WIDTH) {
            self.lines[(strips - 1) * count..strips * count].fill(Line::ZERO);
        }
    }

    /// Keeps only the given rows, which must ascend.
    pub fn retain(&mut self, rows: &[usize]) {
        for strip in 0..self.strips() {
            for (kept, &row) in rows.iter().enumerate() {
                self.lines[strip * rows.len() + kept] = self.lines[strip * self.count + row];
            }
        }
        self.count = rows.len();
    }

    /// Sets the number of rows in use, and fills them with zeros.
    pub fn clear(&mut self, count: usize) {
        self.reset(count);
        let len = self.lines().len();
        self.lines[..len].fill(Line::ZERO);
    }

    /// Adds `factor` times a row of `other` to one row.
    pub fn add(&mut self, row: usize, factor: f32, other: &Self, other_row: usize) {
        assert!(self.width == other.width);
        for strip in 0..self.strips() {
            let pairs = self.strip_mut(strip)[row].iter_mut().zip(other.strip(strip)[other_row].iter());
            pairs.for_each(|(sum, value)| *sum += factor * value);
        }
    }

    /// Fills `out` from one row, starting at `column`.
    #[inline(always)]
    pub fn read(&self, row: usize, column: usize, out: &mut [f32]) {
        for (from, to) in pieces(self.count, row, column, out.len()) {
            out[to].copy_from_slice(&self.values()[from]);
        }
    }

    /// Copies `values` into one row, starting at `column`.
    pub fn write(&mut self, row: usize, column: usize, values: &[f32]) {
        // SAFETY: nothing else holds the rows.
        unsafe { self.share().write(row, column, values) }
    }

    /// Returns the lines in use, as `[strip, row]`.
    pub(crate) fn lines(&self) -> &[Line] {
        &self.lines[..self.strips() * self.count]
    }

    pub(crate) fn strips(&self) -> usize {
        self.width.div_ceil(WIDTH)
    }

    #[inline(always)]
    pub(crate) fn strip(&self, strip: usize) -> &[Line] {
        &self.lines[strip * self.count..][..self.count]
    }

    #[inline(always)]
    pub(crate) fn strip_mut(&mut self, strip: usize) -> &mut [Line] {
        &mut self.lines[strip * self.count..][..self.count]
    }

    fn values(&self) -> &[f32] {
        // SAFETY: a line is exactly its `WIDTH` values.
        unsafe { slice::from_raw_parts(self.lines.as_ptr().cast(), self.lines.len() * WIDTH) }
    }

    pub(crate) fn share(&mut self) -> SharedRows<'_> {
        // SAFETY: a line is exactly its `WIDTH` values.
        let values = unsafe { slice::from_raw_parts_mut(self.lines.as_mut_ptr().cast(), self.lines.len() * WIDTH) };
        SharedRows { values: Disjoint::new(values), count: self.count }
    }
}

/// Cuts `len` columns of a row at the strips' edges: where each piece is stored, and which of the `len` it is.
#[inline(always)]
fn pieces(count: usize, row: usize, column: usize, len: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    assert!(row < count);
    (column / WIDTH..(column + len).div_ceil(WIDTH)).map(move |strip| {
        let (start, end) = (column.max(strip * WIDTH), (column + len).min((strip + 1) * WIDTH));
        let stored = (strip * count + row) * WIDTH + start % WIDTH;
        (stored..stored + end - start, start - column..end - column)
    })
}

/// [`Rows`] that the tasks of one job write to.
pub(crate) struct SharedRows<'a> {
    values: Disjoint<'a, f32>,
    count: usize,
}

impl<'a> SharedRows<'a> {
    /// `len` columns of one row, which must lie in one strip.
    ///
    /// # Safety
    /// No other task touches them.
    #[inline(always)]
    pub unsafe fn piece(&self, row: usize, column: usize, len: usize) -> &'a mut [f32] {
        assert!(row < self.count && column % WIDTH + len <= WIDTH);
        let start = (column / WIDTH * self.count + row) * WIDTH + column % WIDTH;
        // SAFETY: passed on to the caller.
        unsafe { self.values.slice(start..start + len) }
    }

    /// # Safety
    /// No other task touches these columns of this row.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, column: usize, values: &[f32]) {
        for (to, from) in pieces(self.count, row, column, values.len()) {
            // SAFETY: passed on to the caller.
            unsafe { self.values.slice(to) }.copy_from_slice(&values[from]);
        }
    }
}
