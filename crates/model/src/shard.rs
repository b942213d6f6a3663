//! One device, with its part of the weights and the caches. Every shard holds the whole residual stream.

use tailrace_arch::{self as arch, Block, CacheSpec, ModelSpec, Op, WeightId};
use tailrace_backend::{AttentionSpec, Batch, CacheCapacity, CacheRoom, Capacity, Device, Error, Mixture};

use crate::linear::Linears;
use crate::ops::{self, Buffers, Cache, Carried, Context};
use crate::rank::Rank;
use crate::table::TableRow;
use crate::weights::ShardWeights;

/// Where the shards' parts of a branch's result are summed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sum {
    /// The parts are summed straight in the residual stream, which saves a pass over it.
    Residual,
    /// The parts are summed in `result`, so that a post-norm or a scale can come first.
    Apart,
}

/// The rows here are `[row, hidden_size]`.
pub(crate) struct Shard<D: Device> {
    pub weights: ShardWeights<D::Matrix, D::Vector>,
    pub residual: D::Rows,
    /// The input of each branch of the present block.
    pub inputs: Vec<D::Rows>,
    /// A result on its way into the residual stream.
    pub result: D::Rows,
    /// The sum of the branches, in a block that norms it.
    block_sum: D::Rows,
    /// The index of its first cache group among a batch's. An MTP head's groups follow those of its model.
    pub first_group: usize,
    /// The adapters that a batch names are for its weights. They are not for an MTP head's.
    pub takes_adapters: bool,
    /// The present batch has an adapter that it takes.
    is_adapted: bool,
    carried: Carried<D>,
    rank: Rank,
    num_rows: usize,
    /// The rows of the batch that are left, once some have been dropped.
    kept_rows: Vec<usize>,
    caches: Vec<Cache<D>>,
    routings: Vec<(Mixture, D::Routing)>,
    buffers: Buffers<D>,
    table_row: TableRow,
    /// The device is dropped last, after all that it has allocated.
    pub device: D,
}

fn most_branches(spec: &ModelSpec) -> usize {
    spec.blocks.iter().map(|block| block.branches.len()).max().unwrap_or(1)
}

fn block_sum_width(spec: &ModelSpec) -> usize {
    if spec.blocks.iter().any(|block| block.post_norm.is_some()) { spec.hidden_size } else { 0 }
}

/// The most values that one of a shard's products gives for each token.
pub(crate) fn widest_product(spec: &ModelSpec, rank: Rank) -> usize {
    let widths = ops::buffers(spec, rank).into_iter().map(|buffer| buffer.width * buffer.rows_per_token);
    widths.fold(spec.hidden_size, usize::max)
}

/// The widths of all the rows that a shard works in, added up.
pub(crate) fn values_per_row(spec: &ModelSpec, rank: Rank) -> usize {
    let of_ops: usize = ops::buffers(spec, rank).iter().map(|buffer| buffer.width * buffer.rows_per_token).sum();
    (2 + most_branches(spec)) * spec.hidden_size + block_sum_width(spec) + of_ops
}

impl<D: Device> Shard<D> {
    pub fn new(
        mut device: D,
        spec: &ModelSpec,
        rank: Rank,
        weights: ShardWeights<D::Matrix, D::Vector>,
        capacity: &Capacity,
    ) -> Result<Self, Error> {
        let max_rows = capacity.step_tokens;
        let mut routings = Vec::new();
        for op in spec.ops() {
            if let Op::Moe(moe) = op
                && routings.iter().all(|(mixture, _)| *mixture != moe.mixture)
            {
                routings.push((moe.mixture, device.new_routing(max_rows, moe.mixture)?));
            }
        }
        let mut hidden_rows = || device.new_rows(max_rows, spec.hidden_size, true);
        let residual = hidden_rows()?;
        let result = hidden_rows()?;
        let inputs = (0..most_branches(spec)).map(|_| hidden_rows()).collect::<Result<_, _>>()?;
        let block_sum = device.new_rows(max_rows, block_sum_width(spec), true)?;
        let mut carry = |width: Option<usize>| width.map(|width| device.new_rows(max_rows, width, false)).transpose();
        let per_layer = spec.input.per_layer.filter(|_| rank.is_first());
        let carried = Carried {
            per_layer: carry(per_layer.map(|embedding| spec.matrix(embedding.table).in_features))?,
            streams: carry(spec.streams.map(|streams| streams.count * spec.hidden_size))?,
            injection: carry(spec.streams.map(|streams| streams.count))?,
        };
        let buffers = Buffers::new(&mut device, ops::buffers(spec, rank), max_rows)?;
        let groups = spec.caches.iter().zip(&capacity.caches);
        let caches = groups.map(|(cache, &room)| new_cache(&mut device, cache, room, rank, capacity));
        let caches = caches.collect::<Result<_, _>>()?;
        let table_row = TableRow::new(spec);
        Ok(Self {
            weights,
            residual,
            inputs,
            result,
            block_sum,
            first_group: 0,
            takes_adapters: true,
            is_adapted: false,
            kept_rows: Vec::with_capacity(max_rows),
            carried,
            rank,
            num_rows: 0,
            caches,
            routings,
            buffers,
            table_row,
            device,
        })
    }

