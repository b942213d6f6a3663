//! The one forward pass: the input, the blocks and the head. A model that is not split is one shard, whose all-reduces
//! have nothing to add.

use tailrace_arch::{Block, Branch, ModelSpec, Op};
use tailrace_backend::{Backend, Batch, Capacity, Device, Error, Placement, Sink};

use crate::head::HeadRunner;
use crate::ops::{self, Context};
use crate::shard::{Shard, Sum};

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
            capacity,
        })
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
        if let Some(norm) = input.norm {
            self.shards.iter_mut().for_each(|shard| shard.norm_residual(norm));
        }
        if let Some(embedding) = input.per_layer {
            on_residual(&mut self.shards, &self.spec, batch, |context| ops::per_layer::embed(embedding, context))?;
        }
        on_residual(&mut self.shards, &self.spec, batch, ops::streams::begin)
    }

    fn run_block(&mut self, index: usize, batch: &Batch) -> Result<(), Error> {
        let Self { spec, shards, head, .. } = self;
        let block = &spec.blocks[index];
        if let Some(mixer) = block.mixer {
            on_residual(shards, spec, batch, |context| ops::streams::mix(mixer, context))?;
        }
        shards.iter_mut().for_each(|shard| shard.read_inputs(block));
        for branch in 0..block.branches.len() {
            // Past the last cache, rows that want no output have done all that they are for.
            let kept_rows = (self.last_caching_branch == Some((index, branch))).then(|| head.wanted_rows());
            if let Some(rows) = kept_rows {
                shards.iter_mut().for_each(|shard| shard.retain(rows, block, branch));
            }
            run_branch(shards, spec, batch, block, branch, kept_rows)?;
            if let Some(rows) = kept_rows.filter(|rows| self.reuses_kv && rows.len() < batch.tokens().len()) {
                shards.iter_mut().for_each(|shard| shard.narrow_attention(batch, rows));
            }
        }
        shards.iter_mut().try_for_each(|shard| shard.end_block(block))?;
        block.mixer.map_or(Ok(()), |_| on_residual(shards, spec, batch, ops::streams::inject))
    }
}

/// Runs `work` on each shard, with the residual rows as the context's sum.
fn on_residual<D: Device>(
    shards: &mut [Shard<D>],
    spec: &ModelSpec,
    batch: &Batch,
    work: impl Fn(Context<'_, D>) -> Result<(), Error>,
) -> Result<(), Error> {
    shards.iter_mut().try_for_each(|shard| work(shard.context(spec, batch, 0, Sum::Residual)))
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
    if let Op::Moe(moe) = op {
        shards.iter_mut().for_each(|shard| ops::score_experts(moe, shard.context(spec, batch, branch, sum)));
        D::submit(shards, |shard| &mut shard.device);
    }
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
        let shards = self.shards.len();
        Placement { description: self.shards[0].device.describe(shards), shards, is_on_gpu: D::IS_GPU }
    }

    fn step(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        self.head.begin_step(batch);
        self.shards.iter_mut().for_each(|shard| shard.begin_step(batch));
        self.embed(batch)?;
        for block in 0..self.spec.blocks.len() {
            self.run_block(block, batch)?;
        }
        if let Some(streams) = self.spec.streams {
            on_residual(&mut self.shards[..1], &self.spec, batch, |context| {
                ops::streams::mix(streams.output, context)
            })?;
        }
        D::submit(&mut self.shards, |shard| &mut shard.device);
        self.head.run(&self.spec, &mut self.shards[0], sink)?;
        self.shards.iter_mut().try_for_each(|shard| shard.device.finish())
    }
}
