//! Grouped-query attention (Vaswani et al., 2017; Ainslie et al., 2023), over a paged KV cache:
//!
//! ```text
//! q, k, v = qkv_proj(x)
//! q, k    = rope(q_norm(q)), rope(k_norm(k))
//! y       = o_proj(softmax(scale * q kᵀ + mask) v)
//! ```

use tailrace_arch::{Attention, ModelSpec, QkNorm};
use tailrace_backend::{AttentionLayer, Device, Epilogue, Error};

use super::context::{Buffer, Cache, Context};
use crate::rank::Rank;

pub(super) fn buffers(op: &Attention, spec: &ModelSpec, rank: Rank) -> [Buffer; 2] {
    let heads = rank.heads(spec.paged_cache(op.cache));
    [Buffer::output("qkv", heads.qkv_size()), Buffer::input("attended", heads.query * heads.dim)]
}

pub(super) fn forward<D: Device>(op: &Attention, context: Context<'_, D>) -> Result<(), Error> {
    let Context { spec, rank, device, weights, input, sum, .. } = context;
    let Cache::Paged(cache) = &mut context.caches[op.cache.group] else { return Ok(()) };
    let [qkv, attended] = context.buffers.get(buffers(op, spec, rank));

    device.project(input, weights.matrix(op.qkv_proj), Epilogue::Store, qkv);
    let mut layer = AttentionLayer { index: op.cache.index, score_scale: op.score_scale, qk_norm: None };
    match op.qk_norm {
        None => {}
        Some(QkNorm::PerHead(norms)) => layer.qk_norm = Some(norms.map(|norm| weights.norm(norm))),
        Some(QkNorm::AcrossHeads([q_norm, k_norm])) => {
            let heads = spec.paged_cache(op.cache).heads;
            device.norm_columns(qkv, 0, weights.norm(q_norm))?;
            device.norm_columns(qkv, heads.query * heads.dim, weights.norm(k_norm))?;
        }
    }
    device.attend(cache, layer, qkv, attended);
    if let Some(rows) = context.kept_rows {
        device.retain(attended, rows);
    }
    device.project(attended, weights.matrix(op.o_proj), Epilogue::Add, sum);
    Ok(())
}
