//! Grouped-query attention with RoPE, over a paged f16 KV cache.

mod cache;
mod indexer;
mod job;
mod plan;
mod rope;
mod span;

use tailrace_backend::{AttentionSegment, AttentionSpec, CacheRoom, Heads, IndexerSpec};

use self::cache::Layout;
use self::indexer::Indexer;
use self::job::AttentionJob;
use self::plan::AttentionPlan;
use self::rope::Rope;
use self::span::{PartialAttention, SPAN};
use crate::memory::Region;
use crate::pool::Disjoint;
use crate::simd::dispatch;
use crate::{Cpu, Error, Norm, Rows};

/// There is room for this many results of split spans, over all KV heads. Sequences that find none are not split.
const SPLIT_RESULTS: usize = 512;

type AttentionLayer<'a> = tailrace_backend::AttentionLayer<'a, Rows>;

/// The size of one KV block, over all layers.
pub fn kv_block_bytes(heads: Heads, layers: usize) -> usize {
    layers * Layout::new(heads, 1).block_len * size_of::<u16>()
}

/// What an indexer's keys add to one KV block, over all layers.
pub fn indexer_block_bytes(spec: IndexerSpec, layers: usize) -> usize {
    indexer::block_bytes(spec, layers)
}

/// The KV cache, and all the working memory of attention.
pub struct KvCache {
    heads: Heads,
    layout: Layout,
    cache: Region,
    plan: AttentionPlan,
    rope: Rope,
    score_cap: Option<f32>,
    indexer: Option<Indexer>,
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
    pub fn new(cpu: &Cpu, spec: AttentionSpec<'_>, room: CacheRoom) -> Result<Self, Error> {
        let AttentionSpec { heads, layers, frequencies, mask, score_cap, .. } = spec;
        let CacheRoom { num_blocks, max_rows, max_table_entries } = room;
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
            rope: Rope::new(&spec, max_rows),
            score_cap,
            indexer: spec.indexer.map(|indexer| Indexer::new(indexer, &spec, room, cpu.threads())).transpose()?,
            split_results: vec![PartialAttention::new(plan.max_split_queries(), heads.dim); heads.kv * plan.slots],
            scratch: vec![scratch; cpu.threads()],
            plan,
        })
    }

    /// Sets the batch that the next calls of [`Cpu::attend`] work on.
    pub fn begin<'a>(&mut self, segments: impl Iterator<Item = AttentionSegment<'a>>) {
        self.plan.rebuild(segments);
        self.rope.begin(self.plan.positions());
        if let Some(indexer) = &mut self.indexer {
            indexer.begin(&self.plan);
        }
    }
}

impl Cpu {
    /// Caches the indexer's keys, and selects the positions that the next call of [`Cpu::attend`] sees.
    /// A row of `qk` is the indexer's queries, then its key.
    pub fn select_keys(&mut self, kv_cache: &mut KvCache, layer: usize, key_norm: Norm<'_>, qk: &Rows) {
        let KvCache { plan, rope, indexer, .. } = kv_cache;
        let indexer = indexer.as_mut().expect("the cache group has an indexer");
        indexer.store(&mut self.pool, plan, layer, key_norm, qk);
        indexer.select(self.isa, &mut self.pool, plan, rope, layer, qk);
    }

    /// Caches the batch's keys and values, and lets each of its queries attend to its sequence so far.
    /// A row of `qkv` is all query heads, then all keys, then all values. A layer that reuses KV has only the queries.
    pub fn attend(&mut self, kv_cache: &mut KvCache, layer: AttentionLayer<'_>, qkv: &Rows, out: &mut Rows) {
        let KvCache {
            heads,
            layout,
            ref mut cache,
            ref plan,
            ref rope,
            score_cap,
            ref indexer,
            ref mut split_results,
            ref mut scratch,
        } = *kv_cache;
        let stored_heads = if layer.reuses_kv { 0 } else { heads.kv };
        assert!(qkv.count() == plan.num_rows() && qkv.width() == Heads { kv: stored_heads, ..heads }.qkv_size());
        assert!(
            out.width() == heads.query * heads.dim
                && layout.head_offset(layer.index + 1, 0) <= layout.shelf_blocks * layout.block_len
        );
        out.reset(qkv.count());
        let isa = self.isa;
        let cache = cache.halves_mut();
        let job = AttentionJob {
            heads,
            layout,
            layer,
            plan,
            rope,
            score_cap,
            indexer: indexer.as_ref(),
            qkv,
            out: out.share(),
        };

        let shared_cache = Disjoint::new(cache);
        self.pool.run_with(scratch, stored_heads, |scratch, kv_head| {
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
