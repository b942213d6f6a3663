//! A view of a tensor in a file. A vector counts as rows of one value.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use half::f16;
use tailrace_arch::RowOrder;

use super::WeightFile;
use super::blocks::{BLOCK, Block, Quant};

/// A read goes through a buffer of this size on the stack.
const READ_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
    Quantized(Quant),
}

impl Dtype {
    /// The least that can be read: how many values, in how many bytes.
    pub(crate) fn unit(self) -> (usize, usize) {
        match self {
            Self::Bf16 | Self::F16 => (1, 2),
            Self::F32 => (1, 4),
            Self::Quantized(quant) => quant.unit(),
        }
    }
}

#[derive(Clone)]
pub struct Tensor {
    file: Arc<WeightFile>,
    start: u64,
    dtype: Dtype,
    shape: Vec<usize>,
    /// The step along each axis, in values.
    strides: Vec<usize>,
    /// The tensor's bytes, after [`Tensor::for_reading`] has fetched them.
    held: Option<Arc<Vec<u8>>>,
    /// The stored row of each row, unless they are in order.
    order: Option<Arc<[usize]>>,
    addend: f32,
}

impl Tensor {
    pub(crate) fn new(file: &Arc<WeightFile>, start: u64, dtype: Dtype, shape: &[usize]) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().fold(1, |len: usize, &axis| len.saturating_mul(axis));
        let strides = (0..shape.len()).map(stride).collect();
        let file = Arc::clone(file);
        Self { file, start, dtype, shape: shape.to_vec(), strides, held: None, order: None, addend: 0.0 }
    }

    pub(crate) fn with_strides(self, strides: &[usize]) -> Self {
        Self { strides: strides.to_vec(), ..self }
    }

    /// One entry of the first axis, such as one of a layer's fused experts.
    pub fn slice(mut self, index: usize) -> Self {
        assert!(self.order.is_none() && index < self.shape.remove(0));
        let (values, size) = self.dtype.unit();
        self.start += (index * self.strides.remove(0) / values * size) as u64;
        self
    }

    pub fn transposed(mut self) -> Self {
        assert!(self.order.is_none() && self.shape.len() == 2 && self.dtype.unit().0 == 1);
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// These of its rows, in this order.
    pub fn pick(mut self, rows: &[usize]) -> Self {
        self.order = Some(rows.iter().map(|&row| self.stored_row(row)).collect());
        self.shape[0] = rows.len();
        self
    }

    pub fn in_order(self, order: &RowOrder) -> Self {
        match order.rows(self.shape[0]) {
            Some(rows) => self.pick(&rows),
            None => self,
        }
    }

    /// Views a depthwise convolution's kernel, `[channel, 1, tap]`, as `[tap, channel]`.
    pub fn taps_first(mut self) -> Self {
        self.shape.remove(1);
        self.strides.remove(1);
        self.transposed()
    }

    /// With this added to what [`Tensor::to_vec`] gives.
    pub fn plus(self, addend: f32) -> Self {
        Self { addend: self.addend + addend, ..self }
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn path(&self) -> &Path {
        &self.file.path
    }

    fn row_len(&self) -> usize {
        self.shape.get(1).copied().unwrap_or(1)
    }

    /// In values: from one row to the next, and within a row.
    fn steps(&self) -> [usize; 2] {
        match self.strides[..] {
            [] => [1, 1],
            [first] => [first, 1],
            [first, .., last] => [first, last],
        }
    }

    /// The same tensor, for reading all of. One that is stored by columns is fetched into memory, since each of its rows
    /// is spread over all its bytes.
    pub fn for_reading(&self) -> io::Result<Self> {
        let [row_step, step] = self.steps();
        if step == 1 {
            return Ok(self.clone());
        }
        let last_row = (0..self.shape[0]).map(|row| self.stored_row(row)).max().unwrap_or(0);
        let mut bytes = vec![0; (last_row * row_step + (self.row_len() - 1) * step + 1) * self.dtype.unit().1];
        self.read_bytes(0, &mut bytes)?;
        Ok(Self { held: Some(Arc::new(bytes)), ..self.clone() })
    }

    fn stored_row(&self, row: usize) -> usize {
        assert!(row < self.shape[0]);
        self.order.as_ref().map_or(row, |order| order[row])
    }

    /// Calls `read` with each stretch of `out` whose rows are stored one after the other, and the index of its first value.
    fn each_stretch<T>(
        &self,
        first_row: usize,
        row_len: usize,
        mut out: &mut [T],
        read: impl Fn(usize, &mut [T]) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut row, end) = (first_row, first_row + out.len() / row_len);
        while row < end {
            let stored = self.stored_row(row);
            let count = (0..end - row).take_while(|next| self.stored_row(row + next) == stored + next).count();
            let (stretch, rest) = out.split_at_mut(count * row_len);
            read(stored * self.steps()[0], stretch)?;
            (row, out) = (row + count, rest);
        }
        Ok(())
    }

    /// Fills `out` with whole rows. f32 holds every supported type exactly. Nothing is allocated, unless the tensor is
    /// stored by columns.
    pub fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()> {
        let len = self.row_len();
        match (self.steps(), &self.held) {
            (_, Some(bytes)) => {
                match self.dtype {
                    Dtype::Bf16 => self.gather(bytes, first_row, out, widen_bf16),
                    Dtype::F16 => self.gather(bytes, first_row, out, widen_f16),
                    _ => self.gather(bytes, first_row, out, f32::from_le_bytes),
                }
                Ok(())
            }
            ([row_step, 1], None) if row_step == len => {
                self.each_stretch(first_row, len, out, |first, out| self.read_values(first, out))
            }
            ([row_step, 1], None) => (first_row..)
                .zip(out.chunks_mut(len))
                .try_for_each(|(row, out)| self.read_values(self.stored_row(row) * row_step, out)),
            _ => self.for_reading()?.read(first_row, out),
        }
    }

    /// Takes a few values of every row at a time, so that the rows share the cache lines that they are spread over.
    fn gather<const SIZE: usize>(
        &self,
        bytes: &[u8],
        first_row: usize,
        out: &mut [f32],
        widen: impl Fn([u8; SIZE]) -> f32,
    ) {
        const TILE: usize = 16;
        let (values, len, [row_step, step]) = (bytes.as_chunks().0, self.row_len(), self.steps());
        for start in (0..len).step_by(TILE) {
            for (row, out) in (first_row..).zip(out.chunks_exact_mut(len)) {
                let first = self.stored_row(row) * row_step;
                (start..len.min(start + TILE)).for_each(|index| out[index] = widen(values[first + index * step]));
            }
        }
    }

    /// Fills `out` with whole rows of a quantised tensor.
    pub fn read_blocks(&self, first_row: usize, out: &mut [Block]) -> io::Result<()> {
        let Dtype::Quantized(quant) = self.dtype else { return Err(io::Error::other("the tensor is not quantised")) };
        self.each_stretch(first_row, self.row_len() / BLOCK, out, |first, out| {
            self.read_units(first, out, quant.unit().0 / BLOCK, |bytes, out| {
                out.iter_mut().zip(quant.blocks(bytes)).for_each(|(out, block)| *out = block)
            })
        })
    }

    pub fn to_vec(&self) -> io::Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, &mut values)?;
        if self.addend != 0.0 {
            values.iter_mut().for_each(|value| *value += self.addend);
        }
        Ok(values)
    }

    fn read_values(&self, first: usize, out: &mut [f32]) -> io::Result<()> {
        fn widen<const SIZE: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; SIZE]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bytes)| *out = value(bytes));
        }
        self.read_units(first, out, self.dtype.unit().0, |bytes, out| match self.dtype {
            Dtype::Bf16 => widen(bytes, out, widen_bf16),
            Dtype::F16 => widen(bytes, out, widen_f16),
            Dtype::F32 => widen(bytes, out, f32::from_le_bytes),
            Dtype::Quantized(quant) => {
                out.as_chunks_mut().0.iter_mut().zip(quant.blocks(bytes)).for_each(|(out, block)| *out = block.values())
            }
        })
    }

    /// Reads from the value with the index `first`, a few units at a time. Each fills `per_unit` of `out`.
    fn read_units<T>(
        &self,
        first: usize,
        out: &mut [T],
        per_unit: usize,
        decode: impl Fn(&[u8], &mut [T]),
    ) -> io::Result<()> {
        let (values, size) = self.dtype.unit();
        let mut at = first / values * size;
        let mut buffer = [0; READ_BYTES];
        for out in out.chunks_mut(READ_BYTES / size * per_unit) {
            let bytes = &mut buffer[..out.len() / per_unit * size];
            self.read_bytes(at, bytes)?;
            decode(bytes, out);
            at += bytes.len();
        }
        Ok(())
    }

    fn read_bytes(&self, at: usize, out: &mut [u8]) -> io::Result<()> {
        let named =
            |error: io::Error| io::Error::new(error.kind(), format!("cannot read {}: {error}", self.path().display()));
        self.file.file.read_exact_at(out, self.start + at as u64).map_err(named)
    }
}

fn widen_bf16([low, high]: [u8; 2]) -> f32 {
    f32::from_le_bytes([0, 0, low, high])
}

fn widen_f16(bytes: [u8; 2]) -> f32 {
    f16::from_le_bytes(bytes).to_f32()
}
