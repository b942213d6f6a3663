//! The attention and the MLP of Gemma 4's vision tower. Each linear layer has bounds of its own, so none can be fused:
//!
//! ```text
//! linear(x) = clamp(proj(clamp(x)))
//! ```

use tailrace_arch::{ClippedAttention, ClippedLinear, ClippedMlp, ModelSpec};
use tailrace_backend::{Area, AttentionLayer, Device, Epilogue, GateFunction, Gating, GroupNorm};

use super::context::{Buffer, Cache, Context};
use crate::linear::Linears;

pub(super) fn attention_buffers(op: &ClippedAttention, spec: &ModelSpec) -> [Buffer; 6] {
    let heads = spec.paged_cache(op.cache).heads;
    [
        Buffer::input("clipped", spec.hidden_size),
        Buffer::input("queries", heads.query * heads.dim),
        Buffer::output("keys or values", heads.kv * heads.dim),
        Buffer::output("qkv", heads.qkv_size()),
        Buffer::input("attended", heads.query * heads.dim),
        Buffer::output("result", spec.hidden_size),
    ]
}

pub(super) fn attention<D: Device>(op: &ClippedAttention, context: Context<'_, D>) {
    let Context { spec, device, weights, linears, input, sum, num_rows, .. } = context;
    let Cache::Paged(cache) = &mut context.caches[op.cache.group] else { return };
    let [clipped, queries, keys_or_values, qkv, attended, result] = context.buffers.get(attention_buffers(op, spec));
    let heads = spec.paged_cache(op.cache).heads;

    device.clear(qkv, num_rows);
    let mut first = 0;
    for layer in op.qkv_proj {
        let projected = if first == 0 { &mut *queries } else { &mut *keys_or_values };
        let len = spec.matrix(layer.proj).out_features();
        copy(device, input, num_rows, clipped);
        project(device, &linears, layer, clipped, projected);
        device.add_area(projected, Area::new(num_rows, 0, len), 1.0, qkv, Area::new(num_rows, first, len));
        first += len;
    }
    let values = first - heads.kv * heads.dim..first;
    device.norm_groups(qkv, values, GroupNorm::weightless(heads.dim, op.qk_norm[0].epsilon));
    let qk_norm = Some(op.qk_norm.map(|norm| weights.norm(norm)));
    let layer = AttentionLayer { score_scale: 1.0, qk_norm, ..AttentionLayer::plain(op.cache.index, heads) };
    device.attend(cache, layer, qkv, attended);
    project(device, &linears, op.o_proj, attended, result);
    device.add(result, 1.0, sum);
}

pub(super) fn mlp_buffers(op: &ClippedMlp, spec: &ModelSpec) -> [Buffer; 4] {
    let size = spec.matrix(op.down_proj.proj).in_features;
    [
        Buffer::input("clipped", spec.hidden_size),
        Buffer::output("gates", size),
        Buffer::input("intermediate", size),
        Buffer::output("result", spec.hidden_size),
    ]
}

pub(super) fn mlp<D: Device>(op: &ClippedMlp, context: Context<'_, D>) {
    let Context { spec, device, linears, input, sum, num_rows, .. } = context;
    let [clipped, gates, intermediate, result] = context.buffers.get(mlp_buffers(op, spec));
    for (layer, projected) in [(op.gate_proj, &mut *gates), (op.up_proj, &mut *intermediate)] {
        copy(device, input, num_rows, clipped);
        project(device, &linears, layer, clipped, projected);
    }
    device.gate(intermediate, gates, Gating::each(GateFunction::GeluTanh, 0));
    project(device, &linears, op.down_proj, intermediate, result);
    device.add(result, 1.0, sum);
}

fn copy<D: Device>(device: &mut D, x: &D::Rows, num_rows: usize, out: &mut D::Rows) {
    device.clear(out, num_rows);
    device.add(x, 1.0, out);
}

/// `x` is clamped in place.
fn project<D: Device>(
    device: &mut D,
    linears: &Linears<'_, D>,
    layer: ClippedLinear,
    x: &mut D::Rows,
    out: &mut D::Rows,
) {
    let bounds = layer.bounds.map(|both| both.map(|ids| ids.map(|id| linears.weights.vector(id))));
    if let Some([of_input, _]) = bounds {
        device.clamp(x, of_input);
    }
    linears.project(device, x, layer.proj, Epilogue::Store, out);
    if let Some([_, of_output]) = bounds {
        device.clamp(out, of_output);
    }
}
