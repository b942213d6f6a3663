//! The device operations on a GPU. Each only adds to the command buffer, until a result is wanted.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use tailrace_backend::{
    self as backend, AdapterWeights, Area, AttentionLayer, AttentionSegment, AttentionSpec, CacheRoom, ConvLayer,
    Device, Draw, Epilogue, Gating, GroupNorm, Grouping, Mixture, Norm, Placement, RecurrentSpec, Reduction, Repeat,
    RouterLayer, ScanLayer, Sink, StateSegment, Want,
};
use tailrace_kernels::{Cpu, LowRank, Matrix, MatrixPiece, Rows};
use tailrace_model::Error;
use tailrace_model::hardware::Load;

use crate::adapters::Adapters;
use crate::attention::GpuKvCache;
use crate::columns;
use crate::command_buffer::{CommandBuffer, GpuRows, Maker, Scratch};
use crate::driver::{Address, GpuOp, Stream};
use crate::experts::{GpuRouting, Groups};
use crate::kernels::{self, AddAndNorm, CopyRows, Embed, GROUP, MapValues, Outputs, by_row};
use crate::matrix::{self, Arena, GpuMatrix, GpuVector};
use crate::product::{self, Job, Products};
use crate::recurrent::GpuStates;
use crate::sampling::{Request, Sampler};

pub struct Gpu {
    name: String,
    cpu: Cpu,
    /// cuBLAS may round sums to f16, which halves their traffic.
    rounds_sums: bool,
    arena: Arena,
    products: Products,
    adapters: Adapters,
    /// What adapters add to the next product.
    updates: Address,
    sampler: Sampler,
    /// `retain` gathers rows here before it copies them back to the start of their own buffer.
    retained: Scratch,
    commands: CommandBuffer,
}

impl Gpu {
    pub(crate) fn new(
        name: String,
        stream: Arc<Stream>,
        failed_captures: Arc<AtomicUsize>,
        rounds_sums: bool,
        cpu: &Cpu,
    ) -> Self {
        Self {
            name,
            cpu: cpu.with_same_threads(),
            rounds_sums,
            arena: Arena::default(),
            products: Products::default(),
            adapters: Adapters::default(),
            updates: Address::NULL,
            sampler: Sampler::default(),
            retained: Scratch::default(),
            commands: CommandBuffer::new(stream, failed_captures),
        }
    }

    fn job(&mut self, epilogue: Epilogue, is_precise: bool) -> Job {
        Job { epilogue, updates: mem::take(&mut self.updates), is_precise }
    }
}

impl Device for Gpu {
    type Rows = GpuRows;
    type Matrix = GpuMatrix;
    type Vector = GpuVector;
    type LowRank = LowRank;
    type KvCache = GpuKvCache;
    type States = GpuStates;
    type Routing = GpuRouting;

    const LOGIT_ROWS: usize = 128;
    const IS_GPU: bool = true;

    fn placement(&self, shards: usize) -> Placement {
        let count = if shards == 1 { String::new() } else { format!("{shards} x ") };
        let description = format!("{count}{}, with a back end that has been run only under emulation", self.name);
        Placement { description, shards, is_on_gpu: true, failed_graph_captures: self.commands.failed_captures() }
    }

    fn new_rows(&mut self, capacity: usize, width: usize, is_input: bool) -> Result<GpuRows, backend::Error> {
        self.products.reserve_output(capacity * width.next_multiple_of(GROUP), is_input, &mut self.commands)?;
        Ok(self.commands.new_rows(capacity, width, is_input)?)
    }

    fn new_kv_cache(&mut self, spec: AttentionSpec<'_>, room: CacheRoom) -> Result<GpuKvCache, backend::Error> {
        Ok(GpuKvCache::new(spec, room, &mut self.commands)?)
    }

    fn new_states(&mut self, spec: RecurrentSpec, slots: usize) -> Result<GpuStates, backend::Error> {
        Ok(GpuStates::new(spec, slots, &self.commands)?)
    }

