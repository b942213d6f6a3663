//! The device operations on a CPU.

mod matrix;
mod processor;

use std::marker::PhantomData;
use std::ops::Range;

use tailrace_backend::{
    self as backend, AdapterWeights, Area, AttentionLayer, AttentionSegment, AttentionSpec, CacheRoom, ConvLayer,
    Device, Draw, Epilogue, Gating, GroupNorm, Grouping, Logits, Mixture, Output, Placement, RecurrentSpec, Reduction,
    Repeat, RouterLayer, ScanLayer, Sink, StateSegment, Want,
};
use tailrace_kernels::{Cpu, KvCache, LowRank, Matrix, MatrixPiece, Norm, RecurrentStates, Routing, Rows, StripPeaks};

pub(crate) use self::matrix::CpuMatrix;
pub(crate) use self::processor::Processor;
use crate::hardware::Load;
use crate::{Error, memory};

pub(crate) struct CpuDevice<M> {
    cpu: Cpu,
    /// Each thread has its own worker.
    workers: Vec<Worker>,
    peaks: StripPeaks,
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
        Self { cpu, workers, peaks: StripPeaks::default(), matrices: PhantomData }
    }
}

impl<M: CpuMatrix> Device for CpuDevice<M> {
    type Rows = Rows;
    type Matrix = M;
    type Vector = Rows;
    type LowRank = LowRank;
    type KvCache = KvCache;
    type States = RecurrentStates;
    type Routing = Routing;

    const LOGIT_ROWS: usize = 32;
    const IS_GPU: bool = false;

    fn placement(&self, shards: usize) -> Placement {
        let count = if shards == 1 { String::new() } else { format!(", {shards} shards") };
        Placement::on_cpu(format!("{}, {}{count}", self.cpu.isa().describe(), self.cpu.pinning()), shards)
    }

    fn new_rows(&mut self, capacity: usize, width: usize, is_input: bool) -> Result<Rows, backend::Error> {
        if is_input {
            self.cpu.reserve(capacity, width);
        } else {
            self.peaks.reserve(capacity.min(Self::LOGIT_ROWS), width);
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
        Ok(Routing::for_threads(self.cpu.threads(), max_rows, mixture))
    }

    fn begin_step(&self) -> impl Sized + use<M> {
        self.cpu.keep_awake()
    }

    fn embed(&mut self, table: &M, ids: &[u32], out: &mut Rows) {
        table.embed(&mut self.cpu, ids, out);
    }

    fn project(&mut self, x: &Rows, matrix: &M, epilogue: Epilogue, out: &mut Rows) {
        matrix.multiply(&mut self.cpu, x, epilogue, out);
    }

    fn project_in_f32(&mut self, x: &Rows, matrix: &M, epilogue: Epilogue, out: &mut Rows) {
        matrix.multiply_in_f32(&mut self.cpu, x, epilogue, out);
    }

    fn project_groups<'a>(
        &mut self,
        x: &Rows,
        grouping: Grouping<'_, Routing>,
        matrix_of: impl Fn(usize) -> &'a M + Sync,
        epilogue: Epilogue,
        out: &mut Rows,
    ) where
        M: 'a,
    {
        let num_groups = match grouping {
            Grouping::Even(count) => count,
            Grouping::Experts(routing) => routing.mixture().experts,
        };
        let rows_each = x.count() / num_groups;
        let group = |index: usize| match grouping {
            Grouping::Even(_) => (index * rows_each..(index + 1) * rows_each, matrix_of(index)),
            Grouping::Experts(routing) => (routing.picks_of(index), matrix_of(index)),
        };
        M::multiply_groups(&mut self.cpu, x, num_groups, group, epilogue, out);
    }

    fn adapt<'a>(
        &mut self,
        x: &Rows,
        grouping: Grouping<'_, Routing>,
        adapter_of: impl Fn(usize, usize) -> Option<&'a AdapterWeights>,
        update_of: impl Fn(&'a AdapterWeights, usize) -> Option<&'a LowRank>,
    ) {
        self.cpu.adapt(x, &|row| match grouping {
            Grouping::Even(count) => {
                let num_tokens = x.count() / count;
                update_of(adapter_of(row % num_tokens, num_tokens)?, row / num_tokens)
            }
            Grouping::Experts(routing) => {
                let pick = routing.picks()[row];
                update_of(adapter_of(pick.row, x.count() / routing.mixture().active)?, pick.expert)
            }
        });
    }

    fn norm(&mut self, x: &Rows, rows: Range<usize>, norm: Norm<'_>, out: &mut Rows) {
        self.cpu.norm(x, rows, norm, out);
    }

    fn clear(&mut self, x: &mut Rows, rows: usize) {
        self.cpu.clear(x, rows);
    }

