//! The one forward pass: the input, the blocks and the head. A model that is not split is one shard, whose all-reduces
//! have nothing to add.

use tailrace_arch::{Block, Branch, ModelSpec, Op};
use tailrace_backend::{Backend, Batch, Capacity, Device, Error, Placement, Sink};

use crate::head::HeadRunner;
use crate::ops::{self, Context};
use crate::rank::Rank;
use crate::shard::{Shard, Sum};
use crate::weights::ShardWeights;

pub(crate) struct Runner<D: Device> {
    spec: ModelSpec,
    capacity: Capacity,
    /// The head runs on the first shard.
    head: HeadRunner<D>,
    shards: Vec<Shard<D>>,
    /// The block and the branch of the last op that writes to a cache.
    last_caching_branch: Option<(usize, usize)>,
    /// Layers after that one attend, to the keys and values of earlier layers.
    reuses_kv: bool,
    /// Each row's index in the table of learned positions.
    position_ids: Vec<u32>,
}

/// Which rows go on past the last op that writes to a cache.
#[derive(Clone, Copy)]
enum OnwardRows {
    All,
    Wanted,
    None,
}

impl<D: Device> Runner<D> {
    pub fn new(spec: &ModelSpec, capacity: Capacity, mut shards: Vec<Shard<D>>) -> Result<Self, Error> {
        let caching_branch = |(index, block): (usize, &Block)| {
            Some((index, block.branches.iter().rposition(|branch| branch.op.cache().is_some())?))
        };
        Ok(Self {
            spec: spec.clone(),
            head: HeadRunner::new(&mut shards[0].device, spec, &capacity)?,
            shards,
            last_caching_branch: spec.blocks.iter().enumerate().rev().find_map(caching_branch),
            reuses_kv: spec.ops().any(|op| matches!(op, Op::Attention(attention) if attention.reuses_kv)),
            position_ids: Vec::with_capacity(capacity.step_tokens),
            capacity: Capacity { draws_tokens: D::IS_GPU, ..capacity },
        })
    }

    /// Makes a shard of each device, with the part of the weights that it holds.
    pub fn on(
        devices: Vec<D>,
        spec: &ModelSpec,
        weights: Vec<ShardWeights<D::Matrix, D::Vector>>,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        let parts = Rank::all(devices.len()).zip(devices).zip(weights);
        let shards = parts.map(|((rank, device), weights)| Shard::new(device, spec, rank, weights, &capacity));
        let shards = shards.collect::<Result<_, _>>()?;
        Self::new(spec, capacity, shards)
    }

    /// Exchanges its spec and each shard's weights for those of a model with the same blocks and caches.
    pub fn swap_weights(&mut self, spec: &mut ModelSpec, weights: &mut [ShardWeights<D::Matrix, D::Vector>]) {
        std::mem::swap(&mut self.spec, spec);
        self.shards.iter_mut().zip(weights).for_each(|(shard, weights)| std::mem::swap(&mut shard.weights, weights));
    }

    pub fn first_shard(&mut self) -> &mut Shard<D> {
        &mut self.shards[0]
    }

    /// Leaves the batch's input in the residual stream.
    pub fn begin_step(&mut self, batch: &Batch) -> Result<(), Error> {
        self.begin_empty_step(batch);
        self.embed(batch)
    }

    /// Leaves zeros in the residual stream, for a caller that has an input of its own.
    pub fn begin_empty_step(&mut self, batch: &Batch) {
        self.head.begin_step(batch);
        self.shards.iter_mut().for_each(|shard| shard.begin_step(batch));
    }

    /// Runs one block for all rows.
    pub fn advance(&mut self, block: usize, batch: &Batch) -> Result<(), Error> {
        self.run_block(block, batch, OnwardRows::All)
    }

    /// Runs the rest of a step as far as it writes to the caches, and gives no output.
    pub fn finish_caches(&mut self, batch: &Batch) -> Result<(), Error> {
        self.run_blocks(batch, OnwardRows::None)
    }

    /// Runs the rest of a step's blocks for all its rows, and gives no output.
    pub fn finish_blocks(&mut self, batch: &Batch) -> Result<(), Error> {
        self.run_blocks(batch, OnwardRows::All)
    }

    /// Runs the rest of a step, and leaves in `hidden` what the output layer would read for each row.
    pub fn finish_with_hidden(&mut self, batch: &Batch, hidden: &mut D::Rows, sink: Sink<'_>) -> Result<(), Error> {
        self.run_blocks(batch, OnwardRows::All)?;
        let Shard { device, weights, residual, .. } = &mut self.shards[0];
        let norm = self.spec.head.norm.expect("the families with an MTP head have a final norm");
        device.norm(residual, 0..batch.tokens().len(), weights.norm(norm), hidden);
        device.retain(residual, self.head.wanted_rows());
        self.run_head(batch, sink)
    }

    fn run_blocks(&mut self, batch: &Batch, onward: OnwardRows) -> Result<(), Error> {
        (0..self.spec.blocks.len()).try_for_each(|block| self.run_block(block, batch, onward))
    }

