//! One layer's attention over one batch.

use std::f32::consts::LOG2_E;

use super::cache::{Layout, Past};
use super::indexer::Indexer;
use super::plan::{AttentionPlan, AttentionTask, TokenRun};
use super::rope::Rope;
use super::span::{PartialAttention, Queries, Span};
use super::{AttentionLayer, Scratch};
use crate::pool::Disjoint;
use crate::rows::{Rows, SharedRows};
use crate::simd::Simd;
use tailrace_backend::{BLOCK_TOKENS, Heads};

pub(super) struct AttentionJob<'a> {
    pub heads: Heads,
    pub layout: Layout,
    pub layer: AttentionLayer<'a>,
    pub plan: &'a AttentionPlan,
    pub rope: &'a Rope,
    pub score_cap: Option<f32>,
    pub indexer: Option<&'a Indexer>,
    pub qkv: &'a Rows,
    pub out: SharedRows<'a>,
}

impl AttentionJob<'_> {
    /// # Safety
    /// No other task touches this KV head in the cache.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, s: S, cache: &Disjoint<u16>, kv_head: usize, scratch: &mut Scratch) {
        let Heads { query, kv, dim } = self.heads;
        let [key, value] = &mut scratch.heads;
        for segment in &self.plan.segments {
            for (row, position) in segment.rows.clone().zip(segment.position..) {
                self.qkv.read(row, (query + kv_head) * dim, &mut key[..dim]);
                self.qkv.read(row, (query + kv + kv_head) * dim, &mut value[..dim]);
                if let Some([_, norm]) = self.layer.qk_norm {
                    crate::rowwise::norm_head(norm, &mut key[..dim]);
                }
                self.rope.rotate(row, key);
                let block = self.plan.blocks[segment.blocks.start + position / BLOCK_TOKENS];
                let entry = self.layout.block_offset(block) + self.layout.head_offset(self.layer.index, kv_head);
                // SAFETY: passed on to the caller.
                unsafe { self.layout.store(s, cache, entry, position % BLOCK_TOKENS, key, value) };
            }
        }
    }

    /// The job's task with this index, its KV head, and the first span that it reads.
    #[inline(always)]
    fn task<'a>(&'a self, cache: &'a [u16], index: usize) -> (&'a AttentionTask, usize, Span<'a>) {
        let kv_head = index / self.plan.tasks.len();
        let task = &self.plan.tasks[index % self.plan.tasks.len()];
        let (AttentionTask::Whole(run) | AttentionTask::Span { run, .. }) = task;
        let past = Past {
            layout: self.layout,
            cache: &cache[self.layout.head_offset(self.layer.index, kv_head)..],
            blocks: &self.plan.blocks[run.blocks.clone()],
        };
        (
            task,
            kv_head,
            Span { past, index: if let AttentionTask::Span { span, .. } = *task { span } else { run.spans().start } },
        )
    }

    /// # Safety
    /// No other task has the same index.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(
        &self,
        s: S,
        cache: &[u16],
        index: usize,
        split_results: &Disjoint<PartialAttention>,
        scratch: &mut Scratch,
    ) {
        let (task, kv_head, Span { past, .. }) = self.task(cache, index);
        let next_task = (index + 1 < self.heads.kv * self.plan.tasks.len()).then(|| self.task(cache, index + 1).2);
        let Scratch { heads: [head, _], queries, scores, part, total } = scratch;
        let (run, spans, total) = match *task {
            AttentionTask::Whole(ref run) => (run, run.spans(), total),
            AttentionTask::Span { ref run, span, slot } => {
                let slot = kv_head * self.plan.slots + slot;
                // SAFETY: passed on to the caller.
                (run, span..span + 1, &mut unsafe { split_results.slice(slot..slot + 1) }[0])
            }
        };
        self.gather_queries(run, kv_head, head, queries);
        let group = self.heads.group();
        let sees = |query: usize| self.plan.mask.visible(run.position + query / group, run.seen.end);
        let selected = |query: usize| self.indexer.map(|indexer| indexer.selected(run.rows.start + query / group));
        let queries =
            Queries { rows: queries, sees: &sees, selected: &selected, cap: self.score_cap.map(|cap| cap * LOG2_E) };
        for span in spans.clone() {
            let target = if span == spans.start { &mut *total } else { &mut *part };
            let next = if span + 1 < spans.end { Some(Span { past, index: span + 1 }) } else { next_task };
            target.attend(s, &queries, Span { past, index: span }, next, scores);
            if span != spans.start {
                total.merge(part);
            }
        }
        if let AttentionTask::Whole(run) = task {
            // SAFETY: passed on to the caller.
            unsafe { self.finish(run, kv_head, total, head) };
        }
    }

    /// The row, and the first column, of each query that a run has for one KV head.
    #[inline(always)]
    fn queries(&self, run: &TokenRun, kv_head: usize) -> impl Iterator<Item = (usize, usize)> {
        let group = self.heads.group();
        let dim = self.heads.dim;
        run.rows.clone().flat_map(move |row| (0..group).map(move |head| (row, (kv_head * group + head) * dim)))
    }

    #[inline(always)]
    fn gather_queries(&self, run: &TokenRun, kv_head: usize, head: &mut [f32], queries: &mut Rows) {
        let head = &mut head[..self.heads.dim];
        queries.reset(run.rows.len() * self.heads.group());
        for (query, (row, column)) in self.queries(run, kv_head).enumerate() {
            self.qkv.read(row, column, head);
            if let Some([norm, _]) = self.layer.qk_norm {
                crate::rowwise::norm_head(norm, head);
            }
            self.rope.rotate(row, head);
            let scale = LOG2_E * self.layer.score_scale * self.rope.query_factor(run.position + row - run.rows.start);
            head.iter_mut().for_each(|value| *value *= scale);
            queries.write(query, 0, head);
        }
    }

    /// # Safety
    /// No other task has the same rows for this KV head.
    #[inline(always)]
    pub unsafe fn finish(&self, run: &TokenRun, kv_head: usize, total: &PartialAttention, head: &mut [f32]) {
        let head = &mut head[..self.heads.dim];
        for (query, (row, column)) in self.queries(run, kv_head).enumerate() {
            let sink = self.layer.sinks.map(|(sinks, first)| LOG2_E * sinks.value(0, first + column / self.heads.dim));
            let scale = 1.0 / total.softmax[query].denominator(sink);
            total.values.read(query, 0, head);
            head.iter_mut().for_each(|value| *value *= scale);
            // SAFETY: passed on to the caller.
            unsafe { self.out.write(row, column, head) };
        }
    }
}