    fn add(&mut self, x: &Rows, factor: f32, out: &mut Rows) {
        self.cpu.add(x, factor, out);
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

    fn route(&mut self, routing: &mut Routing, layer: RouterLayer<'_, Rows>, logits: &Rows) {
        self.cpu.route(routing, layer, logits);
    }

    fn gather(&mut self, routing: &Routing, x: &Rows, out: &mut Rows) {
        self.cpu.gather(routing, x, out);
    }

    fn scatter(&mut self, routing: &Routing, results: &Rows, out: &mut Rows) {
        self.cpu.scatter(routing, results, out);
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
        _draws: &[Draw],
        sequences: &[Range<usize>],
        sink: Sink<'_>,
    ) -> Result<(), backend::Error> {
        let isa = self.cpu.isa();
        self.cpu.find_peaks(logits, &mut self.peaks);
        self.cpu.run_tasks(&mut self.workers, sequences.len(), |worker, sequence| {
            let values = &mut worker.logits[..logits.width()];
            for row in sequences[sequence].clone() {
                let output = match (self.peaks.of_row(isa, logits, row), wants[row]) {
                    (None, _) => Output::NotFinite,
                    (Some(peak), Want::Logits) => {
                        logits.read(row, 0, values);
                        let log_sum_exp = isa.log_sum_exp(values, peak.value);
                        Output::Logits(Logits { values, arg_max: peak.column as u32, log_sum_exp })
                    }
                    (_, Want::Draw) => unreachable!("the engine draws for a CPU"),
                    (Some(peak), _) => Output::ArgMax(peak.column as u32),
                };
                sink(worker.index, row, output);
            }
        });
        Ok(())
    }

    fn read(&mut self, x: &Rows) -> Result<Vec<f32>, backend::Error> {
        let mut values = vec![0.0; x.count() * x.width()];
        values.chunks_mut(x.width()).enumerate().for_each(|(row, values)| x.read(row, 0, values));
        Ok(values)
    }

    fn pool(&mut self, x: &Rows, groups: &[Range<usize>], reduction: Reduction, out: &mut Rows) {
        self.cpu.pool(x, groups, reduction, out);
    }

    fn clamp(&mut self, x: &mut Rows, [low, high]: [&Rows; 2]) {
        self.cpu.clamp(x, low.value(0, 0), high.value(0, 0));
    }

    fn new_states(&mut self, spec: RecurrentSpec, slots: usize) -> Result<RecurrentStates, backend::Error> {
        RecurrentStates::new(spec, slots).map_err(|error| backend::Error(error.to_string()))
    }

    fn convolve<'a>(
        &mut self,
        states: &mut RecurrentStates,
        layer: ConvLayer<'_, Rows>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        x: &Rows,
        out: &mut Rows,
    ) {
        self.cpu.convolve(states, layer, segments, x, out);
    }

    fn scan<'a>(
        &mut self,
        states: &mut RecurrentStates,
        layer: ScanLayer<'_, Rows>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        qkv: &Rows,
        gates: &Rows,
        out: &mut Rows,
    ) {
        self.cpu.scan(states, layer, segments, qkv, gates, out);
    }

    fn select_keys(&mut self, cache: &mut KvCache, layer: usize, key_norm: Norm<'_>, qk: &Rows) {
        self.cpu.select_keys(cache, layer, key_norm, qk);
    }

    fn norm_groups(&mut self, x: &mut Rows, columns: Range<usize>, norm: GroupNorm<'_, Rows>) {
        self.cpu.norm_groups(x, columns, norm);
    }

    fn sum_groups(&mut self, x: &Rows, factor: f32, out: &mut Rows) {
        self.cpu.sum_groups(x, factor, out);
    }

    fn gate(&mut self, x: &mut Rows, gates: &Rows, gating: Gating) {
        self.cpu.gate(x, gates, gating);
    }

    fn scale(&mut self, x: &mut Rows, factor: &Rows) {
        self.cpu.scale(x, factor.value(0, 0));
    }

    fn standardise(&mut self, x: &mut Rows, bias: &Rows, scale: &Rows) {
        for (row, column) in (0..x.count()).flat_map(|row| (0..bias.width()).map(move |column| (row, column))) {
            let value = (x.value(row, column) - bias.value(0, column)) * scale.value(0, column);
            x.write(row, column, &[value]);
        }
    }

    fn add_areas(&mut self, x: &Rows, from: Area, factor: f32, out: &mut Rows, to: Area, repeat: Repeat) {
        for times in 0..repeat.count {
            self.cpu.add_area(x, from.moved(times, repeat.from_step), factor, out, to.moved(times, repeat.to_step));
        }
    }

    fn copy_rows(&mut self, x: &Rows, rows: Range<usize>, out: &mut Rows, first_row: usize) {
        let mut piece = [0.0; 256];
        for (from, to) in rows.zip(first_row..) {
            for column in (0..x.width()).step_by(piece.len()) {
                let len = piece.len().min(x.width() - column);
                x.read(from, column, &mut piece[..len]);
                out.write(to, column, &piece[..len]);
            }
        }
    }

    fn write(&mut self, values: &[f32], out: &mut Rows, row: usize, first: usize) {
        out.write(row, first, values);
    }
}

impl Load for CpuDevice<Matrix> {
    fn load_matrix(&mut self, whole: &Matrix, piece: &MatrixPiece) -> Result<Matrix, Error> {
        Ok(self.cpu.cut(whole, piece)?)
    }

    fn load_vector(&mut self, vector: &Rows) -> Result<Rows, Error> {
        Ok(vector.clone())
    }

    fn sibling(&self) -> Self {
        Self::new(self.cpu.with_same_threads())
    }

    fn free_bytes(&self) -> Option<usize> {
        memory::available()
    }
}
