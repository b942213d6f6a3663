//! A KV cache on a GPU, and the kernels that attend over it.

mod indexer;
mod plan;

use tailrace_backend::{
    AttentionLayer, AttentionSegment, AttentionSpec, BLOCK_TOKENS, CacheRoom, Heads, KvType, MAX_BIASED_DISTANCE, Norm,
};
use tailrace_model::Error;
use tailrace_model::hardware::StepSize;

use self::indexer::Indexer;
use self::plan::{MOST_PARTS, Plan, Planner};
use crate::command_buffer::{CommandBuffer, GpuRows, Maker};
use crate::driver::{Address, GpuBuffer, GpuOp};
use crate::kernels::{
    self, Attend, ComputeAngles, GROUP, HEAD_WARPS, Index, Kernel, MOST_HEAD_DIM, MOST_VALUES, Rotate,
};
use crate::matrix::GpuVector;

/// The head sizes that have a kernel of their own for an f16 cache, which keeps the queries in registers.
pub(crate) const KERNELS: [(usize, Kernel<Attend>); 5] = [
    (32, kernels::attend_32),
    (64, kernels::attend_64),
    (96, kernels::attend_96),
    (128, kernels::attend_128),
    (256, kernels::attend_256),
];

fn padded_dim(heads: Heads) -> usize {
    heads.dim.next_multiple_of(32)
}

fn check_width(dim: usize) -> Result<(), Error> {
    match dim <= MOST_HEAD_DIM {
        true => Ok(()),
        false => Err(Error::UnfitDevice(format!("heads of {dim} are too wide for a GPU, which takes {MOST_HEAD_DIM}"))),
    }
}

pub(crate) fn block_bytes(heads: Heads, layers: usize, kv_type: KvType) -> Result<usize, Error> {
    check_width(heads.dim)?;
    let head_bytes = match kv_type {
        KvType::F16 => padded_dim(heads) * size_of::<u16>(),
        KvType::Int8 => padded_dim(heads) + size_of::<u16>(),
        KvType::Int16 => {
            let cause = "--kv int16 is for a CPU's integer products; a GPU takes --kv f16, which is as large, or int8";
            return Err(Error::Settings(cause.to_owned()));
        }
    };
    Ok(layers * heads.kv * 2 * BLOCK_TOKENS * head_bytes)
}

/// Returns the bytes that a step's queries, angles and partial results need, in all cache groups.
pub(crate) fn working_bytes(&StepSize { tokens, ref caches, context, .. }: &StepSize) -> usize {
    let of_cache = |&(heads, indexer): &(Heads, _)| {
        let dim = padded_dim(heads);
        let of_indexer = Option::map_or(indexer, 0, |spec| indexer::working_bytes(spec, tokens, context));
        tokens * heads.query * dim * size_of::<u16>()
            + (tokens + MOST_PARTS) * (dim + 2) * size_of::<f32>()
            + of_indexer
    };
    caches.iter().map(of_cache).sum()
}

pub struct GpuKvCache {
    planner: Planner,
    is_int8: bool,
    score_cap: f32,
    rotary_scale: f32,
    frequencies: GpuBuffer,
    axes: GpuBuffer,
    /// Each layer has one buffer of keys and values.
    layers: Vec<GpuBuffer>,
    indexer: Option<Indexer>,
    angles: GpuBuffer,
    queries: GpuBuffer,
    parts: GpuBuffer,
    plan: Plan,
}

impl GpuKvCache {
    pub(crate) fn new(spec: AttentionSpec<'_>, room: CacheRoom, commands: &mut CommandBuffer) -> Result<Self, Error> {
        let AttentionSpec { heads, kv_type, mask, images_see_ahead, query_scaling, .. } = spec;
        spec.indexer.map_or(Ok(()), |indexer| check_width(indexer.dim))?;
        let context = &commands.stream.context;
        let layer = |_| context.allocate::<u8>(room.num_blocks * block_bytes(heads, 1, kv_type)?);
        let cache = Self {
            planner: Planner { heads, mask, images_see_ahead, query_scaling },
            is_int8: kv_type == KvType::Int8,
            score_cap: spec.score_cap.unwrap_or(0.0),
            rotary_scale: spec.rotary_scale,
            frequencies: context.allocate::<f32>(spec.frequencies.len())?,
            axes: context.allocate::<u32>(spec.axes.len())?,
            layers: (0..spec.layers).map(layer).collect::<Result<_, _>>()?,
            indexer: spec.indexer.map(|indexer| Indexer::new(indexer, &spec, room, commands)).transpose()?,
            angles: context.allocate::<f32>(room.max_rows * 2 * spec.frequencies.len())?,
            queries: context.allocate::<u16>(room.max_rows * heads.query * padded_dim(heads))?,
            parts: context.allocate::<f32>(MOST_PARTS * (padded_dim(heads) + 2))?,
            plan: Plan::default(),
        };
        commands.write(cache.frequencies.address, spec.frequencies.iter().copied());
        commands.write(cache.axes.address, spec.axes.iter().map(|&axis| u32::from(axis)));
        // Unused positions are read too, and must be finite.
        for layer in &cache.layers {
            commands.push(GpuOp::Zero { words: layer.address, count: layer.bytes / size_of::<u32>() });
        }
        commands.run().map(|()| cache)
    }

    fn rope_pairs(&self) -> usize {
        self.frequencies.bytes / size_of::<f32>()
    }

