//! Measures how large each matrix's inputs are, so that quantising can spare those that matter.
//!
//! The decoder runs one step on a device that reads each matrix when it is needed, and then drops it.
//! The inputs that stand out do so in any text, so the tokens are made up.

use std::ops::Range;

use tailrace_checkpoint::ModelSpec;
use tailrace_kernels::{Attention, Cpu, Format, Matrix, Rows};

use crate::cpu::CpuDevice;
use crate::decoder::Decoder;
use crate::device::{Device, Epilogue};
use crate::pack::{Found, FoundMatrix, FoundVector};
use crate::weights::{Convert, Role};
use crate::{BLOCK_TOKENS, Backend, Batch, Capacity, Error, Output, Want};

const TOKENS: usize = 64;

pub(crate) fn calibrate(spec: &ModelSpec, found: &Found, cpu: &Cpu) -> Result<(), Error> {
    let blocks = Vec::from_iter(0..(TOKENS / BLOCK_TOKENS) as u32);
    let capacity = Capacity {
        vocab_size: spec.vocab_size,
        context: TOKENS,
        kv_blocks: blocks.len(),
        max_batch: 1,
        step_tokens: TOKENS,
        weight_bytes: 0,
    };
    // Ids are roughly in order of frequency, so this follows Zipf's law. The step is coprime to the count.
    let token =
        |index: usize| (spec.vocab_size as f64).powf(((index * 25 + 32) % TOKENS) as f64 / TOKENS as f64) as u32;
    let mut batch = Batch::new(capacity);
    batch.push(0, &blocks, (0..TOKENS).map(|index| (token(index).min(spec.vocab_size as u32 - 1), Want::ArgMax)));
    let mut probe = Probe { device: CpuDevice::new(cpu.with_same_threads()), cpu: cpu.with_same_threads() };
    let weights = found.convert(&mut probe)?;
    Decoder::new(probe, spec, weights, capacity)?.step(&batch, &mut |_, _| ());
    Ok(())
}

struct Probe {
    device: CpuDevice,
    cpu: Cpu,
}

impl Probe {
    /// In memory of its own, which is freed with it. A failure will recur, and be reported, when it is packed for good.
    fn read(&self, matrix: &FoundMatrix) -> Option<Matrix> {
        matrix.pack(&mut self.cpu.with_same_threads(), Format::Bf16).ok()
    }
}

impl Convert<FoundMatrix, FoundVector> for Probe {
    type Matrix = FoundMatrix;
    type Vector = Rows;

    fn matrix(&mut self, found: &FoundMatrix) -> Result<FoundMatrix, Error> {
        Ok(found.clone())
    }

    fn vector(&mut self, found: &FoundVector) -> Result<Rows, Error> {
        found.to_row()
    }
}

fn mean_squares(x: &Rows) -> Vec<f32> {
    let (mut squares, mut values) = (vec![0.0; x.width()], vec![0.0; x.width()]);
    for row in 0..x.count() {
        x.read(row, 0, &mut values);
        squares.iter_mut().zip(&values).for_each(|(square, value)| *square += value * value / x.count() as f32);
    }
    squares
}

impl Device for Probe {
    type Rows = Rows;
    type Matrix = FoundMatrix;
    type Vector = Rows;
    type Attention = Attention;

    fn embed(&mut self, embedding: &FoundMatrix, tokens: &[u32], out: &mut Rows) {
        let mut values = vec![0.0; out.width()];
        out.reset(tokens.len());
        for (row, &token) in tokens.iter().enumerate() {
            _ = embedding.read_column(token as usize, &mut values);
            out.write(row, 0, &values);
        }
    }

    fn project(&mut self, x: &Rows, matrix: &FoundMatrix, epilogue: Epilogue, out: &mut Rows) {
        // The vocabulary is left as it is, since it may be the embedding too.
        if matrix.role == Role::Vocabulary {
            return;
        }
        matrix.input_squares.get_or_init(|| mean_squares(x));
        match self.read(matrix) {
            Some(matrix) => self.device.project(x, &matrix, epilogue, out),
            None => out.reset(x.count()),
        }
    }

    fn output(&mut self, _: &Rows, _: usize, _: Want) -> Output<'_> {
        Output::NotFinite
    }

    fn describe(&self) -> String {
        self.device.describe()
    }

    fn new_rows(&mut self, capacity: usize, width: usize) -> Rows {
        Rows::new(capacity, width)
    }

    fn new_attention(&mut self, spec: &ModelSpec, capacity: Capacity) -> Result<Attention, Error> {
        self.device.new_attention(spec, capacity)
    }

    fn norm(&mut self, x: &Rows, rows: Range<usize>, weight: &Rows, epsilon: f32, out: &mut Rows) {
        self.device.norm(x, rows, weight, epsilon, out);
    }

    fn begin_attention(&mut self, attention: &mut Attention, batch: &Batch) {
        self.device.begin_attention(attention, batch);
    }

    fn attend(&mut self, attention: &mut Attention, layer: usize, qkv: &Rows, out: &mut Rows) {
        self.device.attend(attention, layer, qkv, out);
    }

    fn retain(&mut self, x: &mut Rows, rows: &[usize]) {
        self.device.retain(x, rows);
    }
}
