//! Causal grouped-query attention with rotary positions, over a paged f16 KV cache.

mod cache;
mod plan;
mod span;

use std::f32::consts::LOG2_E;

pub use plan::Segment;

use self::cache::{Layout, Past};
use self::plan::{Plan, Run, Task};
use self::span::{Partial, SPAN, Span};
use crate::memory::Region;
use crate::pool::Disjoint;
use crate::rows::{Rows, SharedRows};
use crate::simd::{Simd, dispatch};
use crate::{Cpu, Error};

/// Positions in one KV block.
pub const BLOCK_TOKENS: usize = 16;
/// Room for the results of split spans, over all KV heads. Sequences that find none are not split.
const SPLIT_RESULTS: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    /// Query heads to each KV head.
    fn group(self) -> usize {
        self.query / self.kv
    }

    /// The size of one KV block, over all layers.
    pub fn block_bytes(self, layers: usize) -> usize {
        Layout::new(self, layers).block_len * size_of::<u16>()
    }
}

/// What to make room for.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub num_blocks: usize,
    /// In one batch.
    pub max_rows: usize,
    /// The blocks that one batch lists. A shared one counts each time.
    pub max_table_entries: usize,
}

/// The KV cache, and all the working memory of attention.
pub struct Attention {
    heads: Heads,
    layout: Layout,
    cache: Region,
    plan: Plan,
    rotary: Rotary,
    /// `[kv_head, slot]`.
    split_results: Vec<Partial>,
    /// One for each thread.
    scratch: Vec<Scratch>,
}

#[derive(Clone)]
struct Scratch {
    /// Two heads' worth, each padded with zeros.
    heads: [Box<[f32]>; 2],
    /// `[token * group + head, dim]`, rotated and scaled.
    queries: Rows,
    /// `[query, position in the span]`.
    scores: Rows,
    part: Partial,
    total: Partial,
}

/// Rotary positions: dimension `i` of a head turns together with `i + frequencies.len()`.
struct Rotary {
    frequencies: Box<[f32]>,
    /// `[row, cosines then sines]`.
    angles: Vec<f32>,
}

impl Rotary {
    fn push_row(&mut self, position: usize) {
        for function in [f32::cos, f32::sin] {
            self.angles.extend(self.frequencies.iter().map(|frequency| function(position as f32 * frequency)));
        }
    }