    pub(crate) fn begin(&mut self, segments: &[AttentionSegment<'_>], commands: &mut CommandBuffer) {
        self.plan = self.planner.plan(segments, commands);
        let of_indexer = self.indexer.as_ref().map(|indexer| (&indexer.group_angles, indexer.spec.group));
        for (angles, group) in [(&self.angles, 0)].into_iter().chain(of_indexer).filter(|_| self.rope_pairs() > 0) {
            let compute = ComputeAngles {
                tokens: self.plan.tokens,
                frequencies: self.frequencies.address,
                axes: self.axes.address,
                angles: angles.address,
                pairs: self.rope_pairs(),
                group,
                scale: self.rotary_scale,
            };
            commands.launch(kernels::compute_angles, ([self.plan.num_rows, 1, 1], 64), compute);
        }
    }

    pub(crate) fn select_keys(
        &mut self,
        layer: usize,
        key_norm: Norm<'_, GpuVector>,
        qk: &GpuRows,
        commands: &mut CommandBuffer,
    ) {
        let inputs = Index {
            qk: commands.values(qk),
            key_norm: key_norm.weight.address(),
            epsilon: key_norm.epsilon,
            angles: self.angles.address,
            rope_pairs: self.rope_pairs(),
            ..Index::default()
        };
        self.indexer.as_mut().expect("the cache group has an indexer").select(layer, self.plan, inputs, commands);
    }

    pub(crate) fn attend(
        &self,
        layer: AttentionLayer<'_, GpuVector>,
        qkv: &GpuRows,
        out: &mut GpuRows,
        commands: &mut CommandBuffer,
    ) {
        let Self { planner: Planner { heads, .. }, plan, .. } = *self;
        assert_eq!(plan.run, commands.num_runs, "attention has been begun since the last run");
        self.rotate(layer, qkv, commands);
        if layer.only_stores {
            commands.overwrite(out, plan.num_rows);
            return;
        }

        let from_head = |vector: Option<(&GpuVector, usize)>, per_head: usize| {
            vector.map_or(Address::NULL, |(vector, first_head)| vector.address().plus::<f32>(first_head * per_head))
        };
        let (selected, selected_stride) = self.indexer.as_ref().map(|indexer| indexer.selected).unwrap_or_default();
        let attend = Attend {
            out: Default::default(),
            tokens: plan.tokens,
            tasks: plan.tasks,
            queries: self.queries.address,
            cache: self.layers[layer.index].address,
            parts: self.parts.address,
            sinks: from_head(layer.sinks, 1),
            position_bias: from_head(layer.position_bias, 2 * MAX_BIASED_DISTANCE + 1),
            selected,
            selected_stride,
            kv_heads: heads.kv,
            group: heads.group(),
            head_dim: heads.dim,
            dim: padded_dim(heads),
            score_scale: layer.score_scale,
            score_cap: self.score_cap,
        };
        // Halves are written in pairs, and nothing would write their padding.
        let has_halves = heads.dim.is_multiple_of(2) && out.width().is_multiple_of(GROUP);
        let maker = if has_halves { Maker::Heads } else { Maker::ValuesOnly };
        let grid = [plan.num_tasks / HEAD_WARPS, heads.kv, attend.dim.div_ceil(MOST_VALUES)];
        commands.produce((out, plan.num_rows), maker, self.kernel_for(layer), (grid, 32 * HEAD_WARPS), attend);
        if plan.is_split {
            let grid = [plan.num_rows, heads.query.div_ceil(HEAD_WARPS), 1];
            commands.produce_more(kernels::merge_parts, (grid, 32 * HEAD_WARPS), attend);
        }
    }

    fn rotate(&self, layer: AttentionLayer<'_, GpuVector>, qkv: &GpuRows, commands: &mut CommandBuffer) {
        let heads = self.planner.heads;
        let stored_heads = if layer.reuses_kv { 0 } else { heads.kv };
        let [query_norm, key_norm] = [0, 1].map(|at| GpuVector::address_of(layer.qk_norm.map(|it| it[at].weight)));
        let sums = commands.sums(qkv);
        let rotate = Rotate {
            qkv: if sums.is_some() { Address::NULL } else { commands.values(qkv) },
            sums: sums.unwrap_or_default(),
            tokens: self.plan.tokens,
            angles: self.angles.address,
            query_norm,
            key_norm,
            queries: self.queries.address,
            cache: self.layers[layer.index].address,
            qkv_stride: qkv.stride(),
            query_heads: heads.query,
            stored_heads,
            head_dim: heads.dim,
            dim: padded_dim(heads),
            rope_pairs: self.rope_pairs(),
            is_int8: self.is_int8,
            epsilon: layer.qk_norm.map_or(0.0, |[query_norm, _]| query_norm.epsilon),
        };
        let grid = [self.plan.num_rows, (heads.query + stored_heads).div_ceil(HEAD_WARPS), 1];
        commands.launch(kernels::rotate_heads, (grid, 32 * HEAD_WARPS), rotate);
    }

    fn kernel_for(&self, layer: AttentionLayer<'_, GpuVector>) -> Kernel<Attend> {
        let is_plain = layer.position_bias.is_none() && self.indexer.is_none();
        let own = KERNELS.into_iter().find(|&(dim, _)| is_plain && dim == padded_dim(self.planner.heads));
        match (self.is_int8, own) {
            (false, Some((_, kernel))) => kernel,
            (false, None) => kernels::attend_any,
            (true, Some((128, _))) => kernels::attend_128_int8,
            (true, _) => kernels::attend_any_int8,
        }
    }
}
