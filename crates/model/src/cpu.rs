//! The device operations on a CPU.

use std::ops::Range;

use tailrace_checkpoint::ModelSpec;
use tailrace_kernels::{Attention, Cpu, Epilogue, Heads, Matrix, Room, Rows, Segment};

use crate::device::Device;
use crate::{Batch, Capacity, Error, Logits, Output, Want};

pub(crate) struct CpuDevice {
    cpu: Cpu,
    /// One row of logits, in order. It has room for the widest rows that were made.
    logits: Vec<f32>,
}

impl CpuDevice {
    pub fn new(cpu: Cpu) -> Self {
        Self { cpu, logits: Vec::new() }
    }

    pub fn kv_block_bytes(spec: &ModelSpec) -> usize {
        heads(spec).block_bytes(spec.num_layers)
    }
}

fn heads(spec: &ModelSpec) -> Heads {
    Heads { query: spec.num_heads, kv: spec.num_kv_heads, dim: spec.head_dim }
}

impl Device for CpuDevice {
    type Rows = Rows;
    type Matrix = Matrix;
    type Vector = Rows;
    type Attention = Attention;

    fn describe(&self) -> String {
        let threads = self.cpu.threads();
        format!("{}, {threads} thread{}", self.cpu.isa(), if threads == 1 { "" } else { "s" })
    }

    fn new_rows(&mut self, capacity: usize, width: usize) -> Rows {
        self.logits.resize(width.max(self.logits.len()), 0.0);
        self.cpu.reserve(capacity, width);
        Rows::new(capacity, width)
    }

    fn new_attention(&mut self, spec: &ModelSpec, capacity: Capacity) -> Result<Attention, Error> {
        let room = Room {
            num_blocks: capacity.kv_blocks,
            max_rows: capacity.step_tokens,
            max_table_entries: capacity.table_entries(),
        };
        Ok(Attention::new(&self.cpu, heads(spec), spec.num_layers, &spec.rope_frequencies, room)?)
    }

    fn embed(&mut self, embedding: &Matrix, tokens: &[u32], out: &mut Rows) {
        out.reset(tokens.len());
        tokens.iter().enumerate().for_each(|(row, &token)| embedding.read_column(token as usize, out, row));
    }

    fn norm(&mut self, x: &Rows, rows: Range<usize>, weight: &Rows, epsilon: f32, out: &mut Rows) {
        self.cpu.rms_norm(x, rows, weight, epsilon, out);
    }

    fn project(&mut self, x: &Rows, matrix: &Matrix, epilogue: Epilogue, out: &mut Rows) {
        self.cpu.matmul(x, matrix, epilogue, out);
    }

    fn begin_attention(&mut self, attention: &mut Attention, batch: &Batch) {
        attention.begin(batch.segments().map(|it| Segment {
            num_tokens: it.rows.len(),
            position: it.position,
            blocks: it.blocks,
        }));
    }

    fn attend(&mut self, attention: &mut Attention, layer: usize, qkv: &Rows, out: &mut Rows) {
        self.cpu.attend(attention, layer, qkv, out);
    }

    fn retain(&mut self, x: &mut Rows, rows: &[usize]) {
        x.retain(rows);
    }

    fn output(&mut self, logits: &Rows, row: usize, want: Want) -> Output<'_> {
        let values = &mut self.logits[..logits.width()];
        logits.read(row, 0, values);
        let Some(peak) = self.cpu.peak(values) else { return Output::NotFinite };
        let arg_max = peak.column as u32;
        match want {
            Want::Logits => {
                Output::Logits(Logits { log_sum_exp: self.cpu.log_sum_exp(values, peak.value), values, arg_max })
            }
            _ => Output::ArgMax(arg_max),
        }
    }
}