    #[inline(always)]
    fn rotate(&self, row: usize, head: &mut [f32]) {
        let half = self.frequencies.len();
        let (cosines, sines) = self.angles[row * 2 * half..][..2 * half].split_at(half);
        let (first, second) = head.split_at_mut(half);
        for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

impl Attention {
    /// `frequencies` are the rotary angles per position. The cache becomes resident as its blocks are used.
    pub fn new(
        cpu: &Cpu,
        heads: Heads,
        layers: usize,
        frequencies: &[f32],
        Room { num_blocks, max_rows, max_table_entries }: Room,
    ) -> Result<Self, Error> {
        assert!(heads.query.is_multiple_of(heads.kv) && 2 * frequencies.len() <= heads.dim);
        let layout = Layout::new(heads, layers);
        let cache =
            Region::zeroed(num_blocks.next_multiple_of(layout.shelf_blocks).saturating_mul(heads.block_bytes(layers)))?;
        let plan = Plan::new(heads, max_rows, max_table_entries, SPLIT_RESULTS.div_ceil(heads.kv));
        let scratch = Scratch {
            heads: [(); 2].map(|()| vec![0.0; layout.padded_dim].into()),
            queries: Rows::new(plan.max_queries(), heads.dim),
            scores: Rows::new(plan.max_queries(), SPAN),
            part: Partial::new(plan.max_queries(), heads.dim),
            total: Partial::new(plan.max_queries(), heads.dim),
        };
        Ok(Self {
            heads,
            layout,
            cache,
            rotary: Rotary { frequencies: frequencies.into(), angles: Vec::with_capacity(max_rows * heads.dim) },
            split_results: vec![Partial::new(plan.max_split_queries(), heads.dim); heads.kv * plan.slots],
            scratch: vec![scratch; cpu.threads()],
            plan,
        })
    }

    /// Sets the batch that the next calls of [`Cpu::attend`] work on.
    pub fn begin<'a>(&mut self, segments: impl Iterator<Item = Segment<'a>>) {
        self.plan.rebuild(segments);
        self.rotary.angles.clear();
        for segment in &self.plan.segments {
            (segment.position..).take(segment.rows.len()).for_each(|position| self.rotary.push_row(position));
        }
    }
}

impl Cpu {
    /// Caches the batch's keys and values, and lets each of its queries attend to its sequence so far.
    /// A row of `qkv` is all query heads, then all keys, then all values.
    pub fn attend(&mut self, attention: &mut Attention, layer: usize, qkv: &Rows, out: &mut Rows) {
        let Attention { heads, layout, ref mut cache, ref plan, ref rotary, ref mut split_results, ref mut scratch } =
            *attention;
        assert!(qkv.count() == plan.num_rows() && qkv.width() == (heads.query + 2 * heads.kv) * heads.dim);
        assert!(
            out.width() == heads.query * heads.dim
                && layout.head_offset(layer + 1, 0) <= layout.shelf_blocks * layout.block_len
        );
        out.reset(qkv.count());
        let (isa, cache) = (self.isa, cache.halves_mut());
        let job = Job { heads, layout, layer, plan, rotary, qkv, out: out.share() };

        let shared_cache = Disjoint::new(cache);
        self.pool.run_with(scratch, heads.kv, |scratch, kv_head| {
            // SAFETY: each task has a KV head of its own.
            dispatch!(isa, |s| unsafe { job.store(s, &shared_cache, kv_head, scratch) })
        });

        // By head first, so that a thread's tasks read the same keys and values, or the next ones.
        let (cache, results) = (&*cache, Disjoint::new(split_results));
        self.pool.run_with(scratch, heads.kv * plan.tasks.len(), |scratch, index| {
            // SAFETY: no two tasks of a KV head share a row or a slot.
            dispatch!(isa, |s| unsafe { job.run(s, cache, index, &results, scratch) })
        });

        self.pool.run_with(scratch, heads.kv * plan.merges.len(), |scratch, index| {
            let (kv_head, (run, slot)) = (index / plan.merges.len(), &plan.merges[index % plan.merges.len()]);
            let first = kv_head * plan.slots + slot;
            // SAFETY: no two merges of a KV head share a row or a slot.
            dispatch!(isa, |_s| unsafe {
                let (total, rest) = results.slice(first..first + run.spans()).split_at_mut(1);
                for part in rest {
                    total[0].merge(part);
                }
                job.finish(run, kv_head, &total[0], &mut scratch.heads[0]);
            })
        });
    }
}

/// One layer's attention over one batch.
struct Job<'a> {
    heads: Heads,
    layout: Layout,
    layer: usize,
    plan: &'a Plan,
    rotary: &'a Rotary,
    qkv: &'a Rows,
    out: SharedRows<'a>,
}

