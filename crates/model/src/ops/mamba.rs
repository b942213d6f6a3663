//! Mamba-2 (Dao and Gu, 2024). Each head keeps a state `S`:
//!
//! ```text
//! x, B, C, z, dt = in_proj(x)
//! x, B, C        = silu(conv(x, B, C))
//! S              = exp(dt * A) * S + B (dt * x)ᵀ
//! y              = out_proj(norm((Sᵀ C + D * x) * silu(z)))
//! ```
//!
//! The first shard runs all of it.

use tailrace_arch::Mamba2;
use tailrace_backend::{ConvKind, Device, Epilogue, GateFunction, Gating, ScanLayer, ScanRule};

use super::context::{Buffer, Cache, Context};

pub(super) fn buffers(op: &Mamba2) -> [Buffer; 3] {
    let sizes = op.sizes;
    [
        Buffer::output("projected", sizes.qkv_size() + sizes.values_size() + sizes.value_heads),
        Buffer::output("convolved", sizes.qkv_size()),
        Buffer::input("scanned", sizes.values_size()),
    ]
}

pub(super) fn forward<D: Device>(op: &Mamba2, context: Context<'_, D>) {
    let Context { batch, device, weights, linears, input, sum, .. } = context;
    let Cache::Recurrent { states, .. } = &mut context.caches[op.conv.cache.group] else { return };
    let [projected, xbc, scanned] = context.buffers.get(buffers(op));
    let segments = batch.state_segments(op.conv.cache.group);
    let sizes = op.sizes;

    linears.project(device, input, op.in_proj, Epilogue::Store, projected);
    device.convolve(states, weights.conv(op.conv, ConvKind::Silu), segments.clone(), projected, xbc);

    let [a_log, dt_bias, skip] = [op.a_log, op.dt_bias, op.skip].map(|id| weights.vector(id));
    let rule = ScanRule::Mamba2 { skip, dt_limits: op.dt_limits };
    device.scan(
        states,
        ScanLayer { index: op.conv.cache.index, a_log, dt_bias, rule },
        segments,
        xbc,
        projected,
        scanned,
    );

    device.gate(scanned, projected, Gating::each(GateFunction::Silu, sizes.qkv_size()));
    let norm = weights.group_norm(op.norm, sizes.values_size() / sizes.key_heads);
    device.norm_groups(scanned, 0..sizes.values_size(), norm);
    if let Some(rows) = context.kept_rows {
        device.retain(scanned, rows);
    }
    linears.project(device, scanned, op.out_proj, Epilogue::Add, sum);
}