    fn new_routing(&mut self, max_rows: usize, mixture: Mixture) -> Result<GpuRouting, backend::Error> {
        Ok(GpuRouting::new(max_rows, mixture, &self.commands)?)
    }

    fn embed(&mut self, table: &GpuMatrix, ids: &[u32], out: &mut GpuRows) {
        // Every step begins with an embedding, so this is where its size is learned.
        self.commands.step_tokens = ids.len();
        let width = out.width();
        let out = self.commands.overwrite(out, ids.len());
        let listed = self.commands.list(ids.iter().copied());
        for &(coding, weights) in &table.sections {
            let kernel =
                coding.pick([kernels::embed_f16, kernels::embed_bytes, kernels::embed_e4m3, kernels::embed_nibbles]);
            let grid = [ids.len(), weights.groups.div_ceil(8), 1];
            self.commands.launch(kernel, (grid, 32), Embed { weights, ids: listed, out, width });
        }
    }

    fn project(&mut self, x: &GpuRows, matrix: &GpuMatrix, epilogue: Epilogue, out: &mut GpuRows) {
        let job = self.job(epilogue, !self.rounds_sums);
        self.products.multiply(x, matrix, job, out, &mut self.commands);
    }

    fn project_in_f32(&mut self, x: &GpuRows, matrix: &GpuMatrix, epilogue: Epilogue, out: &mut GpuRows) {
        let job = self.job(epilogue, true);
        self.products.multiply(x, matrix, job, out, &mut self.commands);
    }

