//! LFM2's gated short convolution:
//!
//! ```text
//! B, C, x = in_proj(x)
//! y       = out_proj(C * causal_depthwise_conv(B * x))
//! ```
//!
//! Its recurrent state is the last few values of `B * x`. The first shard runs all of it.

use tailrace_arch::{ModelSpec, ShortConv};
use tailrace_backend::{ConvKind, Device, Epilogue};

use super::context::{Buffer, Cache, Context};

pub(super) fn buffers(spec: &ModelSpec) -> [Buffer; 2] {
    [Buffer::output("bcx", 3 * spec.hidden_size), Buffer::input("convolved", spec.hidden_size)]
}

pub(super) fn forward<D: Device>(op: &ShortConv, context: Context<'_, D>) {
    let Context { spec, batch, device, weights, linears, input, sum, .. } = context;
    let group = op.conv.cache.group;
    let Cache::Recurrent { states, .. } = &mut context.caches[group] else { return };
    let [bcx, convolved] = context.buffers.get(buffers(spec));

    linears.project(device, input, op.in_proj, Epilogue::Store, bcx);
    device.convolve(states, weights.conv(op.conv, ConvKind::Gated), batch.state_segments(group), bcx, convolved);
    if let Some(rows) = context.kept_rows {
        device.retain(convolved, rows);
    }
    linears.project(device, convolved, op.out_proj, Epilogue::Add, sum);
}
