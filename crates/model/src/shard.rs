//! One device, with its part of the weights and the caches. Every shard holds the whole residual stream.

use tailrace_arch::{self as arch, Block, CacheSpec, ModelSpec, Op, WeightId};
use tailrace_backend::{AttentionSpec, Batch, CacheCapacity, CacheRoom, Capacity, Device, Error, Mixture};

use crate::ops::{self, Buffers, Cache, Context};
use crate::rank::Rank;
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
    rank: Rank,
    num_rows: usize,
    caches: Vec<Cache<D>>,
    routings: Vec<(Mixture, D::Routing)>,
    buffers: Buffers<D>,
    /// The device is dropped last, after all that it has allocated.
    pub device: D,
}

fn most_branches(spec: &ModelSpec) -> usize {
    spec.blocks.iter().map(|block| block.branches.len()).max().unwrap_or(1)
}

/// The widths of all the rows that a shard works in, added up.
pub(crate) fn values_per_row(spec: &ModelSpec, rank: Rank) -> usize {
    let of_ops: usize = ops::buffers(spec, rank).iter().map(|buffer| buffer.width).sum();
    (2 + most_branches(spec)) * spec.hidden_size + of_ops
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
        let buffers = Buffers::new(&mut device, ops::buffers(spec, rank), max_rows)?;
        let groups = spec.caches.iter().zip(&capacity.caches);
        let caches = groups.map(|(cache, &room)| new_cache(&mut device, cache, room, rank, capacity));
        let caches = caches.collect::<Result<_, _>>()?;
        Ok(Self { weights, residual, inputs, result, rank, num_rows: 0, caches, routings, buffers, device })
    }

    pub fn begin_step(&mut self, batch: &Batch) {
        self.num_rows = batch.tokens().len();
        for (group, cache) in self.caches.iter_mut().enumerate() {
            if let Cache::Paged(cache) = cache {
                self.device.begin_attention(cache, batch.attention_segments(group));
            }
        }
        self.device.clear(&mut self.residual, self.num_rows);
    }

    pub fn add_embedding(&mut self, table: WeightId, ids: &[u32], scale: f32) {
        self.device.embed(self.weights.matrix(table), ids, &mut self.result);
        self.device.add(&self.result, scale, &mut self.residual);
    }

    /// `x = norm(x)`.
    pub fn norm_residual(&mut self, norm: arch::Norm) {
        self.device.norm(&self.residual, 0..self.num_rows, self.weights.norm(norm), &mut self.result);
        std::mem::swap(&mut self.residual, &mut self.result);
    }

    /// Gives each branch its input, before any of them changes the residual stream.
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
            device: &mut self.device,
            weights: &self.weights,
            caches: &mut self.caches,
            routings: &mut self.routings,
            buffers: &mut self.buffers,
            input: &self.inputs[branch],
            sum: if sum == Sum::Apart { &mut self.result } else { &mut self.residual },
        }
    }

    /// `x += scale * post_norm(result)`. The branch's input has been read, so its rows serve for the norm.
    pub fn add_result(&mut self, branch: usize, post_norm: Option<arch::Norm>, scale: f32) {
        let mut result = &self.result;
        if let Some(norm) = post_norm {
            self.device.norm(result, 0..self.num_rows, self.weights.norm(norm), &mut self.inputs[branch]);
            result = &self.inputs[branch];
        }
        self.device.add(result, scale, &mut self.residual);
    }

    /// Keeps only `rows`, in the residual stream and in the inputs of the given branches.
    pub fn retain(&mut self, rows: &[usize], branches: std::ops::Range<usize>) {
        self.device.retain(&mut self.residual, rows);
        for input in &mut self.inputs[branches] {
            self.device.retain(input, rows);
        }
        self.num_rows = rows.len();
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
                heads: rank.heads(cache),
                layers: cache.layers,
                frequencies: cache.rope.frequencies_for(capacity.context),
                rotary_scale: cache.rope.scale,
                mask: cache.mask,
                score_cap: cache.score_cap,
            };
            let max_table_entries = capacity.table_entries();
            let room = CacheRoom { num_blocks: blocks, max_rows: capacity.step_tokens, max_table_entries };
            Cache::Paged(device.new_kv_cache(attention, room)?)
        }
        (&CacheSpec::Conv(conv), CacheCapacity::Recurrent { slots }) if rank.is_first() => {
            Cache::Conv(device.new_conv_states(conv, slots)?)
        }
        _ => Cache::Elsewhere,
    })
}