    fn project_groups<'a>(
        &mut self,
        x: &GpuRows,
        grouping: Grouping<'_, GpuRouting>,
        matrix_of: impl Fn(usize) -> &'a GpuMatrix + Sync,
        epilogue: Epilogue,
        out: &mut GpuRows,
    ) {
        let job = self.job(epilogue, true);
        product::multiply_groups(x, Groups { grouping, num_rows: x.count() }, matrix_of, job, out, &mut self.commands);
    }

    fn adapt<'a>(
        &mut self,
        x: &GpuRows,
        grouping: Grouping<'_, GpuRouting>,
        adapter_of: impl Fn(usize, usize) -> Option<&'a AdapterWeights>,
        update_of: impl Fn(&'a AdapterWeights, usize) -> Option<&'a LowRank>,
    ) {
        let groups = Groups { grouping, num_rows: x.count() };
        self.adapters.reserve(self.products.largest_bytes(), &mut self.commands);
        self.updates = self.adapters.compute_updates(x, groups, adapter_of, update_of, &mut self.commands);
    }

    fn norm(&mut self, x: &GpuRows, rows: Range<usize>, norm: Norm<'_, GpuVector>, out: &mut GpuRows) {
        let bias = GpuVector::address_of(norm.bias);
        let norm = AddAndNorm { weight: norm.weight.address(), bias, epsilon: norm.epsilon, ..AddAndNorm::default() };
        self.commands.norm(x, rows, norm, out);
    }

    fn clear(&mut self, x: &mut GpuRows, rows: usize) {
        let words = self.commands.overwrite(x, rows);
        self.commands.push(GpuOp::Zero { words, count: rows * x.stride() });
    }

    fn add(&mut self, x: &GpuRows, factor: f32, out: &mut GpuRows) {
        let addend = self.commands.values(x);
        self.commands.add(out, x.count(), AddAndNorm { addend, factor, ..AddAndNorm::default() });
    }

    fn retain(&mut self, x: &mut GpuRows, rows: &[usize]) {
        if rows.len() >= x.count() {
            return;
        }
        let commands = &mut self.commands;
        let aside = commands.reserve::<f32>(&mut self.retained, rows.len().next_power_of_two() * x.stride());
        let shape = by_row(rows.len(), x.width());
        let gather = CopyRows {
            out: Outputs { values: aside, width: x.width(), ..Outputs::default() },
            x: commands.values(x),
            from: commands.list(rows.iter().copied()),
            ..CopyRows::default()
        };
        commands.launch(kernels::copy_rows, shape, gather);
        let back = CopyRows { x: aside, ..CopyRows::default() };
        commands.produce((x, rows.len()), Maker::WholeRows, kernels::copy_rows, shape, back);
    }

    fn pool(&mut self, x: &GpuRows, groups: &[Range<usize>], reduction: Reduction, out: &mut GpuRows) {
        columns::pool(x, groups, reduction, out, &mut self.commands);
    }

    fn norm_groups(&mut self, x: &mut GpuRows, columns: Range<usize>, norm: GroupNorm<'_, GpuVector>) {
        columns::norm_groups(x, columns, norm, &mut self.commands);
    }

    fn sum_groups(&mut self, x: &GpuRows, factor: f32, out: &mut GpuRows) {
        columns::sum_groups(x, factor, out, &mut self.commands);
    }

    fn gate(&mut self, x: &mut GpuRows, gates: &GpuRows, gating: Gating) {
        columns::gate(x, gates, gating, &mut self.commands);
    }

    fn scale(&mut self, x: &mut GpuRows, factor: &GpuVector) {
        columns::map(
            x,
            MapValues { scale: factor.address(), scale_len: 1, ..MapValues::default() },
            &mut self.commands,
        );
    }

    fn clamp(&mut self, x: &mut GpuRows, bounds: [&GpuVector; 2]) {
        let [low, high] = bounds.map(GpuVector::address);
        columns::map(x, MapValues { low, high, ..MapValues::default() }, &mut self.commands);
    }

    fn standardise(&mut self, x: &mut GpuRows, bias: &GpuVector, scale: &GpuVector) {
        let map =
            MapValues { bias: bias.address(), scale: scale.address(), scale_len: scale.len, ..MapValues::default() };
        columns::map(x, map, &mut self.commands);
    }

    fn add_areas(&mut self, x: &GpuRows, from: Area, factor: f32, out: &mut GpuRows, to: Area, repeat: Repeat) {
        columns::add_areas((x, from), factor, (out, to), repeat, &mut self.commands);
    }

    fn copy_rows(&mut self, x: &GpuRows, rows: Range<usize>, out: &mut GpuRows, first_row: usize) {
        let (from, to) = (self.commands.values(x), self.commands.values_mut(out));
        for (from_row, to_row) in rows.zip(first_row..) {
            self.commands.copy(from.plus::<f32>(from_row * x.stride()), to.plus::<f32>(to_row * x.stride()), x.width());
        }
    }

    fn write(&mut self, values: &[f32], out: &mut GpuRows, row: usize, first: usize) {
        let to = self.commands.values_mut(out).plus::<f32>(row * out.stride() + first);
        self.commands.write(to, values.iter().copied());
    }

    fn begin_attention<'a>(&mut self, cache: &mut GpuKvCache, segments: impl Iterator<Item = AttentionSegment<'a>>) {
        cache.begin(&Vec::from_iter(segments), &mut self.commands);
    }

    fn attend(
        &mut self,
        cache: &mut GpuKvCache,
        layer: AttentionLayer<'_, GpuVector>,
        qkv: &GpuRows,
        out: &mut GpuRows,
    ) {
        cache.attend(layer, qkv, out, &mut self.commands);
    }

    fn select_keys(&mut self, cache: &mut GpuKvCache, layer: usize, key_norm: Norm<'_, GpuVector>, qk: &GpuRows) {
        cache.select_keys(layer, key_norm, qk, &mut self.commands);
    }

    fn convolve<'a>(
        &mut self,
        states: &mut GpuStates,
        layer: ConvLayer<'_, GpuVector>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        x: &GpuRows,
        out: &mut GpuRows,
    ) {
        states.convolve(layer, segments, x, out, &mut self.commands);
    }

    fn scan<'a>(
        &mut self,
        states: &mut GpuStates,
        layer: ScanLayer<'_, GpuVector>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        qkv: &GpuRows,
        gates: &GpuRows,
        out: &mut GpuRows,
    ) {
        states.scan(layer, segments, [qkv, gates], out, &mut self.commands);
    }

    fn route(&mut self, routing: &mut GpuRouting, layer: RouterLayer<'_, GpuVector>, logits: &GpuRows) {
        routing.route(layer, logits, &mut self.commands);
    }

    fn gather(&mut self, routing: &GpuRouting, x: &GpuRows, out: &mut GpuRows) {
        routing.gather(x, out, &mut self.commands);
    }

    fn scatter(&mut self, routing: &GpuRouting, results: &GpuRows, out: &mut GpuRows) {
        routing.scatter(results, out, &mut self.commands);
    }

    fn all_reduce<S>(shards: &mut [S], rows_of: impl Fn(&mut S) -> (&mut Self, &mut GpuRows)) {
        if shards.len() > 1 {
            for (gpu, rows) in shards.iter_mut().map(rows_of) {
                let values = gpu.commands.values_mut(rows);
                gpu.commands.push(GpuOp::AllReduce { values, count: rows.count() * rows.stride() });
            }
        }
    }

    /// A GPU that is alone goes on recording, so that its step and its sampling are one graph.
    fn submit<S>(shards: &mut [S], device_of: impl Fn(&mut S) -> &mut Self) {
        if shards.len() > 1 {
            CommandBuffer::run_together(shards.iter_mut().map(|shard| &mut device_of(shard).commands).collect());
        }
    }

    fn outputs(
        &mut self,
        logits: &GpuRows,
        wants: &[Want],
        draws: &[Draw],
        sequences: &[Range<usize>],
        sink: Sink<'_>,
    ) -> Result<(), backend::Error> {
        let request = Request { wants, draws, sequences };
        Ok(self.sampler.outputs(logits, request, sink, &mut self.cpu, &mut self.commands)?)
    }

    fn read(&mut self, x: &GpuRows) -> Result<Vec<f32>, backend::Error> {
        let address = self.commands.values(x);
        let mut padded = vec![0.0; x.count() * x.stride()];
        self.commands.run()?;
        self.commands.stream.download([(address, &mut padded[..])])?;
        Ok(padded.chunks(x.stride()).flat_map(|row| &row[..x.width()]).copied().collect())
    }

    fn finish(&mut self) -> Result<(), backend::Error> {
        Ok(self.commands.run()?)
    }
}

