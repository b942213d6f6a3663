//! Grouped-query attention (Vaswani et al., 2017; Ainslie et al., 2023), over a paged KV cache:
//!
//! ```text
//! q, k, v = qkv_proj(x)
//! q, k    = rope(q_norm(q)), rope(k_norm(k))
//! y       = o_proj(sigmoid(gate_proj(x)) * softmax(scale * q kᵀ + mask) v_norm(v))
//! ```

use tailrace_arch::{Attention, ModelSpec, QkNorm};
use tailrace_backend::{AttentionLayer, Device, Epilogue, GateFunction, Gating, GroupNorm, Heads};

use super::context::{Buffer, Cache, Context};
use crate::rank::Rank;

pub(super) fn buffers(op: &Attention, spec: &ModelSpec, rank: Rank) -> [Buffer; 4] {
    let cache = spec.paged_cache(op.cache);
    let heads = rank.heads(cache);
    let queries_size = heads.query * heads.dim;
    [
        Buffer::output("qkv", if op.reuses_kv { queries_size } else { heads.qkv_size() }),
        Buffer::input("attended", queries_size),
        Buffer::output("output gates", op.output_gate.map_or(0, |gate| queries_size / gate.group)),
        Buffer::output("indexer qk", cache.indexer.map_or(0, |indexer| (indexer.heads + 1) * indexer.dim)),
    ]
}

pub(super) fn forward<D: Device>(op: &Attention, context: Context<'_, D>) {
    let Context { spec, rank, device, weights, linears, input, sum, .. } = context;
    let Cache::Paged(cache) = &mut context.caches[op.cache.group] else { return };
    let [qkv, attended, gates, indexer_qk] = context.buffers.get(buffers(op, spec, rank));
    let group = spec.paged_cache(op.cache);
    let Heads { query, kv, dim } = rank.heads(group);
    let [keys, values, end] = [query, query + kv, query + 2 * kv].map(|heads| heads * dim);

    linears.project(device, input, op.qkv_proj, Epilogue::Store, qkv);
    let mut layer = AttentionLayer {
        index: op.cache.index,
        score_scale: op.score_scale,
        qk_norm: None,
        sinks: op.sinks.map(|sinks| (weights.vector(sinks), rank.first_query_head(group))),
        position_bias: op.position_bias.map(|bias| (weights.vector(bias), rank.first_query_head(group))),
        reuses_kv: op.reuses_kv,
        only_stores: context.kept_rows.is_some_and(<[_]>::is_empty),
    };
    match op.qk_norm {
        None => {}
        Some(QkNorm::PerHead(norms)) => layer.qk_norm = Some(norms.map(|norm| weights.norm(norm))),
        Some(QkNorm::AcrossHeads([q_norm, k_norm])) => {
            device.norm_groups(qkv, 0..keys, weights.group_norm(q_norm, keys));
            device.norm_groups(qkv, keys..values, weights.group_norm(k_norm, values - keys));
        }
    }
    if let Some(epsilon) = op.value_norm {
        device.norm_groups(qkv, values..end, GroupNorm::weightless(dim, epsilon));
    }
    if let Some((indexer, sizes)) = op.indexer.zip(group.indexer) {
        linears.project_in_f32(device, input, indexer.qk_proj, Epilogue::Store, indexer_qk);
        device.norm_groups(indexer_qk, 0..sizes.heads * sizes.dim, weights.group_norm(indexer.q_norm, sizes.dim));
        device.select_keys(cache, op.cache.index, weights.norm(indexer.k_norm), indexer_qk);
    }

    device.attend(cache, layer, qkv, attended);
    if let Some(gate) = op.output_gate.filter(|_| !layer.only_stores) {
        linears.project(device, input, gate.proj, Epilogue::Store, gates);
        device.gate(attended, gates, Gating::groups(GateFunction::Sigmoid, gate.group));
    }
    if let Some(rows) = context.kept_rows {
        device.retain(attended, rows);
    }
    linears.project(device, attended, op.o_proj, Epilogue::Add, sum);
}
