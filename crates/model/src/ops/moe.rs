//! A sparse mixture of experts (Shazeer et al., 2017; Jiang et al., 2024):
//!
//! ```text
//! weights = top_k(softmax(router(x)))
//! y       = Σ weights[e] * expert[e](x)
//! ```
//!
//! Every shard routes all rows, and has its part of each expert.

use tailrace_arch::{ModelSpec, Moe};
use tailrace_backend::{Device, Epilogue, Error};

use super::context::{Buffer, Context};
use super::mlp;
use crate::rank::Rank;

pub(super) fn buffers(op: &Moe, spec: &ModelSpec, rank: Rank) -> [Buffer; 4] {
    let [intermediate] = mlp::buffers(&op.experts[0], rank);
    [
        Buffer::output("router logits", op.mixture.experts),
        Buffer::input("expert input", spec.hidden_size),
        intermediate,
        Buffer::output("expert output", spec.hidden_size),
    ]
}

/// The first half of the op. A GPU routes on the host, so all shards must be under way before any goes on.
pub(crate) fn score_experts<D: Device>(op: &Moe, context: Context<'_, D>) {
    let Context { spec, rank, device, weights, input, .. } = context;
    let [router_logits, ..] = context.buffers.get(buffers(op, spec, rank));
    device.project_in_f32(input, weights.matrix(op.router), Epilogue::Store, router_logits);
}

pub(super) fn forward<D: Device>(op: &Moe, context: Context<'_, D>) -> Result<(), Error> {
    let Context { spec, rank, device, weights, input, sum, routings, .. } = context;
    let [router_logits, expert_input, intermediate, expert_output] = context.buffers.get(buffers(op, spec, rank));
    let (_, routing) = routings.iter_mut().find(|(mixture, _)| *mixture == op.mixture).expect("each mixture has one");

    device.route(routing, router_logits)?;
    for (index, expert) in op.experts.iter().enumerate() {
        if weights.has(expert.up_proj) && device.gather(routing, index, input, expert_input) {
            device.project(expert_input, weights.matrix(expert.up_proj), mlp::epilogue(expert), intermediate);
            device.project(intermediate, weights.matrix(expert.down_proj), Epilogue::Store, expert_output);
            device.scatter(routing, index, expert_output, sum);
        }
    }
    Ok(())
}
