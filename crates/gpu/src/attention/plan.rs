//! How a batch's attention is cut into tasks. The same tasks serve every layer.

use std::ops::Range;

use tailrace_backend::{AttentionMask, AttentionSegment, BLOCK_TOKENS, Heads, QueryScaling};

use crate::command_buffer::CommandBuffer;
use crate::driver::Address;
use crate::kernels::{HEAD_WARPS, Token, WarpTask};

/// A task takes this many queries, the height of a tensor-core product.
const TASK_QUERIES: usize = 16;
/// Positions are split into spans, as in flash-decoding, until there are about this many warps, which fill the largest
/// GPU.
const AMPLE_WARPS: usize = 2048;
/// No step has more partial results.
pub(super) const MOST_PARTS: usize = AMPLE_WARPS * TASK_QUERIES;
const LEAST_SPAN_BLOCKS: usize = 2;
/// The merging warp has one lane for each span.
const MOST_SPANS: usize = 32;

/// What a cache group's tasks depend on, beside the batch.
#[derive(Clone, Copy)]
pub(super) struct Planner {
    pub heads: Heads,
    pub mask: AttentionMask,
    pub images_see_ahead: bool,
    pub query_scaling: Option<QueryScaling>,
}

/// A batch's tokens and tasks, on the GPU.
#[derive(Clone, Copy, Default)]
pub(super) struct Plan {
    pub tokens: Address,
    pub tasks: Address,
    pub num_rows: usize,
    pub num_tasks: usize,
    /// Tasks leave parts, which must then be merged. This follows from the batch's shape, and not from its positions.
    pub is_split: bool,
    /// The most blocks that any of its sequences has.
    pub most_blocks: usize,
}

impl Planner {
    pub fn plan(self, segments: &[AttentionSegment<'_>], commands: &mut CommandBuffer) -> Plan {
        let group = self.heads.group();
        let tiles: usize = segments.iter().map(|segment| (segment.num_tokens * group).div_ceil(TASK_QUERIES)).sum();
        let most_spans = (AMPLE_WARPS / self.heads.kv / tiles.max(1)).clamp(1, MOST_SPANS);
        let mut tokens = Vec::new();
        let mut tasks = Vec::new();
        for segment in segments.iter().filter(|segment| segment.num_tokens > 0) {
            self.add(segment, most_spans, &mut tokens, &mut tasks, commands);
        }
        // The tasks are padded to a power of two, so that a sequence's steps keep to a few graphs as it grows.
        tasks.resize(tasks.len().next_power_of_two().max(HEAD_WARPS), WarpTask::default());
        Plan {
            num_rows: tokens.len(),
            num_tasks: tasks.len(),
            is_split: most_spans > 1,
            most_blocks: tokens.iter().map(|token| token.end_seen.div_ceil(BLOCK_TOKENS)).max().unwrap_or(0),
            tokens: commands.list(tokens.into_iter()),
            tasks: commands.list(tasks.into_iter()),
        }
    }

    /// The positions that one of a segment's tokens attends to.
    fn seen_by(self, segment: &AttentionSegment<'_>, token: usize) -> Range<usize> {
        let position = segment.position + token;
        let seen = self.mask.visible(position, segment.position + segment.num_tokens);
        let image = segment.images.iter().find(|image| self.images_see_ahead && image.contains(&position));
        seen.start..image.map_or(seen.end, |image| seen.end.max(image.end))
    }

    fn add(
        self,
        segment: &AttentionSegment<'_>,
        most_spans: usize,
        tokens: &mut Vec<Token>,
        tasks: &mut Vec<WarpTask>,
        commands: &mut CommandBuffer,
    ) {
        let group = self.heads.group();
        let blocks_seen = |first: usize, last: usize| {
            self.seen_by(segment, first).start / BLOCK_TOKENS..self.seen_by(segment, last).end.div_ceil(BLOCK_TOKENS)
        };
        let all_seen = blocks_seen(0, segment.num_tokens - 1);
        let spans = all_seen.len().div_ceil(LEAST_SPAN_BLOCKS).min(most_spans);
        let table = commands.attach(segment.blocks[..all_seen.end].iter().copied());
        let first_query = tokens.len() * group;

        for (token, position) in (0..segment.num_tokens).zip(segment.position..) {
            let seen = self.seen_by(segment, token);
            let [time, height, width] =
                segment.coordinates.get(token).map_or([position; 3], |it| it.map(|at| at as usize));
            let sharpening = |QueryScaling { beta, length }| beta * ((1 + position / length) as f32).ln();
            tokens.push(Token {
                table,
                position,
                first_seen: seen.start,
                end_seen: seen.end,
                first_part: tokens.last().map_or(0, |last| last.first_part + group * last.spans),
                spans,
                time,
                height,
                width,
                query_factor: 1.0 + self.query_scaling.map_or(0.0, sharpening),
            });
        }
        // The longest tasks go first, so that none is left to run alone at the end.
        let num_queries = segment.num_tokens * group;
        for first in (0..num_queries).step_by(TASK_QUERIES).rev() {
            let end = (first + TASK_QUERIES).min(num_queries);
            let seen = blocks_seen(first / group, (end - 1) / group);
            let edge = |span: usize| seen.start + seen.len() * span / spans;
            tasks.extend((0..spans).map(|span| WarpTask {
                table,
                first_query: first_query + first,
                end_query: first_query + end,
                first_block: edge(span),
                end_block: edge(span + 1),
                span,
            }));
        }
    }
}
