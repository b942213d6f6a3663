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
/// No step has more partial results. Rounding a sequence's spans up at most doubles them.
pub(super) const MOST_PARTS: usize = 2 * AMPLE_WARPS * TASK_QUERIES;
const LEAST_SPAN_BLOCKS: usize = 2;
/// One warp merges a query's spans, one after the other.
const MOST_SPANS: usize = 128;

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
    /// The run of the command buffer that its lists are for.
    pub run: u64,
    /// Some tokens have several spans, whose parts must be merged.
    pub is_split: bool,
    /// The most blocks that any of its sequences has.
    pub most_blocks: usize,
}

impl Planner {
    pub fn plan(self, segments: &[AttentionSegment<'_>], commands: &mut CommandBuffer) -> Plan {
        let group = self.heads.group();
        let segments = segments.iter().filter(|segment| segment.num_tokens > 0);
        let tiles = |segment: &AttentionSegment<'_>| (segment.num_tokens * group).div_ceil(TASK_QUERIES);
        let work: usize = segments.clone().map(|it| tiles(it) * self.blocks_seen(it, 0..it.num_tokens).len()).sum();
        // All spans are about equally long, so one long sequence does not hold up a step of many.
        let span_blocks = (work * self.heads.kv).div_ceil(AMPLE_WARPS).max(LEAST_SPAN_BLOCKS);
        let mut tokens = Vec::new();
        let mut tasks = Vec::new();
        for segment in segments {
            self.add(segment, span_blocks, &mut tokens, &mut tasks, commands);
        }
        // The tasks are padded to a power of two, so that a sequence's steps keep to a few graphs as it grows.
        tasks.resize(tasks.len().next_power_of_two().max(HEAD_WARPS), WarpTask::default());
        Plan {
            num_rows: tokens.len(),
            num_tasks: tasks.len(),
            run: commands.num_runs,
            is_split: tokens.iter().any(|token| token.spans > 1),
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

    fn blocks_seen(self, segment: &AttentionSegment<'_>, tokens: Range<usize>) -> Range<usize> {
        let [first, last] = [tokens.start, tokens.end - 1].map(|token| self.seen_by(segment, token));
        first.start / BLOCK_TOKENS..last.end.div_ceil(BLOCK_TOKENS)
    }

    fn add(
        self,
        segment: &AttentionSegment<'_>,
        span_blocks: usize,
        tokens: &mut Vec<Token>,
        tasks: &mut Vec<WarpTask>,
        commands: &mut CommandBuffer,
    ) {
        let group = self.heads.group();
        let all_seen = self.blocks_seen(segment, 0..segment.num_tokens);
        let spans = all_seen.len().div_ceil(span_blocks).min(MOST_SPANS);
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
                first_part: tokens
                    .last()
                    .map_or(0, |last| last.first_part + if last.spans > 1 { group * last.spans } else { 0 }),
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
            let seen = self.blocks_seen(segment, first / group..end.div_ceil(group));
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
