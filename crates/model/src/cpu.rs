//! The device operations on a CPU.

use std::marker::PhantomData;
use std::ops::Range;

use tailrace_backend::{
    self as backend, AttentionLayer, AttentionSegment, AttentionSpec, CacheRoom, ConvLayer, ConvSpec, Device, Epilogue,
    Heads, Logits, Mixture, OptionalOp, Output, Sink, StateSegment, Want,
};
use tailrace_kernels::{ConvStates, Cpu, Format, KvCache, Matrix, MatrixPiece, Norm, Routing, Rows, Shape};

use crate::hardware::{Hardware, Load, Memory, StepSize};
use crate::{Error, memory};

/// All the cores, as one device. Its shards run on them one after the other.
pub(crate) struct Processor;

impl Hardware for Processor {
    type Device = CpuDevice<Matrix>;

    /// More tokens would not multiply any faster, and would make running answers wait longer behind a new prompt.
    const STEP_TOKENS: usize = 192;

    fn memory(&self) -> Result<Memory, Error> {
        Ok(Memory::Shared(memory::available()))
    }

    fn packed_as(format: Format) -> Format {
        format
    }

    fn matrix_bytes(shape: Shape) -> usize {
        shape.format.matrix_bytes(shape.out_features, shape.in_features)
    }

    fn block_bytes(heads: Heads, layers: usize) -> Result<usize, Error> {
        Ok(tailrace_kernels::kv_block_bytes(heads, layers))
    }

    /// The tokenizer and the server take most of this memory.
    fn working_bytes(_step: &StepSize) -> usize {
        200 << 20
    }

    fn open(&self, shards: usize, _step_tokens: usize, cpu: &Cpu) -> Result<Vec<Self::Device>, Error> {
        Ok((0..shards).map(|_| CpuDevice::new(cpu.with_same_threads())).collect())
    }
}

/// What a CPU can use as a matrix.
pub(crate) trait CpuMatrix: Send {
    fn read_column(&self, column: usize, out: &mut Rows, row: usize);
    fn multiply_in_f32(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows);

    /// Multiplies, and may round `x` to bf16, if the instruction set does.
    fn multiply(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows) {
        self.multiply_in_f32(cpu, x, epilogue, out);
    }
}

impl CpuMatrix for Matrix {
    fn read_column(&self, column: usize, out: &mut Rows, row: usize) {
        self.read_column(column, out, row);
    }

    fn multiply_in_f32(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows) {
        cpu.matmul_in_f32(x, self, epilogue, out);
    }

    fn multiply(&self, cpu: &mut Cpu, x: &Rows, epilogue: Epilogue, out: &mut Rows) {
        cpu.matmul(x, self, epilogue, out);
    }
}

pub(crate) struct CpuDevice<M> {
    cpu: Cpu,
    /// Each thread has its own worker.
    workers: Vec<Worker>,
    matrices: PhantomData<M>,
}

struct Worker {
    index: usize,
    /// One row of logits, in order. Logits are never multiplied, so it has room for the widest rows that are not.
    logits: Vec<f32>,
}

impl<M> CpuDevice<M> {
    pub fn new(cpu: Cpu) -> Self {
        let workers = (0..cpu.threads()).map(|index| Worker { index, logits: Vec::new() }).collect();
        Self { cpu, workers, matrices: PhantomData }
    }
}

impl<M: CpuMatrix> Device for CpuDevice<M> {
    type Rows = Rows;
    type Matrix = M;
    type Vector = Rows;
    type KvCache = KvCache;
    type ConvStates = ConvStates;
    type Routing = Routing;

    const LOGIT_ROWS: usize = 32;
    const IS_GPU: bool = false;
    const OPTIONAL_OPS: &[OptionalOp] = &[OptionalOp::NormColumns, OptionalOp::ShortConv];

    fn describe(&self, shards: usize) -> String {
        let threads = self.cpu.threads();
        let shards = if shards == 1 { String::new() } else { format!(", {shards} shards") };
        let isa = self.cpu.isa();
        let rounding = if isa.rounds_to_bf16() { " with activations rounded to bf16" } else { "" };
        format!("{isa}{rounding}, {threads} thread{}{shards}", if threads == 1 { "" } else { "s" })
    }

    fn new_rows(&mut self, capacity: usize, width: usize, is_input: bool) -> Result<Rows, backend::Error> {
        if is_input {
            self.cpu.reserve(capacity, width);
        } else {
            for worker in self.workers.iter_mut().filter(|worker| worker.logits.len() < width) {
                worker.logits = vec![0.0; width];
            }
        }
        Ok(Rows::new(capacity, width))
    }

