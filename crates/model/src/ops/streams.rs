//! Several residual streams, as in Qwen4's form of hyper-connections (Zhu et al., 2024). Around each block:
//!
//! ```text
//! n        = norm(each stream) / count
//! x        = Σ over streams of sigmoid(up_proj(silu(down_proj(n)))) * n
//! streams += 2 * sigmoid(inject_proj(n)) * block(x)
//! ```
//!
//! The shard's residual rows, `context.sum`, hold first `x` and then `block(x)`. Every shard does all of this.

use tailrace_arch::{ModelSpec, StreamMixer, Streams};
use tailrace_backend::{Activation, Area, Device, Epilogue, GateFunction, Gating, GroupNorm};

use super::context::{Buffer, Carried, Context};

/// `wide` and `logits` are as wide as all streams.
pub(super) fn buffers(streams: Streams, spec: &ModelSpec) -> [Buffer; 3] {
    let width = streams.count * spec.hidden_size;
    let rank = spec.matrix(streams.output.down_proj).out_features();
    [Buffer::input("wide", width), Buffer::input("low-rank streams", rank), Buffer::output("stream logits", width)]
}

/// The areas of one stream and of all.
pub(super) fn areas(spec: &ModelSpec, num_rows: usize) -> [Area; 2] {
    let count = spec.streams.map_or(1, |streams| streams.count);
    [1, count].map(|count| Area::new(num_rows, 0, count * spec.hidden_size))
}

/// Starts each stream as the embeddings.
pub(crate) fn begin<D: Device>(context: Context<'_, D>) {
    let Context { spec, device, sum, num_rows, .. } = context;
    let Some(streams) = &mut context.carried.streams else { return };
    let [one, all] = areas(spec, num_rows);
    device.clear(streams, num_rows);
    device.add_area(sum, one, 1.0, streams, all);
}

pub(crate) fn mix<D: Device>(mixer: StreamMixer, context: Context<'_, D>) {
    let Context { spec, device, weights, linears, sum, num_rows, .. } = context;
    let (Some(sizes), Carried { streams: Some(streams), injection: Some(injection), .. }) =
        (spec.streams, context.carried)
    else {
        unreachable!("a model with a mixer has streams")
    };
    let [normed, low_rank, logits] = context.buffers.get(buffers(sizes, spec));
    let [one, all] = areas(spec, num_rows);

    device.clear(normed, num_rows);
    device.add_area(streams, all.clone(), 1.0, normed, all.clone());
    let norm = GroupNorm { scale: 1.0 / sizes.count as f32, ..weights.group_norm(mixer.norm, spec.hidden_size) };
    device.norm_groups(normed, all.columns.clone(), norm);
    if let Some(inject_proj) = mixer.inject_proj {
        linears.project_in_f32(device, normed, inject_proj, Epilogue::Store, injection);
    }
    linears.project(device, normed, mixer.down_proj, Epilogue::Activate(Activation::Silu), low_rank);
    linears.project(device, low_rank, mixer.up_proj, Epilogue::Store, logits);
    device.gate(normed, logits, Gating::each(GateFunction::Sigmoid, 0));
    device.clear(sum, num_rows);
    device.add_area(normed, all, 1.0, sum, one);
}

/// Adds a block's result to the streams.
pub(crate) fn inject<D: Device>(context: Context<'_, D>) {
    let Context { spec, device, sum, num_rows, .. } = context;
    let (Some(sizes), Carried { streams: Some(streams), injection: Some(injection), .. }) =
        (spec.streams, context.carried)
    else {
        unreachable!("a model with a mixer has streams")
    };
    let [weighted, ..] = context.buffers.get(buffers(sizes, spec));
    let [one, all] = areas(spec, num_rows);

    device.clear(weighted, num_rows);
    device.add_area(sum, one, 1.0, weighted, all.clone());
    device.gate(weighted, injection, Gating::groups(GateFunction::Sigmoid, spec.hidden_size));
    device.add_area(weighted, all.clone(), 2.0, streams, all);
}
