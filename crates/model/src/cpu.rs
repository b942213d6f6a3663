//! The device operations on a CPU.

use std::marker::PhantomData;
use std::ops::Range;

use tailrace_checkpoint::Mixture;
use tailrace_kernels::{Attention, AttentionLayer, Cpu, Matrix, Routing, Rows};

use crate::device::{Attending, AttentionSpec, Device, Epilogue, Room, Segment};
use crate::weights::Norm;
use crate::{Error, Logits, Output, Want};

/// What a CPU can use as a matrix.
pub(crate) trait CpuMatrix: Send {
    fn read_column(&self, column: usize, out: &mut Rows, row: usize);
    fn multiply(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows);
}

impl CpuMatrix for Matrix {
    fn read_column(&self, column: usize, out: &mut Rows, row: usize) {
        self.read_column(column, out, row);
    }

    fn multiply(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows) {
        cpu.matmul(x, self, epilogue, out);
    }
}

pub(crate) struct CpuDevice<M> {
    cpu: Cpu,
    /// One row of logits, in order. It has room for the widest rows that were made.
    logits: Vec<f32>,
    matrices: PhantomData<M>,
}

impl<M> CpuDevice<M> {
    pub fn new(cpu: Cpu) -> Self {
        Self { cpu, logits: Vec::new(), matrices: PhantomData }
    }
}

fn with_epsilon(Norm { weight, bias }: &Norm<Rows>, epsilon: f32) -> tailrace_kernels::Norm<'_> {
    tailrace_kernels::Norm { weight, bias: bias.as_ref(), epsilon }
}

impl<M: CpuMatrix> Device for CpuDevice<M> {
    type Rows = Rows;
    type Matrix = M;
    type Vector = Rows;
    type Attention = Attention;
    type Routing = Routing;

    fn describe(&self) -> String {
        let threads = self.cpu.threads();
        format!("{}, {threads} thread{}", self.cpu.isa(), if threads == 1 { "" } else { "s" })
    }

    fn new_rows(&mut self, capacity: usize, width: usize, is_input: bool) -> Rows {
        match is_input {
            true => self.cpu.reserve(capacity, width),
            false => self.logits.resize(width.max(self.logits.len()), 0.0),
        }
        Rows::new(capacity, width)
    }

    fn new_attention(&mut self, spec: AttentionSpec<'_>, room: Room) -> Result<Attention, Error> {
        Ok(Attention::new(&self.cpu, spec, room)?)
    }

    fn new_routing(&mut self, max_rows: usize, mixture: Mixture) -> Routing {
        Routing::new(max_rows, mixture.experts, mixture.active, mixture.renormalises)
    }

    fn embed(&mut self, table: &M, ids: &[u32], out: &mut Rows) {
        out.reset(ids.len());
        ids.iter().enumerate().for_each(|(row, &id)| table.read_column(id as usize, out, row));
    }

    fn project(&mut self, x: &Rows, matrix: &M, epilogue: Epilogue, out: &mut Rows) {
        matrix.multiply(&mut self.cpu, x, epilogue, out);
    }

    fn norm(&mut self, x: &Rows, rows: Range<usize>, norm: &Norm<Rows>, epsilon: f32, out: &mut Rows) {
        self.cpu.norm(x, rows, with_epsilon(norm, epsilon), out);
    }

    fn clear(&mut self, x: &mut Rows, rows: usize) {
        x.clear(rows);
    }

    fn add(&mut self, x: &Rows, factor: f32, out: &mut Rows) {
        (0..x.count()).for_each(|row| out.add(row, factor, x, row));
    }

    fn retain(&mut self, x: &mut Rows, rows: &[usize]) {
        x.retain(rows);
    }

    fn begin_attention<'a>(&mut self, attention: &mut Attention, segments: impl Iterator<Item = Segment<'a>>) {
        attention.begin(segments);
    }

    fn attend(&mut self, attention: &mut Attention, layer: Attending<'_, Rows>, qkv: &Rows, out: &mut Rows) {
        let Attending { index, score_scale, head_norms, epsilon } = layer;
        let head_norms = head_norms.map(|norms| norms.each_ref().map(|norm| with_epsilon(norm, epsilon)));
        self.cpu.attend(attention, AttentionLayer { index, score_scale, head_norms }, qkv, out);
    }

    fn route(&mut self, routing: &mut Routing, logits: &Rows) {
        routing.route(logits);
    }

    fn gather(&mut self, routing: &Routing, expert: usize, x: &Rows, out: &mut Rows) -> bool {
        routing.gather(expert, x, out)
    }

    fn scatter(&mut self, routing: &Routing, expert: usize, results: &Rows, out: &mut Rows) {
        routing.scatter(expert, results, out);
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
