//! Grouped-query attention with RoPE, over a paged f16 KV cache.

mod cache;
mod job;
mod plan;
mod rope;
mod span;

use tailrace_backend::{AttentionSegment, AttentionSpec, CacheRoom, Heads};

use self::cache::Layout;
use self::job::AttentionJob;
use self::plan::AttentionPlan;
use self::rope::Rope;
use self::span::{PartialAttention, SPAN};
use crate::memory::Region;
use crate::pool::Disjoint;
use crate::simd::dispatch;
use crate::{Cpu, Error, Rows};

/// There is room for this many results of split spans, over all KV heads. Sequences that find none are not split.
const SPLIT_RESULTS: usize = 512;

type AttentionLayer<'a> = tailrace_backend::AttentionLayer<'a, Rows>;

/// The size of one KV block, over all layers.
pub fn kv_block_bytes(heads: Heads, layers: usize) -> usize {
    layers * Layout::new(heads, 1).block_len * size_of::<u16>()
}

/// The KV cache, and all the working memory of attention.
pub struct KvCache {
    heads: Heads,
    layout: Layout,
    cache: Region,
    plan: AttentionPlan,
    rope: Rope,
    score_cap: Option<f32>,
    /// The results of split spans wait here to be merged, as `[kv_head, slot]`.
    split_results: Vec<PartialAttention>,
    /// Each thread has its own scratch.
    scratch: Vec<Scratch>,
}

#[derive(Clone)]
struct Scratch {
    /// This is room for two heads, each padded with zeros.
    heads: [Box<[f32]>; 2],
    /// A task's queries are `[token * group + head, dim]`, after RoPE and scaling.
    queries: Rows,
    /// The scores are `[query, position in the span]`.
    scores: Rows,
    part: PartialAttention,
    total: PartialAttention,
}

impl KvCache {
    /// The cache becomes resident as its blocks are used.
    pub fn new(
        cpu: &Cpu,
        AttentionSpec { heads, layers, frequencies, rotary_scale, mask, score_cap }: AttentionSpec<'_>,
        CacheRoom { num_blocks, max_rows, max_table_entries }: CacheRoom,
    ) -> Result<Self, Error> {
        assert!(heads.query.is_multiple_of(heads.kv) && 2 * frequencies.len() <= heads.dim);
        let layout = Layout::new(heads, layers);
        let cache = Region::zeroed(
            num_blocks.next_multiple_of(layout.shelf_blocks).saturating_mul(kv_block_bytes(heads, layers)),
        )?;
        let plan = AttentionPlan::new(heads, mask, max_rows, max_table_entries, SPLIT_RESULTS.div_ceil(heads.kv));
        let scratch = Scratch {
            heads: [(); 2].map(|()| vec![0.0; layout.padded_dim].into()),
            queries: Rows::new(plan.max_queries(), heads.dim),
            scores: Rows::new(plan.max_queries(), SPAN),
            part: PartialAttention::new(plan.max_queries(), heads.dim),
            total: PartialAttention::new(plan.max_queries(), heads.dim),
        };
        Ok(Self {
            heads,
            layout,
            cache,
            rope: Rope::new(frequencies, rotary_scale, max_rows),
            score_cap,
            split_results: vec![PartialAttention::new(plan.max_split_queries(), heads.dim); heads.kv * plan.slots],
            scratch: vec![scratch; cpu.threads()],
            plan,
        })
    }

    /// Sets the batch that the next calls of [`Cpu::attend`] work on.
    pub fn begin<'a>(&mut self, segments: impl Iterator<Item = AttentionSegment<'a>>) {
        self.plan.rebuild(segments);
        self.rope.begin(self.plan.segments.iter().flat_map(|segment| (segment.position..).take(segment.rows.len())));
    }
}

impl Cpu {
    /// Caches the batch's keys and values, and lets each of its queries attend to its sequence so far.
    /// A row of `qkv` is all query heads, then all keys, then all values.
    pub fn attend(&mut self, kv_cache: &mut KvCache, layer: AttentionLayer<'_>, qkv: &Rows, out: &mut Rows) {
        let KvCache {
            heads,
            layout,
            ref mut cache,
            ref plan,
            ref rope,
            score_cap,
            ref mut split_results,
            ref mut scratch,
        } = *kv_cache;
        assert!(qkv.count() == plan.num_rows() && qkv.width() == (heads.query + 2 * heads.kv) * heads.dim);
        assert!(
            out.width() == heads.query * heads.dim
                && layout.head_offset(layer.index + 1, 0) <= layout.shelf_blocks * layout.block_len
        );
        out.reset(qkv.count());
        let isa = self.isa;
        let cache = cache.halves_mut();
        let job = AttentionJob { heads, layout, layer, plan, rope, score_cap, qkv, out: out.share() };

        let shared_cache = Disjoint::new(cache);
        self.pool.run_with(scratch, heads.kv, |scratch, kv_head| {
            // SAFETY: each task has a KV head of its own.
            dispatch!(isa, |s| unsafe { job.store(s, &shared_cache, kv_head, scratch) })
        });

        // Tasks are ordered by head first, so that a thread's tasks read the same keys and values, or the next ones.
        let cache = &*cache;
        let results = Disjoint::new(split_results);
        self.pool.run_with(scratch, heads.kv * plan.tasks.len(), |scratch, index| {
            // SAFETY: no two tasks of a KV head share a row or a slot.
            dispatch!(isa, |s| unsafe { job.run(s, cache, index, &results, scratch) })
        });

        self.pool.run_with(scratch, heads.kv * plan.merges.len(), |scratch, index| {
            let kv_head = index / plan.merges.len();
            let (run, slot) = &plan.merges[index % plan.merges.len()];
            let first = kv_head * plan.slots + slot;
            // SAFETY: no two merges of a KV head share a row or a slot.
            dispatch!(isa, |_s| unsafe {
                let (total, rest) = results.slice(first..first + run.spans().len()).split_at_mut(1);
                for part in rest {
                    total[0].merge(part);
                }
                job.finish(run, kv_head, &total[0], &mut scratch.heads[0]);
            })
        });
    }
}
