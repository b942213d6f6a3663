//! What a back end tells the engine of its size.

use tailrace_arch::{CacheSpec, ModelSpec, Op, Role};
use tailrace_backend::{BLOCK_TOKENS, CacheCapacity, Capacity, KvType};

/// How many blocks each paged cache group has, and how many slots each recurrent one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct BlockCounts {
    pub full: usize,
    pub window: usize,
    pub states: usize,
}

/// The sizes that a model and its draft share.
#[derive(Clone, Copy)]
pub(super) struct StepLimits {
    pub context: usize,
    pub max_batch: usize,
    pub step_tokens: usize,
    /// See [`Capacity::indivisible_rows`].
    pub indivisible_rows: usize,
    pub workers: usize,
    pub kv_type: KvType,
}

pub(super) fn capacity(spec: &ModelSpec, limits: StepLimits, blocks: BlockCounts, weight_bytes: usize) -> Capacity {
    let StepLimits { context, max_batch, step_tokens, indivisible_rows, workers, kv_type } = limits;
    let room = |cache: &CacheSpec| match cache {
        CacheSpec::Paged(cache) => {
            let window = cache.mask.window();
            CacheCapacity::Paged { blocks: if window.is_some() { blocks.window } else { blocks.full }, window }
        }
        CacheSpec::Recurrent(_) => CacheCapacity::Recurrent { slots: blocks.states },
    };
    Capacity {
        vocab_size: spec.vocab_size,
        context: context.min(spec.context),
        caches: spec.caches.iter().map(room).collect(),
        kv_type,
        max_batch,
        step_tokens,
        indivisible_rows,
        runs_whole_texts: spec.runs_whole_texts(),
        draws_tokens: false,
        workers,
        weight_bytes,
        attention_break_even: attention_break_even(spec),
        drafter: None,
    }
}

/// Room for one sequence that is run in one step.
pub(crate) fn one_sequence(spec: &ModelSpec, len: usize, workers: usize) -> Capacity {
    let limits =
        StepLimits { context: len, max_batch: 1, step_tokens: len, indivisible_rows: 0, workers, kv_type: KvType::F16 };
    let blocks = len.div_ceil(BLOCK_TOKENS);
    capacity(spec, limits, BlockCounts { full: blocks, window: blocks, states: 1 }, 0)
}

/// Sliding windows are left out, since their cost stops growing.
fn attention_break_even(spec: &ModelSpec) -> usize {
    let size = |id| spec.matrix(id).out_features() * spec.matrix(id).in_features;
    let of_layers = spec.matrices().filter(|matrix| matches!(matrix.role, Role::Linear | Role::Gated));
    let mut products: usize = of_layers.map(|matrix| matrix.out_features() * matrix.in_features).sum();
    for op in spec.ops() {
        if let Op::Moe(moe) = op {
            let idle_experts = &moe.experts[moe.mixture.active..];
            products -= idle_experts.iter().map(|expert| size(expert.up_proj) + size(expert.down_proj)).sum::<usize>();
        }
    }
    let full_caches = spec.paged_caches().filter(|cache| cache.mask.window().is_none());
    let per_position: usize = full_caches.map(|cache| 2 * cache.layers * cache.heads.query * cache.heads.dim).sum();
    products.checked_div(per_position).unwrap_or(usize::MAX).max(1)
}
