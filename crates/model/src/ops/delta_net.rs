//! Gated DeltaNet (Yang et al., 2024), as in Qwen3.5. Each value head keeps a matrix `S` that maps keys to values:
//!
//! ```text
//! q, k, v = silu(conv(qkv_proj(x)))
//! q, k    = q / |q| / √key_dim, k / |k|
//! S       = decay * S + k (beta * (v - decay * Sᵀ k))ᵀ
//! y       = out_proj(norm(Sᵀ q) * silu(z))
//! ```
//!
//! The first shard runs all of it.

use tailrace_arch::GatedDeltaNet;
use tailrace_backend::{ConvKind, Device, Epilogue, Gating, GroupNorm, ScanLayer, ScanRule};

use super::context::{Buffer, Cache, Context};

/// This is added to a query's or a key's squared length.
const LENGTH_EPSILON: f32 = 1e-6;

pub(super) fn buffers(op: &GatedDeltaNet) -> [Buffer; 4] {
    let sizes = op.sizes;
    [
        Buffer::output("qkvz", sizes.qkv_size() + sizes.values_size()),
        Buffer::output("ba", 2 * sizes.value_heads),
        Buffer::output("convolved", sizes.qkv_size()),
        Buffer::input("scanned", sizes.values_size()),
    ]
}

pub(super) fn forward<D: Device>(op: &GatedDeltaNet, context: Context<'_, D>) {
    let Context { batch, device, weights, linears, input, sum, .. } = context;
    let Cache::Recurrent { states, .. } = &mut context.caches[op.conv.cache.group] else { return };
    let [qkvz, ba, qkv, scanned] = context.buffers.get(buffers(op));
    let segments = batch.state_segments(op.conv.cache.group);
    let sizes = op.sizes;

    linears.project(device, input, op.qkvz_proj, Epilogue::Store, qkvz);
    linears.project_in_f32(device, input, op.ba_proj, Epilogue::Store, ba);
    device.convolve(states, weights.conv(op.conv, ConvKind::Silu), segments.clone(), qkvz, qkv);

    // An RMSNorm leaves a vector √key_dim long.
    let key_dim = sizes.key_dim as f32;
    let to_length = |scale| GroupNorm { scale, ..GroupNorm::weightless(sizes.key_dim, LENGTH_EPSILON / key_dim) };
    device.norm_groups(qkv, 0..sizes.keys_size(), to_length(1.0 / key_dim));
    device.norm_groups(qkv, sizes.keys_size()..2 * sizes.keys_size(), to_length(1.0 / key_dim.sqrt()));

    let [a_log, dt_bias] = [op.a_log, op.dt_bias].map(|id| weights.vector(id));
    let layer = ScanLayer { index: op.conv.cache.index, a_log, dt_bias, rule: ScanRule::GatedDelta };
    device.scan(states, layer, segments, qkv, ba, scanned);

    device.norm_groups(scanned, 0..sizes.values_size(), weights.group_norm(op.norm, sizes.value_dim));
    device.gate(scanned, qkvz, Gating::each(op.gate, sizes.qkv_size()));
    if let Some(rows) = context.kept_rows {
        device.retain(scanned, rows);
    }
    linears.project(device, scanned, op.out_proj, Epilogue::Add, sum);
}