    fn new_kv_cache(&mut self, spec: AttentionSpec<'_>, room: CacheRoom) -> Result<KvCache, backend::Error> {
        KvCache::new(&self.cpu, spec, room).map_err(|error| backend::Error(error.to_string()))
    }

    fn new_routing(&mut self, max_rows: usize, mixture: Mixture) -> Result<Routing, backend::Error> {
        Ok(Routing::new(max_rows, mixture.experts, mixture.active, mixture.renormalises))
    }

    fn new_conv_states(&mut self, spec: ConvSpec, slots: usize) -> Result<ConvStates, backend::Error> {
        Ok(ConvStates::new(spec, slots))
    }

    fn embed(&mut self, table: &M, ids: &[u32], out: &mut Rows) {
        out.reset(ids.len());
        ids.iter().enumerate().for_each(|(row, &id)| table.read_column(id as usize, out, row));
    }

    fn project(&mut self, x: &Rows, matrix: &M, epilogue: Epilogue, out: &mut Rows) {
        matrix.multiply(&mut self.cpu, x, epilogue, out);
    }

    fn project_in_f32(&mut self, x: &Rows, matrix: &M, epilogue: Epilogue, out: &mut Rows) {
        matrix.multiply_in_f32(&mut self.cpu, x, epilogue, out);
    }

    fn norm(&mut self, x: &Rows, rows: Range<usize>, norm: Norm<'_>, out: &mut Rows) {
        self.cpu.norm(x, rows, norm, out);
    }

    fn norm_columns(&mut self, x: &mut Rows, first: usize, norm: Norm<'_>) -> Result<(), backend::Error> {
        tailrace_kernels::norm_columns(x, first, norm);
        Ok(())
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

    fn begin_attention<'a>(&mut self, kv_cache: &mut KvCache, segments: impl Iterator<Item = AttentionSegment<'a>>) {
        kv_cache.begin(segments);
    }

    fn attend(&mut self, cache: &mut KvCache, layer: AttentionLayer<'_, Rows>, qkv: &Rows, out: &mut Rows) {
        self.cpu.attend(cache, layer, qkv, out);
    }

    fn short_conv<'a>(
        &mut self,
        states: &mut ConvStates,
        layer: ConvLayer<'_, Rows>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        bcx: &Rows,
        out: &mut Rows,
    ) -> Result<(), backend::Error> {
        self.cpu.short_conv(states, layer, segments, bcx, out);
        Ok(())
    }

    fn route(&mut self, routing: &mut Routing, logits: &Rows) -> Result<(), backend::Error> {
        routing.route(logits);
        Ok(())
    }

    fn gather(&mut self, routing: &Routing, expert: usize, x: &Rows, out: &mut Rows) -> bool {
        routing.gather(expert, x, out)
    }

    fn scatter(&mut self, routing: &Routing, expert: usize, results: &Rows, out: &mut Rows) {
        routing.scatter(expert, results, out);
    }

    fn all_reduce<S>(shards: &mut [S], rows_of: impl Fn(&mut S) -> (&mut Self, &mut Rows)) {
        let Some((first, others)) = shards.split_first_mut() else { return };
        let (device, total) = rows_of(first);
        others.iter_mut().for_each(|shard| device.add(rows_of(shard).1, 1.0, total));
        for shard in others {
            let (device, rows) = rows_of(shard);
            device.clear(rows, total.count());
            device.add(total, 1.0, rows);
        }
    }

    fn outputs(
        &mut self,
        logits: &Rows,
        wants: &[Want],
        sequences: &[Range<usize>],
        sink: Sink<'_>,
    ) -> Result<(), backend::Error> {
        let isa = self.cpu.isa();
        self.cpu.run_tasks(&mut self.workers, sequences.len(), |worker, sequence| {
            let values = &mut worker.logits[..logits.width()];
            for row in sequences[sequence].clone() {
                logits.read(row, 0, values);
                let output = match (isa.peak(values), wants[row]) {
                    (None, _) => Output::NotFinite,
                    (Some(peak), Want::Logits) => {
                        let log_sum_exp = isa.log_sum_exp(values, peak.value);
                        Output::Logits(Logits { values, arg_max: peak.column as u32, log_sum_exp })
                    }
                    (Some(peak), _) => Output::ArgMax(peak.column as u32),
                };
                sink(worker.index, row, output);
            }
        });
        Ok(())
    }
}

impl Load for CpuDevice<Matrix> {
    fn load_matrix(&mut self, whole: &Matrix, piece: &MatrixPiece) -> Result<Matrix, Error> {
        Ok(self.cpu.cut(whole, piece)?)
    }

    fn load_vector(&mut self, vector: &Rows) -> Result<Rows, Error> {
        Ok(vector.clone())
    }
}