impl Job<'_> {
    /// # Safety
    /// No other task touches this KV head in the cache.
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, s: S, cache: &Disjoint<u16>, kv_head: usize, scratch: &mut Scratch) {
        let Heads { query, kv, dim } = self.heads;
        let [key, value] = &mut scratch.heads;
        for segment in &self.plan.segments {
            for (row, position) in segment.rows.clone().zip(segment.position..) {
                self.qkv.read(row, (query + kv_head) * dim, &mut key[..dim]);
                self.qkv.read(row, (query + kv + kv_head) * dim, &mut value[..dim]);
                self.rotary.rotate(row, key);
                let block = self.plan.blocks[segment.blocks.start + position / BLOCK_TOKENS];
                let entry = self.layout.block_offset(block) + self.layout.head_offset(self.layer, kv_head);
                // SAFETY: passed on to the caller.
                unsafe { self.layout.store(s, cache, entry, position % BLOCK_TOKENS, key, value) };
            }
        }
    }

    /// The job's task with this index, its KV head, and the first span that it reads.
    #[inline(always)]
    fn task<'a>(&'a self, cache: &'a [u16], index: usize) -> (&'a Task, usize, Span<'a>) {
        let (kv_head, task) = (index / self.plan.tasks.len(), &self.plan.tasks[index % self.plan.tasks.len()]);
        let (Task::Whole(run) | Task::Span { run, .. }) = task;
        let past = Past {
            layout: self.layout,
            cache: &cache[self.layout.head_offset(self.layer, kv_head)..],
            blocks: &self.plan.blocks[run.blocks.clone()],
        };
        (task, kv_head, Span { past, index: if let Task::Span { span, .. } = *task { span } else { 0 } })
    }

    /// # Safety
    /// No other task has the same index.
    #[inline(always)]
    unsafe fn run<S: Simd>(
        &self,
        s: S,
        cache: &[u16],
        index: usize,
        split_results: &Disjoint<Partial>,
        scratch: &mut Scratch,
    ) {
        let (task, kv_head, Span { past, .. }) = self.task(cache, index);
        let next_task = (index + 1 < self.heads.kv * self.plan.tasks.len()).then(|| self.task(cache, index + 1).2);
        let Scratch { heads: [head, _], queries, scores, part, total } = scratch;
        let (run, spans, total) = match *task {
            Task::Whole(ref run) => (run, 0..run.spans(), total),
            Task::Span { ref run, span, slot } => {
                let slot = kv_head * self.plan.slots + slot;
                // SAFETY: passed on to the caller.
                (run, span..span + 1, &mut unsafe { split_results.slice(slot..slot + 1) }[0])
            }
        };
        self.gather_queries(run, kv_head, head, queries);
        let group = self.heads.group();
        for span in spans.clone() {
            let target = if span == spans.start { &mut *total } else { &mut *part };
            let next = if span + 1 < spans.end { Some(Span { past, index: span + 1 }) } else { next_task };
            target.attend(
                s,
                queries,
                |query| run.position + query / group + 1,
                Span { past, index: span },
                next,
                scores,
            );
            if span != spans.start {
                total.merge(part);
            }
        }
        if let Task::Whole(run) = task {
            // SAFETY: passed on to the caller.
            unsafe { self.finish(run, kv_head, total, head) };
        }
    }

    /// The row, and the first column, of each query that a run has for one KV head.
    #[inline(always)]
    fn queries(&self, run: &Run, kv_head: usize) -> impl Iterator<Item = (usize, usize)> {
        let (group, dim) = (self.heads.group(), self.heads.dim);
        run.rows.clone().flat_map(move |row| (0..group).map(move |head| (row, (kv_head * group + head) * dim)))
    }

    #[inline(always)]
    fn gather_queries(&self, run: &Run, kv_head: usize, head: &mut [f32], queries: &mut Rows) {
        let head = &mut head[..self.heads.dim];
        let scale = LOG2_E / (head.len() as f32).sqrt();
        queries.reset(run.rows.len() * self.heads.group());
        for (query, (row, column)) in self.queries(run, kv_head).enumerate() {
            self.qkv.read(row, column, head);
            self.rotary.rotate(row, head);
            head.iter_mut().for_each(|value| *value *= scale);
            queries.write(query, 0, head);
        }
    }

    /// # Safety
    /// No other task has the same rows for this KV head.
    #[inline(always)]
    unsafe fn finish(&self, run: &Run, kv_head: usize, total: &Partial, head: &mut [f32]) {
        let head = &mut head[..self.heads.dim];
        for (query, (row, column)) in self.queries(run, kv_head).enumerate() {
            let scale = 1.0 / total.weights[query].sum;
            total.values.read(query, 0, head);
            head.iter_mut().for_each(|value| *value *= scale);
            // SAFETY: passed on to the caller.
            unsafe { self.out.write(row, column, head) };
        }
    }
}
