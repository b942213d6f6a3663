//! The feed-forward network, plain or gated as in SwiGLU (Shazeer, 2020):
//!
//! ```text
//! y = down_proj(act(up_proj(x)))
//! y = down_proj(act(gate_proj(x)) * up_proj(x))
//! ```

use tailrace_arch::Mlp;
use tailrace_backend::{Device, Epilogue, GateFunction, Gating};

use super::context::{Buffer, Context};
use crate::rank::Rank;

pub(super) fn buffers(op: &Mlp, rank: Rank) -> [Buffer; 2] {
    [
        Buffer::input("intermediate", rank.intermediate(op.intermediate_size).len()),
        Buffer::output("output gates", usize::from(op.output_gate.is_some())),
    ]
}

/// The activation, and the gate if there is one, are applied as `up_proj` stores its product.
pub(super) fn epilogue(op: &Mlp) -> Epilogue {
    if op.is_gated { Epilogue::Gate(op.activation) } else { Epilogue::Activate(op.activation) }
}

pub(super) fn forward<D: Device>(op: &Mlp, context: Context<'_, D>) {
    let Context { rank, device, weights, linears, input, sum, .. } = context;
    if weights.has(op.up_proj) {
        let [intermediate, gate] = context.buffers.get(buffers(op, rank));
        linears.project(device, input, op.up_proj, epilogue(op), intermediate);
        // Scaling what `down_proj` reads scales what it gives.
        if let Some(gate_proj) = op.output_gate {
            linears.project_in_f32(device, input, gate_proj, Epilogue::Store, gate);
            device.gate(intermediate, gate, Gating::groups(GateFunction::Sigmoid, op.intermediate_size));
        }
        linears.project(device, intermediate, op.down_proj, Epilogue::Add, sum);
    }
}