    fn run_head(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        D::submit(&mut self.shards, |shard| &mut shard.device);
        self.head.run(&self.spec, &mut self.shards[0], batch, sink)?;
        self.shards.iter_mut().try_for_each(|shard| shard.device.finish())
    }

    fn embed(&mut self, batch: &Batch) -> Result<(), Error> {
        let input = &self.spec.input;
        let first_shard = &mut self.shards[0];
        first_shard.add_embedding(input.embedding, batch.tokens(), input.scale);
        if let Some(table) = input.token_types {
            first_shard.add_embedding(table, batch.token_types(), 1.0);
        }
        if let Some(table) = input.positions {
            self.position_ids.clear();
            for segment in batch.segments() {
                let first_id = (input.first_position + segment.position) as u32;
                self.position_ids.extend((first_id..).take(segment.rows.len()));
            }
            first_shard.add_embedding(table, &self.position_ids, 1.0);
        }
        D::all_reduce(&mut self.shards, |shard| shard.sum_rows(Sum::Residual));
        self.shards.iter_mut().for_each(|shard| shard.take_image_plane(batch, 0, self.spec.hidden_size));
        if let Some(norm) = input.norm {
            self.shards.iter_mut().for_each(|shard| shard.norm_residual(norm));
        }
        if let Some(embedding) = input.per_layer {
            on_residual(&mut self.shards, &self.spec, batch)
                .try_for_each(|context| ops::per_layer::embed(embedding, context))?;
        }
        on_residual(&mut self.shards, &self.spec, batch).for_each(ops::streams::begin);
        Ok(())
    }

    fn run_block(&mut self, index: usize, batch: &Batch, onward: OnwardRows) -> Result<(), Error> {
        let Self { spec, shards, head, .. } = self;
        let block = &spec.blocks[index];
        if let Some(mixer) = block.mixer {
            on_residual(shards, spec, batch).for_each(|context| ops::streams::mix(mixer, context));
        }
        shards.iter_mut().for_each(|shard| shard.read_inputs(block));
        for branch in 0..block.branches.len() {
            // Past the last cache, rows that want no output have done all that they are for.
            let kept_rows = match onward {
                OnwardRows::All => None,
                OnwardRows::Wanted => Some(head.wanted_rows()),
                OnwardRows::None => Some(&[][..]),
            };
            let kept_rows = kept_rows.filter(|_| self.last_caching_branch == Some((index, branch)));
            if let Some(rows) = kept_rows {
                shards.iter_mut().for_each(|shard| shard.retain(rows, block, branch));
            }
            run_branch(shards, spec, batch, block, branch, kept_rows)?;
            if let Some(rows) = kept_rows.filter(|rows| self.reuses_kv && rows.len() < batch.tokens().len()) {
                shards.iter_mut().for_each(|shard| shard.narrow_attention(batch, rows));
            }
        }
        shards.iter_mut().for_each(|shard| shard.end_block(block));
        if let Some(plane) = block.image_plane {
            shards.iter_mut().for_each(|shard| shard.take_image_plane(batch, plane, spec.hidden_size));
        }
        if block.mixer.is_some() {
            on_residual(shards, spec, batch).for_each(ops::streams::inject);
        }
        Ok(())
    }
}

/// Each shard's context, with the residual rows as its sum.
fn on_residual<'a, D: Device>(
    shards: &'a mut [Shard<D>],
    spec: &'a ModelSpec,
    batch: &'a Batch,
) -> impl Iterator<Item = Context<'a, D>> {
    shards.iter_mut().map(|shard| shard.context(spec, batch, 0, Sum::Residual))
}

/// Leaves every shard with the whole residual stream, to which the branch has been added.
fn run_branch<D: Device>(
    shards: &mut [Shard<D>],
    spec: &ModelSpec,
    batch: &Batch,
    block: &Block,
    branch: usize,
    kept_rows: Option<&[usize]>,
) -> Result<(), Error> {
    let Branch { op, post_norm, .. } = &block.branches[branch];
    let is_added_as_it_is = post_norm.is_none() && block.post_norm.is_none() && block.scale == 1.0;
    let sum = if is_added_as_it_is { Sum::Residual } else { Sum::Apart };
    for shard in shards.iter_mut() {
        shard.begin_sum(sum);
        let context = shard.context(spec, batch, branch, sum);
        // The last op that writes to a cache still reads every row.
        let num_rows = kept_rows.map_or(context.num_rows, |_| batch.tokens().len());
        ops::forward(op, Context { kept_rows, num_rows, ..context })?;
    }
    D::all_reduce(shards, |shard| shard.sum_rows(sum));
    if sum == Sum::Apart {
        shards.iter_mut().for_each(|shard| shard.add_result(block, branch));
    }
    Ok(())
}

impl<D: Device> Backend for Runner<D> {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn placement(&self) -> Placement {
        self.shards[0].device.placement(self.shards.len())
    }

    fn step(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        let _step = self.shards[0].device.begin_step();
        self.begin_step(batch)?;
        self.run_blocks(batch, OnwardRows::Wanted)?;
        if let Some(streams) = self.spec.streams {
            ops::streams::mix(streams.output, self.shards[0].context(&self.spec, batch, 0, Sum::Residual));
        }
        self.run_head(batch, sink)
    }
}