    pub fn begin_step(&mut self, batch: &Batch) {
        self.num_rows = batch.tokens().len();
        self.is_adapted = self.takes_adapters && batch.segments().iter().any(|segment| segment.adapter.is_some());
        self.begin_attention(batch);
        self.device.clear(&mut self.residual, self.num_rows);
    }

    pub fn begin_attention(&mut self, batch: &Batch) {
        for (group, cache) in (self.first_group..).zip(&mut self.caches) {
            if let Cache::Paged(cache) = cache {
                self.device.begin_attention(cache, batch.attention_segments(group));
            }
        }
    }

    /// Lets the layers that reuse KV attend with the given `rows` of the batch alone, which ascend.
    pub fn narrow_attention(&mut self, batch: &Batch, rows: &[usize]) {
        for (group, cache) in (self.first_group..).zip(&mut self.caches) {
            let Cache::Paged(cache) = cache else { continue };
            let runs = batch.segments().iter().zip(batch.attention_segments(group)).flat_map(|(segment, whole)| {
                let [start, end] =
                    [segment.rows.start, segment.rows.end].map(|edge| rows.partition_point(|&row| row < edge));
                rows[start..end].chunk_by(|row, next| row + 1 == *next).map(move |run| {
                    let first = run[0] - segment.rows.start;
                    whole.part(first..first + run.len())
                })
            });
            self.device.begin_attention(cache, runs);
        }
    }

    pub fn add_embedding(&mut self, table: WeightId, ids: &[u32], scale: f32) {
        self.device.embed(self.weights.matrix(table), ids, &mut self.result);
        self.device.add(&self.result, scale, &mut self.residual);
    }

    /// Gives each row of a picture one plane of its encoding. The first takes the place of the row, and others are added.
    pub fn take_image_plane(&mut self, batch: &Batch, plane: usize, hidden_size: usize) {
        if !batch.has_images() {
            return;
        }
        self.device.clear(&mut self.result, self.num_rows);
        let out = if plane == 0 { &mut self.residual } else { &mut self.result };
        for row in 0..self.num_rows {
            let in_batch = if self.num_rows == batch.tokens().len() { row } else { self.kept_rows[row] };
            if let Some(values) = batch.image_values(in_batch) {
                self.device.write(&values[plane * hidden_size..][..hidden_size], out, row, 0);
            }
        }
        self.device.add(&self.result, 1.0, &mut self.residual);
    }

    /// Its index in an adapter's updates, if the present batch has any for it.
    pub fn adapted_index(&self) -> Option<usize> {
        self.is_adapted.then(|| self.rank.index())
    }

    /// `x = norm(x)`.
    pub fn norm_residual(&mut self, norm: arch::Norm) {
        self.device.norm(&self.residual, 0..self.num_rows, self.weights.norm(norm), &mut self.result);
        std::mem::swap(&mut self.residual, &mut self.result);
    }

    /// Gives each branch its input, before any of them changes the residual stream. Between the residual streams of a
    /// model that has several, those rows then gather the block's result alone.
    pub fn read_inputs(&mut self, block: &Block) {
        for (branch, input) in block.branches.iter().zip(&mut self.inputs) {
            match branch.pre_norm {
                Some(norm) => self.device.norm(&self.residual, 0..self.num_rows, self.weights.norm(norm), input),
                None => {
                    self.device.clear(input, self.num_rows);
                    self.device.add(&self.residual, 1.0, input);
                }
            }
        }
        if block.mixer.is_some() {
            self.device.clear(&mut self.residual, self.num_rows);
        }
        if block.post_norm.is_some() {
            self.device.clear(&mut self.block_sum, self.num_rows);
        }
    }