impl Load for Gpu {
    fn load_matrix(&mut self, whole: &Matrix, piece: &MatrixPiece) -> Result<GpuMatrix, Error> {
        let Self { cpu, arena, products, commands, .. } = self;
        // A piece is cut into an arena of its own, which is freed with it.
        let matrix = matrix::load(&cpu.with_same_threads().cut(whole, piece)?, arena, cpu, commands)?;
        products.reserve_for(&matrix, commands).map(|()| matrix)
    }

    fn load_vector(&mut self, vector: &Rows) -> Result<GpuVector, Error> {
        let len = vector.width();
        let mut values = vec![0.0; len.next_multiple_of(GROUP)];
        vector.read(0, 0, &mut values[..len]);
        let buffer = self.commands.stream.context.allocate::<f32>(values.len())?;
        self.commands.write(buffer.address, values.into_iter());
        Ok(GpuVector { buffer: Arc::new(buffer), len })
    }

    fn sibling(&self) -> Self {
        Self::new(
            self.name.clone(),
            Arc::clone(&self.commands.stream),
            self.commands.failed_captures(),
            self.rounds_sums,
            &self.cpu,
        )
    }

    fn free_bytes(&self) -> Option<usize> {
        self.commands.stream.context.spare_bytes().ok()
    }
}
