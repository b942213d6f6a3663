//! A view of a tensor in a file. A vector counts as rows of one value.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use half::f16;
use tailrace_arch::RowOrder;

use super::WeightFile;
use super::blocks::{BLOCK, Block, Quant};

const READ_BYTES: usize = 64 << 10;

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
    /// In values: from one row to the next, and within a row.
    strides: [usize; 2],
    /// The stored row of each row, unless they are in order.
    order: Option<Arc<[usize]>>,
    addend: f32,
}

impl Tensor {
    pub(crate) fn new(file: &Arc<WeightFile>, start: u64, dtype: Dtype, shape: &[usize]) -> Self {
        let strides = [shape.iter().skip(1).fold(1, |len: usize, &axis| len.saturating_mul(axis)), 1];
        Self { file: Arc::clone(file), start, dtype, shape: shape.to_vec(), strides, order: None, addend: 0.0 }
    }

    pub(crate) fn with_strides(self, strides: &[usize]) -> Self {
        let strides = match *strides {
            [] => [1, 1],
            [first] => [first, 1],
            [first, .., last] => [first, last],
        };
        Self { strides, ..self }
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
            read(stored * self.strides[0], stretch)?;
            (row, out) = (row + count, rest);
        }
        Ok(())
    }

    /// Fills `out` with whole rows. f32 holds every supported type exactly.
    pub fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()> {
        let len = self.row_len();
        self.each_stretch(first_row, len, out, |first, out| match self.strides {
            strides if strides == [len, 1] => self.read_values(first, out),
            [1, stride] => {
                let mut column = vec![0.0; out.len() / len];
                (0..len).try_for_each(|index| {
                    self.read_values(first + index * stride, &mut column)?;
                    out[index..].iter_mut().step_by(len).zip(&column).for_each(|(out, value)| *out = *value);
                    Ok(())
                })
            }
            [row_stride, stride] => out.chunks_mut(len).enumerate().try_for_each(|(row, out)| {
                let mut pieces = out.chunks_mut(if stride == 1 { len } else { 1 }).enumerate();
                pieces.try_for_each(|(index, out)| self.read_values(first + row * row_stride + index * stride, out))
            }),
        })
    }

    /// Fills `out` with whole rows of a quantised tensor.
    pub fn read_blocks(&self, first_row: usize, out: &mut [Block]) -> io::Result<()> {
        let Dtype::Quantized(quant) = self.dtype else { return Err(io::Error::other("the tensor is not quantised")) };
        self.each_stretch(first_row, self.row_len() / BLOCK, out, |first, out| {
            self.read_units(first, out, quant.unit().0 / BLOCK, |bytes, out| quant.decode(bytes, out))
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
            Dtype::Bf16 => widen(bytes, out, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
            Dtype::F16 => widen(bytes, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::F32 => widen(bytes, out, f32::from_le_bytes),
            Dtype::Quantized(quant) => {
                let mut blocks = vec![Block::default(); out.len() / BLOCK];
                quant.decode(bytes, &mut blocks);
                out.as_chunks_mut().0.iter_mut().zip(blocks).for_each(|(out, block)| *out = block.values());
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
        let (mut at, mut bytes) = (self.start + (first / values * size) as u64, Vec::new());
        for out in out.chunks_mut(READ_BYTES / size * per_unit) {
            bytes.resize(out.len() / per_unit * size, 0);
            let named = |error: io::Error| {
                io::Error::new(error.kind(), format!("cannot read {}: {error}", self.path().display()))
            };
            self.file.file.read_exact_at(&mut bytes, at).map_err(named)?;
            decode(&bytes, out);
            at += bytes.len() as u64;
        }
        Ok(())
    }
}