    /// Readies the rows that a branch adds to. An all-reduce must find the residual stream in one shard only.
    pub fn begin_sum(&mut self, sum: Sum) {
        match sum {
            Sum::Apart => self.device.clear(&mut self.result, self.num_rows),
            Sum::Residual if self.rank.is_first() => {}
            Sum::Residual => self.device.clear(&mut self.residual, self.num_rows),
        }
    }

    pub fn sum_rows(&mut self, sum: Sum) -> (&mut D, &mut D::Rows) {
        (&mut self.device, if sum == Sum::Apart { &mut self.result } else { &mut self.residual })
    }

    pub fn context<'a>(&'a mut self, spec: &'a ModelSpec, batch: &'a Batch, branch: usize, sum: Sum) -> Context<'a, D> {
        Context {
            spec,
            batch,
            kept_rows: None,
            rank: self.rank,
            linears: Linears { weights: &self.weights, batch, shard: self.adapted_index(), kept_rows: &self.kept_rows },
            device: &mut self.device,
            weights: &self.weights,
            caches: &mut self.caches,
            routings: &mut self.routings,
            buffers: &mut self.buffers,
            table_row: &mut self.table_row,
            carried: &mut self.carried,
            num_rows: self.num_rows,
            input: &self.inputs[branch],
            sum: if sum == Sum::Apart { &mut self.result } else { &mut self.residual },
        }
    }

    /// `x += scale * post_norm(result)`, unless the block first gathers all its results. The branch's input has been
    /// read, so its rows serve for the norm.
    pub fn add_result(&mut self, block: &Block, branch: usize) {
        let mut result = &self.result;
        if let Some(norm) = block.branches[branch].post_norm {
            self.device.norm(result, 0..self.num_rows, self.weights.norm(norm), &mut self.inputs[branch]);
            result = &self.inputs[branch];
        }
        match block.post_norm {
            Some(_) => self.device.add(result, 1.0, &mut self.block_sum),
            None => self.device.add(result, block.scale, &mut self.residual),
        }
    }

    /// Does what follows a block's branches.
    pub fn end_block(&mut self, block: &Block) {
        if let Some(norm) = block.post_norm {
            self.device.norm(&self.block_sum, 0..self.num_rows, self.weights.norm(norm), &mut self.result);
            self.device.add(&self.result, block.scale, &mut self.residual);
        }
        if let Some(norm) = block.norm_after_add {
            self.norm_residual(norm);
        }
        if let Some(factor) = block.output_scale {
            self.device.scale(&mut self.residual, self.weights.vector(factor));
        }
    }

    /// Keeps only `rows`, in all that outlasts the given branch of `block`.
    pub fn retain(&mut self, rows: &[usize], block: &Block, branch: usize) {
        let Carried { per_layer, streams, injection } = &mut self.carried;
        let carried = [per_layer, streams, injection].into_iter().flatten();
        let block_sum = block.post_norm.map(|_| &mut self.block_sum);
        let later_inputs = &mut self.inputs[branch + 1..block.branches.len()];
        for x in [&mut self.residual].into_iter().chain(later_inputs).chain(block_sum).chain(carried) {
            self.device.retain(x, rows);
        }
        self.num_rows = rows.len();
        rows.clone_into(&mut self.kept_rows);
    }
}

fn new_cache<D: Device>(
    device: &mut D,
    spec: &CacheSpec,
    room: CacheCapacity,
    rank: Rank,
    capacity: &Capacity,
) -> Result<Cache<D>, Error> {
    Ok(match (spec, room) {
        (CacheSpec::Paged(cache), CacheCapacity::Paged { blocks, .. }) if rank.heads(cache).kv > 0 => {
            let attention = AttentionSpec {
                kv_type: capacity.kv_type,
                heads: rank.heads(cache),
                layers: cache.layers,
                frequencies: cache.rope.frequencies_for(capacity.context),
                axes: &cache.rope.axes,
                images_see_ahead: cache.images_see_ahead,
                rotary_scale: cache.rope.scale,
                mask: cache.mask,
                score_cap: cache.score_cap,
                query_scaling: cache.rope.query_scaling,
                indexer: cache.indexer,
            };
            let max_table_entries = capacity.table_entries();
            let room = CacheRoom { num_blocks: blocks, max_rows: capacity.step_tokens, max_table_entries };
            Cache::Paged(device.new_kv_cache(attention, room)?)
        }
        (CacheSpec::Recurrent(cache), CacheCapacity::Recurrent { slots }) if rank.runs(cache) => Cache::Recurrent {
            states: device.new_states(cache.spec, slots)?,
            tokens: vec![0; slots * cache.spec.layers * cache.token_history],
        },
        _ => Cache::Elsewhere,
    })
}
