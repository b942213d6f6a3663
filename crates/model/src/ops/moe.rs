//! A sparse mixture of experts (Shazeer et al., 2017; Jiang et al., 2024):
//!
//! ```text
//! weights = top_k(softmax(router(x)))
//! y       = Σ weights[e] * expert[e](x)
//! ```
//!
//! A *pick* is one row's choice of one expert. The picks are sorted by expert, so each of an expert's two matrices is
//! one group of a single product. Every shard routes all rows, and has its part of each expert.

use tailrace_arch::{ModelSpec, Moe};
use tailrace_backend::{Device, Epilogue, Grouping, RouterLayer};

use super::context::{Buffer, Context};
use super::mlp;
use crate::rank::Rank;

pub(super) fn buffers(op: &Moe, spec: &ModelSpec, rank: Rank) -> [Buffer; 6] {
    let [intermediate, _] = mlp::buffers(&op.experts[0], rank);
    let expert_size = spec.matrix(op.experts[0].up_proj).in_features;
    let picks = op.mixture.active;
    [
        Buffer::output("router logits", op.mixture.experts),
        Buffer::input("normed", op.norms.map_or(0, |_| spec.hidden_size)),
        Buffer::input("latent", op.latent.map_or(0, |_| expert_size)),
        Buffer::input("expert input", expert_size).times(picks),
        intermediate.times(picks),
        Buffer::output("expert output", expert_size).times(picks),
    ]
}

pub(super) fn forward<D: Device>(op: &Moe, context: Context<'_, D>) {
    let Context { spec, rank, device, weights, linears, mut input, sum, routings, num_rows, .. } = context;
    if !weights.has(op.experts[0].up_proj) {
        return;
    }
    let [router_logits, normed, latent, expert_input, intermediate, expert_output] =
        context.buffers.get(buffers(op, spec, rank));
    let (_, routing) = routings.iter_mut().find(|(mixture, _)| *mixture == op.mixture).expect("each mixture has one");

    let mut router_input = input;
    if let Some([router_norm, _]) = op.norms {
        device.norm(input, 0..num_rows, weights.norm(router_norm), normed);
        router_input = normed;
    }
    linears.project_in_f32(device, router_input, op.router, Epilogue::Store, router_logits);
    let [choice_bias, expert_scales] = [op.choice_bias, op.expert_scales].map(|id| id.map(|id| weights.vector(id)));
    device.route(routing, RouterLayer { choice_bias, expert_scales }, router_logits);

    if let Some([_, expert_norm]) = op.norms {
        device.norm(input, 0..num_rows, weights.norm(expert_norm), normed);
        input = normed;
    }
    if let Some([into_latent, _]) = op.latent {
        linears.project(device, input, into_latent, Epilogue::Store, latent);
        input = latent;
    }

    let experts = Grouping::Experts(&*routing);
    let activation = mlp::epilogue(&op.experts[0]);
    device.gather(routing, input, expert_input);
    linears.project_groups(device, expert_input, experts, |it| op.experts[it].up_proj, activation, intermediate);
    linears.project_groups(
        device,
        intermediate,
        experts,
        |it| op.experts[it].down_proj,
        Epilogue::Store,
        expert_output,
    );

    match op.latent {
        None => device.scatter(routing, expert_output, sum),
        Some([_, out_of_latent]) => {
            device.clear(latent, num_rows);
            device.scatter(routing, expert_output, latent);
            linears.project(device, latent, out_of_latent, Epilogue::Add, sum);
        }
    }
}
