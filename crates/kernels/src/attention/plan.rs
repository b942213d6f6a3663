//! Cuts a batch's attention into tasks. The same plan serves every layer.

use std::ops::Range;

use super::span::SPAN;
use tailrace_backend::{AttentionMask, AttentionSegment, BLOCK_TOKENS, Heads};

/// One task takes this many queries (tokens times the heads that share a KV head).
const TASK_QUERIES: usize = 48;
/// With up to this many queries, each span becomes a task of its own, as in flash-decoding: one long sequence then
/// keeps all cores busy.
const SPLIT_QUERIES: usize = 24;

/// Consecutive tokens of one sequence.
#[derive(Clone)]
pub(super) struct TokenRun {
    pub rows: Range<usize>,
    pub position: usize,
    /// The positions that any of these tokens attends to.
    pub seen: Range<usize>,
    /// The sequence's block table is this range of [`AttentionPlan::blocks`].
    pub blocks: Range<usize>,
}

impl TokenRun {
    pub fn spans(&self) -> Range<usize> {
        self.seen.start / SPAN..self.seen.end.div_ceil(SPAN)
    }
}

pub(super) enum AttentionTask {
    Whole(TokenRun),
    /// One span, whose result goes to a slot.
    Span {
        run: TokenRun,
        span: usize,
        slot: usize,
    },
}

pub(super) struct AttentionPlan {
    pub blocks: Vec<u32>,
    pub segments: Vec<TokenRun>,
    pub tasks: Vec<AttentionTask>,
    /// The runs that were split, each with the slot of its first span.
    pub merges: Vec<(TokenRun, usize)>,
    pub slots: usize,
    pub mask: AttentionMask,
    group: usize,
}

impl AttentionPlan {
    pub fn new(heads: Heads, mask: AttentionMask, max_rows: usize, max_table_entries: usize, slots: usize) -> Self {
        Self {
            blocks: Vec::with_capacity(max_table_entries),
            segments: Vec::with_capacity(max_rows),
            tasks: Vec::with_capacity(max_rows + slots),
            merges: Vec::with_capacity(slots),
            slots,
            mask,
            group: heads.group(),
        }
    }

    pub fn max_queries(&self) -> usize {
        TASK_QUERIES.max(self.group)
    }

    pub fn max_split_queries(&self) -> usize {
        SPLIT_QUERIES.max(self.group)
    }

    pub fn num_rows(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.rows.end)
    }

    /// The position of each row.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.segments.iter().flat_map(|segment| (segment.position..).take(segment.rows.len()))
    }

    pub fn rebuild<'a>(&mut self, segments: impl Iterator<Item = AttentionSegment<'a>>) {
        self.blocks.clear();
        self.segments.clear();
        self.tasks.clear();
        self.merges.clear();
        let mut next_slot = 0;
        for AttentionSegment { num_tokens, position, blocks } in segments {
            let first_row = self.num_rows();
            let first_block = self.blocks.len();
            self.blocks.extend_from_slice(&blocks[..(position + num_tokens).div_ceil(BLOCK_TOKENS)]);
            let mask = |token: usize| self.mask.visible(position + token, position + num_tokens);
            let run = |tokens: Range<usize>| {
                let seen = mask(tokens.start).start..mask(tokens.end - 1).end;
                TokenRun {
                    rows: first_row + tokens.start..first_row + tokens.end,
                    position: position + tokens.start,
                    blocks: first_block..first_block + seen.end.div_ceil(BLOCK_TOKENS),
                    seen,
                }
            };
            let whole = run(0..num_tokens);
            self.segments.push(whole.clone());

            let spans = whole.spans().len();
            if spans > 1 && num_tokens * self.group <= self.max_split_queries() && next_slot + spans <= self.slots {
                let task = |(span, slot)| AttentionTask::Span { run: whole.clone(), span, slot };
                self.tasks.extend(whole.spans().zip(next_slot..).map(task));
                self.merges.push((whole, next_slot));
                next_slot += spans;
            } else {
                let pieces = num_tokens.div_ceil(self.max_queries() / self.group);
                let edge = |piece| num_tokens * piece / pieces;
                self.tasks.extend((0..pieces).map(|piece| AttentionTask::Whole(run(edge(piece)..edge(piece + 1)))));
            }
        }
    }
}
