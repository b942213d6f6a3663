//! Sparse attention's indexer on a GPU. See `cuda/indexer.cu`.

use tailrace_backend::{AttentionSpec, BLOCK_TOKENS, CacheRoom, IndexerSpec};
use tailrace_model::Error;

use super::plan::Plan;
use crate::command_buffer::{CommandBuffer, Scratch};
use crate::driver::{Address, GpuBuffer};
use crate::kernels::{self, Index, SCORED_BLOCKS};

/// The groups of this many rows are ranked at a time.
const ROWS_AT_ONCE: usize = 256;

pub(super) struct Indexer {
    pub spec: IndexerSpec,
    /// Each layer has one buffer of keys.
    layers: Vec<GpuBuffer>,
    /// The angles at the start of each row's group.
    pub group_angles: GpuBuffer,
    queries: GpuBuffer,
    scores: Scratch,
    bits: Scratch,
    /// The last selection, and the blocks from one of its rows to the next.
    pub selected: (Address, usize),
}

/// What a step of so many tokens needs, at the end of a context.
pub(super) fn working_bytes(spec: IndexerSpec, tokens: usize, context: usize) -> usize {
    let blocks = context.div_ceil(BLOCK_TOKENS).next_power_of_two();
    let values = tokens * (spec.heads + 1) * spec.dim + ROWS_AT_ONCE * blocks * BLOCK_TOKENS / spec.group;
    values * size_of::<f32>() + tokens * blocks * size_of::<u16>()
}

impl Indexer {
    pub fn new(
        spec: IndexerSpec,
        attention: &AttentionSpec<'_>,
        room: CacheRoom,
        commands: &CommandBuffer,
    ) -> Result<Self, Error> {
        let floats = |count| commands.stream.context.allocate::<f32>(count);
        let keys = |_| floats(room.num_blocks * spec.keys_per_block() * spec.dim);
        Ok(Self {
            spec,
            layers: (0..attention.layers).map(keys).collect::<Result<_, _>>()?,
            group_angles: floats(room.max_rows * 2 * attention.frequencies.len())?,
            queries: floats(room.max_rows * spec.heads * spec.dim)?,
            scores: Scratch::default(),
            bits: Scratch::default(),
            selected: (Address::NULL, 0),
        })
    }

    /// `inputs` has the rows, the norm and the angles.
    pub fn select(&mut self, layer: usize, plan: Plan, inputs: Index, commands: &mut CommandBuffer) {
        let IndexerSpec { heads, dim, group, budget } = self.spec;
        let rows = plan.num_rows;
        // Powers of two keep a growing sequence to a few graphs, and to a few sizes of scratch.
        let stride = plan.most_blocks.next_power_of_two();
        let room = rows.next_power_of_two();
        let index = Index {
            tokens: plan.tokens,
            group_angles: self.group_angles.address,
            keys: self.layers[layer].address,
            queries: self.queries.address,
            scores: commands.reserve::<u32>(&mut self.scores, room.min(ROWS_AT_ONCE) * stride * BLOCK_TOKENS / group),
            selected: commands.reserve::<u16>(&mut self.bits, room * stride),
            selected_stride: stride,
            heads,
            dim,
            group,
            budget,
            ..inputs
        };
        commands.launch(kernels::index_tokens, ([rows, heads + 1, 1], 32), index);
        commands.launch(kernels::index_groups, ([rows, 1, 1], 32), index);
        for first_row in (0..rows).step_by(ROWS_AT_ONCE) {
            let (count, index) = (ROWS_AT_ONCE.min(rows - first_row), Index { first_row, ..index });
            commands.launch(kernels::score_groups, ([count, stride.div_ceil(SCORED_BLOCKS), 1], 32), index);
            commands.launch(kernels::select_groups, ([count, 1, 1], 256), index);
        }
        self.selected = (index.selected, stride);
    }
}
